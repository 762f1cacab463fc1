"""Keeps as many of one target's tasks at work as its tests and the nodes allow."""

import time
from collections import Counter
from collections.abc import Collection, Sequence

from vhil.core.device_plugin import most_together
from vhil.core.errors import ExitCode
from vhil.core.text import count, some
from vhil.fleet.backlog import Backlog, Batch, ResourceShape, batches
from vhil.fleet.cluster import Cluster
from vhil.fleet.jobs import Job
from vhil.fleet.task_handle import WORKING, State, TaskHandle

_MOST_START_FAILURES = 3
_FIRST_NOTICE_SECONDS = 10.0
_NOTICE_SECONDS = 30.0


class TargetScheduler:
    def __init__(self, cluster: Cluster, job: Job) -> None:
        self.job = job
        self.handles: list[TaskHandle] = []
        self._cluster = cluster
        self._backlog = Backlog(job.nodes)
        self._start_failures: Counter[str] = Counter()
        self._halted = False
        self._waiting_since = self._next_notice = time.monotonic()
        for batch in batches(job.nodes, job.settings.durations):
            self._backlog.add(batch)
        if refusal := self._unmeetable():
            job.collector.stop(refusal)

    def keep_only(self, alive: Collection[str]) -> None:
        for node_id in self.job.nodes.keys() - set(alive):
            self._drop(node_id, "it has left the cluster")

    def step(self, all_handles: Sequence[TaskHandle]) -> None:
        """`all_handles` has the other targets' tasks too."""
        same_resource = [
            handle for handle in all_handles if handle.job.resource == self.job.resource
        ]
        self._reap_ended()
        self._give_up_where_stuck(same_resource)
        for handle in self.handles:
            handle.advance(handle.state is State.PLACED and self._has_room(handle, same_resource))
            if handle.state is State.PARKED and not self._may_ask_for(handle.shape.size):
                handle.end()
        self._reap_ended()
        if not (self.handles or self._backlog.queues or self._backlog.stranded):
            self.job.drained = True

    def wanted(self) -> list[ResourceShape]:
        """A shape for each further task that would have both work and a place."""
        wanted = []
        for shape, waiting in self._backlog.queues.items():
            serving = [handle for handle in self.handles if handle.serves(shape)]
            free = sum(
                not (handle.batch or handle.fault or handle.state is State.CLOSING)
                for handle in serving
            )
            wanted += [shape] * min(len(waiting) - free, self._places(shape) - len(serving))
        return wanted

    def request(self, shape: ResourceShape) -> None:
        self.handles.append(TaskHandle(self._cluster, self.job, self._backlog, shape))

    def _unmeetable(self) -> str | None:
        job, stranded = self.job, self._backlog.stranded
        largest = max(most_together(node.info.devices) for node in job.nodes.values())
        capable = {e.nodeid for node in job.nodes.values() for e in node.entries if e.capable}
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

    def _places(self, shape: ResourceShape) -> int:
        return sum(self.job.nodes[node_id].room // shape.size for node_id in shape.node_ids)

    def _has_room(self, handle: TaskHandle, same_resource: Sequence[TaskHandle]) -> bool:
        """Ray may count more of a resource on a node than there are devices to lease."""
        taken = sum(
            other.shape.size
            for other in same_resource
            if other.node_id == handle.node_id and other.state in WORKING
        )
        node = self.job.nodes[handle.node_id]
        return node.offered == node.room or taken + handle.shape.size <= node.room

    def _may_ask_for(self, size: int) -> bool:
        busy = any(handle.batch and handle.shape.size == size for handle in self.handles)
        return busy or any(shape.size == size for shape in self._backlog.queues)

    def _reap_ended(self) -> None:
        ended = [handle for handle in self.handles if handle.state is State.ENDED]
        self.handles = [handle for handle in self.handles if handle.state is not State.ENDED]
        for handle in ended:
            self._halted |= handle.halts_the_job
            if handle.start_failure:
                self._start_failures[handle.node_id] += 1
                if self._start_failures[handle.node_id] >= _MOST_START_FAILURES:
                    why = f"tasks do not start: {handle.start_failure}"
                    if handle.node_id in self.job.nodes:
                        self._drop(handle.node_id, why)
                    elif not handle.node_id and handle.shape in self._backlog.queues:
                        self._abandon(self._backlog.queues.pop(handle.shape), why)
        if self._halted:
            self._backlog.queues.clear()
            self._backlog.stranded.clear()

    def _drop(self, node_id: str, why: str) -> None:
        self.job.collector.warn(f"left out {self.job.nodes.pop(node_id).name}: {why}")
        for handle in self.handles:
            if handle.node_id == node_id and handle.state is not State.ENDED:
                handle.lose(why)
        self._backlog.refile()

    def _give_up_where_stuck(self, same_resource: Sequence[TaskHandle]) -> None:
        backlog, job = self._backlog, self.job
        if backlog.stranded:
            self._abandon(backlog.stranded, "no node is left that can run them")
            backlog.stranded.clear()
        for shape in list(backlog.queues):
            parked = [
                handle
                for handle in self.handles
                if handle.state is State.PARKED and handle.serves(shape)
            ]
            if len(parked) >= self._places(shape):
                why = f"every device that could run them met a fault: {parked[-1].fault}"
                self._abandon(backlog.queues.pop(shape), why)

        asking = any(handle.state is State.REQUESTED for handle in self.handles)
        if not asking or any(handle.state in WORKING for handle in same_resource):
            self._stop_waiting()
        elif (now := time.monotonic()) - self._waiting_since > job.limits.lease_seconds:
            why = (
                f"Ray had no {job.resource} free for {job.limits.lease_seconds:g} s. "
                "Retry later, or raise limits.lease_seconds."
            )
            self._abandon([batch for queue in backlog.queues.values() for batch in queue], why)
            backlog.queues.clear()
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
