"""Runs the test on one point, through `vhil run`."""

import os
from collections.abc import Sequence
from pathlib import Path

from vhil.bisect.history import History, Stack, Unusable
from vhil.bisect.journal import Journal, Purpose, Trial
from vhil.bisect.tethered import last_line, run_tethered
from vhil.core.errors import ExitCode, Stopped, UsageError
from vhil.core.packages import NAMES
from vhil.core.records import Outcome, Result
from vhil.core.secrets import redact
from vhil.process.linux import describe_exit
from vhil.results.digest import cause_of
from vhil.results.folder import TargetRun, is_target, read_target
from vhil.results.merge import cannot_attach
from vhil.run.suites import locate_suite

# Not `-m vhil`, which would put a checkout in the current folder first on the path.
_RUN_VHIL = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "from vhil.cli.main import main; sys.exit(main())"
)
_SIGNALS = (ExitCode.INTERRUPTED, ExitCode.TERMINATED)
_STACK_PREFIXES = ("VLLM_", "VERL_", "TORCH", "PYTORCH_", "ATEN_")


def stack_variables() -> list[str]:
    """Those that every run inherits and that steer the stack, as `NAME=value`."""
    return sorted(f"{k}={v}" for k, v in os.environ.items() if k.startswith(_STACK_PREFIXES))


class Attempts:
    def __init__(
        self, history: History, journal: Journal, test: str, target: str, options: Sequence[str]
    ) -> None:
        self._history = history
        self._journal = journal
        self._test = test
        self._target = target
        self._options = options

    def __call__(self, point: str, purpose: Purpose, failure: Trial | None) -> Trial:
        folder = self._journal.new_run_folder(self._history.label(point))
        trial = Trial(point=point, purpose=purpose, folder=folder.name)
        try:
            stack = self._history.prepare(point, folder)
        except Unusable as error:
            trial.obstacle, trial.transient, trial.ran = str(error), True, False
        else:
            # Of several tests, the one that fails at the bad end is followed.
            self._run(trial, stack, failure.test_path if failure else self._test, folder)
        trial.obstacle = redact(trial.obstacle)
        return trial

    def _run(self, trial: Trial, stack: Stack, test: str, folder: Path) -> None:
        log = folder / "output.log"
        arguments = ["run", test, *self._options, f"--report-dir={folder}"]
        # These runs are expected to fail, and are not the job's own result.
        variables = {k: v for k, v in stack.variables.items() if k != "GITHUB_STEP_SUMMARY"}
        status = run_tethered([str(stack.python), "-c", _RUN_VHIL, *arguments], variables, log)
        if status in _SIGNALS:
            raise Stopped("the test run was stopped. Give the same command to go on.", status)
        if is_target(folder / self._target):
            run = read_target(folder / self._target)
            self._check_identity(run, stack)
            read_verdict(trial, run)
            for name, reason in stack.left_out.items():
                if not run.results and name in trial.obstacle:
                    trial.obstacle = f"{name} cannot be installed beside it: {reason}"
        else:
            trial.obstacle = f"vhil run {describe_exit(status)}: {last_line(log)}"
            trial.transient, trial.machine = True, status == ExitCode.MACHINE

    def _check_identity(self, run: TargetRun, stack: Stack) -> None:
        history = self._history
        found = run.info.packages.get(history.module)
        if history.module in NAMES and not (found and history.identify(found) == stack.identity):
            other = found and (found.commit or found.version)
            raise UsageError(
                f"the test was to import {history.package} {stack.identity}, and found {other}. "
                "Take that copy off the profile's PYTHONPATH, or whatever else puts it first."
            )


def is_failure(result: Result) -> bool:
    return result.outcome in (Outcome.FAILED, Outcome.KNOWN) and not cannot_attach(result)


def read_verdict(trial: Trial, run: TargetRun) -> None:
    # A failure that is news goes before one that the profile lists.
    failures = sorted(filter(is_failure, run.results), key=lambda r: r.outcome is Outcome.KNOWN)
    ran = [result for result in run.results if result.outcome is not Outcome.SKIPPED]
    unjudged = [result for result in ran or run.results if result.outcome is not Outcome.PASSED]
    problems = run.info.problems
    if failures:
        trial.cause, trial.test = cause_of(failures[0]), failures[0].nodeid
        trial.test_path = locate_suite(trial.test)
    elif ran and not unjudged:
        trial.passed = True
    elif problems or not unjudged:
        trial.obstacle = problems[0].message if problems else "no test ran"
        trial.machine = any(problem.exit_code == ExitCode.MACHINE for problem in problems)
        trial.transient = not any(problem.exit_code == ExitCode.USAGE for problem in problems)
    else:
        outcome = unjudged[0].outcome
        trial.obstacle = f"{outcome.value}: {cause_of(unjudged[0]).line}"
        trial.machine = outcome is Outcome.INFRA
        trial.transient = outcome in (Outcome.INFRA, Outcome.NOT_RUN)
