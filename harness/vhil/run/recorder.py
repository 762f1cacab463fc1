"""The one writer of a target's `run.json`. It lives in the process that holds the run's folder."""

import contextlib
import signal
import time
from collections.abc import Callable

import pytest

from vhil.core.errors import ExitCode, VhilError
from vhil.core.locations import SUITES
from vhil.core.records import Outcome, Problem, RunInfo
from vhil.process.linux import describe_exit
from vhil.profiles.choose import Target
from vhil.results.folder import INFO, TargetRun, encode, parse_info, read_results, write_file
from vhil.results.ownership import stamps
from vhil.run.folders import prepare_target_folder
from vhil.run.listing import Listing
from vhil.run.mailbox import Mailbox, unnamed_file
from vhil.run.opening import describe_run, inspect_machine, now
from vhil.run.settings import Settings
from vhil.selection.coverage_record import PARTS
from vhil.supervisor.children import late_leaks, log_folders

_QUICK_SECONDS = 0.05


class Recorder:
    def __init__(self, target: Target, settings: Settings) -> None:
        """Puts the target on record as unfinished, so that nothing that follows can hide it."""
        self.target = target
        self.folder = settings.report_dir / target.name
        self.info = describe_run(target, settings)
        self.logs = settings.logs or prepare_target_folder(self.folder)
        self._earlier_parts = set(self.folder.glob(PARTS))
        self.before_closing: Callable[[], None] = lambda: None
        self._settings = settings
        self._stack = contextlib.ExitStack()
        self._mailbox: Mailbox | None = None
        self._listings: list[Listing] = []
        self._accounted_for: set[str] = set()
        """The failed tests and the problems of the pytests that have ended."""
        self._unsaved, self._next_save = False, 0.0
        write_file(self.folder / INFO, encode(self.info, indent=1))

    def inspect(self) -> bool:
        """Says whether tests can run on this machine."""
        inspect_machine(self.target, self.info)
        self._save()
        return not self.info.problems

    def open(self) -> Settings:
        """Returns the settings for the processes that will run the tests."""
        self._mailbox = Mailbox(self._stack.enter_context(unnamed_file()))
        own = {"target": self.target.argument, "logs": self.logs, "mailbox": self._mailbox.path}
        settings = self._settings.model_copy(update={**own, "info": self.info})
        suites = [suite for suite in settings.suites if suite in self.info.needed_suites]
        folders = self.target.folders
        built_in = {suite: SUITES / suite for suite in suites if suite not in folders}
        wanted = [built_in, *({suite: folders[suite]} for suite in suites if suite in folders)]
        self._listings = [Listing(each, settings, self._stack) for each in wanted if each]
        return settings

    def set_plan(self, plan: RunInfo) -> None:
        self.info.planned, self.info.shard = plan.planned, plan.shard
        self.info.skipped_files = plan.skipped_files
        self._save()

    def sync(self) -> None:
        if self._mailbox and self._mailbox.deliver(self.info):
            self._unsaved = True
        if self._unsaved and (began := time.monotonic()) >= self._next_save:
            self._save()
            # A large record is slow to write, so news that comes fast is saved together.
            took = time.monotonic() - began
            self._unsaved, self._next_save = False, began + 20 * took * (took > _QUICK_SECONDS)

    def problem(self, message: str, exit_code: int) -> None:
        if (problem := Problem(message=message, exit_code=exit_code)) not in self.info.problems:
            self.info.problems.append(problem)

    def stopped_by(self, number: int) -> None:
        self.problem(f"stopped by {signal.Signals(number).name}", 128 + number)

    def pytest_ended(self, status: int) -> None:
        """If pytest reports failure, the run is not green, whatever its results say."""
        self.sync()
        if status in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            return
        results = self.read().results
        failed = {r.nodeid for r in results if r.outcome in (Outcome.FAILED, Outcome.INFRA)}
        problems = {problem.message for problem in self.info.problems} - self._accounted_for
        explained = problems | (failed - self._accounted_for)
        if status in (pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.INTERRUPTED):
            if not explained:
                message = f"pytest {describe_exit(status)}, though no test's result says why"
                self.problem(message, ExitCode.REGRESSION)
        elif problems:
            pass
        elif status == pytest.ExitCode.USAGE_ERROR:
            self.problem("pytest refused its arguments", ExitCode.USAGE)
        elif status == pytest.ExitCode.INTERNAL_ERROR:
            self.problem("pytest, a plugin or a conftest.py met an error", ExitCode.USAGE)
        elif status == ExitCode.MACHINE:
            self.problem(f"the disk of {self.folder}, or of TMPDIR, was full", status)
        else:
            self.problem(f"pytest {describe_exit(status)}", ExitCode.REGRESSION)
        self._accounted_for |= failed | {problem.message for problem in self.info.problems}

    def close(self) -> None:
        with self._stack:
            self.sync()
            if self.info.planned or not self.info.problems:
                for listing in self._listings:
                    listing.add_to(self.info)
        self._mailbox, self._listings = None, []
        for leak in late_leaks(self.logs):
            self.problem(leak, ExitCode.REGRESSION)
        folders = log_folders(self.logs, (test.nodeid for test in self.info.planned))
        folders += [self.logs / node.name for node in self.info.nodes]
        written = (path for folder in folders for path in folder.rglob("*") if not path.is_dir())
        parts = self.folder.glob(PARTS) if self.info.coverage else ()
        own = [part for part in parts if part not in self._earlier_parts]
        self.info.files = stamps([*written, *own], self.folder)
        if self._settings.spared is not None:
            self._need_only_what_was_selected()
        self.before_closing()
        self.info.finished = now()
        if self.info.unsettled:
            others = read_results(self.folder, RunInfo(target=self.info.target)).results
            settled = {result.nodeid for result in others}
            self.info.unsettled = [r for r in self.info.unsettled if r.nodeid not in settled]
        self._save()

    def _need_only_what_was_selected(self) -> None:
        info = self.info
        for suite in [suite for suite, tests in info.suite_tests.items() if not tests]:
            del info.suite_tests[suite]
            for suites in (info.needed_suites, info.required_suites):
                suites[:] = [each for each in suites if each != suite]
        is_narrowed = self._settings.pytest_arguments and info.suite_tests
        if not (info.planned or info.shard.plan_size or info.problems or is_narrowed):
            info.nothing_affected = "; ".join(info.selection_reasons)

    def read(self) -> TargetRun:
        """As the gate will find it, and with whatever a full disk kept out of the file."""
        return read_results(self.folder, parse_info(encode(self.info), self.folder / INFO))

    def _save(self) -> None:
        try:
            write_file(self.folder / INFO, encode(self.info, indent=1))
        except VhilError as error:
            self.problem(str(error), error.exit_code)
