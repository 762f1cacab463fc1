"""Keeps as many of one target's tasks at work as its tests and the nodes allow."""

import time
from collections import Counter
from collections.abc import Collection, Sequence

from vhil.core.errors import ExitCode
from vhil.core.text import count, some
from vhil.fleet.backlog import Backlog, Batch, Lane, batches
from vhil.fleet.cluster import Cluster
from vhil.fleet.jobs import Job
from vhil.fleet.task_handle import WORKING, State, TaskHandle

_MOST_FALSE_STARTS = 3
_FIRST_NOTICE_SECONDS = 10.0
_NOTICE_SECONDS = 30.0


class TargetScheduler:
    def __init__(self, cluster: Cluster, job: Job) -> None:
        self.job = job
        self.handles: list[TaskHandle] = []
        self._cluster = cluster
        self._backlog = Backlog(job.sites)
        self._false_starts: Counter[str] = Counter()
        self._halted = False
        self._waiting_since = self._next_notice = time.monotonic()
        for batch in batches(job.sites, job.settings.durations):
            self._backlog.add(batch)
        if refusal := self._unmeetable():
            job.collector.stop(refusal)

    def keep_only(self, alive: Collection[str]) -> None:
        for node in self.job.sites.keys() - set(alive):
            self._drop(node, "it has left the cluster")

    def tend(self, everyone: Sequence[TaskHandle]) -> None:
        """`everyone` has the other targets' tasks too."""
        rivals = [handle for handle in everyone if handle.job.resource == self.job.resource]
        self._bury()
        self._give_up_where_stuck(rivals)
        for handle in self.handles:
            handle.advance(handle.state is State.PLACED and self._has_room(handle, rivals))
            if handle.state is State.PARKED and not self._may_ask_for(handle.lane.size):
                handle.end()
        self._bury()
        if not (self.handles or self._backlog.lanes or self._backlog.stranded):
            self.job.drained = True

    def wanted(self) -> list[Lane]:
        """A lane for each further task that would have both work and a place."""
        wanted = []
        for lane, waiting in self._backlog.lanes.items():
            serving = [handle for handle in self.handles if handle.serves(lane)]
            free = sum(
                not (handle.batch or handle.fault or handle.state is State.CLOSING)
                for handle in serving
            )
            wanted += [lane] * min(len(waiting) - free, self._places(lane) - len(serving))
        return wanted

    def request(self, lane: Lane) -> None:
        self.handles.append(TaskHandle(self._cluster, self.job, self._backlog, lane))

    def _unmeetable(self) -> str | None:
        job, stranded = self.job, self._backlog.stranded
        largest = max(len(site.info.devices) for site in job.sites.values())
        capable = {e.nodeid for site in job.sites.values() for e in site.entries if e.capable}
        # As on one machine these are skipped, unless that would hide a fault or leave nothing.
        large = [e for e in job.entries if e.nodeid in capable and e.fewest_devices > largest]
        if len(large) < len(capable):
            large = [entry for entry in large if entry.fewest_devices <= job.largest_broken]
        tests = [*(test for batch in stranded for test in batch.tests), *(e.nodeid for e in large)]
        if not tests:
            return None
        need = min([*(batch.fewest for batch in stranded), *(e.fewest_devices for e in large)])
        return (
            f"no node that can run {some(tests)} offers {need} healthy {job.resource}. "
            "Add or repair such a node, or leave those tests out."
        )

    def _places(self, lane: Lane) -> int:
        return sum(self.job.sites[node].room // lane.size for node in lane.nodes)

    def _has_room(self, handle: TaskHandle, rivals: Sequence[TaskHandle]) -> bool:
        """Ray may count more of a resource on a node than there are devices to lease."""
        taken = sum(s.lane.size for s in rivals if s.node == handle.node and s.state in WORKING)
        site = self.job.sites[handle.node]
        return site.offered == site.room or taken + handle.lane.size <= site.room

    def _may_ask_for(self, size: int) -> bool:
        busy = any(handle.batch and handle.lane.size == size for handle in self.handles)
        return busy or any(lane.size == size for lane in self._backlog.lanes)

    def _bury(self) -> None:
        ended = [handle for handle in self.handles if handle.state is State.ENDED]
        self.handles = [handle for handle in self.handles if handle.state is not State.ENDED]
        for handle in ended:
            self._halted |= handle.halts_the_job
            if handle.false_start:
                self._false_starts[handle.node] += 1
                if self._false_starts[handle.node] >= _MOST_FALSE_STARTS:
                    why = f"tasks do not start: {handle.false_start}"
                    if handle.node in self.job.sites:
                        self._drop(handle.node, why)
                    elif not handle.node and handle.lane in self._backlog.lanes:
                        self._abandon(self._backlog.lanes.pop(handle.lane), why)
        if self._halted:
            self._backlog.lanes.clear()
            self._backlog.stranded.clear()

    def _drop(self, node: str, why: str) -> None:
        self.job.collector.warn(f"left out {self.job.sites.pop(node).name}: {why}")
        for handle in self.handles:
            if handle.node == node and handle.state is not State.ENDED:
                handle.lose(why)
        self._backlog.refile()

    def _give_up_where_stuck(self, rivals: Sequence[TaskHandle]) -> None:
        backlog, job = self._backlog, self.job
        if backlog.stranded:
            self._abandon(backlog.stranded, "no node is left that can run them")
            backlog.stranded.clear()
        for lane in list(backlog.lanes):
            parked = [s for s in self.handles if s.state is State.PARKED and s.serves(lane)]
            if len(parked) >= self._places(lane):
                why = f"every device that could run them met a fault: {parked[-1].fault}"
                self._abandon(backlog.lanes.pop(lane), why)

        asking = any(handle.state is State.REQUESTED for handle in self.handles)
        if not asking or any(handle.state in WORKING for handle in rivals):
            self._stop_waiting()
        elif (now := time.monotonic()) - self._waiting_since > job.limits.lease_seconds:
            why = (
                f"Ray had no {job.resource} free for {job.limits.lease_seconds:g} s. "
                "Retry later, or raise limits.lease_seconds."
            )
            self._abandon([batch for lane in backlog.lanes.values() for batch in lane], why)
            backlog.lanes.clear()
        elif now > self._next_notice:
            job.collector.say(f"waiting for Ray to find a free {job.resource}")
            self._next_notice = now + _NOTICE_SECONDS

    def _stop_waiting(self) -> None:
        self._waiting_since = time.monotonic()
        self._next_notice = self._waiting_since + _FIRST_NOTICE_SECONDS

    def _abandon(self, waiting: Collection[Batch], why: str) -> None:
        if tests := [test for batch in waiting for test in batch.tests]:
            message = f"gave up on {count(len(tests), 'test')}: {why}"
            self.job.collector.say(message)
            self.job.collector.problem(message, ExitCode.MACHINE)
