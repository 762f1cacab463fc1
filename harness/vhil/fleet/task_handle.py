"""The driver's side of one task, from the request for its devices to its end."""

import itertools
import time
from enum import Enum, auto
from typing import Any

import pytest

from vhil.core.errors import ExitCode
from vhil.core.records import Cause, DeviceRecord, Outcome, Result, RunInfo
from vhil.core.text import one_line
from vhil.fleet.backlog import Backlog, Batch, ResourceShape
from vhil.fleet.cluster import Cluster
from vhil.fleet.jobs import SILENCE_SECONDS, Job, count_usable
from vhil.fleet.messages import PYTEST_LOG, Lost, Placement, TaskUpdate
from vhil.process.linux import describe_exit
from vhil.supervisor.children import late_leaks, log_folder

# A test may itself be what breaks a device or a node, so it is not tried on them all.
_MOST_ATTEMPTS_ON_FAULTS = 2
_MOST_ATTEMPTS_ON_LOSSES = 3
_numbers = itertools.count(1)


class State(Enum):
    REQUESTED = auto()
    PLACED = auto()
    STARTING = auto()
    READY = auto()
    CLOSING = auto()
    PARKED = auto()
    """Its devices are at fault. It keeps them, or Ray would give them to the next task."""
    ENDED = auto()


WORKING = (State.STARTING, State.READY, State.CLOSING)


