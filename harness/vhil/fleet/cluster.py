"""All that the driver asks of Ray. Each call works through Ray's client too."""

import logging
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from packaging.version import Version

from vhil.core.errors import MachineFault, UsageError
from vhil.core.text import clip, printable
from vhil.fleet.address import Address
from vhil.fleet.messages import Lost
from vhil.fleet.node_runner import NodeRunner

# The first to choose among nodes by label.
_OLDEST_RAY = Version("2.49")
_NODE_ID = "ray.io/node-id"


@dataclass(frozen=True)
class RayNode:
    """A live node, as Ray lists it."""

    id: str
    name: str
    resources: Mapping[str, float]


class Cluster:
    def __init__(self, address: Address) -> None:
        import ray

        if Version(ray.__version__) < _OLDEST_RAY:
            raise UsageError(f"--ray needs Ray {_OLDEST_RAY} or later, not {ray.__version__}.")
        try:
            ray.init(address.text, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:
            raise _refusal(address, error) from None
        self._ray = ray
        self._task_class = ray.remote(NodeRunner)

    def ray_nodes(self) -> list[RayNode]:
        nodes = [node for node in self._ray.nodes() if node["Alive"]]
        names = [_name(node) for node in nodes]
        ray_nodes = [
            RayNode(
                node["NodeID"],
                name if names.count(name) == 1 else f"{name}-{node['NodeID'][:6]}",
                node["Resources"],
            )
            for node, name in zip(nodes, names, strict=True)
        ]
        return sorted(ray_nodes, key=lambda ray_node: ray_node.name)

    def ask(self, node_id: str, function: Callable[..., Any], *args: Any) -> Any:
        """The call holds no resource, so a busy node answers it at once."""
        options = {"num_cpus": 0, "max_retries": 0, "label_selector": {_NODE_ID: node_id}}
        return self._ray.remote(function).options(**options).remote(*args)

    def request(self, resource: str, count: int, node_ids: Collection[str]) -> Any:
        """A task, which Ray starts once one of the nodes has that much free."""
        own_option = {"CPU": "num_cpus", "GPU": "num_gpus"}.get(resource)
        options = {
            "num_cpus": 0,
            **({own_option: count} if own_option else {"resources": {resource: count}}),
            "label_selector": {_NODE_ID: f"in({','.join(sorted(node_ids))})"},
            # A node may offer many more cores than vhil leases on it.
            "scheduling_strategy": "SPREAD" if resource == "CPU" else "DEFAULT",
        }
        return self._task_class.options(**options).remote()

    def call(self, task: Any, method: str, *args: Any) -> Any:
        return getattr(task, method).remote(*args)

    def answers(self, calls: Collection[Any], seconds: float) -> dict[Any, Any]:
        """By call, those that are there as soon as one is. An answer may be `Lost`."""
        if not calls or not self._ray.wait(list(calls), timeout=seconds)[0]:
            return {}
        ready, _ = self._ray.wait(list(calls), num_returns=len(calls), timeout=0)
        return {call: self._answer(call) for call in ready}

    def end(self, task: Any) -> None:
        self._ray.kill(task)

    def close(self) -> None:
        self._ray.shutdown()

    def _answer(self, call: Any) -> Any:
        try:
            return self._ray.get(call)
        except self._ray.exceptions.RayError as error:
            return Lost(_gist(getattr(error, "cause", None) or error))


def _name(node: Mapping[str, Any]) -> str:
    """Ray names a node by its address, unless it was given a name."""
    given = node["NodeName"] != node["NodeManagerAddress"]
    return re.sub(r"[^\w.-]|^\.", "_", node["NodeName" if given else "NodeManagerHostname"])[:100]


def _gist(error: BaseException) -> str:
    lines = [line for line in printable(str(error)).splitlines() if not line.startswith("\t")]
    return clip(" ".join(" ".join(lines).split()) or type(error).__name__, 600)


def _refusal(address: Address, error: Exception) -> Exception:
    if "version mismatch" in _gist(error).lower():
        return UsageError(
            f"the cluster at {address} has another Ray or Python. {_gist(error)}. "
            "Run vhil with the versions that the cluster has."
        )
    # A missing package or token, unlike a lost connection, is not worth a retry.
    passing = isinstance(error, OSError) and "Authentication" not in type(error).__name__
    kind = MachineFault if passing else UsageError
    return kind(f"cannot join the Ray cluster at {address}: {_gist(error)}")
