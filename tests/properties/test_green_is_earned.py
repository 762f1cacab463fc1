"""Generated projects, run and gated, against a model that knows only what the tests really did.

VHIL_TEST_CASES=1000 pytest tests/properties  # The long form.
"""

import json
import os
import random
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, event, example, given, seed, settings
from hypothesis import strategies as st

from rig.runs import Rig
from vhil.core.locations import PACKAGE, TARGETS

HERE = Path(__file__).parent
PROFILE = """
device = "standin"
dtype = "float32"
requires = {suites = ["needed"]}
measurement_limits = {error = 5}
known = [{test = "*", link = "x", package = "torch", versions = ">=0", cause = "^as listed"}]
"""
MODULE = """
import pytest
from acting import act, note

@pytest.fixture
def phases(request, test, record):
    note(test["name"], "begin")
    act(test["name"], test["setup"], request)
    yield
    act(test["name"], test["teardown"], request)

@pytest.fixture(scope="session", autouse=True)
def audit():
    yield
    if {session_fails}:
        note("", "session")
        assert False, "the session's audit failed"

@pytest.mark.parametrize("test", {tests}, ids=lambda test: test["name"])
def test_it(test, phases, request):
    note(test["name"], "body")
    for action in test["call"]:
        act(test["name"], action, request)
"""
HARMLESS = ["-n 1", "-n 2", "--shuffle 1", "--reruns 1", "--reruns 2", "-- -v", "-- -p acting"]
NARROWING = [
    *("-- -x", "-- -k n0", "-- -xk n1", "-- -m nightly", "-- --setup-only", "-- --setup-plan"),
    "-- --deselect suites/needed/test_needed.py::test_it[n0]",
    *(f"-- -p acting --narrow={how}" for how in ("drop", "replace", "bypass", "forgive", "object")),
]
BESIDE = ["notes.txt", "logs/mine.log", "other/summary.md"]
IN_THE_WAY = ["summary.md", "index.html", "verdict.json", "t/junit.xml", "t/logs/mine.log"]


# What one test does in set-up, in its body and in teardown. "x1" means on the first attempt only.
EXCUSED = [
    *("pass/known/pass", "known//pass", "pass/known/known", "pass/subtest known/pass"),
    *("skip//pass", "pass/skip/pass", "infra x1//pass", "pass/infra x1/pass"),
]
HIDDEN = [
    *("pass/known/fail", "pass/subtest known,fail/pass", "pass/subtest fail,known/pass"),
    *("pass/skip/fail", "pass/subtest fail x1,infra x1/pass", "pass/limit x1,fail x1/pass"),
    *("pass/limit,known/pass", "pass/fail x1,skip/pass", "pass/fail x1,known/pass"),
]
SETUP = ["fail", "fail x1", "known", "skip", "mute", "infra x1"]
CALL = ["fail", "fail x1", "known", "skip", "xfail", "crash", "limit", "limit x1"]
CALL += ["infra x1", "infra x2", "subtest fail x1", "subtest known"]
TEARDOWN = ["fail", "fail x1", "known"]


