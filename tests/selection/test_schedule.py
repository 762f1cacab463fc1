import random

import pytest

from vhil.core.records import PlannedTest
from vhil.selection.schedule import Job, JobQueue, best_order, jobs_of, rehearse


def planned(name, devices=1, group=""):
    return PlannedTest(nodeid=name, suite="s", devices=devices, group=group)


def test_only_tests_that_can_share_an_engine_stay_together():
    plan = [
        *(planned("a", group="g"), planned("b"), planned("c", group="g")),
        *(planned("d", devices=2, group="g"), planned("e")),
    ]

    jobs = jobs_of(plan, {"a": 7, "c": 2})

    assert [job.tests for job in jobs] == [(0, 2), (1,), (3,), (4,)]
    assert (jobs[0].seconds, jobs[2].devices) == (9, 2)
    assert len(jobs_of(plan, {}, grouped=False)) == len(plan)


def test_a_narrow_job_passes_a_wide_one_that_does_not_fit():
    wide, narrow = Job((0,), 4, 1), Job((1,), 1, 1)
    queue = JobQueue([wide, narrow])

    assert [queue.take(3), queue.take(3), queue.take(4)] == [narrow, None, wide]
    assert not queue


def test_a_long_narrow_job_is_not_left_to_the_end():
    jobs = [*(Job((n,), 2, 10) for n in range(9)), Job((9,), 1, 30)]

    assert rehearse(jobs, 8, 8) == 50
    assert rehearse(best_order(jobs, 8, 8), 8, 8) == 30


@pytest.mark.parametrize("seed", range(20))
def test_a_mix_keeps_eight_devices_nearly_full(seed):
    draw = random.Random(seed)
    jobs = [Job((n,), draw.choice([1, 1, 2, 2, 4, 8]), draw.uniform(1, 30)) for n in range(60)]

    order = best_order(jobs, 8, 8)

    assert sorted(order, key=lambda job: job.tests) == jobs
    assert 1 <= rehearse(order, 8, 8) / (sum(j.devices * j.seconds for j in jobs) / 8) < 1.05
