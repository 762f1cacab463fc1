"""The search over real git histories, with a table of verdicts in place of the test runs."""

import contextlib
import functools
import itertools

import pytest

from rig.checkouts import Checkout
from vhil import releases
from vhil.bisect.commits import Commits
from vhil.bisect.journal import Journal, Trial
from vhil.bisect.releases import Releases
from vhil.bisect.search import Search, same_cause
from vhil.core.errors import MachineFault, UsageError
from vhil.core.records import Cause

VERDICTS = {
    "g": {"passed": True},
    "b": {"cause": Cause(kind="mismatch", line="3 of 9 tensors differ")},
    "x": {"cause": Cause(kind="python-error", line="SyntaxError: invalid syntax")},
    "m": {"obstacle": "infra: dev0 went bad", "transient": True, "machine": True},
}


class Killed(BaseException):
    pass


class Bisection:
    """`verdicts` has for each point a letter of VERDICTS a run; the last one repeats."""

    def __init__(self, history, folder, verdicts):
        self.history, self.folder, self.verdicts, self.runs = history, folder, verdicts, []

    def run(self, killed_after=None):
        def attempt(point, purpose, failure):
            if len(self.runs) == killed_after:
                raise Killed
            letters = self.verdicts[point]
            letter = letters[min(self.runs.count(point), len(letters) - 1)]
            self.runs.append(point)
            return Trial(point=point, purpose=purpose, **VERDICTS[letter])

        return Search(self.history, Journal(self.folder, {}), attempt, lambda _: None).run()


@pytest.fixture(scope="module")
def line(tmp_path_factory):
    checkout = Checkout(tmp_path_factory.mktemp("line") / "verl")
    for _ in range(30):
        checkout.commit()
    return checkout


@pytest.fixture
def bisection(tmp_path):
    with contextlib.ExitStack() as stack:

        def make(checkout, good, bad, verdicts):
            history = Commits(checkout.path, good, bad, None, tmp_path)
            stack.enter_context(history.cloned(tmp_path / "work"))
            return Bisection(history, tmp_path / "journal", verdicts)

        yield make


@pytest.fixture
def along(line, bisection):
    """Takes the first commits' verdicts, oldest first and apart by spaces."""

    def make(verdicts, fix=False):
        table = dict(zip(line.commits, verdicts.split(), strict=False))
        first, *_, last = table
        made = bisection(line, *((last, first) if fix else (first, last)), table)
        made.history.transplant = lambda point, onto: None
        return made

    return make


def test_ten_runs_are_enough_wherever_the_culprit_and_a_broken_commit_lie(
    line, bisection, monkeypatch
):
    commits = line.commits
    made = bisection(line, commits[0], commits[-1], {})
    history = made.history
    span = functools.cache(history.span)
    history.span = lambda old, new: span(frozenset({max(old, key=commits.index)}), new)
    history.choose = functools.cache(history.choose)
    history.transplant = lambda point, onto: "alone"
    monkeypatch.setattr(Journal, "_save", lambda self: None)

    for culprit, broken in itertools.product(range(1, 30), range(1, 29)):
        if culprit != broken:
            made.verdicts = {c: "gb"[n >= culprit] for n, c in enumerate(commits)}
            made.verdicts |= {commits[broken]: "x", "alone": "b"}
            made.runs = []

            conclusion = made.run()

            assert (conclusion.culprit, conclusion.exit_code) == (commits[culprit], 0)
            assert len(made.runs) <= 10, (culprit, broken)


def test_a_kill_during_each_run_repeats_no_finished_one(line, along):
    made = along("g g g x g b b b")
    conclusion = made.run()
    undisturbed, made.runs, made.folder = made.runs, [], made.folder.with_name("other")

    for finished in range(len(undisturbed)):
        with pytest.raises(Killed):
            made.run(killed_after=finished)

    assert made.run() == made.run() == conclusion
    assert made.runs == undisturbed
    assert line.commits[3] in undisturbed


def test_a_broken_stretch_is_not_walked_through(line, along):
    made = along("g " * 5 + "x " * 18 + "g g g b b b b")

    assert made.run().culprit == line.commits[26]
    assert [made.verdicts[point] for point in made.runs].count("x") <= 4


def test_an_older_bad_end_finds_the_fix(line, along):
    conclusion = along("b b b x b g g g", fix=True).run()

    assert (conclusion.culprit, conclusion.is_fix) == (line.commits[5], True)
    assert conclusion.failure.point == line.commits[4]


def test_skipped_neighbours_are_not_ruled_out(line, along):
    conclusion = along("g g x x b b").run()

    assert (conclusion.culprit, conclusion.exit_code) == (line.commits[4], 1)
    assert {trial.point for trial in conclusion.hidden} == set(line.commits[2:4])


