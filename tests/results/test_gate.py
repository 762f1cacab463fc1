import json

import pytest
from junitparser import JUnitXml

from results.building import problem, result, shard, write_run
from vhil.core.records import Package, Shard

A, B, C = (result(f"test_{name}") for name in "abc")
LATER = {"started": "2026-01-09T03:00:00Z"}


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def junit(gated, target="cpu"):
    return JUnitXml.fromfile(str(gated.out / target / "junit.xml"))


def test_two_targets_give_two_junit_files_and_one_page(tmp_path, gate):
    write_run(tmp_path / "run", [A, B])
    write_run(tmp_path / "run", [A], target="cpu-bf16")
    before = snapshot(tmp_path / "run")

    gated = gate("run", "run/cpu", "--require", "cpu")

    assert gated.code == 0
    assert (junit(gated).tests, junit(gated, "cpu-bf16").tests) == (2, 1)
    assert "cpu-bf16" in (gated.out / "index.html").read_text()
    assert snapshot(tmp_path / "run") == before


def test_a_missing_target_fails_in_every_output(tmp_path, gate):
    write_run(tmp_path / "run", [A])

    gated = gate("run", "--require", "cuda")

    assert gated.code == json.loads((gated.out / "verdict.json").read_text())["exit_code"] == 1
    pages = [(gated.out / name).read_text() for name in ("summary.md", "index.html")]
    assert all("cuda: this target is required" in text for text in (gated.text, *pages))
    assert (junit(gated, "cuda").errors, junit(gated).errors) == (1, 0)


def test_shards_merge(tmp_path, gate):
    for index, results in enumerate([[A, C], [B], []], start=1):
        write_run(tmp_path / f"job{index}", results, shard=shard(index, 3, [A, B, C]))

    assert junit(gated := gate("job1", "job2", "job3")).tests == 3
    assert gated.code == 0


@pytest.mark.parametrize(
    ("second", "info", "reason"),
    [
        ([A], {"shard": shard(1, 2, [A, B])}, "no result for shard 2/2"),
        ([A], {}, "hold 1 test, not the plan's 2"),
        ([C], {"shard": shard(2, 2, [A, C])}, "the runs planned different tests"),
        ([B], {"shard": shard(2, 3, [A, B])}, "no result for shard"),
        ([], {"unreported": [B]}, "no result for 1 planned test"),
        ([B], {"packages": {"vllm": Package(version="0.26")}}, "vllm 0.25.1 and 0.26"),
        ([B], {"packages": {"vllm": Package(version="0.25.1", commit="abc")}}, "different stacks"),
        ([B], {"packages": {}}, "vllm 0.25.1 and absent"),
        ([B], {"dtype": "bfloat16"}, "different stacks: dtype"),
    ],
)
def test_shards_that_do_not_add_up_are_refused(tmp_path, gate, second, info, reason):
    write_run(tmp_path / "one", [A], shard=shard(1, 2, [A, B]))
    write_run(tmp_path / "two", second, **{"shard": shard(2, 2, [A, B])} | info)

    gated = gate("one", "two")

    assert gated.code == 1
    assert reason in gated.text
    assert junit(gated).errors == 1


def test_a_shard_whose_machine_was_unfit_is_worth_a_retry(tmp_path, gate):
    write_run(tmp_path / "one", [A], shard=shard(1, 2, [A, B]), command=["1/2"])
    unfit = {"shard": Shard(), "problems": problem(75), "packages": {}}
    write_run(tmp_path / "two", [], **unfit)
    assert gate("one", "two").code == 75

    write_run(tmp_path / "again", [B], shard=shard(2, 2, [A, B]), **LATER)
    assert gate("one", "two", "again").code == 0


def test_junit_is_rebuilt_after_a_kill(tmp_path, gate):
    journal = write_run(tmp_path / "run", [A, B, C], finished=None) / "results.jsonl"
    journal.write_bytes(journal.read_bytes()[:-20])

    gated = gate("run")

    assert gated.code == 1
    assert "is cut off" in gated.text
    assert (junit(gated).tests, junit(gated).errors) == (3, 1)


@pytest.mark.parametrize(
    ("first", "info", "second", "code"),
    [
        ("infra", {}, "passed", 0),
        ("passed", {}, "infra", 0),
        ("passed", {"finished": None}, "passed", 0),
        ("passed", {}, "failed", 1),
        ("failed", {}, "passed", 1),
        ("failed", {}, "infra", 1),
        ("failed", {}, "skipped", 1),
        ("failed", {}, "known", 1),
        ("failed", {"problems": problem(75)}, "passed", 1),
        ("passed", {"problems": problem(1)}, "passed", 1),
    ],
)
def test_a_retried_job_clears_a_machines_fault_but_no_failure(
    tmp_path, gate, first, info, second, code
):
    write_run(tmp_path / "z", [result(outcome=first), B], **info)
    write_run(tmp_path / "a", [result(outcome=second), B], **LATER)

    gated = gate("a", "z")

    assert gated.code == code
    assert [case.name for suite in junit(gated) for case in suite].count("test_a") == 1


@pytest.mark.parametrize(("suite", "code"), [("weight_sync", 0), ("device", 75)])
def test_a_run_with_no_plan_is_replaced_only_by_the_same_command(tmp_path, gate, suite, code):
    write_run(tmp_path / "a", [], problems=problem(75), command=[suite, "--report-dir", "a"])
    write_run(tmp_path / "b", [A], command=["weight_sync", "--report-dir=b"], **LATER)

    assert gate("a", "b").code == code


