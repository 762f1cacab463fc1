"""Calls in an order that nobody meant: each is refused or done right, and the engine lives."""

import pytest

from vhil import ChildRaised, assert_matches, prompts

ORDERS = {
    "sync-while-asleep": "sleep-1 sync",
    "each-call-twice": "wake sleep-1 sleep-1 wake-weights wake-weights sync pause pause sync",
    "all-woken-after-a-part": "sleep-1 wake-weights wake",
    "sync-while-deeply-asleep": "sleep-2 sync",
    "sync-with-only-the-cache-awake": "sleep-1 wake-kv_cache sync",
    "cache-woken-first": "sleep-2 wake-kv_cache wake-weights sync",
    "one-level-after-the-other": "sleep-1 sleep-2 wake sleep-2 sleep-1 wake-weights sync",
    "asleep-again-half-awake": "sleep-1 wake-weights sync sleep-1",
}
PREMERGE = "sync-while-asleep", "each-call-twice"


def parameter(name):
    marks = [pytest.mark.needs("deep_sleep")] * ("sleep-2" in ORDERS[name])
    return pytest.param(name, marks=marks + [pytest.mark.nightly] * (name not in PREMERGE))


@pytest.mark.parametrize("order", [parameter(name) for name in ORDERS])
def test_call_is_refused_or_right(start_engine, trainer, models, reference, target, record, order):
    holds, new = models.dense(), models.dense(seed=1)
    engine = start_engine(holds, enable_sleep_mode="sleep" in target.capabilities)
    sender, refused = trainer(new), []
    calls = {
        "sleep": lambda level: engine.sleep(int(level)),
        "wake": engine.wake,
        "pause": engine.pause,
        "sync": lambda: sender.sync_to(engine),
    }

    for step in ORDERS[order].split():
        name, *arguments = step.split("-")
        holds = None if step in ("sleep-2", "sync") else holds
        try:
            calls[name](*arguments)
            holds = new if step == "sync" else holds
        except ChildRaised:
            refused.append(step)
            sender.close()

    record.evidence(refused=refused)
    engine.wake("weights")
    engine.wake("kv_cache")
    engine.resume()
    if holds is None:
        sender.sync_to(engine)
    assert_matches(engine.generate(prompts(2), 8), reference(holds or new))
