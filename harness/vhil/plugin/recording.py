"""Opens and closes the run where no `vhil run` does: in plain pytest, and on a cluster's node."""

import contextlib
import signal
import sys
from collections.abc import Generator, Iterator

import pytest

from vhil.core.errors import ExitCode, VhilError
from vhil.core.terminal import as_text
from vhil.plugin import RECORDED
from vhil.plugin.state import Run
from vhil.run.closing import conclude
from vhil.run.folders import holding_run_folder
from vhil.run.recorder import Recorder


@contextlib.contextmanager
def _as_children_import(config: pytest.Config) -> Iterator[None]:
    """A copy of the stack on pytest's `pythonpath` is not the one under test."""
    whole = sys.path[:]
    for entry in map(str, config.getini("pythonpath")):
        if entry in sys.path:
            sys.path.remove(entry)
    try:
        yield
    finally:
        sys.path[:] = whole


class Recording:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._on_a_node = run.settings.dealt
        self._interrupted = False
        self._closing = ""
        self._passed = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        run, held = self._run, contextlib.ExitStack()
        run.config.add_cleanup(held.close)
        try:
            if not self._on_a_node:
                held.enter_context(holding_run_folder(run.settings.report_dir, [run.target.name]))
            with _as_children_import(run.config):
                self._recorder = Recorder(run.target, run.settings)
            run.config.stash[RECORDED] = self._take_back_a_pass
            if self._recorder.inspect():
                run.settings, run.on_post = self._recorder.open(), self._recorder.sync
                return
        except VhilError as error:
            run.stop(error)
        self._close()
        reasons = "\n".join(problem.message for problem in self._recorder.info.problems)
        pytest.exit(as_text(reasons), pytest.ExitCode.TESTS_FAILED)

    def pytest_runtest_logstart(self) -> None:
        self._recorder.sync()

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        # pytest stops itself with subclasses of this.
        self._interrupted = excinfo.type is KeyboardInterrupt

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        """After every other plugin, any of which may yet fail the session."""
        try:
            yield
        except BaseException:
            session.exitstatus = pytest.ExitCode.INTERNAL_ERROR
            raise
        finally:
            if self._on_a_node:
                pass  # The driver judges how this pytest ended.
            elif self._interrupted:
                self._recorder.stopped_by(signal.SIGINT)
            else:
                self._recorder.pytest_ended(session.exitstatus)
            code = self._close()
            if code == ExitCode.USAGE:
                session.exitstatus = pytest.ExitCode.USAGE_ERROR
            elif code and session.exitstatus == pytest.ExitCode.OK:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
            self._passed &= session.exitstatus == pytest.ExitCode.OK

    def pytest_unconfigure(self) -> None:
        if self._closing:
            print(as_text(f"\n{self._closing}"))

    def _close(self) -> ExitCode:
        self._recorder.close()
        if self._on_a_node:
            return ExitCode.OK
        code, self._closing = conclude([self._recorder])
        self._passed = code == ExitCode.OK
        return code

    def _take_back_a_pass(self) -> None:
        if self._passed:
            self._recorder.problem("pytest failed after its session had ended", ExitCode.REGRESSION)
            folder = self._run.settings.report_dir
            with contextlib.suppress(VhilError), holding_run_folder(folder, []):
                self._close()
                self.pytest_unconfigure()