def test_a_smaller_run_does_not_replace_a_killed_one(tmp_path, gate):
    write_run(tmp_path / "killed", [A], unreported=[B], finished=None)
    write_run(tmp_path / "smaller", [A], **LATER)

    assert gate("killed", "smaller").code == 1


def test_flaky_tests_can_be_allowed(tmp_path, gate):
    write_run(tmp_path / "run", [result(outcome="flaky")])

    assert (gate("run").code, gate("run", "--allow-flaky").code) == (1, 0)


def test_part_of_a_tier_is_said_to_be_so_and_is_not_enough_for_require(tmp_path, gate):
    tier = {"profile_suites": ["device", "weight_sync"]}
    write_run(tmp_path / "part", [A], required_suites=["weight_sync"], **tier)
    write_run(tmp_path / "rest", [result(suite="device")], required_suites=["device"], **tier)
    write_run(tmp_path / "filtered", [A, result(suite="device")], **tier)
    called_for = {"needed_suites": ["weight_sync"], "required_suites": ["weight_sync"]}
    write_run(tmp_path / "changed", [A], **called_for, **tier)
    write_run(
        tmp_path / "narrowed", [result(suite="device")], needed_suites=["weight_sync"], **tier
    )

    assert "not the whole tier: the profile requires all of device" in gate("part").text
    assert gate("part").code == 0
    assert gate("part", "--require", "cpu").code == 1
    assert gate("filtered", "--require", "cpu").code == 1
    assert gate("part", "rest", "--require", "cpu").code == 0
    assert gate("changed", "--require", "cpu").code == 0
    assert gate("narrowed", "--require", "cpu").code == 1


def test_logs_of_failures_travel_with_the_report(tmp_path, gate):
    (tmp_path / "private").write_text("not a log")
    for name in "ab":
        logs = ["../../private", str(tmp_path / "private"), "link", "logs/lost", "logs/out.log"]
        folder = write_run(tmp_path / name, [result(f"test_{name}", "failed", logs=logs)])
        (folder / "link").symlink_to(tmp_path / "private")
        (folder / "logs").mkdir()
        (folder / "logs" / "out.log").write_text(f"log of {name}")

    out = gate("a", "b").out

    copies = sorted(path for path in (out / "cpu" / "logs").rglob("*") if path.is_file())
    assert [copy.read_text() for copy in copies] == ["log of a", "log of b"]
    page = (out / "index.html").read_text()
    assert all(f'href="./{copy.relative_to(out)}"' in page for copy in copies)


def test_an_earlier_gates_files_do_not_linger(tmp_path, gate):
    write_run(tmp_path / "old", [A], target="cuda")
    write_run(tmp_path / "new", [A])
    out = gate("old").out
    (out / "mine.txt").touch()

    gate("new")

    assert not (out / "cuda").exists()
    assert (out / "mine.txt").exists()


def test_a_targets_name_is_not_a_path(tmp_path, gate):
    write_run(tmp_path / "run", [A])

    out = gate("run", "--require", "../../x", "--require", "..").out

    assert len(list(out.glob("*/junit.xml"))) == len(list(tmp_path.rglob("junit.xml"))) == 3


@pytest.mark.parametrize("out", ["run", "run/gate", "run/cpu", "run/cpu/logs", "other", "link"])
def test_the_gate_never_writes_in_a_run_folder(tmp_path, gate, out):
    write_run(tmp_path / "run", [A])
    write_run(tmp_path / "other", [A])
    (tmp_path / "link").symlink_to("run")
    before = snapshot(tmp_path)

    gated = gate("run", "--out", out)

    assert gated.code == 2
    assert "Choose another --out" in gated.error
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("name", ["absent", "empty", "foreign", "foreign/junit.xml"])
@pytest.mark.parametrize("as_baseline", [False, True])
def test_what_is_not_a_run_folder_is_named(tmp_path, gate, name, as_baseline):
    write_run(tmp_path / "run", [A])
    (tmp_path / "empty").mkdir()
    (tmp_path / "foreign").mkdir()
    (tmp_path / "foreign" / "junit.xml").write_text("<testsuites/>")

    gated = gate("run", *["--baseline"] * as_baseline, name)

    assert gated.code == 2
    assert name in gated.error
    assert "run folder" in gated.error


def test_the_default_out_may_sit_beside_the_targets(tmp_path, gate):
    write_run(tmp_path / "reports", [A])
    (tmp_path / "results.jsonl").write_text("another program's")

    assert [gate("reports").code, gate("reports").code] == [0, 0]


def test_an_out_that_is_a_file_is_a_clear_error(tmp_path, gate):
    write_run(tmp_path / "run", [A])
    (tmp_path / "file").touch()

    assert "cannot write" in gate("run", "--out", "file").error


def test_runs_inside_a_gate_s_folder_are_judged(tmp_path, gate):
    write_run(tmp_path / "jobs" / "one" / "deep" / "run", [result(outcome="failed")])
    write_run(tmp_path / "jobs" / "two", [A], target="cuda")

    assert gate("jobs", "--out", "jobs/one").code == 1
    assert gate("jobs").code == 1


def test_an_older_pass_does_not_replace_a_run_that_cannot_be_collected(tmp_path, gate):
    write_run(tmp_path / "old", [A])
    write_run(tmp_path / "new", [], problems=problem(2), started="2026-01-10T01:00:00Z")

    assert gate("old", "new").code == 2
