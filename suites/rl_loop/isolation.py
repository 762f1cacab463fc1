"""Keeps a run to itself: its own Ray, on loopback, with its files in one folder."""

import functools
import os
import tempfile
from pathlib import Path
from typing import Any

from vhil.workload import after_import, confine_stores, missing

_LOOPBACK = "127.0.0.1"


def environment(folder: Path) -> dict[str, str]:
    return {
        "TMPDIR": str(folder),
        "RAY_TMPDIR": str(folder),
        # Despite its name, this holds on Linux too. Without it Ray swaps a loopback address
        # for the one that routes to a public host, and listens on every interface.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": _LOOPBACK,
        "GLOO_SOCKET_IFNAME": "lo",
        # Online, `datasets` reports each load, even of a local file.
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_OFFLINE": "1",
        "HF_DATASETS_CACHE": str(folder / "datasets"),
    }


def ray_arguments() -> dict[str, Any]:
    return {
        "address": "local",
        "_node_ip_address": _LOOPBACK,
        "include_dashboard": False,
        # A stated count stops Ray's search for these, which can end at a cloud metadata server.
        "resources": {"TPU": 0},
    }


def confine() -> None:
    """A start-up hook, for what no setting reaches."""
    after_import("ray._private.node")(_start_no_api_server)
    confine_stores()
    after_import("verl.workers.rollout.vllm_rollout.bucketed_weight_transfer")(_move_sync_socket)


def _start_no_api_server(module: Any) -> None:
    """It probes cloud metadata addresses, even with the dashboard and usage reports off."""
    if not hasattr(module.Node, "start_api_server"):
        raise missing("Node.start_api_server in Ray")
    module.Node.start_api_server = lambda *args, **kwargs: None


def _move_sync_socket(module: Any) -> None:
    """verl names it in /tmp by Ray's job id, which is the same in every fresh Ray."""
    for end in (module.BucketedWeightSender, module.BucketedWeightReceiver):
        end.__init__ = _with_private_socket(end.__init__)


def _with_private_socket(initialize: Any) -> Any:
    @functools.wraps(initialize)
    def private(self: Any, zmq_handle: str, *args: Any, **kwargs: Any) -> None:
        path = Path(tempfile.gettempdir(), zmq_handle.rpartition(os.sep)[2])
        initialize(self, f"ipc://{path}", *args, **kwargs)

    return private