class TaskHandle:
    def __init__(self, cluster: Cluster, job: Job, backlog: Backlog, shape: ResourceShape) -> None:
        self.job, self.shape = job, shape
        self.state = State.REQUESTED
        self.node_id = ""
        self.call: Any = None
        """The one that awaits its answer."""
        self.batch: Batch | None = None
        """Its tests are those that have no result yet."""
        self.fault = ""
        self.start_failure = ""
        """Why it ended before it was ready for a test."""
        self.halts_the_job = False
        self._cluster, self._backlog, self._collector = cluster, backlog, job.collector
        self._node_name = self._name = ""
        self._granted: list[str] | None = None
        self._healthy = shape.size
        self._unsettled: list[Result] = []
        self._saw_a_failure = False
        self._task = cluster.request(job.resource, shape.size, shape.node_ids)
        self._ask("locate", job.resource)

    def serves(self, shape: ResourceShape) -> bool:
        if self.state is State.REQUESTED:
            return shape == self.shape
        return shape.size == self.shape.size and self.node_id in shape.node_ids

    def advance(self, room_on_node: bool) -> None:
        """Makes the next call, unless the last is unanswered."""
        queues = self._backlog.queues
        if self.state is State.REQUESTED:
            if self.shape not in queues:
                self.end()
        elif self.state is State.PARKED or self.state is State.ENDED:
            pass
        elif self.call is not None:
            if time.monotonic() - self._asked > SILENCE_SECONDS:
                self.lose(f"it gave no answer in {SILENCE_SECONDS:g} s")
        elif self.state is State.PLACED:
            if not self._next_shape():
                self.end()
            elif room_on_node:
                self.state = State.STARTING
                self._ask("begin", self.job.launch_spec(self._healthy, self._granted))
        elif self.state is not State.READY or self.batch:
            self._ask("update")
        elif not self.fault and (shape := self._next_shape()):
            self.batch = self._backlog.take(shape)
            self._ask("run", list(self.batch.tests))
        else:
            self.state = State.CLOSING
            self._ask("finish")

    def on_answer(self, answer: Placement | TaskUpdate | Lost) -> None:
        self.call = None
        if isinstance(answer, Lost):
            self.lose(answer.reason)
        elif isinstance(answer, Placement):
            self._place(answer)
        else:
            self._read(answer)

    def lose(self, reason: str) -> None:
        if self.state in (State.REQUESTED, State.STARTING):
            self.start_failure = reason
        if self.node_id:
            self._collector.warn(f"lost the task {self._name}: {reason}")
        if self.batch:
            for failure in self._unsettled:
                if failure.nodeid == self.batch.tests[0]:
                    self._collector.hold(failure)
            cause = Cause(kind="lost-node", line=f"lost {self._name}: {reason}", blame="machine")
            self._try_again(self._cut_short(Outcome.INFRA, cause), _MOST_ATTEMPTS_ON_LOSSES)
        self.end()

    def end(self) -> None:
        self._requeue()
        self._cluster.end(self._task)
        self.state, self.call = State.ENDED, None

    def _ask(self, method: str, *args: Any) -> None:
        self.call = self._cluster.call(self._task, method, *args)
        self._asked = time.monotonic()

    def _next_shape(self) -> ResourceShape | None:
        return self._backlog.shape_for(self.node_id, self.shape.size, self._healthy)

    def _place(self, placement: Placement) -> None:
        node, ids = self.job.nodes.get(placement.node_id), placement.device_ids
        if node is None:
            self.end()
            return
        self.state, self.node_id, self._node_name = State.PLACED, node.id, node.name
        self._name = f"{node.name}/{next(_numbers)}"
        devices = [d for d in node.info.devices if not ids or any(_is(d, each) for each in ids)]
        self._granted = [device.uid for device in devices] if ids else None
        self._healthy = min(self.shape.size, count_usable(devices))
        if self._healthy < self.shape.fewest:
            given = f"{self.job.resource} {', '.join(ids)}"
            self._park(f"Ray gave it {given}, of which {self._healthy} are present and healthy")

    def _read(self, update: TaskUpdate) -> None:
        self._collector.store_logs(self._name, update.logs)
        info = RunInfo.model_validate_json(update.info) if update.info else None
        if info and update.manifest is not None:
            self.state = State.READY
            self._collector.add_node(self._node_name, info)
        if info and info.unsettled:
            self._unsettled = [self._located(result) for result in info.unsettled]
            self._collector.post(unsettled=self._unsettled)
        for line in update.results:
            self._take(self._located(Result.model_validate_json(line)))
        if update.status is not None:
            self._conclude(update.status, info)

    def _located(self, result: Result) -> Result:
        logs = self._collector.logs_of(self._name).relative_to(self._collector.folder)
        for attempt in (*result.earlier_attempts, result):
            attempt.node = self._node_name
            attempt.logs = [f"{logs}/{log.removeprefix('logs/')}" for log in attempt.logs]
        return result

    def _take(self, result: Result) -> None:
        self._saw_a_failure |= result.outcome is Outcome.FAILED
        if result.outcome is Outcome.INFRA:
            self.fault = result.cause.line if result.cause else "a fault of the machine"
            self._try_again(result, _MOST_ATTEMPTS_ON_FAULTS)
            self._requeue()
        else:
            self._collector.record(result)
            self._mark_done(result.nodeid)

    def _try_again(self, result: Result, most_attempts: int) -> None:
        if self._collector.hold(result) >= most_attempts:
            self._collector.settle(result.nodeid)
            self._mark_done(result.nodeid)

    def _mark_done(self, nodeid: str) -> None:
        if self.batch and nodeid in self.batch.tests:
            self.batch.tests.remove(nodeid)
            self.batch = self.batch if self.batch.tests else None

    def _conclude(self, status: int, info: RunInfo | None) -> None:
        """pytest has ended, whether or not it was asked to."""
        problems = info.problems if info else []
        ending = f"pytest {describe_exit(status)}"
        # A plan that is empty means that the opening checks failed.
        unfit = [
            p for p in problems if p.exit_code == ExitCode.MACHINE or not (info and info.planned)
        ]
        for problem in (problem for problem in problems if problem not in unfit):
            self._collector.problem(problem.message, problem.exit_code)
        if self.fault or unfit or status == ExitCode.MACHINE:
            self._park(self.fault or (unfit[0].message if unfit else "its disk is full"))
            return
        if self.state is State.STARTING:
            self.start_failure = f"{ending}: {self._collector.log_tail(self._name)}"
        elif (
            status == pytest.ExitCode.TESTS_FAILED
            and self._saw_a_failure
            and info
            and info.finished
        ):
            self.halts_the_job = self.state is State.READY  # As -x and --maxfail ask.
        elif self.batch:
            crash = Cause(kind="crash", line=f"{ending} while it ran this test")
            result = self._cut_short(Outcome.FAILED, crash)
            self._collector.record(result)
            self._mark_done(result.nodeid)
        elif status != pytest.ExitCode.OK:
            self._collector.problem(f"on {self._name}, {ending}", ExitCode.REGRESSION)
        self.end()

    def _cut_short(self, outcome: Outcome, cause: Cause) -> Result:
        """For the test that was running."""
        assert self.batch
        nodeid, collector = self.batch.tests[0], self._collector
        folder = collector.logs_of(self._name)
        logs = [*sorted(log_folder(folder, nodeid).glob("*.log")), folder / PYTEST_LOG]
        entry = next(e for e in self.job.entries if e.nodeid == nodeid)
        return Result(
            nodeid=nodeid,
            suite=next(test.suite for test in collector.info.planned if test.nodeid == nodeid),
            outcome=outcome,
            cause=cause,
            logs=[str(log.relative_to(collector.folder)) for log in logs],
            node=self._node_name,
            rerun=entry.rerun,
        )

    def _park(self, fault: str) -> None:
        self._requeue()
        self.state, self.fault = State.PARKED, fault
        self._collector.warn(f"the task {self._name} takes no more tests: {one_line(fault)}")

    def _requeue(self) -> None:
        if self.batch:
            self._backlog.add(self.batch, first=True)
            self.batch = None
        # A task that is lost never reports these itself.
        for leak in late_leaks(self._collector.logs_of(self._name)) if self._name else ():
            self._collector.problem(leak, ExitCode.REGRESSION)


def _is(device: DeviceRecord, ray_id: str) -> bool:
    return str(device.index) == ray_id if ray_id.isdecimal() else device.uid.startswith(ray_id)
