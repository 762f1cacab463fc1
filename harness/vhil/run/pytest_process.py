"""Runs one target's pytest processes in turn, and closes its record whatever befalls them."""

from collections.abc import Callable, Sequence

import pytest

from vhil.core.errors import VhilError
from vhil.run.joint_plan import plan_jointly
from vhil.run.pytest_call import PytestCall, call_pytest, pytest_calls
from vhil.run.pytest_command import TERSE
from vhil.run.recorder import Recorder
from vhil.run.signals import Forwarder

_EXIT_FIRST = {"-x", "--exitfirst", "--maxfail=1"}


def run_target(
    recorder: Recorder,
    tests: Sequence[str],
    signals: Forwarder,
    options: Sequence[str] = (),
    quiet: bool = False,
    meanwhile: Callable[[], None] = lambda: None,
) -> None:
    """`tests` are absolute paths or test ids, and `options` are pytest's."""
    try:
        if not signals.received and recorder.inspect() and not signals.received:
            calls = pytest_calls(recorder.open(), tests, [*TERSE, *options])
            if len(calls) > 1:
                recorder.set_plan(plan_jointly(calls, signals))
            _run_in_turn(recorder, calls, signals, quiet, meanwhile)
    except VhilError as error:
        recorder.problem(str(error), error.exit_code)
    if signals.received:
        recorder.stopped_by(signals.received[0])
    recorder.close()


def _run_in_turn(
    recorder: Recorder,
    calls: Sequence[PytestCall],
    signals: Forwarder,
    quiet: bool,
    meanwhile: Callable[[], None],
) -> None:
    def sync() -> None:
        recorder.sync()
        meanwhile()

    done = 0
    for call in calls:
        assigned = call.settings.assigned
        if signals.received or (assigned is not None and not any(assigned.values())):
            continue
        call.settings.done_before = done
        status = call_pytest(call, signals, sync, quiet)
        if not signals.received:
            recorder.pytest_ended(status)
        failed = status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        if failed and _EXIT_FIRST & set(call.arguments):
            return
        done += sum(assigned.values()) if assigned else 0
