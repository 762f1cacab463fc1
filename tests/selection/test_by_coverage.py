"""Which tests a diff selects, and which of its lines no test runs."""

import difflib
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vhil.core.errors import UsageError
from vhil.core.locations import suite_names
from vhil.selection.affected_tests import select_by_record
from vhil.selection.changed import read_changed
from vhil.selection.coverage_record import CoverageRecord, RecordedTest, as_mask, read_record
from vhil.selection.diffs import lay_over, read_diff

PATH = "vllm/v1/core/sched/scheduler.py"
SOURCE = '''\
"""A scheduler."""
from math import ceil, floor

BLOCK = 16


def blocks(tokens):
    """Rounds up."""
    return ceil(tokens / BLOCK)


def admit(tokens, preempt=False):
    budget = 64
    if preempt:
        budget = floor(budget / 2)
        tokens -= 1
    if tokens < 0:
        tokens = 0
        raise ValueError(tokens)
    return min(tokens, budget)


def unused(tokens):
    tokens += 1
    return tokens


class Base:
    def step(self):
        return 1


class Async(Base):
    def name(self):
        return "async"
'''
# The suite, the seconds, the kind of configuration, and what the test does.
TESTS = {
    "blocks": ("moe_gating", 1, "eager", "blocks(3)"),
    "admit": ("rollout", 2, "eager", "admit(3)"),
    "admit_slowly": ("rollout", 30, "eager", "admit(3)"),
    "admit_tp": ("weight_sync", 9, "eager tp", "admit(3)"),
    "preempt": ("rollout", 5, "eager", "admit(3, True)"),
    "step": ("serving", 3, "eager", "Async().step()"),
}
ADMITTING = {"admit", "admit_slowly", "admit_tp", "preempt"}


def record_of(source):
    record = CoverageRecord(sources={PATH: source}, files=[PATH, "vllm/idle.py"])
    for name, (suite, seconds, configuration, call) in TESTS.items():
        ran = set()

        def trace(frame, event, argument, ran=ran):
            if event == "line" and frame.f_code.co_filename == PATH:
                ran.add(frame.f_lineno)
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            exec(compile(source, PATH, "exec"), module := {})
            eval(call, module)
        finally:
            sys.settrace(before)
        test = RecordedTest(nodeid=name, suite=suite, seconds=seconds, configuration=configuration)
        record.add(test, {PATH: as_mask(ran)})
    return record


def diff_of(old, new, path=PATH, context=3):
    sides = (text.splitlines(keepends=True) for text in (old, new))
    names = f"a/{path}" if old else "/dev/null", f"b/{path}"
    return "".join(difflib.unified_diff(*sides, *names, n=context))


def edited(old, new):
    assert SOURCE.count(old) == 1
    return SOURCE.replace(old, new)


@pytest.fixture
def select(tmp_path):
    def select(diff, record=None, covering_set=False, tier="premerge"):
        (tmp_path / "change").write_bytes(diff if isinstance(diff, bytes) else diff.encode())
        changed, record = read_changed(tmp_path / "change"), record or record_of(SOURCE)
        return select_by_record(changed, suite_names(), record, tier, covering_set)

    return select


@pytest.mark.parametrize(
    ("old", "new", "tests"),
    [
        ("tokens / BLOCK", "tokens // BLOCK", {"blocks"}),
        ("budget = 64", "budget = 63", ADMITTING),
        ("preempt=False", "preempt=True", ADMITTING),
        ("        tokens -= 1\n", "", ADMITTING),
        ("from math import ceil, floor", "from math import floor\nfrom a import ceil", {"blocks"}),
        ('"async"\n', '"async"\n\n    def step(self):\n        return 2\n', {"step"}),
        ("Rounds up.", "Rounds up, to whole blocks.", set()),
        ("    budget = 64\n", "    # In tokens.\n    budget = (\n        64\n    )\n", set()),
    ],
)
@pytest.mark.parametrize("recorded_after", [False, True])
def test_a_diff_selects_the_tests_that_ran_its_functions(select, old, new, tests, recorded_after):
    after = edited(old, new)
    record = record_of(after.replace("from a ", "from math ") if recorded_after else SOURCE)
    record.sources[PATH] = after if recorded_after else SOURCE
    chosen = select(diff_of(SOURCE, after), record)
    assert set(chosen.first) == tests
    assert set(chosen.spared) == TESTS.keys() - tests
    assert {TESTS[test][0] for test in tests} <= set(chosen.suites)
    assert not chosen.untested
    assert "cannot tell" not in " ".join(chosen.reasons)


@pytest.mark.parametrize(
    ("diff", "why"),
    [
        (diff_of(SOURCE, edited("BLOCK = 16", "BLOCK = 32")), "runs at import"),
        (diff_of(SOURCE, edited("def unused", "@register\ndef unused")), "runs at import"),
        (diff_of(SOURCE, edited("Async(Base)", "Async(dict)")), "runs at import"),
        (diff_of(SOURCE, edited("\nBLOCK", "import patches\n\nBLOCK")), "runs at import"),
        (diff_of(SOURCE, edited("budget = 64", "budget = (")), "does not parse"),
        (diff_of("a\nb\nc\n", "a\nB\nc\n"), "too old"),
        (diff_of("", "x = 1\n", "vllm/new.py"), "new, renamed or removed"),
        (diff_of("a\n", "b\n", "csrc/cache_kernels.cu"), "no Python file"),
        (diff_of("a\n", "b\n", "vllm/configs/E=8.json"), "no Python file"),
    ],
    ids=range(9),
)
def test_where_coverage_cannot_tell_the_path_map_decides_and_that_is_said(select, diff, why):
    chosen = select(diff)
    assert set(chosen.first) == TESTS.keys()
    assert any(why in reason and "path map" in reason for reason in chosen.reasons)


