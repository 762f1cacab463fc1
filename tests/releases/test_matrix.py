import runpy

import pytest

from results.building import result, write_run
from vhil.core.locations import ROOT
from vhil.profiles.loading import load_profile


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(ROOT / "scripts" / "matrix"))


def test_a_run_that_was_cut_short_does_not_read_as_a_pass(script, tmp_path):
    write_run(tmp_path / "whole", [result("test_a"), result("test_b", "known")])
    write_run(tmp_path / "cut", [result("test_a")], unreported=[result("test_b")], finished=None)

    rows = script["table"]([tmp_path / "whole", tmp_path / "cut"]).splitlines()

    assert rows[2] == "| 0.25.1 | none | none | none | 1 | 1 | 0 | 0 | Passed |"
    assert rows[3].endswith("| 1 | 0 | 0 | 0 | Failed |")


def test_without_verl_the_other_suites_are_still_required(script, tmp_path):
    (tmp_path / "cpu.toml").write_text(script["profile_without_verl"]())

    profile = load_profile(tmp_path / "cpu.toml")

    assert profile.without == ["verl"]
    assert {"moe_gating", "weight_sync"} & set(profile.requires.suites) == {"moe_gating"}
