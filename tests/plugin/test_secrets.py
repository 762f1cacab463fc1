"""Wherever a secret was set, only the raw logs hold it."""

import pytest

from rig.runs import VHIL

SUITE = """
import logging, warnings
from unittest import mock

@pytest.mark.parametrize("name", ["INHERITED_TOKEN", "PROFILE_API_KEY", "INDEX_URL"])
def test_in_a_child(on_device, name):
    value = on_device("variable", name)
    on_device("say", f"sent {value}")
    on_device("fail", f"401 for {value}")

def test_set_by_the_test(monkeypatch, record):
    monkeypatch.setenv("LATER_TOKEN", value := "hush" + "-later")
    record.evidence(sent=[value], password="hush" + "-named")
    print(value)
    logging.error(value)
    assert value == "another"

def test_set_for_a_while():
    with mock.patch.dict(os.environ, BRIEF_TOKEN="hush" + "-brief"):
        warnings.warn(os.environ["BRIEF_TOKEN"] + "\\n::error::x")
        raise RuntimeError(os.environ["BRIEF_TOKEN"])

@pytest.mark.parametrize("text", ["##[error]x"])
def test_command_in_an_id(text): assert False

def test_skipped():
    pytest.skip("refused " + os.environ["INHERITED_TOKEN"])

@pytest.mark.parametrize("token", [os.environ["INHERITED_TOKEN"]])
def test_in_an_id(token): pass

def test_cut(): raise RuntimeError("x" * 978 + os.environ["INHERITED_TOKEN"])

def test_commands(): assert False, "a ##[error]b\\n::stop-commands::c\\n--- d\\x1b[2J"
"""


@pytest.mark.parametrize(("start", "options"), [("run", ["-n", "1"]), ("pytest", ["-rA"])])
def test_no_output_or_report_holds_one(rig, start, options):
    rig.environment |= {
        "INHERITED_TOKEN": "hush-inherited",
        "INDEX_URL": "https://ci:hush-password@pypi.example.invalid/simple",
    }
    rig.profile('environment = {PROFILE_API_KEY = "hush-profile"}')
    rig.suite(SUITE)

    run = getattr(rig, start)("mine", *options).ended(1)
    gate = rig.start(*VHIL, "gate", run.folder, "--out", "{out}").ended(1)
    triage = rig.start(*VHIL, "triage", "--json", run.folder / "standin" / "logs").ended(0)

    stored = [file for each in (run, gate) for file in each.folder.rglob("*.*")]
    shown = [run.output, gate.output, *(file for file in stored if "logs" not in file.parts)]
    assert [file.name for file in shown if "hush-" in file.read_text()] == []
    assert "401 for" in triage.text
    assert "hush-inherited" not in triage.text
    assert "401 for [redacted]" in run.text
    for text in (run.text, gate.text):
        assert "##[" not in text
        assert "\x1b[2J" not in text
        assert not [line for line in text.splitlines() if line.lstrip().startswith(("::", "--- d"))]
