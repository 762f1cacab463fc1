"""How fast an engine decodes, against eager. The nightly's history judges the figures."""

import time

import pytest

from vhil import assert_matches, assert_ran_as, prompts

pytestmark = [pytest.mark.nightly, pytest.mark.needs("exclusive")]
# The first turn fills pools and caches, and is left out.
TURNS, TOKENS = 8, 48
BATCH = prompts(4, length=2)


@pytest.mark.parametrize(
    "mode",
    [
        pytest.param("compile", marks=pytest.mark.needs("compile")),
        pytest.param("full_and_piecewise", marks=pytest.mark.needs("graphs")),
    ],
)
def test_decode_speed(start_engine, models, reference, record, mode):
    model = models.dense()
    engines = {arm: start_engine(model, mode=arm) for arm in ("eager", mode)}
    rates = {arm: [] for arm in engines}

    # In turns, so that whatever else slows the machine slows both.
    for _ in range(TURNS):
        for arm, engine in engines.items():
            began = time.perf_counter()
            outputs = engine.generate(BATCH, TOKENS)
            rates[arm].append(len(BATCH) * TOKENS / (time.perf_counter() - began))

    eager, own = rates["eager"][1:], rates[mode][1:]
    record.measure_repeats("decode_eager", eager, unit="tokens/s", kind="rate")
    record.measure_repeats("decode", own, unit="tokens/s", kind="rate")
    ratios = [ours / theirs for ours, theirs in zip(own, eager, strict=True)]
    record.measure_repeats("decode_against_eager", ratios, unit="times", kind="rate")
    # The timed batch's prefill is larger than any captured size, so it replays no piecewise graph.
    engines[mode].generate(prompts(1, length=3), 2)
    assert_ran_as(mode, engines[mode].startup, engines[mode].activity(), record)
    assert_matches(outputs, reference(model))
