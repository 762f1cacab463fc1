"""Orders one machine's tests so that its devices stay busy."""

import heapq
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from vhil.core.records import PlannedTest

# For a test with no recorded duration. Only their ratio matters.
_ENGINE_SECONDS, _OTHER_SECONDS = 5.0, 0.5


@dataclass(frozen=True)
class Job:
    """Tests for one worker to run in a row, by their places in the plan."""

    tests: tuple[int, ...]
    devices: int
    seconds: float


class JobQueue:
    """Gives out the first job that fits."""

    def __init__(self, jobs: Iterable[Job]) -> None:
        self._by_width: dict[int, deque[tuple[int, Job]]] = defaultdict(deque)
        for rank, job in enumerate(jobs):
            self._by_width[job.devices].append((rank, job))

    def __bool__(self) -> bool:
        return any(self._by_width.values())

    def take(self, free_devices: int) -> Job | None:
        fitting = [jobs for width, jobs in self._by_width.items() if jobs and width <= free_devices]
        return min(fitting, key=lambda jobs: jobs[0][0]).popleft()[1] if fitting else None

    def put_first(self, job: Job) -> None:
        self._by_width[job.devices].appendleft((-1, job))


def expected_seconds(test: PlannedTest, durations: Mapping[str, float]) -> float:
    return durations.get(test.nodeid, _ENGINE_SECONDS if test.group else _OTHER_SECONDS)


def jobs_of(
    plan: Sequence[PlannedTest], durations: Mapping[str, float], grouped: bool = True
) -> list[Job]:
    def seconds(test: PlannedTest) -> float:
        return expected_seconds(test, durations)

    groups: dict[object, list[int]] = defaultdict(list)
    for place, test in enumerate(plan):
        groups[(test.group, test.devices) if grouped and test.group else place].append(place)
    return [
        Job(tuple(places), plan[places[0]].devices, sum(seconds(plan[place]) for place in places))
        for places in groups.values()
    ]


def best_order(jobs: Sequence[Job], devices: int, workers: int) -> list[Job]:
    """No one order suits every mix, so a few are rehearsed. A tie goes to the earlier."""
    priorities: list[Callable[[Job], tuple[float, ...]]] = [
        # Narrow jobs fill the gaps that wide ones leave, however wrong the durations are.
        lambda job: (job.devices, job.seconds),
        lambda job: (job.devices == devices, job.seconds),
        lambda job: (job.devices == devices, job.devices * job.seconds),
        lambda job: (2 * job.devices >= devices, job.devices * job.seconds),
    ]
    deviceless = [job for job in jobs if not job.devices]
    rest = [job for job in jobs if job.devices]
    orders = [deviceless + sorted(rest, key=priority, reverse=True) for priority in priorities]
    return min(orders, key=lambda order: round(rehearse(order, devices, workers), 3))


def rehearse(order: Sequence[Job], devices: int, workers: int) -> float:
    """The seconds that the jobs would take."""
    queue, now, free = JobQueue(order), 0.0, devices
    running: list[tuple[float, int]] = []
    while True:
        while len(running) < workers and (job := queue.take(free)):
            free -= job.devices
            heapq.heappush(running, (now + job.seconds, job.devices))
        if not running:
            return now
        now, freed = heapq.heappop(running)
        free += freed