@pytest.mark.parametrize(
    ("old", "new", "lines"),
    [
        ("tokens += 1", "tokens += 2", [24]),
        ("tokens = 0", "tokens = 1", [18]),
        ("tokens = 0\n", "tokens = 0\n        print(tokens)\n", [19]),
        ("        tokens = 0\n", "", [18]),
        ("def unused", "def added():\n    return 1\n\n\ndef unused", [23, 24]),
        ("    return min(tokens, budget)\n", "    return f()\n\n\ndef f():\n    return 1\n", []),
    ],
)
def test_changed_lines_that_no_test_runs_are_listed(select, old, new, lines):
    found = select(diff_of(SOURCE, edited(old, new))).untested
    assert [(each.file, each.lines) for each in found] == [(PATH, lines)] * bool(lines)


def test_a_file_that_no_test_imports_is_untested(select):
    chosen = select(diff_of("a = 1\n", "a = 1\n# Why.\nb = 2\n", "vllm/idle.py"))
    assert not chosen.first
    assert [(each.file, each.lines) for each in chosen.untested] == [("vllm/idle.py", [3])]


def test_the_test_that_runs_the_changed_line_goes_first_and_then_the_cheapest(select):
    chosen = select(diff_of(SOURCE, edited("tokens -= 1", "tokens -= 2")))
    assert chosen.first == ["preempt", "admit", "admit_tp", "admit_slowly"]


def test_a_covering_set_keeps_each_line_in_each_configuration_and_says_so(select):
    chosen = select(diff_of(SOURCE, edited("budget = 64", "budget = 63")), covering_set=True)
    assert {"preempt", "admit_tp"} <= set(chosen.first) <= ADMITTING - {"admit_slowly"}
    assert "--covering-set" in chosen.reasons[0]


def test_a_test_that_reads_the_source_runs_for_any_change_to_it(select):
    record = record_of(SOURCE)
    record.add(RecordedTest(nodeid="api", suite="api_contract", seconds=1, reads_source=True), {})
    assert select(diff_of(SOURCE, edited("tokens += 1", "tokens += 2")), record).first == ["api"]


def test_a_record_of_another_commit_serves_while_the_context_is_there(select):
    later = edited("BLOCK = 16\n", "BLOCK = 16\n" + "OTHER = 1\n" * 40)
    chosen = select(diff_of(later, later.replace("tokens -= 1", "tokens -= 2")))
    assert set(chosen.first) == ADMITTING


@pytest.mark.parametrize(
    "saved",
    [
        lambda diff: diff.replace("\n", "\r\n").encode("utf-16"),
        lambda diff: diff.encode("utf-8-sig"),
        lambda diff: diff.removesuffix("\n"),
        lambda diff: diff.replace("\n", "\r"),
        lambda diff: diff.replace("\n", "  \n"),
        lambda diff: diff.replace("\n \n", "\n\n"),
        lambda diff: "".join(f"\x1b[31m{line}\x1b[m\n" for line in diff.splitlines()),
        lambda diff: f"From 1 Mon\nSubject: [PATCH] Fix\n\n---\n a | 2 +-\n\n{diff}-- \n2.43.0\n",
    ],
)
def test_a_diff_as_people_save_it_selects_the_same(select, saved):
    diff = diff_of(SOURCE, edited("tokens / BLOCK", "tokens // BLOCK"))
    assert select(saved(diff)).first == ["blocks"]


def test_a_diff_that_is_cut_off_spares_nothing(tmp_path):
    diff = diff_of(SOURCE, edited("tokens / BLOCK", "tokens // BLOCK"))
    (tmp_path / "change").write_text(diff[: diff.index("+    return")])
    changed = read_changed(tmp_path / "change")
    assert changed.diff is None
    assert "damaged" in changed.entries[0]


@settings(derandomize=True, database=None, max_examples=150, deadline=None)
@given(st.sets(st.integers(0, 29)), st.sets(st.integers(0, 29)), st.booleans())
def test_either_side_of_a_diff_gives_both(removed, added, is_new):
    old = [f"line {n}" for n in range(30)]
    new = [
        t for n in range(30) for t in [f"new {n}"] * (n in added) + [old[n]] * (n not in removed)
    ]
    texts = ["".join(f"{line}\n" for line in ["top", *side, "end"]) for side in (old, new)]
    for file in read_diff(diff_of(*texts)) or ():
        edit = lay_over(file, texts[is_new])
        assert (edit.old[1:-1], edit.new[1:-1], edit.is_recorded_new) == (old, new, is_new)


def test_the_parts_of_a_record_join_and_a_corrupt_one_is_refused(tmp_path):
    for name, line in [("a", 1), ("b", 2)]:
        part = CoverageRecord()
        part.add(RecordedTest(nodeid=name, suite="s", seconds=1), {PATH: as_mask([line])})
        part.write_into(tmp_path)
    parts = sorted(tmp_path.iterdir())
    assert read_record(parts).by_test(PATH) == {"a": as_mask([1]), "b": as_mask([2])}
    parts[0].write_bytes(parts[0].read_bytes()[:-9])
    with pytest.raises(UsageError, match="record coverage again"):
        read_record(parts)


def test_a_new_function_that_nothing_calls_runs_an_importer_in_each_configuration(select):
    after = edited("def unused", "def added():\n    return 1\n\n\ndef unused")
    assert select(diff_of(SOURCE, after)).spared == ["admit", "admit_slowly", "preempt", "step"]
