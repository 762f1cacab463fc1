"""The scripts' own logic. ci-run drives a stand-in for `vhil run`, and ci-gate the real gate."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from results.building import result, write_run
from vhil.selection.changed import read_changed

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
        if name.startswith(("VHIL_CI_", "GIT_", "GITHUB_", "BUILDKITE_", "CI_")):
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
    assert read_changed(changed).entries == ["engine.py", "notes.md"]
    assert read_changed(changed).diff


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
    assert "cpu: fixed in" in done.stdout


def test_the_history_keeps_its_nights_without_logs_and_all_that_is_not_its_own():
    nights = [Path(f"reports/history/night-{y}0101T000000.000000000") for y in range(2001, 2010)]
    mine = Path("reports/history/night-0-golden")
    for folder in (mine, *nights):
        write_run(folder, [result()])
    (nights[0] / "notes.txt").touch()
    (write_run(Path("reports/ci/job"), [result()]) / "engine.log").touch()

    script("ci-gate", "nightly", "cpu", VHIL_CI_NIGHTS="7")

    *kept, tonight = sorted(Path("reports/history").iterdir())
    assert kept == [mine, nights[0], *nights[3:]]
    assert sorted(path.name for path in tonight.glob("job/cpu/*")) == ["results.jsonl", "run.json"]


def test_the_nights_before_a_lasting_change_are_kept():
    install_vhil(REAL)
    for day, megabytes in enumerate([400, 400, 1600, 1600, 1600, 1600], start=1):
        got = {"held": {"value": megabytes, "kind": "memory", "unit": "MB"}}
        info = {"started": f"2026-01-0{day}T01:00:00Z", "fail_on_worse": ["held"]}
        write_run(Path("reports/ci/job"), [result(measurements=got)], **info)

        done = script("ci-gate", "nightly", "cpu", VHIL_CI_NIGHTS="2")

    assert done.returncode == 1
    assert "held went from 400 to 1,600 MB" in done.stdout
    assert script("ci-gate", "nightly", "cpu", VHIL_CI_NIGHTS="0").returncode == 2


def run_job(outcome, status=0, **env):
    """A ci-run whose vhil leaves one test with that outcome, or nothing."""
    shutil.rmtree("made", ignore_errors=True)
    if outcome:
        write_run(Path("made"), [result(outcome=outcome)])
    install_vhil(f'[[ ! -d made ]] || cp -rT made "${{@: -1}}"; exit {status}')
    assert script("ci-run", "premerge", "cpu", **env).returncode == status


def gate(*arguments, **env):
    install_vhil(REAL)
    done = script("ci-gate", "premerge", *arguments or ["cpu"], **env)
    summary = Path("reports/gate/summary.md")
    said = done.stdout + (summary.read_text() if summary.exists() else "")
    assert ("Passed" in said) == (done.returncode == 0), said
    return done


SERVICES = pytest.mark.parametrize(
    ("pipeline", "retry"),
    [
        ("GITHUB_RUN_ID", "GITHUB_RUN_ATTEMPT"),
        ("BUILDKITE_BUILD_ID", "BUILDKITE_RETRY_COUNT"),
        ("CI_PIPELINE_ID", "CI_JOB_ID"),
    ],
)


@SERVICES
def test_a_retry_in_another_workspace_does_not_erase_a_failure(pipeline, retry):
    for number, outcome, status in [("1", "failed", 1), ("2", "passed", 0)]:
        run_job(outcome, status, **{pipeline: "7", retry: number})
        shutil.copytree("reports/ci", "artifacts", dirs_exist_ok=True)
        shutil.rmtree("reports")
    shutil.copytree("artifacts", "reports/ci")

    assert gate(**{pipeline: "7"}).returncode == 1


@SERVICES
def test_another_pipelines_runs_count_for_nothing(pipeline, retry):
    run_job("passed", **{pipeline: "6"})
    run_job("failed", 1, **{pipeline: "7"})
    assert gate(**{pipeline: "8"}).returncode == 2

    run_job(None, 75, **{pipeline: "8", retry: "9"})
    run_job("passed", **{pipeline: "8", retry: "10"})
    done = gate(**{pipeline: "8"})

    assert done.returncode == 0
    assert done.stderr.count("is another pipeline's") == 2


def test_runs_of_no_known_pipeline_are_no_pass():
    run_job("passed")
    run_job("passed", GITHUB_RUN_ID="7")

    assert gate(GITHUB_RUN_ID="7").returncode == 1


def test_another_commits_runs_are_no_pass():
    git("init")
    git("commit", "--allow-empty", "-m", "old")
    run_job("passed")
    assert gate().returncode == 0
    git("commit", "--allow-empty", "-m", "new")

    assert gate().returncode == 1


@pytest.mark.parametrize(
    "jobs", [[("passed", 0), (None, 143)], [("passed", 0), (None, 2)], [(None, 1), ("passed", 0)]]
)
def test_an_attempt_without_results_is_not_covered_by_another(jobs):
    for job in jobs:
        run_job(*job)

    assert "left no results" in (done := gate()).stderr
    assert done.returncode == 1


@pytest.mark.parametrize(
    ("outcome", "said", "status"),
    [
        ("passed", "success\npassed", 0),
        ("passed", "passed\ncancelled", 1),
        ("infra", "failure", 75),
    ],
)
def test_the_services_word_on_its_jobs_counts(outcome, said, status):
    run_job(outcome)

    assert gate(VHIL_CI_OUTCOMES=said).returncode == status


def test_a_second_run_in_a_workspace_erases_nothing():
    mine = Path("reports/ci/premerge-cpu/changed.txt")
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")

    run_job("failed", 1)
    run_job("passed", VHIL_CI_BASE="HEAD")

    assert mine.read_text() == "mine"
    assert gate().returncode == 1


@pytest.mark.parametrize("target", ["cpu.toml", "./lab/cpu.toml", "/lab.d/cpu", "link.toml"])
def test_a_target_given_by_its_path_is_required_by_its_name(target):
    Path("link.toml").symlink_to("cpu.toml")
    run_job("passed")

    assert gate(target).returncode == 0


@pytest.mark.parametrize("name", ["VHIL_CI_BASE", "VHIL_CI_ATTEMPTS"])
def test_a_users_text_is_no_command_to_the_service(name):
    git("init")

    said = script("ci-run", "premerge", "cpu", **{name: "x\n::error::a\r--- b ##[c]\x1b[0K"}).stderr

    assert said.startswith("ci-run: ")
    assert said.removesuffix("\n").isprintable()
    assert "##[" not in said


def test_a_base_is_no_option_of_gits():
    git("init")
    Path("mine...HEAD").write_text("mine")

    script("ci-run", "premerge", "cpu", VHIL_CI_BASE="--output=mine")

    assert Path("mine...HEAD").read_text() == "mine"


def test_a_nightly_records_coverage_apart_and_a_pre_merge_run_selects_by_it():
    git("init")
    git("commit", "--allow-empty", "-m", "base")
    own = {"VHIL_CI_COVERAGE": "record", "CODES": "0 0 1 0"}

    script("ci-run", "premerge", "cpu", VHIL_CI_BASE="HEAD", **own)
    assert script("ci-run", "nightly", "cpu", **own).returncode == 0
    write_run(Path("record/cpu"), [result()])
    script("ci-run", "premerge", "cpu", VHIL_CI_BASE="HEAD", **own)

    before, nightly, recording, after = calls()
    assert "--coverage" not in before + nightly
    assert recording == "run --target cpu --coverage --report-dir record/cpu"
    assert "--coverage-from record/cpu" in after
