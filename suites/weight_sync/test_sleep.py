"""Sleep, wake and sync, in the order in which verl does them."""

import time

import pytest

from vhil import assert_matches, assert_ran_as, assert_same_tensors, deferred_imports, prompts

with deferred_imports():
    from . import workloads

PROMPTS = prompts(6)
each_level = pytest.mark.parametrize(
    "level",
    [
        pytest.param(1, marks=pytest.mark.needs("sleep")),
        pytest.param(2, marks=pytest.mark.needs("deep_sleep")),
    ],
)


def wake_as_verl_does(engine, sender):
    engine.wake("weights")
    sender.sync_to(engine)
    sender.close()
    engine.wake("kv_cache")


@each_level
@pytest.mark.needs("exclusive")
def test_sleep_frees_memory_and_loses_nothing(
    start_engine, trainer, models, reference, record, level
):
    old, new = models.moe(), models.moe(seed=1)
    engine = start_engine(old, enable_sleep_mode=True)
    at_start = engine.weights()
    least_mb = engine.spec.kv_cache_mb / 2
    asleep_mb = []

    for model in (new, old, new, old):
        [awake] = engine.memory()
        engine.sleep(level)
        [asleep] = engine.memory()
        freed = (awake - asleep) / 2**20
        assert freed > least_mb, f"sleep at level {level} freed only {freed:.0f} MB"
        asleep_mb.append(asleep / 2**20)
        wake_as_verl_does(engine, trainer(model))
        assert_matches(engine.generate(PROMPTS), reference(model))

    assert_same_tensors(engine.weights(), at_start, "after sleeping and syncing back")
    growth = asleep_mb[-1] - asleep_mb[1]
    record.measure("memory_growth", growth, unit="MB", kind="memory", limit=least_mb)
    assert growth < least_mb, f"the sleeping engine grew by {growth:.0f} MB over two cycles"


@pytest.mark.needs("graphs", "deep_sleep")
def test_graphs_outlive_sleep_and_sync(start_engine, trainer, models, reference, record):
    """verl's defaults: graphs captured over dummy weights, and all memory given up at each step."""
    mode = "full_and_piecewise"
    engine = start_engine(models.moe(), mode=mode, enable_sleep_mode=True, load_format="dummy")

    for model in (models.moe(seed=1), models.moe()):
        engine.sleep(2)
        wake_as_verl_does(engine, trainer(model))

        outputs = [*engine.generate(PROMPTS), *engine.generate(prompts(1, length=5))]
        assert_matches(outputs, reference(model))
        assert_ran_as(mode, engine.startup, engine.activity(), record)


@pytest.mark.shares_engine("role")
@pytest.mark.parametrize("role", ["dense", "moe"])
def test_waking_alone_restores_the_engine(start_engine, models, reference, target, role):
    model = models.get(role)
    engine = start_engine(model, enable_sleep_mode="sleep" in target.capabilities)
    cached = prompts(1, length=140)
    engine.generate(cached, tokens=2)
    before = engine.weights()

    engine.sleep(1)
    engine.wake()

    assert_same_tensors(engine.weights(), before, "after waking")
    [again] = engine.generate(cached)
    assert not again.cached_tokens, "the prefix cache outlived a sleep that frees its memory"
    assert_matches([again], reference(model), label="the woken engine")


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=pytest.mark.devices(2))])
def test_nothing_runs_while_asleep(start_engine, trainer, models, reference, target, replicas):
    """Without the `sleep` capability no memory is freed, but the engine must still stand still."""
    old, new = models.moe(), models.moe(seed=1)
    engine = start_engine(
        old, data_parallel=replicas, enable_sleep_mode="sleep" in target.capabilities
    )
    engine.on_ranks(workloads.watch_sleep)
    cut_short = engine.submit(PROMPTS[0], tokens=512, rank=0)
    deadline = time.monotonic() + target.profile.limits.call_seconds
    while not engine.activity()[0].steps:
        assert time.monotonic() < deadline, "the request never started"

    engine.sleep(1)
    cut_short()
    engine.wake("weights")
    trainer(new).sync_to(engine)
    queued = engine.submit(PROMPTS[1], tokens=48, rank=0)
    time.sleep(0.5)  # Many steps' worth, if any could run.
    engine.wake("kv_cache")

    sleeps, ran = zip(*engine.on_ranks(workloads.sleep_seen), strict=True)
    assert all(sleeps), "a rank was never told to sleep"
    assert not any(ran), f"the model ran with its cache asleep; by rank: {ran}"
    ranks = [index % replicas for index in range(len(PROMPTS))]
    assert_matches([queued(), *engine.generate(PROMPTS, ranks=ranks)], reference(new))
