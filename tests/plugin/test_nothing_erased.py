"""No phase, subtest, retry or plugin makes a failure go away."""

import signal

import pytest

from rig.runs import until

KNOWN = """
[[known]]
test = "mine/*slow_pattern"
link = "https://example.org/slow"
package = "torch"
versions = ">=0"
cause = '^(\\w+\\s?)+ timed out$'

[[known]]
test = "mine/*::test_*"
link = "https://example.org/1"
package = "torch"
versions = ">=0"
cause = "^as listed"
"""
SUITE = """
import unittest
from vhil.core.errors import MachineFault

@pytest.fixture
def fails_after():
    yield
    assert False, "in teardown"

@pytest.fixture
def listed_after():
    yield
    assert False, "as listed"

def test_then_teardown(fails_after): assert False, "as listed"
def test_two_teardowns(fails_after, listed_after): pass
def test_listed_twice(listed_after): assert False, "as listed"
def test_skip_then_teardown(fails_after): pytest.skip("not here")

def test_finally():
    try:
        assert False, "the first"
    finally:
        assert False, "as listed"

def close(): assert False, "as listed"

def test_finally_twice():
    try:
        try:
            raise RuntimeError("died")
        finally:
            close()
    finally:
        close()

def test_finally_skips():
    try:
        assert False, "the first"
    finally:
        pytest.skip("not here")

def test_optional_import():
    try:
        import absent
    except ImportError:
        pytest.skip("not here")

@pytest.mark.xfail
def test_xfail_then_teardown(fails_after): assert False

def test_subtests(subtests):
    for message in ("as listed", "another"):
        with subtests.test(case=message):
            assert False, message

def test_listed_subtest(subtests):
    with subtests.test():
        assert False, "as listed"

class TestCase(unittest.TestCase):
    def test_unittest(self):
        with self.subTest():
            self.fail("in a subtest")

    def test_cleanups(self):
        self.addCleanup(self.fail, "the third")
        self.addCleanup(close)
        close()

def test_then_the_machine(subtests):
    with subtests.test():
        assert False, "the stack's"
    raise MachineFault("the machine's")

def test_slow_pattern():
    assert False, "the engine differs from the reference at position zero of the first prompt: 1"

@pytest.mark.parametrize("mode", ["b-c", "c"])
@pytest.mark.parametrize("role", ["a-b", "b"])
def test_same_id(role, mode): pass

@pytest.mark.parametrize("second", ["b-c", "c"])
@pytest.mark.parametrize("first", ["a-b", "a"])
def test_twice(first, second): assert (first, second) != ("a", "b-c")

class Unprintable(Exception):
    def __str__(self): raise ValueError

def test_unprintable(): raise Unprintable

def test_odd_evidence(record):
    record.evidence(keys={(1, 2): 3}, big=10**5000, bad=Unprintable(), half="\\udc80", nan=1e999)

def test_circular_evidence(record):
    loop = []
    loop += [loop, loop]
    record.evidence(loop=loop)

def test_large_evidence(record): record.evidence(text="x" * 5_000_000)
def test_long_message(): assert False, "word " * 2_000_000
def test_odd_measurement(record): record.measure("error", "large")
"""


@pytest.fixture(scope="module", params=[(), ("-n", "1")], ids=["alone", "xdist"])
def run(shared_rig, request):
    shared_rig.profile(KNOWN)
    shared_rig.suite(SUITE)
    return shared_rig.run("mine", *request.param).ended(1)


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("then_teardown", "in teardown"),
        ("two_teardowns", "in teardown"),
        ("skip_then_teardown", "in teardown"),
        ("finally", "the first"),
        ("finally_twice", "RuntimeError: died"),
        ("finally_skips", "the first"),
        ("xfail_then_teardown", "in teardown"),
        ("cleanups", "the third"),
        ("subtests", "another"),
        ("unittest", "in a subtest"),
        ("then_the_machine", "the stack's"),
        ("unprintable", "Unprintable: def test_unprintable(): raise Unprintable"),
    ],
)
def test_the_error_that_is_not_excused_is_the_cause(run, name, line):
    assert (run[name].outcome, run[name].cause.line) == ("failed", line)


def test_listed_errors_alone_are_known(run):
    assert run.outcomes["listed_twice"] == run.outcomes["listed_subtest"] == "known"
    assert run.outcomes["optional_import"] == "skipped"


def test_every_subtest_is_in_the_detail(run):
    assert all(
        f"case='{case}'" in run["subtests"].cause.detail for case in ("as listed", "another")
    )


def test_a_slow_pattern_costs_one_test(run):
    assert run["slow_pattern"].outcome == "failed"
    assert "https://example.org/slow took over" in run["slow_pattern"].cause.advice


def test_tests_with_one_id_each_have_a_result(run):
    assert (run.outcomes["twice[a-b-c]"], run.outcomes["twice[a-b-c#2]"]) == ("passed", "failed")
    assert "test_twice[a-b-c]" in run["twice[a-b-c#2]"].rerun


def test_odd_input_costs_at_most_its_test(run):
    assert run["odd_evidence"].evidence["keys"] == {"[1, 2]": 3}
    for name in ("circular_evidence", "large_evidence", "odd_measurement"):
        assert run[name].cause.kind == "bad-setup"
    assert len(run["long_message"].model_dump_json()) < 300_000


