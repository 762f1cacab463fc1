"""One node of a Ray cluster on loopback: `python ray_node.py OPTIONS_AS_JSON`.

It prints the cluster's address, and ends when its input closes. Not `ray start`, whose head probes
cloud metadata addresses even with the dashboard and usage statistics off.
"""

import json
import os
import sys

os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    # Keeps every process on loopback, on Linux too.
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_enable_metrics_collection="0",
    RAY_enable_worker_prestart="0",
    RAY_prestart_worker_first_driver="0",
    RAY_worker_niceness="0",
)

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    options = json.loads(sys.argv[1])
    options["resources"] = {"TPU": 0, **options.get("resources", {})}
    Node.start_api_server = lambda *args, **kwargs: None
    parameters = RayParams(
        node_ip_address="127.0.0.1",
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        object_store_memory=100 << 20,
        **options,
    )
    node = Node(parameters, head="gcs_address" not in options)
    print(node.address, flush=True)
    sys.stdin.read()
    node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)
