"""How long a sync, a sleep and a wake take. The nightly's history judges the figures."""

import time

import pytest

from vhil import assert_matches, prompts

pytestmark = [pytest.mark.nightly, pytest.mark.needs("exclusive")]
# The first turn fills pools and caches, and is left out.
TURNS = 10


def seconds_of(call, *args):
    began = time.perf_counter()
    call(*args)
    return time.perf_counter() - began


def test_sync_bandwidth(start_engine, trainer, models, reference, record):
    new = models.moe(seed=1)
    engine, sender = start_engine(models.moe()), trainer(new)
    megabytes = sum(file.stat().st_size for file in new.path.glob("*.safetensors")) / 2**20

    rates = [megabytes / sender.sync_to(engine).seconds for _ in range(TURNS)]

    record.measure_repeats("sync_bandwidth", rates[1:], unit="MB/s", kind="rate")
    assert_matches(engine.generate(prompts(2), 4), reference(new))


@pytest.mark.needs("sleep")
def test_sleep_and_wake_time(start_engine, models, reference, record):
    model = models.moe()
    engine = start_engine(model, enable_sleep_mode=True)

    turns = [(seconds_of(engine.sleep, 1), seconds_of(engine.wake)) for _ in range(TURNS)]

    for name, seconds in zip(("sleep", "wake"), zip(*turns[1:], strict=True), strict=True):
        record.measure_repeats(name, seconds, unit="s")
    assert_matches(engine.generate(prompts(2), 4), reference(model))
