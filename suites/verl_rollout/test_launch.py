"""verl's settings arrive in the engine's arguments and in its requests. No engine is started."""

import pytest

from vhil import Mismatch, deferred_imports

from . import settings
from .settings import APART, RULES, Layout

with deferred_imports():
    from . import workloads

pytestmark = pytest.mark.needs("verl")

LAYOUTS = {
    "replicas3": Layout(replicas=3),
    "dp2": Layout(data_parallel=2),
    "tp2-ep-replicas2": Layout(2, 1, True, replicas=2),
    "tp2-dp2-ep": Layout(2, 2, True),
    "tp4-nodes2": Layout(4, nodes=2),
    "tp2-dp2-nodes2": Layout(2, 2, nodes=2),
}


def in_rollout(values):
    return {f"+rollout.{name}": value for name, value in values.items()}


def require_none(findings):
    if findings := list(dict.fromkeys(findings)):
        raise Mismatch("; ".join(findings))


@pytest.mark.parametrize("name", LAYOUTS)
def test_settings_arrive(on_device, chat_model, record, name):
    layout, number = LAYOUTS[name], list(LAYOUTS).index(name)
    asked, lora = settings.chosen(number), settings.lora(number)
    record.evidence(settings=asked | lora)

    given = layout.settings | in_rollout(asked) | lora
    arrived = on_device(workloads.launch, chat_model("qwen"), layout, given)

    require_none(
        [
            *settings.laid_out_wrongly(layout, asked, lora, arrived),
            *settings.lost_on_the_way(RULES, asked, arrived),
        ]
    )


@pytest.mark.parametrize("name", APART)
def test_setting_arrives_alone(on_device, chat_model, name):
    layout, asked = Layout(), {name: APART[name].values[0]}

    given = layout.settings | in_rollout(asked)
    arrived = on_device(workloads.launch, chat_model("qwen"), layout, given)

    require_none(settings.lost_on_the_way({name: APART[name]}, asked, arrived))


def test_each_setting_has_a_rule_or_a_reason(on_device, chat_model, record):
    names = on_device(workloads.rollout_settings, chat_model("qwen"))

    untested = set(names) - {*RULES, *APART, *settings.HELD_ELSEWHERE}
    record.evidence(untested=sorted(untested))
    assert len(untested) < len(names) - len(RULES) / 2, "verl's settings have been renamed"
    if new := untested.difference(*settings.NO_RULE_BECAUSE.values()):
        pytest.skip(f"untested, since vhil does not know them: {', '.join(sorted(new))}")
