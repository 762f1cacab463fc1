"""The loop that runs every target's tests at once."""

import time
from collections.abc import Sequence

from vhil.fleet.cluster import Cluster
from vhil.fleet.jobs import Job
from vhil.fleet.target_scheduler import TargetScheduler
from vhil.fleet.task_handle import State

_TICK_SECONDS = 0.25
_LIVENESS_CHECK_SECONDS = 2.0


def dispatch(cluster: Cluster, jobs: Sequence[Job], most_tasks: int | None) -> None:
    schedulers = [TargetScheduler(cluster, job) for job in jobs if not job.finished]
    next_liveness_check = 0.0
    while schedulers := [scheduler for scheduler in schedulers if not scheduler.job.finished]:
        if time.monotonic() > next_liveness_check:
            alive = {ray_node.id for ray_node in cluster.ray_nodes()}
            for scheduler in schedulers:
                scheduler.keep_only(alive)
            next_liveness_check = time.monotonic() + _LIVENESS_CHECK_SECONDS
        handles = [handle for scheduler in schedulers for handle in scheduler.handles]
        for scheduler in schedulers:
            scheduler.step(handles)
            collector = scheduler.job.collector
            if all(job.drained for job in jobs if job.collector is collector):
                collector.finish()
        _request(schedulers, most_tasks)
        calls = {
            handle.call: handle
            for scheduler in schedulers
            for handle in scheduler.handles
            if handle.call is not None
        }
        for call, answer in cluster.answers(calls, _TICK_SECONDS).items():
            calls[call].on_answer(answer)


def _request(schedulers: Sequence[TargetScheduler], most_tasks: int | None) -> None:
    """The largest first, while whole nodes are free."""
    wanted = [(shape, scheduler) for scheduler in schedulers for shape in scheduler.wanted()]
    wanted.sort(key=lambda each: (-each[0].size, len(each[0].node_ids)))
    if most_tasks is not None:
        active = sum(
            handle.state is not State.PARKED
            for scheduler in schedulers
            for handle in scheduler.handles
        )
        wanted = wanted[: max(0, most_tasks - active)]
    for shape, scheduler in wanted:
        scheduler.request(shape)
