"""New engines and new scenarios each night, for as long as the profile says."""

import random
import time
from itertools import count, takewhile

import pytest

from vhil import MachineFault, UsageError

from .configs import random_config
from .generator import generate
from .player import signature
from .themes import THEMES, generate_theme

SCENARIOS_AN_ENGINE = 30


@pytest.mark.nightly
@pytest.mark.exploratory
@pytest.mark.devices(1, up_to=4)
def test_new_traffic_follows_the_rules(new_player, target, record, device_count, seed):
    # By the day, so that a rerun explores what the first attempt did.
    day = time.strftime("%Y-%m-%d", time.gmtime())
    choices = random.Random(f"{day}/{seed}")
    deadline = time.monotonic() + target.profile.limits.explore_seconds
    found = {}

    def has_time(_):
        return time.monotonic() < deadline

    for engines in count(1):
        player = new_player(random_config(choices, device_count))
        record.evidence(day=day, engines=engines)
        first, *others = generate(player.config, SCENARIOS_AN_ENGINE, choices.getrandbits(32))
        others[:0] = (generate_theme(player.config, t, choices.getrandbits(32)) for t in THEMES)
        try:
            player.check_all([first])
            player.check_all(takewhile(has_time, others))
        except (UsageError, MachineFault):
            raise
        except Exception as failure:
            found.setdefault(signature(failure), failure)
            record.evidence(found=[str(each) for each in found.values()])
        player.close()
        if not has_time(None):
            break

    if found:
        raise AssertionError("newly found: " + "\n\n".join(map(str, found.values())))
