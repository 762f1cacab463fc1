import importlib
import random
from itertools import combinations, product

import pytest

from suites.rollout import configs
from suites.rollout.configs import FEATURES, LOGPROBS_MODES, NEVER_TOGETHER, PREMERGE
from suites.rollout.generator import generate
from suites.rollout.repairs import REPAIRS
from suites.rollout.sampling_fields import KINDS, RULE_FOR
from suites.rollout.scenario import Scenario
from suites.rollout.themes import THEMES, generate_theme
from suites.rollout.triggers import TRIGGERS, id_of
from vhil.profiles.loading import find_profile, load_profile


def test_every_two_features_meet_and_each_meets_every_mode():
    met = {
        frozenset(pair)
        for config in PREMERGE.values()
        for pair in combinations([*config.features, config.logprobs_mode], 2)
    }
    wanted = {*map(frozenset, [*combinations(FEATURES, 2), *product(FEATURES, LOGPROBS_MODES)])}

    assert wanted - met == {frozenset(NEVER_TOGETHER)}


def test_the_seed_alone_fixes_the_scenarios(tmp_path, monkeypatch):
    first = generate(PREMERGE["chunks"], 4, seed=5)
    (tmp_path / "many_numbers.py").write_text(f"NUMBERS = {[*range(-200, 200)]}")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("many_numbers")

    assert generate(PREMERGE["chunks"], 4, seed=5) == first
    assert generate(PREMERGE["chunks"], 4, seed=6) != first


@pytest.mark.parametrize("theme", THEMES)
def test_a_theme_is_played_before_a_merge_and_is_fixed_by_the_seed(theme):
    engine = next(each for each in PREMERGE.values() if theme in each.themes)
    first = generate_theme(engine, theme, seed=5)

    assert generate_theme(engine, theme, seed=5) == first
    assert generate_theme(engine, theme, seed=6).requests != first.requests


def test_every_field_that_has_a_rule_is_drawn():
    scenarios = [
        each for c in PREMERGE.values() for each in generate(c, c.scenarios, seed=c.scenarios)
    ]
    drawn = {
        name for each in scenarios for request in each.requests for name in request["sampling"]
    }

    assert drawn == {name for names in RULE_FOR.values() for name in names}
    assert {kind.field for kind in KINDS} < drawn


@pytest.mark.parametrize("name", TRIGGERS)
def test_a_trigger_is_listed_and_is_kept_out_once_and_for_all(name):
    trigger = TRIGGERS[name]
    own = Scenario(trigger.actions)
    avoided = trigger.avoid(trigger.config, own)

    assert any(issue.lists(id_of(name)) for issue in load_profile(find_profile("cpu")).known)
    assert avoided != own or name in REPAIRS or trigger.fit(trigger.config) != trigger.config
    assert trigger.avoid(trigger.config, avoided) == avoided


def test_a_random_engine_fits_the_devices_and_vllm():
    choices = random.Random(0)
    drawn = [configs.random_config(choices, devices=2) for _ in range(200)]

    assert {config.devices for config in drawn} == {1, 2}
    assert not any(config.features >= NEVER_TOGETHER for config in drawn)
    assert set().union(*(config.features for config in drawn)) == {*FEATURES, *configs.EXTRAS}
