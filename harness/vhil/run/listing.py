"""Lists built-in suites' tests in a pytest of its own, which nothing of the user's can narrow."""

import contextlib
import os
import subprocess
from collections.abc import Sequence

from vhil.core.errors import ExitCode
from vhil.core.locations import ROOT, SUITES
from vhil.core.records import Problem, RunInfo
from vhil.run.mailbox import Mailbox, unnamed_file
from vhil.run.pytest_command import pytest_command, pytest_environment
from vhil.run.settings import Settings

_LONGEST_SECONDS = 300


class Listing:
    """It runs beside the tests."""

    def __init__(self, suites: Sequence[str], settings: Settings, stack: contextlib.ExitStack):
        self._suites = suites
        self._mailbox = Mailbox(stack.enter_context(unnamed_file()))
        own = settings.model_copy(
            update={"listing": True, "managed": True, "mailbox": self._mailbox.path}
        )
        arguments = ["--collect-only", "--assert=plain", *(str(SUITES / name) for name in suites)]
        self._process = subprocess.Popen(
            pytest_command(stack.enter_context(unnamed_file(own.encode())), arguments),
            env=pytest_environment(os.environ),
            cwd=ROOT,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        stack.callback(self._process.wait)
        stack.callback(self._process.kill)

    def add_to(self, info: RunInfo) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_LONGEST_SECONDS)
        listed = RunInfo(target=info.target)
        if not self._mailbox.deliver(listed):
            message = f"cannot list the tests of {', '.join(self._suites)}. Reinstall vhil."
            info.problems.append(Problem(message=message, exit_code=ExitCode.USAGE))
            return
        info.suite_tests = {suite: [] for suite in self._suites}
        for test in listed.planned:
            info.suite_tests[test.suite].append(test.nodeid)
