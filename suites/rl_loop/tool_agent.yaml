- name: scripted_call
  _target_: vhil.child.training.tool_agent.ScriptedCallLoop
