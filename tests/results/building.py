"""Writes run folders as `vhil run` does."""

import json

from vhil.core.records import (
    Cause,
    Package,
    PlannedTest,
    Problem,
    Result,
    RunInfo,
    Shard,
    plan_hash,
)
from vhil.results import reports
from vhil.results.folder import INFO, encode, write_file
from vhil.results.search import read_runs
from vhil.results.verdict import judge

HOSTILE = (
    "<img src=x onerror=alert(1)></pre><script>alert(2)</script>]]>&amp;\"' `a` ``` | **b** "
    "[c](http://localhost/) @someone $(touch pwned) {{ 7*7 }} [[ATTACHMENT|/etc/hostname]] "
    "\x1b[31m\x1b[2J\x1b]0;title\x07\x00\x08\x9b\u202e\uffff\r\n::error::x\n# heading"
)


def nodeid(name, suite="weight_sync"):
    return f"suites/{suite}/test_{suite}.py::{name}"


def result(name="test_a", outcome="passed", suite="weight_sync", line=None, kind=None, **fields):
    if outcome != "passed":
        fields.setdefault("cause", Cause(kind=kind or "assertion", line=line or f"it {outcome}"))
    return Result(nodeid=nodeid(name, suite), suite=suite, outcome=outcome, **fields)


def problem(exit_code, message="something is wrong"):
    return [Problem(message=message, exit_code=exit_code)]


def shard(index, count, whole):
    nodeids = [test.nodeid for test in whole]
    return Shard(index=index, count=count, plan_hash=plan_hash(nodeids), plan_size=len(nodeids))


def write_info(folder, info):
    write_file(folder / INFO, encode(info, indent=1))


def write_reports(run_dir, allow_flaky=False):
    runs = read_runs(run_dir)
    verdict = judge(runs, allow_flaky=allow_flaky)
    reports.write_reports(verdict, run_dir, {run.info.target: run.folder for run in runs})
    reports.add_to_step_summary(verdict)


def write_run(run_dir, results, target="cpu", unreported=(), **fields):
    """Returns the target's folder. The `unreported` are planned, but get no line."""
    tests = [*results, *unreported]
    suites = {test.nodeid: test.suite for test in tests}
    defaults = {
        "started": "2026-01-09T01:00:00Z",
        "finished": "2026-01-09T02:00:00Z",
        "planned": [PlannedTest(nodeid=test, suite=suite) for test, suite in suites.items()],
        "shard": shard(1, 1, tests),
        "packages": {"vllm": Package(version="0.25.1")},
    }
    whole = fields.get("required_suites", [])
    defaults["suite_tests"] = {s: [t for t in suites if suites[t] == s] for s in whole}
    defaults["profile_suites"] = whole
    defaults["needed_suites"] = fields.get("profile_suites", whole)
    folder = run_dir / target
    write_info(folder, RunInfo(target=target, **defaults | fields))
    lines = (json.dumps(each.model_dump(mode="json")) + "\n" for each in results)
    (folder / "results.jsonl").write_text("".join(lines))
    return folder


def write_hostile_run(run_dir):
    """Every field that a log or a test can fill holds markup, controls and shell syntax."""
    cause = Cause(**dict.fromkeys(["kind", "line", "operator", "advice", "detail"], HOSTILE))
    common = {
        "cause": cause,
        "suite": HOSTILE,
        "evidence": {HOSTILE: HOSTILE},
        "measurements": {HOSTILE: {"value": 1.0, "unit": HOSTILE}},
        "curve": {"label": HOSTILE, "errors": [1.0], "limits": [0.5]},
        "rerun": HOSTILE,
        "known_issue": f"javascript:alert(3) {HOSTILE}",
        "logs": ['logs/<b>"#?%.log'],
    }
    outcomes = ["failed", "flaky", "infra", "known", "skipped", "passed"]
    folder = write_run(
        run_dir,
        [result(f"test_{outcome}[{HOSTILE}]", outcome, **common) for outcome in outcomes],
        problems=problem(2, HOSTILE),
        warnings=[HOSTILE],
        selection_reasons=[HOSTILE],
        command=[HOSTILE],
        host=HOSTILE,
        packages={HOSTILE: Package(version=HOSTILE)},
    )
    (folder / "logs").mkdir()
    (folder / common["logs"][0]).write_bytes(HOSTILE.encode() + b"\xff\xfe")
    return folder
