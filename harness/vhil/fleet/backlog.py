"""The tests that wait for a task, in batches, by what they ask of Ray."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from vhil.fleet.jobs import Site


@dataclass
class Batch:
    """Tests that may share an engine, and so go to one task together."""

    tests: list[str]
    fewest: int
    most: int
    able: frozenset[str]
    """The nodes that would not skip them."""


@dataclass(frozen=True)
class Lane:
    """One kind of request: `size` devices, `fewest` of them healthy, on any of `nodes`."""

    size: int
    fewest: int
    nodes: frozenset[str]


def batches(sites: Mapping[str, Site], durations: Mapping[str, float]) -> list[Batch]:
    """The longest first where durations are known, and else in the plan's order."""
    able: dict[str, set[str]] = {}
    for site in sites.values():
        for entry in site.entries:
            if entry.capable and entry.fewest_devices <= len(site.info.devices):
                able.setdefault(entry.nodeid, set()).add(site.id)
    found: dict[object, Batch] = {}
    for entry in next(iter(sites.values())).entries:
        # Where every node would skip a test, any task may say so.
        counts = (entry.fewest_devices, entry.most_devices) if entry.nodeid in able else (1, 1)
        nodes = frozenset(able.get(entry.nodeid, sites))
        batch = found.setdefault((entry.group, counts, nodes), Batch([], *counts, nodes))
        batch.tests.append(entry.nodeid)
    return sorted(found.values(), key=lambda b: -sum(durations.get(test, 0) for test in b.tests))


class Backlog:
    def __init__(self, sites: Mapping[str, Site]) -> None:
        """After a node is taken out of `sites`, call `refile`."""
        self._sites = sites
        self.lanes: dict[Lane, deque[Batch]] = {}
        """None is empty."""
        self.stranded: list[Batch] = []
        """No node can hold these."""

    def add(self, batch: Batch, first: bool = False) -> None:
        sites = [site for site in self._sites.values() if site.id in batch.able]
        sites = [site for site in sites if site.can_hold(batch.fewest, batch.fewest)]
        if not sites:
            self.stranded.append(batch)
            return
        size = min(batch.most, max(site.room for site in sites))
        lane = Lane(size, batch.fewest, frozenset(site.id for site in sites if site.room >= size))
        waiting = self.lanes.setdefault(lane, deque())
        waiting.insert(0 if first else len(waiting), batch)

    def refile(self) -> None:
        lanes, self.lanes = self.lanes, {}
        for waiting in lanes.values():
            for batch in waiting:
                self.add(batch)

    def lane_for(self, node: str, size: int, healthy: int) -> Lane | None:
        """Of those that such a task can serve, the one that fewest other nodes can."""
        served = (n for n in self.lanes if n.size == size and n.fewest <= healthy)
        return min((n for n in served if node in n.nodes), key=lambda n: len(n.nodes), default=None)

    def take(self, lane: Lane) -> Batch:
        batch = self.lanes[lane].popleft()
        if not self.lanes[lane]:
            del self.lanes[lane]
        return batch
