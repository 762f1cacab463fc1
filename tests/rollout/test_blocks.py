from dataclasses import replace

import pytest

from suites.rollout.answers import Violation
from suites.rollout.blocks import BlockTables, check_pool, check_shared_blocks
from suites.rollout.configs import config
from suites.rollout.trace import Step

ONE = ("r0", 0)
FULL_AND_WINDOW = [(32, None), (32, 40)]


def step(tables=None, refused=(), preempted=()):
    nothing = dict.fromkeys(("slots", "preempted_untold", "waiting", "reused"), ())
    nothing |= dict.fromkeys(("evicted", "evicted_early", "unindexed"), ())
    fields = nothing | {"running": [ONE], "tables": {ONE: tables}, "common_blocks": [0, 0]}
    layout = {"groups": FULL_AND_WINDOW, "sparse_windows": False}
    return Step(preempted=preempted, refused=refused, **layout, **fields)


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


def test_a_drafter_needs_room_for_its_drafts_and_one_more_cached_block():
    blocks = BlockTables({ONE: "r0"}, config("window raw_logprobs speculation eagle"))
    blocks.check_held(step([[1, 2, 3, 4], [5, 6, 7, 8]]), ONE, 0, 96, anew=True)

    assert blocks.still_cached(step(), ONE, 96) == 64
    with pytest.raises(Violation, match="holds blocks"):
        blocks.check_held(step([[1, 2, 3], [5, 6, 7]]), ONE, 0, 96, anew=True)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"reused": [(ONE, [3, 2])]}, "took"),
        ({"common_blocks": [2, 0]}, "common"),
        ({"common_blocks": [-1, 0]}, "common"),
    ],
)
def test_only_blocks_with_the_same_tokens_are_shared(wrong, message):
    def sharing(**changes):
        right = {"slots": [(ONE, 64, 1, 0)], "reused": [(ONE, [2, 2])], "common_blocks": [1, 0]}
        tables = {ONE: [[1, 2, 3], [4, 5, 6]], ("r1", 0): [[1, 7], [4, 8]]}
        return replace(step(), tables=tables, **right | changes)

    check_shared_blocks(sharing())

    with pytest.raises(Violation, match=message):
        check_shared_blocks(sharing(**wrong))


@pytest.mark.parametrize("field", ["evicted_early", "unindexed"])
def test_the_pool_evicts_in_order_and_finds_what_it_keeps(field):
    check_pool(step())

    with pytest.raises(Violation, match=r"blocks \[3\]"):
        check_pool(replace(step(), **{field: [3]}))