def test_a_known_subtest_does_not_fail_pytest(rig):
    rig.profile(KNOWN)
    rig.suite(SUITE)

    rig.run("mine", "--", "-x", "-k", "listed").ended(0)
    rig.pytest("mine", "-x", "-k", "listed").ended(0)


@pytest.mark.parametrize("start", ["run", "pytest"])
def test_a_session_fixture_fails_the_run_under_xdist(rig, start):
    rig.suite("""
        @pytest.fixture(scope="session")
        def audit():
            yield
            assert False, "the audit failed"
        def test_a(audit): pass
    """)

    assert "the audit failed" in getattr(rig, start)("mine", "-n", "1").ended(1).text


@pytest.mark.parametrize("start", ["run", "pytest"])
def test_pytest_s_own_failure_is_not_green(rig, start):
    rig.suite("def test_a(): pass")
    rig.suite("def pytest_sessionfinish(session): session.exitstatus = 1", "mine/conftest.py")

    run = getattr(rig, start)("mine").ended(1)

    assert "vhil: Failed" in (run.folder / "summary.md").read_text()


@pytest.mark.parametrize("where", ["rerun", "teardown"])
def test_a_failure_outlasts_a_signal(rig, where):
    rig.suite(f"""
        import time
        def stall(where):
            if where == {where!r}:
                flag("stalled").touch()
                time.sleep(600)
        @pytest.fixture
        def slow():
            yield
            stall("teardown")
        def test_a(slow):
            if flag("failed").exists():
                stall("rerun")
            flag("failed").touch()
            assert False, "before the signal"
    """)
    run = rig.run("mine", "--reruns", "1")
    until(rig.flag("stalled").exists)

    run.process.send_signal(signal.SIGTERM)

    assert run.ended(143)["a"].cause.line == "before the signal"


def test_a_file_that_is_skipped_whole_is_named(rig):
    rig.suite("def test_a(): pass")
    rig.suite('pytest.importorskip("absent")', "mine/test_lost.py")

    run = rig.run("mine", "-n", "1").ended(0)

    for report in ("summary.md", "index.html", "standin/junit.xml"):
        assert "test_lost" in (run.folder / report).read_text().replace("\\", "")


def test_the_rerun_line_keeps_pytest_s_arguments(rig):
    rig.suite("def test_a(request): assert not request.config.getoption('--strict-sum')")
    option = 'def pytest_addoption(parser): parser.addoption("--strict-sum", action="store_true")'
    rig.suite(option, "mine/conftest.py")

    managed, plain = rig.run("mine", "--", "--strict-sum"), rig.pytest("mine", "--strict-sum")

    assert managed.ended(1)["a"].rerun.endswith("-- --strict-sum")
    assert plain.ended(1)["a"].rerun.startswith("pytest mine/test_it.py::test_a --vhil-target=")
    assert plain["a"].rerun.endswith("--strict-sum")
    assert "report-dir" not in plain["a"].rerun


def test_a_worker_that_dies_after_its_last_test_fails_the_run(rig):
    rig.suite("""
        @pytest.fixture(scope="session")
        def device():
            yield
            os.kill(os.getpid(), signal.SIGKILL)
        def test_a(device): pass
    """)

    assert "died outside any test" in rig.run("mine", "-n", "1").ended(1).text


def test_a_failure_after_the_session_takes_back_the_pass(rig):
    rig.suite("def test_a(): pass")
    rig.suite("def pytest_unconfigure(): raise OSError('late')", "mine/conftest.py")

    plain, managed = rig.pytest("mine").ended(1), rig.run("mine").ended(2)

    assert "vhil: Failed" in (plain.folder / "summary.md").read_text()
    assert "Traceback" not in managed.text


@pytest.mark.parametrize(("error", "code"), [("UsageError", 2), ("MachineFault", 75)])
def test_stopping_early_makes_no_regression(rig, error, code):
    rig.suite(
        f"from vhil.core import errors\ndef test_a(): raise errors.{error}('x')\ndef test_b(): pass"
    )

    assert rig.run("mine", "--", "-x").ended(code).outcomes["b"] == "not-run"


def test_last_failed_plans_only_what_it_runs(rig):
    rig.suite("def test_a(): pass\ndef test_b(): assert flag('fixed').exists()")
    rig.pytest("mine/test_it.py").ended(1)
    rig.flag("fixed").touch()

    assert rig.pytest("mine/test_it.py", "--lf").ended(0).outcomes == {"b": "passed"}


def test_an_unwritable_cache_in_a_child_is_no_regression(rig):
    rig.suite("""
        @pytest.mark.parametrize("path", ["/home/ci/.triton/x", "/models/x"])
        def test_a(on_device, path):
            on_device("fail", f"[Errno 30] Read-only file system: {path!r}")
    """)

    run = rig.run().ended(1)

    assert run["a[/home/ci/.triton/x]"].cause.kind == "bad-setup"
    assert run["a[/models/x]"].cause.kind != "bad-setup"


def test_a_run_that_no_model_fits_is_no_regression(rig):
    (rig.root / "config.json").write_text('{"num_attention_heads": 9}')
    rig.suite("""
        from pathlib import Path
        from vhil import require_model_fits
        def test_a(target): require_model_fits(target, Path(), {}, 8, tensor_parallel=2)
    """)

    assert "cannot be divided among 2" in rig.run().ended(2)["a"].cause.line
