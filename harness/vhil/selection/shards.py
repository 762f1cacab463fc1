"""Splits a plan into shards, the same way on every machine.

Shards that were given different durations split differently and can lose tests between them.
So each records the whole plan's hash, and the gate checks that together they add up to it.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import median

from vhil.core.errors import UsageError
from vhil.core.records import Outcome, Shard, plan_hash
from vhil.results.search import read_runs

_MOST_SHARDS = 10_000


def parse_shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]) <= _MOST_SHARDS:
        raise UsageError(f"--shard takes I/N with I from 1 to N, such as 2/4, not {text!r}.")
    return int(found[1]), int(found[2])


def split(
    tests: Sequence[tuple[str, str]], durations: Mapping[str, float], count: int
) -> list[list[str]]:
    """Deals out `(nodeid, group)` pairs, the longest group first, each to the lightest shard.

    A group stays whole, and a test with an empty group stands alone. Which shard gets a test
    does not depend on the order of `tests`; within a shard that order is kept.
    """
    recorded = [durations[nodeid] for nodeid, _ in tests if nodeid in durations]
    usual = median(recorded) if recorded else 1.0
    # Whole milliseconds, since a sum of floats depends on its order.
    costs: dict[str, int] = {}
    for nodeid, group in tests:
        cost = max(1, round(1000 * durations.get(nodeid, usual)))
        costs[group or nodeid] = costs.get(group or nodeid, 0) + cost

    loads = [0] * count
    shard_of: dict[str, int] = {}
    for group in sorted(costs, key=lambda group: (-costs[group], group)):
        shard_of[group] = loads.index(min(loads))
        loads[shard_of[group]] += costs[group]

    shards: list[list[str]] = [[] for _ in range(count)]
    for nodeid, group in tests:
        shards[shard_of[group or nodeid]].append(nodeid)
    return shards


def share_out(
    collected: Sequence[Mapping[str, str]], durations: Mapping[str, float], shard: tuple[int, int]
) -> tuple[list[set[str]], Shard]:
    """Takes each pytest's tests, with their groups. Returns those that each runs in this shard.

    A test that several collected goes to the last of them.
    """
    groups = {nodeid: group for tests in collected for nodeid, group in tests.items()}
    owners = {nodeid: place for place, tests in enumerate(collected) for nodeid in tests}
    index, count = shard
    shares: list[set[str]] = [set() for _ in collected]
    for nodeid in split(list(groups.items()), durations, count)[index - 1]:
        shares[owners[nodeid]].add(nodeid)
    return shares, Shard(
        index=index, count=count, plan_hash=plan_hash(groups), plan_size=len(groups)
    )


def read_durations(run_dirs: Iterable[Path], target: str) -> dict[str, float]:
    """Each test's median seconds on `target`. A failure may be a hang, so it does not count."""
    seconds: dict[str, list[float]] = {}
    for run_dir in run_dirs:
        for run in read_runs(Path(run_dir)):
            if run.info.target != target:
                continue
            for result in run.results:
                if result.outcome in (Outcome.PASSED, Outcome.KNOWN, Outcome.SKIPPED):
                    seconds.setdefault(result.nodeid, []).append(result.seconds)
    return {nodeid: median(times) for nodeid, times in seconds.items()}
