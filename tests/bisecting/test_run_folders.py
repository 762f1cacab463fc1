"""What is read from run folders: a point's verdict, the report, and a proposed range."""

import argparse
import re
import shlex

import pytest
from markdown_it import MarkdownIt

from results.building import HOSTILE, problem, result, write_hostile_run, write_run
from rig.checkouts import Checkout
from vhil import releases
from vhil.bisect.attempts import Attempts, read_verdict
from vhil.bisect.history import Span
from vhil.bisect.journal import Journal, Trial
from vhil.bisect.releases import Releases
from vhil.bisect.report import markdown
from vhil.bisect.search import Conclusion
from vhil.cli import bisect
from vhil.cli.main import main
from vhil.core.records import Cause, Package, Result
from vhil.profiles.choose import resolve_target
from vhil.results.folder import read_target

TEST = "suites/device/test_kernels.py::test_it[a b]"


def ended(outcome, kind="assertion", name=""):
    cause = None if outcome == "passed" else Cause(kind=kind, line=f"it {outcome}")
    rerun = shlex.join(["vhil", "run", TEST + name, "--target", "cpu", "--seed", "4"])
    return Result(nodeid=TEST + name, suite="device", outcome=outcome, cause=cause, rerun=rerun)


@pytest.fixture
def two_releases(monkeypatch):
    monkeypatch.setattr(releases, "between", lambda *ends: ["1", "2"])
    return Releases("verl", "1", "2")


@pytest.mark.parametrize(
    ("results", "problems", "verdict"),
    [
        ([ended("passed"), ended("skipped", name="2")], [], "passed"),
        ([ended("known")], [], "it known"),
        ([ended("known"), ended("failed", name="2")], [], "it failed"),
        ([ended("failed", "cannot-attach")], [], "lasting"),
        ([ended("skipped")], [], "lasting"),
        ([ended("passed"), ended("infra", name="2")], [], "machine"),
        ([], problem(75), "machine"),
        ([], problem(2), "lasting"),
        ([ended("not-run")], problem(1), "transient"),
    ],
)
def test_a_runs_verdict(tmp_path, results, problems, verdict):
    trial = Trial(point="p", purpose="search")

    read_verdict(trial, read_target(write_run(tmp_path, results, problems=problems)))

    obstacle = "machine" if trial.machine else "transient" if trial.transient else "lasting"
    said = ["passed"] * trial.passed + [obstacle] * bool(trial.obstacle)
    assert said + ([trial.cause.line] if trial.cause else []) == [verdict]


def test_a_release_that_cannot_be_installed_is_no_verdict(tmp_path, monkeypatch, two_releases):
    def refuse(package, version):
        raise releases.CannotInstall("cannot reach https://me:hunter2@index.example/simple")

    monkeypatch.setattr(releases, "environment", refuse)

    trial = Attempts(two_releases, Journal(tmp_path, {}), TEST, "cpu", [])("2", "search", None)

    assert trial.obstacle == "cannot reach https://[redacted]@index.example/simple"
    assert (trial.passed, trial.cause, trial.ran, trial.transient) == (False, None, False, True)


def test_the_report_keeps_text_as_text_and_secrets_out(tmp_path, monkeypatch, two_releases):
    monkeypatch.setenv("VLLM_API_KEY", "hunter2")
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "avx2")
    text = f"{HOSTILE}\n````\npassword=swordfish /home/ann/env/site-packages/verl/x.py"
    two_releases.describe = lambda point: text
    write_hostile_run(tmp_path / "runs" / "1")
    cause = Cause(kind=text, line=text, detail=text)
    failure = Trial(point="2", purpose="end", cause=cause, test=f"t.py::{text}", folder="1")
    journal = Journal(tmp_path, {})
    journal.trials = [failure, Trial(point="1", purpose="search", obstacle=text)]
    conclusion = Conclusion("2", False, Span(("2",), ("1",)), failure, [], [], None)

    report = markdown(conclusion, two_releases, journal, resolve_target("cpu"), [])

    page = MarkdownIt().enable("table").render(report)
    own_tags = {"h2", "h3", "p", "pre", "code", "details", "summary"}
    assert set(re.findall(r"<(\w+)", page)) == own_tags | {
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
    }
    assert not re.search("@someone|http://", re.sub("(?s)<code.*?</code>", "", page))
    assert not re.search("hunter2|swordfish|/home/ann|\x1b", report)
    assert "env ATEN_CPU_CAPABILITY=avx2 " in report