@pytest.mark.parametrize(("alone", "code"), [("b", 0), ("g", 1), ("x", 1)])
def test_the_change_alone_clears_a_skipped_neighbour_only_by_failing(along, alone, code):
    made = along("g x b")
    made.verdicts["alone"] = alone
    made.history.transplant = lambda point, onto: "alone"

    assert made.run().exit_code == code


@pytest.mark.parametrize("verdicts", ["g g bg b", "g gb b b"])
def test_a_test_that_fails_at_times_is_not_confirmed(along, verdicts):
    conclusion = along(verdicts).run()

    assert (conclusion.exit_code, len(conclusion.doubts)) == (1, 1)


@pytest.mark.parametrize("verdicts", ["g mb b", "g bmb b"])
def test_the_machines_fault_is_retried_by_the_next_command(line, along, verdicts):
    made = along(verdicts)

    assert made.run().exit_code == 75
    conclusion = made.run()
    assert (conclusion.culprit, conclusion.exit_code) == (line.commits[1], 0)


@pytest.mark.parametrize(
    ("verdicts", "error", "message", "runs"),
    [
        ("g gb", UsageError, "is not bad", 5),
        ("bg b", UsageError, "is not good: 3 of 9", 6),
        ("xg xb", UsageError, "is not good: SyntaxError", 6),
        ("mg b", MachineFault, "dev0 went bad", 5),
    ],
)
def test_a_wrong_end_is_refused_and_tried_again_once_mended(along, verdicts, error, message, runs):
    made = along(verdicts)

    with pytest.raises(error, match=message):
        made.run()

    assert made.run().exit_code == 0
    assert len(made.runs) == runs


@pytest.mark.parametrize("at_fork", "gb")
def test_the_fork_decides_between_ends_on_two_branches(tmp_path, bisection, at_fork):
    checkout = Checkout(tmp_path / "verl")
    fork, on_main, bad = (checkout.commit() for _ in range(3))
    checkout.git("checkout", "-b", "release", fork)
    on_release, good = checkout.commit(), checkout.commit()
    verdicts = {fork: at_fork, on_main: "b", bad: "b", on_release: "g", good: "g"}

    conclusion = bisection(checkout, "release", "main", verdicts).run()

    assert conclusion.is_fix == (at_fork == "b")
    assert conclusion.culprit == (on_release if conclusion.is_fix else on_main)


@pytest.mark.parametrize("guilty", ["side", "merge"])
def test_merges_are_looked_into(tmp_path, bisection, guilty):
    checkout = Checkout(tmp_path / "verl")
    root, main = checkout.commit(), checkout.commit()
    checkout.git("checkout", "-b", "side", root)
    early, side = checkout.commit(), checkout.commit()
    checkout.git("merge", "--no-ff", "-m", "Merge", main)
    merge = checkout.git("rev-parse", "HEAD")
    verdicts = {root: "g", main: "g", early: "g", side: "gb"[guilty == "side"], merge: "b"}

    conclusion = bisection(checkout, root, merge, verdicts).run()

    assert conclusion.culprit == {"side": side, "merge": merge}[guilty]
    assert conclusion.exit_code == 0


@pytest.mark.parametrize(
    ("other", "same"),
    [
        ({"line": "off by 7.5 in /cache/vllm-b9/x.py, error code 507"}, True),
        ({"operator": None}, True),
        ({"operator": "aclnnOther"}, False),
        ({"line": "off by 3 in /cache/vllm-a1/x.py, error code 508"}, False),
        ({"line": "off by 3 in /cache/vllm-a1/y.py, error code 507"}, False),
        ({"kind": "hang"}, False),
    ],
)
def test_sizes_and_folders_may_differ_within_a_cause(other, same):
    line = "off by 3 in /cache/vllm-a1/x.py, error code 507"
    cause = Cause(kind="operator-failure", line=line, operator="aclnnMoe")

    assert same_cause(cause, cause.model_copy(update=other)) == same


def test_a_machine_that_keeps_failing_stops_the_search(along):
    made = along("g " + "m " * 20 + "b")

    with pytest.raises(MachineFault, match="3 runs in a row"):
        made.run()
    assert len(made.runs) == 2 + 3


@pytest.mark.parametrize("fix", [False, True])
def test_releases_are_searched_in_either_direction(tmp_path, monkeypatch, fix):
    versions = [f"0.{minor}.0" for minor in range(8, 17)]
    monkeypatch.setattr(releases, "between", lambda *ends: versions)
    old, new = "bg" if fix else "gb"
    verdicts = dict(zip(versions, [old] * 4 + ["x", old] + [new] * 3, strict=True))
    ends = ("0.16", "0.8+cpu") if fix else ("0.8+cpu", "0.16")
    made = Bisection(Releases("verl", *ends), tmp_path, verdicts)

    conclusion = made.run()

    assert (conclusion.culprit, conclusion.is_fix, conclusion.exit_code) == ("0.14.0", fix, 0)
    assert "0.12.0" in made.runs
    assert len(made.runs) <= 8
