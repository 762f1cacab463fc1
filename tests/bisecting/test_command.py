"""`vhil bisect` as a user runs it, on a stand-in device and a stand-in verl."""

import json
import signal
import subprocess

import pytest

from rig.checkouts import Checkout
from rig.runs import VHIL, until
from vhil.bisect.journal import Trial, open_journal
from vhil.cli.main import main
from vhil.core.errors import UsageError

SUITE = """
import time

def test_other():
    pass

def test_sync():
    from verl import loader, sync
    with flag("begun").open("a") as begun:
        print(file=begun)
    if flag("hang").exists() and len(flag("begun").read_text()) == int(flag("hang").read_text()):
        flag("hanging").touch()
        time.sleep(600)
    assert sync.sound, "weights differ, HF_TOKEN=hunter2hunter2"
"""
KNOWN = """
[[known]]
test = "*test_sync"
link = "https://example.org/1"
package = "verl"
versions = ">=1"
cause = "weights differ"
"""


@pytest.fixture
def checkout(rig):
    made = Checkout(rig.root / "verl")
    versioned = {"__init__": "__version__ = '1.0'"}
    made.commit(sync="sound = 1", loader="", **versioned)
    made.commit(loader="def broken(", **versioned)
    made.commit("Pack faster", sync="sound = 0", loader="", **versioned)
    rig.suite(SUITE)
    return made


def start(rig, checkout):
    """From inside the checkout, whose uncommitted state must play no part."""
    mine, profile = rig.root / "mine", rig.root / "standin.toml"
    command = [*VHIL, "bisect", mine, "--good", "HEAD~2", "--target", profile]
    return rig.start("env", "-C", checkout.path, *command)


def test_it_names_the_commit_through_a_kill_and_an_interrupt(rig, checkout):
    rig.profile(KNOWN)
    (checkout.path / "verl" / "sync.py").write_text("raise SystemExit")
    rig.environment["PYTHONPATH"] += f":{checkout.path}"
    before = checkout.state()

    for begun, number, code in [(2, signal.SIGKILL, -9), (4, signal.SIGINT, 130)]:
        rig.flag("hang").write_text(str(begun))
        run = start(rig, checkout)
        until(lambda: rig.flag("hanging").exists() or run.process.poll())  # noqa: B023
        run.process.send_signal(number)
        assert "Traceback" not in run.ended(code).text
        until(lambda: not rig.processes())
        rig.flag("hanging").unlink()
    text = start(rig, checkout).ended(0).text

    assert f"## verl {checkout.commits[2][:10]} broke `test_sync`" in text
    assert "Pack faster" in text
    assert "skipped: `failed otherwise: SyntaxError" in text
    assert "resuming after 3 runs" in text
    assert "5 test runs." in text
    assert len(rig.flag("begun").read_text()) == 4 + 2
    [folder] = (rig.root / "cache" / "bisect").iterdir()
    assert (folder / "summary.md").read_text() in text
    assert "hunter2" not in text + (folder / "bisect.json").read_text()
    assert checkout.state() == before


def test_another_copy_that_is_imported_instead_stops_it(rig, checkout):
    other = Checkout(rig.root / "other")
    other.commit(sync="sound = 0", loader="")
    rig.profile(f"[environment]\nPYTHONPATH = {json.dumps(str(other.path))}")

    assert f"and found {other.commits[0]}" in start(rig, checkout).ended(2).text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("device", "give --good, --bad or both"),
        ("--good HEAD~", "name the test"),
        ("devcie --good HEAD~", "Did you mean 'device'?"),
        ("device --good v9", "has no commit 'v9'"),
        ("device --good=--all", "has no commit '--all'"),
        ("device --good main", "both ends are"),
        ("device --good HEAD~ --repo ..", "is not a git checkout"),
        ("device --good HEAD~ --repo ../plain", "is not a checkout of verl"),
        ("device --good 1 --package verl --build make", "Choose one"),
        ("device --good latest --package verl", "'latest' is not a version"),
        ("device --good 1 --package no-such-thing", "is not installed here"),
        ("device --good HEAD~ --report-dir ../mine", "not a bisection's"),
        ("--good ../mine --bad ../plain", "is not a run folder"),
    ],
)
def test_bad_input_names_its_fix(rig, checkout, monkeypatch, capsys, arguments, message):
    subprocess.run(["git", "init", "--quiet", rig.root / "plain"], check=True)
    monkeypatch.chdir(checkout.path)

    assert main(["bisect", *arguments.split(), "--target", "cpu"]) == 2
    assert message in capsys.readouterr().err


def test_a_folder_serves_one_question_and_one_process(tmp_path):
    folder = tmp_path / "journal"
    with open_journal(folder, {"range": "a", "driver": "570"}) as journal:
        journal.add(Trial(point="a", purpose="end"))
        with pytest.raises(UsageError, match="is at work"), open_journal(folder, {}):
            pass

    changed = {"range": "a", "driver": "580"}
    with pytest.raises(UsageError, match="differs in its driver"), open_journal(folder, changed):
        pass
    (folder / "bisect.json").write_text("{")
    with pytest.raises(UsageError, match="corrupt"), open_journal(folder, changed):
        pass