def test_the_report_quotes_the_traceback_behind_the_cause(tmp_path, two_releases):
    raised = ["Traceback (most recent call last):", '  File "moe.py", line 53', "KeyError: 'silu'"]
    failed = result("test_a", "failed", line=raised[-1], logs=["engine.log"])
    log = write_run(tmp_path / "runs" / "1", [failed]) / "engine.log"
    log.write_text("".join(f"(EngineCore pid=7) {line}\n" for line in [*raised, "Shutting down"]))
    failure = Trial(point="2", purpose="end", cause=failed.cause, test=failed.nodeid, folder="1")
    conclusion = Conclusion("2", False, Span(("2",), ("1",)), failure, [], [], None)

    report = markdown(conclusion, two_releases, Journal(tmp_path, {}), resolve_target("cpu"), [])

    assert "\n".join(["```text", *raised, "```"]) in report


@pytest.fixture
def propose(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(good, bad, *arguments, outcomes=("passed", "failed")):
        for name, fields, outcome in zip(("good", "bad"), (good, bad), outcomes, strict=True):
            results = [ended(outcome), result(f"test_only_in_{name}", "failed")]
            write_run(tmp_path / name, results, **fields)
        code = main(["bisect", "--good", "good", "--bad", "bad", *map(str, arguments)])
        return code, "".join(capsys.readouterr())

    return run


def stack(**versions):
    packages = {n: v if isinstance(v, Package) else Package(version=v) for n, v in versions.items()}
    return {"packages": packages}


def commands_in(text):
    parser = argparse.ArgumentParser()
    bisect.add_arguments(parser)
    lines = re.findall(r"^  vhil bisect (.*)", text, re.MULTILINE)
    return [parser.parse_args(shlex.split(line)) for line in lines]


def test_releases_are_proposed_with_the_engine_first(propose):
    old = stack(torch="2.9.0", vllm="0.23.0+cpu", verl="0.9.1", vhil="1")
    new = stack(torch="2.11.0", vllm="0.25.1+cpu", verl="0.9.1", vhil="2")

    code, text = propose(old | {"driver": {"driver": "570"}}, new | {"driver": {"driver": "580"}})

    ranges = [(each.package, each.good, each.bad) for each in commands_in(text)]
    assert (code, ranges) == (0, [("vllm", "0.23.0", "0.25.1"), ("torch", "2.9.0", "2.11.0")])
    assert {(each.test, each.seed) for each in commands_in(text)} == {(TEST, 4)}
    assert "The driver changed too" in text


def test_commits_are_proposed_in_the_checkout_that_has_them(propose, tmp_path):
    checkout = Checkout(tmp_path / "verl")
    good, bad = checkout.commit(), checkout.commit()
    old, new = stack(verl=Package(version="1", commit=good)), stack(verl=f"1.1.dev1+g{bad[:9]}")

    [found] = commands_in(propose(old, new, "--repo", checkout.path)[1])
    [elsewhere] = commands_in(propose(old, new)[1])

    assert (found.repo, found.good, found.bad) == (str(checkout.path), good[:12], bad[:9])
    assert elsewhere.repo == "PATH/TO/verl"


@pytest.mark.parametrize(
    ("good", "bad", "finding"),
    [
        ({"driver": {"toolkit": "8.2"}}, {"driver": {"toolkit": "8.3"}}, "was the toolkit"),
        (stack(torch="2.9.0+cu128"), stack(torch="2.9.0+cu130"), "None of that is a range"),
        ({}, {}, "record the same stack"),
    ],
)
def test_with_no_range_it_says_what_changed(propose, good, bad, finding):
    code, text = propose(good, bad)

    assert (code, commands_in(text)) == (1, [])
    assert finding in text


def test_folders_that_show_no_regression_are_refused(propose):
    assert "swapped" in propose({}, {}, outcomes=("failed", "passed"))[1]
    assert "matches serving" in propose({}, {}, "serving")[1]
    assert propose({}, {}, "--target", "cuda")[0] == 2
