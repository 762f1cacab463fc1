"""`vhil run --ray`: the same suites, on the nodes of a Ray cluster.

vhil run            `command`
└─ Ray driver       `driver`: surveys the nodes, deals out tests, and fills the run folder
   └─ task          `node_runner`: an actor on a node, which holds the devices that Ray gave it
      └─ pytest     `feed`: runs the tests that it is dealt, under one warm parent
"""
