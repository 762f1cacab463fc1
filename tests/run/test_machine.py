"""Whose fault it is when devices go bad, leak or are busy, and when disks fill up."""

import shlex
import subprocess

import pytest

from rig.runs import VHIL, until


def test_a_device_that_turns_bad_is_set_aside_and_its_test_retried(rig):
    rig.environment["STANDIN_COUNT"] = "3"
    rig.suite("""
        @pytest.mark.devices(1, up_to=3)
        def test_unlucky(on_device):
            on_device("litter")
            on_device("mark", "bad", "the kernel failed", only_on="dev0")

        def test_later(on_device):
            flag("dev0.bad").unlink()
            on_device("pid")
    """)

    run = rig.run().ended(0)

    [first] = run["unlucky"].earlier_attempts
    assert (first.outcome, first.cause.kind) == ("infra", "hardware-fault")
    assert (run["unlucky"].outcome, run["unlucky"].devices) == ("passed", ["dev1", "dev2"])
    assert run["later"].devices == ["dev1"]
    assert "dev0 is set aside" in run.text
    rig.assert_comes_clean()


def test_devices_that_work_alone_count_as_one(rig):
    for name in ("dev0.alone", "dev1.alone"):
        rig.flag(name).touch()
    rig.suite("""
        @pytest.mark.devices(2)
        def test_pair(on_device): on_device("pid")

        @pytest.mark.devices(1, up_to=2)
        def test_any(on_device): on_device("pid")
    """)

    run = rig.run().ended(0)

    assert (run.outcomes, run["any"].devices) == ({"pair": "skipped", "any": "passed"}, ["dev0"])
    rig.profile("requires = {devices = 2}")
    assert "1 can be used in one test" in rig.run().ended(1).text


def test_the_last_device_turning_bad_is_the_machines_fault(rig):
    rig.environment["STANDIN_COUNT"] = "1"
    rig.suite("""
        def test_unlucky(on_device): on_device("mark", "bad", "the kernel failed")
        def test_later(on_device): on_device("pid")
    """)

    run = rig.run().ended(75)

    assert run.outcomes == {"unlucky": "infra", "later": "infra"}
    assert run["unlucky"].cause.line.startswith("dev0 went bad")


def test_without_evidence_from_the_machine_it_is_a_regression(rig):
    rig.suite("""
        def test_again_on_a_healthy_device(on_device):
            on_device("mark", "bad", only_on="dev0")
            on_device("fail", "the kernel failed")

        def test_log_blames_the_hardware(on_device):
            on_device("fail", "CUDA error: uncorrectable ECC error encountered")

        def test_application_event(on_device):
            on_device("mark", "misused", "the kernel failed")

        def test_asynchronous(on_device):
            if on_device("variable", "STANDIN_BLOCKING"):
                on_device("fail", "call aclnnMoeGatingTopK failed, error code 507035")
            on_device("fail", "CUDA error: an illegal memory access was encountered")

        def test_asynchronous_and_gone(on_device):
            if not on_device("variable", "STANDIN_BLOCKING"):
                on_device("fail", "CUDA error: an illegal memory access was encountered")
    """)

    run = rig.run().ended(1)

    assert set(run.outcomes.values()) == {"failed"}
    assert run["again_on_a_healthy_device"].devices == ["dev1"]
    assert run["application_event"].evidence["device_events"] == ["dev1: bad address"]
    assert "illegal memory access" in run["asynchronous"].cause.line
    assert "MoeGatingTopK" in run["asynchronous"].cause.operator
    assert run["asynchronous_and_gone"].evidence["blocking_rerun"] == "did not fail"


@pytest.mark.parametrize("workers", [0, 1])
def test_leaks_fail_the_run_even_from_a_child_that_was_kept_for_sharing(rig, workers):
    rig.environment["STANDIN_COUNT"] = "4"
    rig.profile("limits.call_seconds = 0.1")
    rig.suite("""
        def test_own_child(on_device): on_device("mark", "leaky", stock=True, timeout=200)
        def test_shared_child(on_device): on_device("mark", "leaky", timeout=200)
        def test_innocent(on_device): on_device("pid", stock=True, timeout=200)
        def test_last(on_device): on_device("mark", "leaky", timeout=200)
    """)

    run = rig.run("mine", "-n", workers).ended(1)

    # An xdist worker learns that a test was its last only after reporting it.
    early, late = (["own_child"], 2) if workers else (["own_child", "last"], 1)
    assert [run[name].cause.kind for name in early] == ["leak"] * len(early)
    assert (run["innocent"].outcome, run["innocent"].devices) == ("passed", ["dev2"])
    problems = run.stored.info.problems
    assert [problem.exit_code for problem in problems] == [1] * late
    assert "test_shared_child used last leaked: dev1 holds 3900 MB more" in problems[-1].message
    assert ("test_last used last leaked: dev2" in problems[0].message) == bool(workers)


