"""What the plugin's features share."""

import sys
from functools import cached_property
from pathlib import Path
from typing import NoReturn

import pytest

from vhil.bench import Bench
from vhil.errors import ExitCode, VhilError
from vhil.profiles.choose import resolve_target
from vhil.results.folder import read_target
from vhil.results.records import RunInfo
from vhil.running.folders import run_folder
from vhil.running.settings import Settings

WORKER_INPUT = "vhil_settings"


class Run:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.is_worker = hasattr(config, "workerinput")
        self.collect_only = bool(config.getoption("collectonly"))
        self.settings = _settings(config)
        settings = self.settings
        self.target = resolve_target(settings.target, settings.profile, settings.granted)
        self.folder = self.settings.report_dir / self.target.name

    @cached_property
    def info(self) -> RunInfo:
        """As the run opened. Read from disk, so that xdist workers all see the same machine."""
        return read_target(self.folder).info

    @cached_property
    def usable_devices(self) -> int:
        return sum(device.health in ("ok", "degraded") for device in self.info.devices)

    @cached_property
    def bench(self) -> Bench:
        settings, logs = self.settings, self.folder / "logs"
        bench = Bench(self.target, logs, hooks=settings.hooks, cold=settings.cold, notify=self.say)
        if settings.call_seconds:
            bench.limits = bench.limits.model_copy(update={"call_seconds": settings.call_seconds})
        self.config.add_cleanup(bench.close)
        return bench

    def stop(self, error: VhilError) -> NoReturn:
        """For a report that cannot be written, which leaves only the exit status to say so."""
        status = error.exit_code if self.settings.managed else pytest.ExitCode.TESTS_FAILED
        usage = error.exit_code == ExitCode.USAGE
        pytest.exit(str(error), pytest.ExitCode.USAGE_ERROR if usage else int(status))

    def say(self, message: str) -> None:
        """Reaches the user at once, from inside a test too."""
        capture = self.config.pluginmanager.getplugin("capturemanager")
        if capture is None:
            print(f"vhil: {message}", file=sys.stderr, flush=True)
            return
        with capture.global_and_fixture_disabled():
            print(f"vhil: {message}", file=sys.stderr, flush=True)


RUN = pytest.StashKey[Run]()


def _settings(config: pytest.Config) -> Settings:
    if given := getattr(config, "workerinput", {}).get(WORKER_INPUT):
        return Settings.model_validate_json(given)
    if path := config.getoption("vhil_settings"):
        return Settings.model_validate_json(Path(path).read_bytes())
    target = config.getoption("vhil_target") or config.getini("vhil_target") or "auto"
    return Settings(
        report_dir=run_folder(config.getoption("vhil_report_dir")),
        target=None if target == "auto" else target,
        tier=config.getoption("vhil_tier") or "premerge",
        command=["pytest", *config.invocation_params.args],
    )
