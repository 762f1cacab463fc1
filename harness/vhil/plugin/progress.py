"""A line a test, in place of pytest's dots."""

from functools import cached_property

import pytest

from vhil.core.records import Result
from vhil.core.text import one_line
from vhil.plugin.state import Run
from vhil.results.console import progress_line
from vhil.results.digest import TROUBLE


class Progress:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._done = run.settings.done_before

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self) -> None:
        if self._done:
            return
        info = self._run.info
        stack = ", ".join(f"{name} {package.version}" for name, package in info.packages.items())
        devices = f"{len(info.devices)} x {info.devices[0].name}"
        print(one_line(f"{info.target} ({info.dtype}, {info.tier}) on {devices}: {stack}"))
        for warning in info.warnings:
            print(one_line(f"warning: {warning}"), flush=True)

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str]:
        return "", "", ""

    def show(self, result: Result) -> None:
        self._done += 1
        is_quiet = self._run.settings.quiet
        if result.outcome in TROUBLE or not is_quiet:
            print(progress_line(result, self._done, self._total), flush=True)
        if result.outcome in TROUBLE and is_quiet and result.logs:
            print(f"  log: {one_line(str(self._run.folder / result.logs[0]))}", flush=True)

    @cached_property
    def _total(self) -> int:
        return len(self._run.plan())
