"""One run in which each test's child comes to grief in its own way."""

import pytest

SUITE = """
from vhil.process.failures import ChildRaised

def test_raises(on_device):
    on_device("fail", "the expert map is stale")

def test_bare_assertion(on_device):
    on_device("bare_assertion", "sigmoid")

def test_segfault(on_device):
    on_device("litter")
    on_device("say", "Traceback (most recent call last):\\nImportError: an optional kernel")
    on_device("segfault")

def test_abort_after_a_device_error(on_device):
    on_device("say", "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB")
    on_device("segfault")

def test_exit_in_a_workload_named_like_a_signal(on_device):
    on_device("say", "Traceback (most recent call last):\\nValueError: a rank lost its shard")
    on_device(" was killed by ", 3)

def test_numbers_are_wrong(on_device):
    on_device("mismatch", "CUDA out of memory was expected")

def test_exits(on_device):
    on_device("leave", 0)

def test_hang(on_device):
    on_device("litter")
    on_device("say", "ERROR 01-01 00:00:00 [a.py:1] could not read an optional file")
    on_device("hang", timeout=0.5)

def test_hang_after_an_error(on_device):
    on_device("say", "Traceback (most recent call last):\\nValueError: a rank lost its shard")
    on_device("hang", timeout=0.5)

def test_hang_after_an_expected_error(on_device):
    with pytest.raises(ChildRaised):
        on_device("fail", "as this test intends")
    on_device("hang", timeout=0.5)

def test_stopped_before_a_large_argument(on_device):
    os.kill(on_device("pid"), signal.SIGSTOP)
    on_device("pid", bytes(8 << 20), timeout=0.5)

def test_worker_killed(on_device):
    on_device("litter")
    on_device("kill_worker_and_wait_for_it")

def test_flood(on_device):
    on_device("litter")
    on_device("flood")

def test_returns_a_tensor(on_device):
    on_device("torch:ones")

def test_leaves_a_child(on_device):
    flag("idle").write_text(str(on_device("pid")))

def test_shares_it(on_device):
    assert on_device("pid") == int(flag("idle").read_text())

def test_finds_it_dead(on_device):
    import psutil, time
    os.kill(idle := int(flag("idle").read_text()), signal.SIGKILL)
    while psutil.pid_exists(idle):
        time.sleep(0.02)
    assert on_device("pid") != idle

def test_passes(on_device):
    on_device("litter")
"""


@pytest.fixture(scope="module")
def run(shared_rig):
    shared_rig.suite(SUITE)
    shared_rig.profile("limits = {log_mb = 1, call_seconds = 3000}")
    return shared_rig.run().ended(1)


@pytest.mark.parametrize(
    ("name", "kind", "line"),
    [
        ("raises", "python-error", "RuntimeError: the expert map is stale"),
        ("bare_assertion", "python-error", 'AssertionError: assert scoring == "softmax"'),
        ("segfault", "crash", "was killed by SIGSEGV in segfault"),
        ("abort_after_a_device_error", "device-oom", "out of memory"),
        ("exit_in_a_workload_named_like_a_signal", "python-error", "a rank lost its shard"),
        ("numbers_are_wrong", "mismatch", "CUDA out of memory was expected"),
        ("exits", "crash", "exited with status 0 in leave"),
        ("hang", "hang", "hang did not end in 0.5 s"),
        ("hang_after_an_error", "python-error", "ValueError: a rank lost its shard"),
        ("hang_after_an_expected_error", "hang", "hang did not end"),
        ("stopped_before_a_large_argument", "hang", "pid did not end"),
        ("worker_killed", "crash", "which was killed by SIGKILL"),
        ("flood", "crash", "wrote over 1 MB of output"),
        ("returns_a_tensor", "python-error", "Return plain data"),
    ],
)
def test_each_fault_fails_its_test_and_is_named(run, name, kind, line):
    result = run[name]

    assert (result.outcome, result.cause.kind) == ("failed", kind)
    assert line in result.cause.line


def test_the_other_tests_pass(run):
    passed = {name for name, outcome in run.outcomes.items() if outcome == "passed"}

    assert passed == {"leaves_a_child", "shares_it", "finds_it_dead", "passes"}


def test_an_exception_comes_with_the_childs_traceback(run):
    assert 'workloads.py", line' in run["raises"].cause.detail
    assert "in fail\n" in run["raises"].cause.detail


def test_a_segfault_leaves_its_python_stack_in_the_log(run):
    assert "in segfault" in (run.stored.folder / run["segfault"].logs[0]).read_text()


def test_a_hang_saves_the_stack_of_a_worker_in_another_session(run):
    [stacks] = [log for log in run["hang"].logs if log.endswith(".stacks.txt")]

    assert "in wait_in_a_collective" in (run.stored.folder / stacks).read_text()


def test_nothing_is_left(run, shared_rig):
    shared_rig.assert_comes_clean()
