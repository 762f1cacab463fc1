"""Each upstream fault that generated traffic has found, alone."""

import pytest

from .scenario import Scenario
from .triggers import TRIGGERS


@pytest.mark.parametrize("name", TRIGGERS)
def test_trigger_alone(new_player, name):
    trigger = TRIGGERS[name]

    player = new_player(trigger.config, showing=name)

    player.check_all([Scenario(trigger.actions).reseeded(1)], shrinking=False)
