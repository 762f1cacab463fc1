"""Under xdist, gives a worker its next tests only when their devices are free."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pytest

from vhil.core.errors import UsageError
from vhil.plugin import AUTO_WORKERS
from vhil.plugin.state import Run
from vhil.selection.schedule import Job, JobQueue, best_order, jobs_of


class Scheduling:
    def __init__(self, run: Run) -> None:
        self._run = run

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        """After the machine has been inspected, and before xdist starts its workers."""
        option = session.config.option
        if AUTO_WORKERS in session.config.stash and option.numprocesses:
            devices = max(1, self._run.usable_devices)
            option.numprocesses = min(devices, option.maxprocesses or devices)
            option.tx = ["popen"] * option.numprocesses

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config) -> "DeviceScheduler | None":
        """A user's own --dist or --tx stands."""
        if config.option.dist == "load" and config.option.numprocesses:
            return DeviceScheduler(self._run, len(config.option.tx))
        return None


@dataclass
class _Worker:
    collected: bool = False
    job: Job | None = None
    sent: deque[int | None] = field(default_factory=deque)
    """The tests that it has not finished. None is a pause."""


class DeviceScheduler:
    """xdist's `Scheduling` protocol.

    A worker starts a test only once it has been sent the next. So each job's last test is sent
    twice, and `Attempts` takes the second for a pause.
    """

    def __init__(self, run: Run, workers: int) -> None:
        self._run = run
        self._expected = workers
        self._workers: dict[Any, _Worker] = {}
        self._collection: list[str] = []
        self._collections = 0
        self._queue: JobQueue | None = None

    @property
    def nodes(self) -> list[Any]:
        return list(self._workers)

    @property
    def collection_is_completed(self) -> bool:
        return self._collections >= self._expected

    @property
    def tests_finished(self) -> bool:
        """xdist then tells each worker to stop once it has run what it was sent."""
        return self._queue is not None and not self._queue

    @property
    def has_pending(self) -> bool:
        return bool(self._queue) or any(worker.job for worker in self._workers.values())

    def add_node(self, node: Any) -> None:
        self._workers[node] = _Worker()

    def add_node_collection(self, node: Any, collection: Sequence[str], *groups: object) -> None:
        if self._collections and list(collection) != self._collection:
            message = "the workers collected different tests. Give parameters a fixed order and id."
            self._run.stop(UsageError(message))
        self._collection = list(collection)
        self._collections += 1
        self._workers[node].collected = True

    def schedule(self) -> None:
        if self._queue is None:
            self._queue = JobQueue(self._plan())
        self._dispatch()

    def mark_test_complete(self, node: Any, item_index: int, duration: float = 0) -> None:
        worker = self._workers[node]
        worker.sent.popleft()
        if list(worker.sent) == [None]:
            worker.job = None
            # It is asked first, since it has a lease and a child that the next job may share.
            self._workers = {node: worker, **self._workers}
            self._dispatch()

    def remove_node(self, node: Any) -> str | None:
        """Returns the test that the worker died in. The rest of its job goes to another."""
        worker = self._workers.pop(node)
        unfinished = [test for test in worker.sent if test is not None]
        if self._queue is not None and worker.job and unfinished[1:]:
            self._queue.put_first(replace(worker.job, tests=tuple(unfinished[1:])))
        self._dispatch()
        return self._collection[unfinished[0]] if unfinished else None

    def mark_test_pending(self, item: str) -> None:
        """For other plugins, which may run a crashed test again."""
        if self._queue is not None:
            self._queue.put_first(Job((self._collection.index(item),), 0, 0))
        self._dispatch()

    def _plan(self) -> list[Job]:
        settings = self._run.settings
        planned = {test.nodeid: test for test in self._run.plan()}
        plan = [planned[nodeid] for nodeid in self._collection]
        devices = self._run.usable_devices
        # A job that is wider than the machine must still start, to end as `infra`.
        jobs = [
            replace(job, devices=min(job.devices, devices))
            for job in jobs_of(plan, settings.durations, grouped=settings.shuffle is None)
        ]
        keeps_order = settings.shuffle is not None or settings.first
        return jobs if keeps_order else best_order(jobs, devices, self._expected)

    def _dispatch(self) -> None:
        busy = sum(worker.job.devices for worker in self._workers.values() if worker.job)
        free = self._run.usable_devices - busy
        for node, worker in self._workers.items():
            if not self._queue or worker.job or not worker.collected or node.shutting_down:
                continue
            if job := self._queue.take(free):
                free -= job.devices
                worker.job = job
                worker.sent += [*job.tests, None]
                node.send_runtest_some([*job.tests, job.tests[-1]])
