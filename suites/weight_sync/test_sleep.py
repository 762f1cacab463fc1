"""Sleep, wake and sync, in the order in which verl does them."""

import pytest

from vhil import assert_matches, assert_same_tensors, prompts

PROMPTS = prompts(6)
each_level = pytest.mark.parametrize(
    "level",
    [
        pytest.param(1, marks=pytest.mark.needs("sleep")),
        pytest.param(2, marks=pytest.mark.needs("deep_sleep")),
    ],
)


@each_level
def test_sleep_frees_memory_and_loses_nothing(
    start_engine, trainer, models, reference, record, level
):
    old, new = models.get("shared_experts"), models.get("shared_experts", seed=1)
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
        engine.wake("weights")
        sender = trainer(model)
        sender.sync_to(engine)
        sender.close()
        engine.wake("kv_cache")
        assert_matches(engine.generate(PROMPTS), reference(model))

    assert_same_tensors(engine.weights(), at_start, "after sleeping and syncing back")
    growth = asleep_mb[-1] - asleep_mb[1]
    record.measure("memory_growth", growth, unit="MB", kind="memory", limit=least_mb)
    assert growth < least_mb, f"the sleeping engine grew by {growth:.0f} MB over two cycles"


@pytest.mark.needs("sleep")
@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=pytest.mark.devices(2))])
def test_nothing_runs_while_asleep(start_engine, models, reference, replicas):
    model = models.moe()
    engine = start_engine(model, data_parallel=replicas, enable_sleep_mode=True)

    engine.sleep(1, during=PROMPTS[0])
    engine.activity()
    engine.wake("weights")
    engine.wait_until_idle()
    half_awake = engine.activity()
    engine.wake("kv_cache")

    assert not any(rank.steps or rank.dummy_batches for rank in half_awake), (
        f"the model ran with its cache asleep: {half_awake}"
    )
    ranks = [index % replicas for index in range(len(PROMPTS))]
    assert_matches(engine.generate(PROMPTS, ranks=ranks), reference(model))
