"""What the plugin's features share."""

import contextlib
import sys
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import pytest

from vhil.core.errors import ExitCode, UsageError, VhilError
from vhil.core.records import PlannedTest, Problem, RunInfo
from vhil.core.secrets import redact, watch_environment
from vhil.core.terminal import as_text
from vhil.plugin import ONLY_SHOWING
from vhil.process.pythonpath import pythonpath_hooks
from vhil.profiles.choose import resolve_target
from vhil.run.folders import run_folder
from vhil.run.mailbox import Mailbox
from vhil.run.settings import Settings
from vhil.run.suites import touched_suites
from vhil.supervisor import Supervisor
from vhil.supervisor.fork_server import Sharing
from vhil.supervisor.line_collector import LineCollector

WORKER_INPUT = "vhil_settings"


class Run:
    def __init__(self, config: pytest.Config) -> None:
        if sys.flags.optimize:
            raise UsageError("Python's -O or PYTHONOPTIMIZE strips assertions. Run without it.")
        watch_environment()
        self.config = config
        self.is_worker = hasattr(config, "workerinput")
        self.collect_only = any(config.getoption(name, False) for name in ONLY_SHOWING)
        self.settings = _settings(config)
        settings = self.settings
        self.target = resolve_target(settings.target, settings.profile, settings.granted)
        if not (settings.managed or self.is_worker):
            settings.suites = touched_suites(config.args, self.target.folders)
        self.folder = self.settings.report_dir / self.target.name
        self.on_post: Callable[[], None] = lambda: None

    @property
    def info(self) -> RunInfo:
        """As the run opened, so that xdist workers all see the same machine."""
        assert self.settings.info
        return self.settings.info

    @property
    def logs(self) -> Path:
        assert self.settings.logs
        return self.settings.logs

    def plan(self) -> list[PlannedTest]:
        """As it was posted, here or by a worker."""
        self._mailbox.deliver(self.info)
        return self.info.planned

    def post(self, **fields: Any) -> None:
        """Sends fields of `run.json` to the process that writes it."""
        try:
            self._mailbox.post(**fields)
        except VhilError as error:
            self._exit(error)
        self.on_post()

    @cached_property
    def usable_devices(self) -> int:
        return sum(device.health in ("ok", "degraded") for device in self.info.devices)

    @cached_property
    def supervisor(self) -> Supervisor:
        settings, logs = self.settings, self.logs
        # First, since another hook may be a fault that imports from there.
        hooks = [*pythonpath_hooks(self.config.getini("pythonpath")), *settings.hooks]
        supervisor = Supervisor(self.target, logs, hooks=hooks, cold=settings.cold, notify=self.say)
        if settings.call_seconds:
            supervisor.limits = supervisor.limits.model_copy(
                update={"call_seconds": settings.call_seconds}
            )
        if settings.parents:
            supervisor.fork_server.sharing = Sharing(settings.parents, settings.watching)
        if settings.coverage:
            supervisor.fork_server.lines = LineCollector(self.info.packages)
        self.config.add_cleanup(supervisor.close)
        return supervisor

    def stop(self, error: VhilError) -> NoReturn:
        if self.settings.mailbox:
            with contextlib.suppress(VhilError):  # The exit status then says it alone.
                self._mailbox.post(
                    problems=[Problem(message=str(error), exit_code=error.exit_code)]
                )
        self._exit(error)

    def say(self, message: str) -> None:
        """Reaches the user at once, from inside a test too."""
        capture = self.config.pluginmanager.getplugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
            print(as_text(redact(f"vhil: {message}")), file=sys.stderr, flush=True)

    @cached_property
    def _mailbox(self) -> Mailbox:
        assert self.settings.mailbox
        return Mailbox(self.settings.mailbox)

    def _exit(self, error: VhilError) -> NoReturn:
        status = error.exit_code if self.settings.managed else pytest.ExitCode.TESTS_FAILED
        usage = error.exit_code == ExitCode.USAGE
        pytest.exit(as_text(str(error)), pytest.ExitCode.USAGE_ERROR if usage else int(status))


RUN = pytest.StashKey[Run]()


def _settings(config: pytest.Config) -> Settings:
    if given := getattr(config, "workerinput", {}).get(WORKER_INPUT):
        return Settings.decode(given)
    if path := config.getoption("vhil_settings"):
        return Settings.decode(Path(path).read_bytes())
    target = config.getoption("vhil_target") or config.getini("vhil_target") or "auto"
    return Settings(
        report_dir=run_folder(config.getoption("vhil_report_dir")),
        target=None if target == "auto" else target,
        tier=config.getoption("vhil_tier") or "premerge",
        command=["pytest", *config.invocation_params.args],
    )
