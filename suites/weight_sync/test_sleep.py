"""Sleep, wake and sync, in the order in which verl does them."""

import time

import pytest

from vhil import assert_matches, assert_ran_as, assert_same_tensors, deferred_imports, prompts

from .conditions import CONDITIONS, condition

with deferred_imports():
    from . import workloads

PROMPTS = prompts(6)
LEVELS_AND_CONDITIONS = [
    *(condition("moe", level, id=str(level)) for level in (1, 2)),
    *(condition(name, 2) for name in ("ep2", "drafter", "recurrent")),
    *(
        condition(name, level, nightly=True)
        for name in ("dp2-ep", "dp2-ep-graphs", "block_fp8", "mxfp8", "pp2")
        for level in (1, 2)
    ),
    *(condition(name, 1, nightly=True) for name in ("ep2", "drafter", "recurrent")),
]


def wake_as_verl_does(engine, sender):
    engine.wake("weights")
    sender.sync_to(engine)
    sender.close()
    engine.wake("kv_cache")


@pytest.mark.parametrize(("level", "name"), LEVELS_AND_CONDITIONS)
@pytest.mark.needs("exclusive")
def test_sleep_frees_memory_and_loses_nothing(
    start_engine, trainer, models, reference, record, level, name
):
    role, options, _ = CONDITIONS[name]
    old, new = models.get(role), models.get(role, seed=1)
    engine = start_engine(old, enable_sleep_mode=True, **options)
    at_start = engine.weights()
    least_mb = engine.spec.kv_cache_mb / 2
    ranks = [index % engine.spec.data_parallel for index in range(len(PROMPTS))]
    asleep_mb = []

    for model in (old, new, old, new):
        engine.wait_until_idle()
        awake = engine.memory()
        engine.sleep(level)
        asleep = engine.memory()
        freed = min(before - after for before, after in zip(awake, asleep, strict=True)) / 2**20
        assert freed > least_mb, f"sleep at level {level} freed only {freed:.0f} MB"
        asleep_mb.append(max(asleep) / 2**20)
        wake_as_verl_does(engine, trainer(model))
        if model is old:  # First, since this names what was lost.
            assert_same_tensors(engine.weights(), at_start, "after a sleep and a sync")
        assert_matches(engine.generate(PROMPTS, ranks=ranks), reference(model))

    engine.generate(prompts(1, length=5), 2)
    assert_ran_as(engine.spec.mode, engine.startup, engine.activity(), record)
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


@pytest.mark.shares_engine("name")
@pytest.mark.parametrize(
    "name",
    [
        *map(condition, ["dense", "moe"]),
        *(condition(name, nightly=True) for name in ("drafter", "recurrent", "w8a8", "pp2")),
    ],
)
def test_waking_alone_restores_the_engine(start_engine, models, reference, target, name):
    role, options, _ = CONDITIONS[name]
    model = models.get(role)
    engine = start_engine(model, enable_sleep_mode="sleep" in target.capabilities, **options)
    cached = prompts(1, length=140)
    engine.generate(cached, tokens=2)
    before = engine.weights()

    engine.sleep(1)
    engine.wake()

    assert_same_tensors(engine.weights(), before, "after waking")
    [again] = engine.generate(cached)
    assert not again.cached_tokens, "the prefix cache outlived a sleep that frees its memory"
    assert_matches([again], reference(model), label="the woken engine")


@pytest.mark.parametrize(("level", "name"), [condition("balanced-experts", n) for n in (1, 2)])
def test_balancing_outlives_sleep(start_engine, trainer, models, reference, level, name):
    """It sleeps before any expert has moved, and they move once it is awake."""
    role, options, _ = CONDITIONS[name]
    new = models.get(role, seed=1)
    engine = start_engine(models.get(role), enable_sleep_mode=True, **options)
    at_start = engine.on_ranks(workloads.expert_placement)

    engine.sleep(level)
    wake_as_verl_does(engine, trainer(new))

    woken = engine.on_ranks(workloads.expert_placement)
    assert_same_tensors(woken, at_start, "the load balancer's maps after waking")
    assert_matches(engine.generate(PROMPTS, 24), reference(new), label="the woken engine")
    assert engine.on_ranks(workloads.expert_placement) != at_start, "no expert has moved"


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
