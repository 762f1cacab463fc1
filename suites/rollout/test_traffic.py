"""Generated traffic, on engines that between them have every two features on together."""

import os
import zlib
from pathlib import Path

import pytest

from .configs import PREMERGE
from .generator import generate
from .script import read_script
from .themes import THEME_FOR, generate_theme

# If its own scenarios never preempt, say, a test plays up to this many more.
MOST_FURTHER_SCENARIOS = 60
REPLAY = os.environ.get("VHIL_ROLLOUT_REPLAY")


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.devices(c.devices)) for name, c in PREMERGE.items()],
)
def test_traffic_follows_the_rules(new_player, seed, name):
    player = new_player(PREMERGE[name])
    first = zlib.crc32(f"{seed}/{name}".encode())

    def scenarios():
        config = player.config
        # With so few scenarios, one must fill the cache by itself.
        crowded = config.devices > 1 and "small_cache" in config
        yield from generate(config, config.scenarios, first, crowded)
        for place, theme in enumerate(config.themes):
            yield generate_theme(config, theme, first + 500 + place)
        for start in range(first + 1000, first + 1000 + MOST_FURTHER_SCENARIOS, 6):
            if not (lacking := player.lacking()):
                return
            for theme in sorted({THEME_FOR[what] for what in lacking if what in THEME_FOR}):
                yield generate_theme(config, theme, start + 1000)
            if lacking - THEME_FOR.keys():
                for scenario in generate(config, 6, start, crowded=True):
                    if player.lacking() - THEME_FOR.keys():
                        yield scenario

    player.check_all(scenarios())

    assert not player.lacking(), f"no scenario led to {' or '.join(player.lacking())}"


if REPLAY:

    @pytest.mark.devices(1, up_to=4)
    def test_replay(new_player):
        config, scenario, model_seeds = read_script(Path(REPLAY))

        new_player(config, model_seeds=model_seeds, replaying=True).check_all([scenario])