def test_a_strangers_device_is_waited_for(rig):
    rig.suite("@pytest.mark.devices(2)\ndef test_it(on_device): on_device('pid')")
    rig.flag("dev1.busy").touch()
    run = rig.run()
    until(lambda: "dev1 is in use by a process outside vhil" in run.text)

    rig.flag("dev1.busy").unlink()

    assert run.ended(0).outcomes == {"it": "passed"}


def test_a_run_gives_up_waiting_and_says_who_holds_what(rig):
    rig.environment["STANDIN_COUNT"] = "1"
    rig.suite("def test_holder(on_device): on_device('meet', 'held', 'done')", "other/test_it.py")
    rig.suite("def test_waiter(on_device): on_device('pid')")
    rig.profile("limits.lease_seconds = 0.2")
    holder = rig.run("other")
    until(rig.flag("held").exists)

    waiter = rig.run().ended(75)

    assert "for other/test_it.py::test_holder" in waiter["waiter"].cause.line
    rig.flag("done").touch()
    holder.ended(0)


@pytest.mark.parametrize("from_the_start", [True, False])
def test_a_hung_vendor_tool_is_the_machines_fault(rig, from_the_start):
    rig.environment["VHIL_DEVICE_QUERY_SECONDS"] = "0.1"
    rig.suite("""
        def test_it(on_device):
            on_device("litter")
            flag("tool.hung").touch()
            on_device("fail", "the driver is stuck")
    """)
    if from_the_start:
        rig.flag("tool.hung").touch()

    run = rig.run().ended(75)

    assert "`sleep 600` timed out" in run.text
    assert run.outcomes == ({} if from_the_start else {"it": "infra"})
    until(lambda: not rig.processes())


FILL = """
def fill():
    with open("disk/filler", "wb", buffering=0) as filler, pytest.raises(OSError):
        while True:
            filler.write(bytes(4096))
"""


@pytest.mark.parametrize(
    ("before", "workers", "tests", "code"),
    [
        ("cat /dev/zero > disk/filler;", 0, "def test_it(): pass", 75),
        (
            "",
            0,
            "def test_it(on_device): on_device('litter'); fill(); on_device('say', 'x' * 9999)",
            75,
        ),
        ("", 1, "def test_it(): fill()\ndef test_later(): pass", 75),
        ("", 0, "def test_regression(): assert False\ndef test_it(): fill()", 1),
    ],
    ids=["from-the-start", "under-a-child", "under-xdist", "after-a-regression"],
)
@pytest.mark.slow
def test_a_full_disk(rig, before, workers, tests, code):
    (rig.root / "disk").mkdir()
    private, mount = ["unshare", "-rm", "sh", "-c"], "mount -t tmpfs -o size=1m none disk"
    try:
        subprocess.run([*private, mount], cwd=rig.root, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs a mount namespace, for a small disk of its own")
    rig.suite(FILL + tests)
    command = shlex.join([*VHIL, "run", "mine", "--target=standin.toml", "--report-dir=disk/run"])

    run = rig.start(*private, f"{mount}; {before} exec {command} -n {workers}").ended(code)

    assert "No space left on device. Free space" in run.text
    assert "Traceback" not in run.text
    until(lambda: not rig.processes())


def test_a_profile_can_share_its_devices_with_other_runs(rig):
    rig.environment["STANDIN_COUNT"] = "1"
    rig.suite("def test_holder(on_device): on_device('meet', 'held', 'done')", "other/test_it.py")
    rig.suite("""
        def test_sharer(on_device): on_device("mark", "leaky", stock=True)
        @pytest.mark.needs("exclusive")
        def test_memory(on_device): on_device("pid")
    """)
    rig.profile('without = ["exclusive"]')
    rig.run("other")
    until(rig.flag("held").exists)
    rig.flag("dev0.busy").touch()

    assert rig.run().ended(0).outcomes == {"sharer": "passed", "memory": "skipped"}
