"""The rank, operator and phase of a cause."""

import pytest

from triage.logs import (
    ENGINE_DEAD,
    STEPS,
    TIMEOUT,
    engine_error,
    main_traceback,
    prefixed,
    ray_failure,
    traceback,
)
from vhil.triage import triage_text


@pytest.mark.parametrize(
    ("log", "rank"),
    [
        (engine_error("KeyError: 1", "Worker_TP3"), 3),
        (engine_error("KeyError: 1", "Worker_DP1_TP0_EP2"), 2),
        (engine_error("KeyError: 1", "EngineCore_DP6"), 6),
        (prefixed("[rank11]: ", main_traceback("KeyError: 1")), 11),
        (main_traceback("KeyError: 1\n[ERROR] (PID:5, Device:0, RankID:9) ERR99999"), 9),
        (
            main_traceback("KeyError: 1")
            + "Root Cause (first observed failure):\n[0]:\n  rank      : 4 (local_rank: 0)\n",
            4,
        ),
        (ray_failure("KeyError: 1"), None),
    ],
)
def test_rank(log, rank):
    assert triage_text(log).rank == rank


def test_ranks_that_interleave_are_kept_apart_and_folded():
    logs = [engine_error(f"ValueError: {r} rows", f"Worker_TP{r}").split("\n") for r in (2, 0, 1)]

    triage = triage_text("\n".join(line for lines in zip(*logs, strict=True) for line in lines))

    assert (triage.rank, triage.ranks) == (2, (0, 1, 2))


def test_the_faulting_kernel_outranks_the_operator_in_the_headline():
    triage = triage_text(
        engine_error(
            "RuntimeError: The Inner error is reported as above. The operator name is aclnnAdd.\n"
            "Since the operator is called asynchronously, the stacktrace may be inaccurate.\n"
            "    Aicore kernel execute failed, fault kernel_name=paged_attention_0, program id=3"
        )
    )

    assert triage.operator == "paged_attention_0"
    assert triage.asynchronous
    assert "innocent code" in triage.advice


def test_a_timeout_names_its_collective_and_blames_nobody():
    triage = triage_text(TIMEOUT)

    assert (triage.operator, triage.blame, triage.asynchronous) == (
        "BROADCAST",
        "undetermined",
        False,
    )


@pytest.mark.parametrize(
    ("function", "phase"),
    [
        ("profile_run", "profile-run"),
        ("capture_model", "graph-capture"),
        ("update_weights_from_ipc", "weight-sync"),
        ("execute_dummy_batch", "dummy-batch"),
        ("something_new", None),
    ],
)
def test_phase(function, phase):
    assert triage_text(traceback("KeyError: 1", function=function)).phase == phase


def test_a_failure_with_no_traceback_takes_its_phase_from_progress():
    assert triage_text(STEPS + "Killed\n").phase == "training"


def test_a_crash_takes_its_phase_from_the_stack_that_follows():
    log = 'Fatal Python error: Segmentation fault\n  File "runner.py", line 7 in capture_model\n'

    assert triage_text(log).phase == "graph-capture"


def test_a_device_that_loses_its_heartbeat_is_the_machines_fault():
    log = engine_error("RuntimeError: NPU function error: 507010\nDevice[3] lost heartbeat.")

    assert (triage_text(log).kind, triage_text(log).blame) == ("hardware-fault", "machine")


def test_a_wrapper_alone_is_said_to_be_one():
    assert "not its cause" in triage_text(ENGINE_DEAD).advice
