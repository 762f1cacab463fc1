"""Runs a fault's test without the fault and with it, and says whether it was caught."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vhil.core.errors import Stopped
from vhil.core.locations import ROOT, SUITES
from vhil.core.records import Outcome, Result
from vhil.faults.declaration import Fault
from vhil.faults.loading import hook_of
from vhil.faults.patching import WITNESS_FILE
from vhil.profiles.choose import Target
from vhil.prove.edited_copy import edited_copy
from vhil.run.folders import holding_run_folder
from vhil.run.pytest_process import run_target
from vhil.run.recorder import Recorder
from vhil.run.settings import Settings
from vhil.run.signals import Forwarder

# Long enough for any healthy call on the tiny models, and both runs of a test get the same.
_HANG_SECONDS = 20.0
# From 1 down to 1e-8, in steps of about three.
_SIZES = [float(f"{10 ** (-step / 2):.0e}") for step in range(17)]
_NIGHTLY_ADVICE = "Give its fault nightly=True."


@dataclass(frozen=True)
class Proof:
    verdict: Literal["caught", "missed", "not applicable", "no verdict"]
    reason: str


class Prover:
    def __init__(self, target: Target, folder: Path) -> None:
        self._target = target
        self._folder = folder
        self._controls: dict[bool, list[Result]] = {}
        """By whether they had the short deadline."""

    def run_controls(self, faults: Sequence[Fault]) -> None:
        """Runs every test that is needed once, with no fault."""
        applicable = [fault for fault in faults if not self._inapplicable(fault)]
        for hangs in (False, True):
            if tests := [fault for fault in applicable if fault.hangs == hangs]:
                name = "without-faults" + "-short-deadline" * hangs
                arguments = sorted({fault.argument for fault in tests})
                self._controls[hangs] = self._run(name, tests, arguments, []).read().results

    def prove(self, fault: Fault, size: float | None = None) -> Proof:
        if reason := self._inapplicable(fault):
            return Proof("not applicable", reason)
        controls = [each for each in self._controls[fault.hangs] if _selects(fault, each)]
        if not controls:
            return Proof("missed", f"its test is not in the tier. {_NIGHTLY_ADVICE}")
        if not (sound := [_argument(fault, each) for each in controls if _is_sound(fault, each)]):
            return min(map(_without_a_passing_control, controls), key=_gravity)
        name = fault.name if fault.file.is_relative_to(SUITES) else f"{fault.suite}-{fault.name}"
        name = name if size is None else f"{name}-{size:g}"
        # Of several tests, the first to fail decides.
        options = ["--exitfirst"] * (len(sound) > 1)
        if fault.edits:
            with edited_copy(fault.edits, fault.install) as ran:
                run = self._run(name, [fault], sound, [], options)
        else:
            run = self._run(name, [fault], sound, [hook_of(fault, size)], options)
            ran = any(run.logs.rglob(WITNESS_FILE))
        results = run.read().results
        ended = (each for each in results if each.outcome in (Outcome.FAILED, Outcome.INFRA))
        return judge(fault, next(ended, results[0]), ran)

    def smallest_caught(self, fault: Fault) -> float | None:
        """By bisection, so it takes a fault that is caught at one size to be caught at larger."""
        caught, missed = -1, len(_SIZES)
        while missed - caught > 1:
            middle = (caught + missed) // 2
            if self.prove(fault, _SIZES[middle]).verdict == "caught":
                caught = middle
            else:
                missed = middle
        return _SIZES[caught] if caught >= 0 else None

    def _inapplicable(self, fault: Fault) -> str | None:
        target = self._target
        if lacking := set(fault.needs) - target.capabilities:
            return f"needs {', '.join(sorted(lacking))}"
        if present := set(fault.lacks) & target.capabilities:
            return f"is no fault where there is {', '.join(sorted(present))}"
        if fault.dtypes and target.dtype not in fault.dtypes:
            return f"lies below the rounding noise of {target.dtype}"
        return None

    def _run(
        self,
        name: str,
        faults: Sequence[Fault],
        tests: list[str],
        hooks: list[str],
        options: Sequence[str] = (),
    ) -> Recorder:
        settings = Settings(
            report_dir=self._folder / name,
            target=self._target.argument,
            tier="nightly" if any(fault.nightly for fault in faults) else "premerge",
            managed=True,
            hooks=hooks,
            call_seconds=_HANG_SECONDS if faults[0].hangs else None,
        )
        with holding_run_folder(settings.report_dir, [self._target.name]), Forwarder() as signals:
            recorder = Recorder(self._target, settings)
            run_target(recorder, tests, signals, options, quiet=True)
        # A signal's code is the highest.
        for problem in sorted(recorder.info.problems, key=lambda each: -each.exit_code):
            raise Stopped(_reworded(problem.message), problem.exit_code)
        return recorder


def _reworded(problem: str) -> str:
    """A run's advice is about its command line, which here the faults have made."""
    if problem == "pytest refused its arguments":
        return "pytest cannot find a fault's test. Correct its name in faults.py."
    return problem.replace("Add --tier nightly.", _NIGHTLY_ADVICE)


def judge(fault: Fault, result: Result, ran: bool) -> Proof:
    cause = _cause(result)
    if result.outcome is Outcome.INFRA:
        return Proof("no verdict", cause)
    if not ran:
        failure = f", and the test failed: {cause}" * (result.outcome is Outcome.FAILED)
        return Proof("missed", f"the faulty code never ran{failure}")
    if result.outcome is not Outcome.FAILED:
        return Proof("missed", f"the test's outcome was {result.outcome.value}")
    if not _shows(fault, result):
        return Proof("missed", f"the test failed for another reason: {cause}")
    return Proof("caught", cause)


def _argument(fault: Fault, result: Result) -> str:
    """A built-in test's id is relative to vhil's root, and any other to the working folder."""
    file, separator, test = result.nodeid.partition("::")
    root = ROOT if fault.file.is_relative_to(SUITES) else Path.cwd()
    return f"{os.path.normpath(root / file)}{separator}{test}"


def _selects(fault: Fault, result: Result) -> bool:
    chosen = re.escape(fault.argument)
    return re.match(rf"{chosen}($|/|::|\[)", _argument(fault, result)) is not None


def _is_sound(fault: Fault, control: Result) -> bool:
    # A static check lists every finding, so known ones cannot hide the fault's.
    tolerable = fault.edits and control.outcome is Outcome.KNOWN and not _shows(fault, control)
    return control.outcome is Outcome.PASSED or bool(tolerable)


def _gravity(proof: Proof) -> int:
    return ("missed", "no verdict", "not applicable").index(proof.verdict)


def _cause(result: Result) -> str:
    return f"{result.cause.kind}: {result.cause.line}" if result.cause else ""


def _shows(fault: Fault, result: Result) -> bool:
    return re.search(fault.cause, _cause(result)) is not None


def _without_a_passing_control(control: Result) -> Proof:
    line = control.cause.line if control.cause else control.outcome.value
    if control.outcome is Outcome.SKIPPED:
        return Proof("not applicable", line)
    if control.outcome is Outcome.KNOWN:
        return Proof("not applicable", f"its test has a known issue: {control.known_issue}")
    verdict: Literal["no verdict", "missed"] = (
        "no verdict" if control.outcome is Outcome.INFRA else "missed"
    )
    return Proof(verdict, f"its test does not pass without the fault: {line}")
