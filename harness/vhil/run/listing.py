"""Lists required suites' tests in a pytest of its own, which no command line can narrow."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from vhil.core.errors import ExitCode
from vhil.core.locations import ROOT, SUITES
from vhil.core.records import Problem, RunInfo
from vhil.run.config_files import config_file_of
from vhil.run.mailbox import Mailbox, unnamed_file
from vhil.run.pytest_command import pytest_command, pytest_environment
from vhil.run.settings import Settings

_LONGEST_SECONDS = 300
_LAST_LINES = 8


class Listing:
    """Of some built-in suites, or of one folder of the user's. It runs beside the tests."""

    def __init__(self, suites: Mapping[str, Path], settings: Settings, stack: contextlib.ExitStack):
        self._suites = suites
        paths = [str(path) for path in suites.values()]
        self._built_in = all(path == SUITES / name for name, path in suites.items())
        self._mailbox = Mailbox(stack.enter_context(unnamed_file()))
        self._complaints = stack.enter_context(unnamed_file())
        config_file = config_file_of(paths[0])
        own = {"listing": "collected", "managed": True, "mailbox": self._mailbox.path}
        settings = settings.model_copy(update={**own, "config_file": config_file})
        arguments = ["--collect-only", "--assert=plain", *paths]
        if config_file:  # With the user's cache, --last-failed would leave files out.
            arguments += ["-o", f"cache_dir={stack.enter_context(tempfile.TemporaryDirectory())}"]
        environment = pytest_environment(os.environ, config_file)
        environment.pop("PYTEST_ADDOPTS", None)
        settings_file = stack.enter_context(unnamed_file(settings.encode()))
        self._process = subprocess.Popen(
            pytest_command(settings_file, arguments, config_file),
            env=environment,
            # The id of a user's test is relative to the current folder.
            cwd=ROOT if self._built_in else None,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=stack.enter_context(self._complaints.open("wb")),
            start_new_session=True,
        )
        stack.callback(self._process.wait)
        stack.callback(self._process.kill)

    def add_to(self, info: RunInfo) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_LONGEST_SECONDS)
        listed = RunInfo(target=info.target)
        if not self._mailbox.deliver(listed) or listed.problems:
            info.problems.append(Problem(message=self._failure(listed), exit_code=ExitCode.USAGE))
        elif self._built_in:
            for suite in self._suites:
                info.suite_tests[suite] = [t.nodeid for t in listed.planned if t.suite == suite]
        else:
            [suite] = self._suites
            # A file that skips itself here may hold tests on a node, so it needs a result too.
            info.suite_tests[suite] = [*(t.nodeid for t in listed.planned), *listed.skipped_files]

    def _failure(self, listed: RunInfo) -> str:
        what = f"cannot list the tests of {', '.join(self._suites)}"
        if self._built_in:
            return f"{what}. Reinstall vhil."
        said = self._complaints.read_text(errors="replace").strip().splitlines()[-_LAST_LINES:]
        advice = (
            f"{what}, which the profile requires. Make sure that pytest can collect the whole "
            "folder on this machine, with no option from the command line."
        )
        return "\n".join([advice, *([problem.message for problem in listed.problems] or said)])