def make_case(number):
    """Few things go wrong in one case, since a plain failure would cover for a hidden one.

    Drawn from one number, as Hypothesis's own variations of a structure lie too close together.
    """
    draw = random.Random(number)

    def rarely(usual, others, chance):
        return draw.choice(others) if draw.random() < chance else usual

    def made(name, script):
        setup, call, teardown = script.split("/")
        call = call.split(",") if call else []
        return {"name": name, "setup": setup, "call": call, "teardown": teardown}

    def tests(prefix, least):
        names = [f"{prefix}{n}" for n in range(draw.randint(least, 3))]
        return [made(name, rarely("pass//pass", EXCUSED, 0.15)) for name in names]

    needed, spare = tests("n", 1), tests("s", 0)
    call = ",".join(draw.sample(CALL, draw.randint(0, 2)))
    anything = f"{rarely('pass', SETUP, 0.25)}/{call}/{rarely('pass', TEARDOWN, 0.25)}"
    trouble = draw.choices(["hidden", "anything", "narrowing", "session", ""], [6, 5, 6, 1, 2])[0]
    if trouble in ("hidden", "anything"):
        test = draw.choice(needed + spare)
        test.update(made(test["name"], draw.choice(HIDDEN) if trouble == "hidden" else anything))
    return {
        "needed": needed,
        "spare": spare,
        "session_fails": trouble == "session",
        "options": rarely([], [[option] for option in HARMLESS], 0.5),
        "narrowing": rarely("", NARROWING, 1 if trouble == "narrowing" else 0.1),
        "allow_flaky": draw.random() < 0.5,
        "shards": rarely([""], [["1/2", "2/2"], ["1/2", "2/2"], ["2/2"]], 0.15),
        "tries": rarely(1, [2], 0.2),
        "reused": rarely(False, [True], 0.1),
        "foreign": rarely([], [[name] for name in BESIDE * 3 + IN_THE_WAY], 0.25),
    }


CASES = st.integers(0, 2**32).map(make_case)
# Too many things must meet for chance to find it soon.
LIMIT_BROKEN_BEFORE_A_RERUN = {
    "needed": [
        {"name": "n0", "setup": "pass", "call": ["limit x1", "fail x1"], "teardown": "pass"}
    ],
    "spare": [],
    "session_fails": False,
    "options": ["--reruns 1"],
    "narrowing": "",
    "allow_flaky": True,
    "shards": [""],
    "tries": 1,
    "reused": False,
    "foreign": [],
}


class Installed:
    """A copy of vhil, laid out as a wheel is, whose built-in suites are the generated ones."""

    def __init__(self, rig):
        self.root, self.suites = rig.root, rig.site / "vhil" / "suites"
        shutil.copytree(PACKAGE, rig.site / "vhil")
        shutil.copytree(TARGETS, rig.site / "vhil" / "targets")
        shutil.copy(HERE / "acting.py", rig.site)
        self.suites.mkdir()
        self.server = subprocess.Popen(
            [sys.executable, HERE / "forking.py"],
            env=rig.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.folder = self.root / "case"

    def start_case(self):
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        (self.folder / "t.toml").write_text(PROFILE)
        (self.folder / "events.jsonl").touch()

    def install(self, session_fails=False, **suites):
        shutil.rmtree(self.suites)
        shutil.rmtree(self.root.parent / "bytecode" / str(self.suites)[1:], ignore_errors=True)
        for name, tests in suites.items():
            if tests:
                (self.suites / name).mkdir(parents=True)
                source = MODULE.format(tests=tests, session_fails=session_fails)
                (self.suites / name / f"test_{name}.py").write_text(source)

    def vhil(self, *arguments):
        """Returns the exit code, and what the tests did."""
        events = self.folder / "events.jsonl"
        before = len(events.read_text().splitlines())
        request = {"folder": str(self.folder), "arguments": arguments}
        print(json.dumps(request), file=self.server.stdin, flush=True)
        code = int(self.server.stdout.readline())
        return code, [json.loads(line) for line in events.read_text().splitlines()[before:]]

    @property
    def output(self):
        return (self.folder / "output.txt").read_text()


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("properties")) as rig:
        made = Installed(rig)
        with made.server:
            yield made


