"""The three jobs cover the core suites and their faults, each once."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from vhil.core.locations import ROOT
from vhil.faults.loading import built_in_faults
from vhil.profiles.choose import resolve_target
from vhil.prove.choosing import shown_test

FAULTS = {fault.name: fault for fault in built_in_faults()}
CORE = {"weight_sync", "graph_parity", "dummy_batch", "moe_gating"}
RECORDER = f"""#!/usr/bin/env bash
[[ $2 == --list ]] && exec "{sys.executable}" -m vhil "$@"
echo "${{*@Q}}" >>calls
[[ $* == *"$FAILING"* ]] && exit 1
exit 0
"""


@pytest.fixture
def one_card(tmp_path):
    (tmp_path / "vhil").write_text(RECORDER)
    (tmp_path / "vhil").chmod(0o755)

    def run(job, failing="no such word"):
        env = os.environ | {"VHIL_COMMAND": "./vhil", "VHIL_LANES": "3", "FAILING": failing}
        command = [ROOT / "scripts" / "one-card", job, "out dir"]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True).returncode

    return run


def calls(tmp_path, command):
    lines = map(shlex.split, (tmp_path / "calls").read_text().splitlines())
    return [words for words in lines if words[0] == command]


def test_each_fault_is_proved_once(one_card, tmp_path):
    assert (one_card("memory"), one_card("faults")) == (0, 0)

    proved = [word for words in calls(tmp_path, "prove") for word in words if word in FAULTS]
    assert sorted(proved) == sorted(name for name, f in FAULTS.items() if f.suite in CORE)


def test_what_sharing_skips_is_run_alone(one_card, tmp_path):
    assert (one_card("tests"), one_card("memory")) == (0, 0)

    *shards, alone = calls(tmp_path, "run")
    assert sorted(words[-1] for words in shards) == ["1/3", "2/3", "3/3"]
    shared = resolve_target(str(tmp_path / shards[0][-3])).profile
    assert (shared.device, shared.without) == ("cuda", ["exclusive"])
    collect = [sys.executable, "-m", "pytest", "suites", "--co", "-q", "-k", alone[-1]]
    collect += ["--vhil-tier", alone[alone.index("--tier") + 1]]
    listed = subprocess.run(collect, cwd=ROOT, capture_output=True, text=True).stdout
    chosen = {line.partition("[")[0] for line in listed.splitlines() if "::" in line}
    sources = [path.read_text() for path in ROOT.glob("suites/*/test_*.py")]
    whole = [text for text in sources if re.search('^pytestmark.*"exclusive"', text, re.M)]
    marks = [text.count("def test_" if text in whole else '"exclusive"') for text in sources]
    assert len(chosen) == sum(marks)
    [proved] = calls(tmp_path, "prove")
    theirs = {name for name, f in FAULTS.items() if shown_test(f).partition("[")[0] in chosen}
    assert theirs == set(proved) & set(FAULTS)


def test_a_failing_lane_fails_the_job_and_no_job_overwrites_another(one_card):
    assert one_card("faults", failing="lane-2") == 1
    assert one_card("faults") == 2
    assert one_card("test") == 2
