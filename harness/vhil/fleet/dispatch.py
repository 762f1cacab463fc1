"""The loop that runs every target's tests at once."""

import time
from collections.abc import Sequence

from vhil.fleet.cluster import Cluster
from vhil.fleet.crew import Crew
from vhil.fleet.jobs import Job
from vhil.fleet.shift import State

_TICK_SECONDS = 0.25
_ROLL_CALL_SECONDS = 2.0


def dispatch(cluster: Cluster, jobs: Sequence[Job], most_tasks: int | None) -> None:
    crews = [Crew(cluster, job) for job in jobs if not job.finished]
    next_roll_call = 0.0
    while crews := [crew for crew in crews if not crew.job.finished]:
        if time.monotonic() > next_roll_call:
            alive = {member.id for member in cluster.members()}
            for crew in crews:
                crew.keep_only(alive)
            next_roll_call = time.monotonic() + _ROLL_CALL_SECONDS
        shifts = [shift for crew in crews for shift in crew.shifts]
        for crew in crews:
            crew.tend(shifts)
        _request(crews, most_tasks)
        calls = {s.call: s for crew in crews for s in crew.shifts if s.call is not None}
        for call, answer in cluster.answers(calls, _TICK_SECONDS).items():
            calls[call].hear(answer)


def _request(crews: Sequence[Crew], most_tasks: int | None) -> None:
    """The largest first, while whole nodes are free."""
    wanted = [(lane, crew) for crew in crews for lane in crew.wanted()]
    wanted.sort(key=lambda each: (-each[0].size, len(each[0].nodes)))
    if most_tasks is not None:
        active = sum(shift.state is not State.PARKED for crew in crews for shift in crew.shifts)
        wanted = wanted[: max(0, most_tasks - active)]
    for lane, crew in wanted:
        crew.request(lane)
