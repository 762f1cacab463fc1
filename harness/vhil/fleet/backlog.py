"""The tests that wait for a task, in batches, by what they ask of Ray."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from vhil.core.device_plugin import most_together
from vhil.fleet.jobs import TargetNode


@dataclass
class Batch:
    """Tests that may share an engine, and so go to one task together."""

    tests: list[str]
    fewest: int
    most: int
    able: frozenset[str]
    """The nodes that would not skip them."""


@dataclass(frozen=True)
class ResourceShape:
    """One kind of request: `size` devices, `fewest` of them healthy, on any of `node_ids`."""

    size: int
    fewest: int
    node_ids: frozenset[str]


def batches(nodes: Mapping[str, TargetNode], durations: Mapping[str, float]) -> list[Batch]:
    """The longest first where durations are known, and else in the plan's order."""
    able: dict[str, set[str]] = {}
    for node in nodes.values():
        for entry in node.entries:
            if entry.capable and entry.fewest_devices <= most_together(node.info.devices):
                able.setdefault(entry.nodeid, set()).add(node.id)
    found: dict[object, Batch] = {}
    for entry in next(iter(nodes.values())).entries:
        # Where every node would skip a test, any task may say so.
        counts = (entry.fewest_devices, entry.most_devices) if entry.nodeid in able else (1, 1)
        node_ids = frozenset(able.get(entry.nodeid, nodes))
        batch = found.setdefault((entry.group, counts, node_ids), Batch([], *counts, node_ids))
        batch.tests.append(entry.nodeid)
    return sorted(found.values(), key=lambda b: -sum(durations.get(test, 0) for test in b.tests))


class Backlog:
    def __init__(self, nodes: Mapping[str, TargetNode]) -> None:
        """After a node is taken out of `nodes`, call `refile`."""
        self._nodes = nodes
        self.queues: dict[ResourceShape, deque[Batch]] = {}
        """None is empty."""
        self.stranded: list[Batch] = []
        """No node can hold these."""

    def add(self, batch: Batch, first: bool = False) -> None:
        nodes = [node for node in self._nodes.values() if node.id in batch.able]
        nodes = [node for node in nodes if node.can_hold(batch.fewest, batch.fewest)]
        if not nodes:
            self.stranded.append(batch)
            return
        size = min(batch.most, max(node.room for node in nodes))
        shape = ResourceShape(
            size, batch.fewest, frozenset(node.id for node in nodes if node.room >= size)
        )
        waiting = self.queues.setdefault(shape, deque())
        waiting.insert(0 if first else len(waiting), batch)

    def refile(self) -> None:
        queues, self.queues = self.queues, {}
        for waiting in queues.values():
            for batch in waiting:
                self.add(batch)

    def shape_for(self, node_id: str, size: int, healthy: int) -> ResourceShape | None:
        """Of those that such a task can serve, the one that fewest other nodes can."""
        served = (shape for shape in self.queues if shape.size == size and shape.fewest <= healthy)
        return min(
            (shape for shape in served if node_id in shape.node_ids),
            key=lambda shape: len(shape.node_ids),
            default=None,
        )

    def take(self, shape: ResourceShape) -> Batch:
        batch = self.queues[shape].popleft()
        if not self.queues[shape]:
            del self.queues[shape]
        return batch
