"""Each upstream fault that generated traffic has found, alone."""

import pytest

from .configs import CAPABILITY_FOR
from .scenario import Scenario
from .triggers import TRIGGERS


def case(name):
    needs = [need for feature, need in CAPABILITY_FOR.items() if feature in TRIGGERS[name].config]
    devices = pytest.mark.devices(TRIGGERS[name].config.devices)
    return pytest.param(name, marks=[devices, *map(pytest.mark.needs, needs)])


@pytest.mark.nightly
@pytest.mark.parametrize("name", [*map(case, TRIGGERS)])
def test_trigger_alone(new_player, name):
    trigger = TRIGGERS[name]

    player = new_player(trigger.config, showing=name)

    player.check_all([Scenario(trigger.actions).reseeded(1)], shrinking=False)
