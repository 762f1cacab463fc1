import random

import pytest

from results.building import nodeid, result, write_run
from vhil.core.errors import UsageError
from vhil.core.records import plan_hash
from vhil.selection.shards import parse_shard, read_durations, split


def test_a_shard_is_parsed():
    assert parse_shard("2/4") == parse_shard(" 2 / 4\r") == (2, 4)


@pytest.mark.parametrize("text", ["", "2", "0/2", "3/2", "1/0", "-1/2", "a/b", "1/2/3", "1/99999"])
def test_a_bad_shard_gets_an_example(text):
    with pytest.raises(UsageError, match="such as 2/4"):
        parse_shard(text)


def test_the_hash_is_of_the_tests_and_not_their_order():
    assert plan_hash(["a", "b"]) == plan_hash(["b", "a"])
    assert len({plan_hash(plan) for plan in (["a", "b"], ["ab"], ["a"], [])}) == 4


@pytest.mark.parametrize("seed", range(20))
def test_a_split_keeps_every_test_and_group_whatever_the_order(seed):
    chance = random.Random(seed)
    tests = [
        (f"t{n}", chance.choice(["", "", "dense", "moe"])) for n in range(chance.randrange(40))
    ]
    durations = {test: chance.choice([0, 0.1, 0.2, 30]) for test, _ in tests[::2]}
    count = chance.randint(1, 8)

    shards = split(tests, durations, count)

    assert sorted(test for shard in shards for test in shard) == sorted(dict(tests))
    for group in ("dense", "moe"):
        assert sum(group in map(dict(tests).get, shard) for shard in shards) <= 1
    shuffled = split(chance.sample(tests, len(tests)), durations, count)
    assert list(map(set, shuffled)) == list(map(set, shards))


def test_shards_are_balanced_by_duration_and_keep_their_order():
    durations = {"c": 10, "slow": 60, "a": 30, "b": 20}

    assert split([(test, "") for test in durations], durations, 2) == [["slow"], ["c", "a", "b"]]


def test_durations_are_medians_on_one_target_without_failures(tmp_path):
    for name, seconds in enumerate([1, 2, 90]):
        results = [result(seconds=seconds), result("test_hung", "failed", seconds=600)]
        write_run(tmp_path / str(name), results)
    write_run(tmp_path / "0", [result(seconds=500)], target="cuda")

    assert read_durations([tmp_path], "cpu") == {nodeid("test_a"): 2}