class Model:
    def __init__(self, events, allow_flaky):
        self.attempts = defaultdict(list)
        for test, what in events:
            if what == "begin" or not test:
                self.attempts[test].append(set())
            self.attempts[test][-1].add(what)
        self.allow_flaky = allow_flaky

    def ever(self, test, *things):
        return any(attempt & set(things) for attempt in self.attempts.get(test, []))

    def regressed(self):
        def failed(test, attempts):
            passed = any(attempt <= {"begin", "body", "limit"} for attempt in attempts)
            return self.ever(test, "fail", "crash") and not (self.allow_flaky and passed)

        # A limit that was broken while the machine failed says nothing of the stack.
        limits = [a for each in self.attempts.values() for a in each if "infra" not in a]
        return (
            self.ever("", "session")
            or any("limit" in attempt for attempt in limits)
            or any(failed(test, attempts) for test, attempts in self.attempts.items())
        )

    def unjudged(self):
        # pytest's status is the same for a plugin's objection and for a fault of the machine.
        return self.ever("", "objection") or any(
            all("infra" in each for each in tried) for tried in self.attempts.values()
        )

    def covers(self, tests):
        def counts(attempt):
            waived = attempt & {"mute", "xfail"} and "known" not in attempt
            return attempt & {"body", "skip", "known"} and not waived and "infra" not in attempt

        return all(any(map(counts, self.attempts.get(test["name"], []))) for test in tests)

    def spotless(self, needed):
        """Then vhil must be green, which keeps it from passing this test by never being so."""
        things = ("fail", "crash", "limit", "session", "mute", "xfail", "skip")
        return (
            not any(self.ever(test, *things) for test in self.attempts)
            and not self.unjudged()
            and self.covers(needed)
        )


@seed(13)
@settings(
    max_examples=int(os.environ.get("VHIL_TEST_CASES", "15")),
    database=None,
    phases=[Phase.explicit, Phase.generate],  # A case is small, and shrinking takes minutes.
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(case=CASES)
@example(case=LIMIT_BROKEN_BEFORE_A_RERUN)
def test_green_only_when_it_should_be(installed, case):
    installed.start_case()
    folder, flaky = installed.folder, ["--allow-flaky"] * case["allow_flaky"]
    run = ("run", "--target", "t.toml", *flaky)
    if case["reused"]:
        passing = {"name": "old", "setup": "pass", "call": [], "teardown": "pass"}
        installed.install(needed=[passing])
        assert installed.vhil(*run, "--report-dir", "runs/0")[0] == 0, installed.output
    installed.install(case["session_fails"], needed=case["needed"], spare=case["spare"])
    foreign = [folder / top / name for top in ("runs/0", "gate") for name in case["foreign"]]
    for file in foreign:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    own, _, passed_on = " ".join(case["options"]).partition("-- ")
    options = [*own.split(), "--", *passed_on.split(), *case["narrowing"].split()[1:]]
    free = not case["narrowing"] and not set(case["foreign"]) & set(IN_THE_WAY)

    everything = []
    for number, shard in enumerate(case["shards"] * case["tries"]):
        out = f"runs/{number}"
        code, events = installed.vhil(
            *run, "--report-dir", out, "--shard", shard or "1/1", *options
        )
        model = Model(events, case["allow_flaky"])
        everything += events
        _check(installed, code, model, folder / out)
        if not shard and free and model.spotless(case["needed"]):
            assert code == 0, installed.output

    code, _ = installed.vhil("gate", "runs", "--require", "t", "--out", "gate", *flaky)
    model = Model(everything, case["allow_flaky"])
    event(f"the gate exits {code}")
    _check(installed, code, model, folder / "gate")
    assert code or model.covers(case["needed"]), installed.output
    if free and case["shards"] != ["2/2"] and model.spotless(case["needed"]):
        assert code == 0, installed.output
    assert [file.read_text() for file in foreign] == ["mine"] * len(foreign)


def _check(installed, code, model, out):
    if model.regressed():
        assert code == 1, installed.output
    if model.unjudged():
        assert code != 0, installed.output
    assert code in (0, 1, 2, 75), installed.output
    assert "Traceback" not in installed.output
    assert "cannot go on after" not in installed.output
    summary = (out / "summary.md").read_text() if (out / "summary.md").exists() else ""
    assert ("vhil: Passed" in summary) == (code == 0), installed.output
