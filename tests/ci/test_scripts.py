"""The scripts' own logic. ci-run drives a stand-in for `vhil run`, and ci-gate the real gate."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from results.building import result, write_run

SCRIPTS = Path(__file__).parents[2] / "scripts"
RECORDER = """
printf '%s\\n' "$*" >>calls
codes=($CODES)
exit "${codes[$(wc -l <calls) - 1]}"
"""
REAL = f'exec "{sys.executable}" -m vhil "$@"'


@pytest.fixture(autouse=True)
def _job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("CODES", "0")
    for name in list(os.environ):
        if name.startswith(("VHIL_CI_", "GIT_", "GITHUB_")):
            monkeypatch.delenv(name)
    install_vhil(RECORDER)


def install_vhil(body):
    Path("bin/vhil").write_text(f"#!/usr/bin/env bash\n{body}\n")
    Path("bin/vhil").chmod(0o755)


def script(name, *arguments, **env):
    command = [SCRIPTS / name, *arguments]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


def calls():
    return Path("calls").read_text().splitlines()


def git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    subprocess.run(["git", *identity, *arguments], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("codes", "attempts", "status"),
    [("0", 1, 0), ("1", 1, 1), ("2", 1, 2), ("75 0", 2, 0), ("75 1", 2, 1), ("75 75 0", 2, 75)],
)
def test_only_the_machines_fault_is_retried(codes, attempts, status):
    assert script("ci-run", "premerge", "cpu", "-n", "2", CODES=codes).returncode == status
    assert calls() == [
        f"run --tier premerge --target cpu --report-dir reports/ci/premerge-cpu/attempt-{n} -n 2"
        for n in range(1, attempts + 1)
    ]


def test_a_shard_has_its_own_folder_and_the_historys_durations():
    script("ci-run", "nightly", "cpu", VHIL_CI_SHARD="1/2")
    write_run(Path("reports/history/night-1"), [result()])
    script("ci-run", "nightly", "cpu", VHIL_CI_SHARD="2/2")

    assert "--shard 1/2 --report-dir reports/ci/nightly-cpu-1_2/" in calls()[0]
    assert "--shard 2/2 --durations-from reports/history " in calls()[1]


def test_the_changed_paths_include_where_a_file_moved_from():
    git("init")
    Path("engine.py").write_text("code")
    git("add", "engine.py")
    git("commit", "-m", "base")
    git("mv", "engine.py", "notes.md")
    git("commit", "-m", "move")

    script("ci-run", "premerge", "cpu", VHIL_CI_BASE="HEAD~1")

    changed = Path("reports/ci/premerge-cpu/changed.txt")
    assert f"--changed {changed}" in calls()[0]
    assert changed.read_text().split() == ["engine.py", "notes.md"]


def test_an_unknown_base_runs_everything():
    git("init")

    assert "every suite runs" in script("ci-run", "premerge", "cpu", VHIL_CI_BASE="nil").stderr
    assert "--changed" not in calls()[0]


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGINT])
def test_a_cancelled_job_waits_for_vhils_report(sent):
    install_vhil("""
trap 'sleep 0.2; touch report; exit 143' TERM
echo "ignored: $(trap -p INT)"
for _ in {1..300}; do sleep 0.1; done
""")
    with subprocess.Popen(
        [SCRIPTS / "ci-run", "premerge", "cpu"],
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as job:
        assert job.stdout.readline() == b"ignored: \n"
        job.send_signal(sent)
        assert job.wait() == 143
    assert Path("report").exists()


@pytest.mark.parametrize("name", ["ci-run", "ci-gate"])
@pytest.mark.parametrize("arguments", [[], ["nightly"], ["weekly", "cpu"], ["nightly", ""]])
def test_a_tier_and_a_target_must_be_named(name, arguments):
    done = script(name, *arguments)

    assert done.returncode == 2
    assert done.stderr.startswith(f"Usage: {name}")


def test_the_gate_requires_its_targets_and_a_premerge_is_no_baseline():
    install_vhil(REAL)
    write_run(Path("reports/ci/job/attempt-1"), [result()])

    done = script("ci-gate", "premerge", "cpu", "cuda", "--allow-flaky")

    assert done.returncode == 1
    assert "cuda: this target is required" in done.stdout
    assert not Path("reports/history").exists()


def test_a_nightly_is_the_next_ones_baseline():
    install_vhil(REAL)
    write_run(Path("reports/ci/job/attempt-1"), [result(outcome="failed")])
    assert script("ci-gate", "nightly", "cpu").returncode == 1
    shutil.rmtree("reports/ci")
    write_run(Path("reports/ci/job/attempt-1"), [result()])

    done = script("ci-gate", "nightly", "cpu")

    assert done.returncode == 0
    assert "1 test fixed" in done.stdout


def test_the_history_keeps_seven_nights_without_logs():
    for name in ["mine", *(f"night-{year}" for year in range(2001, 2009))]:
        Path("reports/history", name).mkdir(parents=True)
    (write_run(Path("reports/ci/job"), [result()]) / "engine.log").touch()

    script("ci-gate", "nightly", "cpu")

    *kept, tonight = sorted(Path("reports/history").iterdir())
    assert [path.name for path in kept] == ["mine", *(f"night-{y}" for y in range(2003, 2009))]
    assert sorted(path.name for path in tonight.glob("job/cpu/*")) == ["results.jsonl", "run.json"]
