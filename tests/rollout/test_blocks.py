import pytest

from suites.rollout.answers import Violation
from suites.rollout.blocks import BlockTables
from suites.rollout.configs import config
from suites.rollout.trace import Step

ONE = ("r0", 0)
FULL_AND_WINDOW = [(32, None), (32, 40)]


def step(tables=None, refused=(), preempted=(), **changes):
    nothing = dict.fromkeys(("slots", "preempted_untold", "waiting", "reused"), ())
    nothing |= dict.fromkeys(("evicted", "evicted_early", "unindexed"), ())
    fields = nothing | {"running": [ONE], "tables": {ONE: tables}, "common_blocks": [0, 0]}
    layout = {"groups": FULL_AND_WINDOW, "sparse_windows": False}
    return Step(preempted=preempted, refused=refused, **layout, **fields | changes)


@pytest.fixture
def blocks():
    return BlockTables({ONE: "r0"}, config("window raw_logprobs"))


@pytest.mark.parametrize(
    "window", [[None, None, 7, 8], [5, 6, 7, 8], [None, 6, 7], [None, 6, 7, 8, 9]]
)
def test_a_request_holds_the_blocks_that_it_reads_and_no_others(blocks, window):
    blocks.check_held(step([[1, 2, 3, 4], [None, 6, 7, 8]]), ONE, 100, 101, anew=True)

    with pytest.raises(Violation, match="holds blocks"):
        blocks.check_held(step([[1, 2, 3, 4], window]), ONE, 101, 102, anew=False)


def test_blocks_are_refused_only_when_too_few_are_free(blocks):
    blocks.check_refusals(step(refused=[(ONE, 65, 4, 1)], preempted=[ONE]))

    with pytest.raises(Violation, match="refused 2 blocks, with 2 free"):
        blocks.check_refusals(step(refused=[(ONE, 65, 4, 2)]))
    with pytest.raises(Violation, match="preempted"):
        blocks.check_refusals(step(preempted=[ONE]))


@pytest.mark.parametrize(("evicted", "cached"), [([], 96), ([5], 96), ([3], 64), ([6], 32)])
def test_a_prefix_stays_cached_until_a_block_that_it_needs_is_evicted(blocks, evicted, cached):
    blocks.check_held(step([[1, 2, 3, 4], [5, 6, 7, 8]]), ONE, 0, 100, anew=True)

    blocks.forget(evicted)

    assert blocks.still_cached(step(), ONE, 100) == cached
