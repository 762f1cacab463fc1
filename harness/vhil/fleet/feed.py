"""The pytest plugin of a task: it plans as any run does, then runs the tests that it is dealt."""

import json
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import cast

import pytest

from vhil.core.errors import ExitCode, VhilError
from vhil.core.records import Outcome, Problem
from vhil.fleet.messages import MANIFEST_FILE, Entry
from vhil.plugin.attempts import RESULT_ATTRIBUTE
from vhil.plugin.ids import ARGUMENT, rerun_command
from vhil.plugin.markers import DEMANDS
from vhil.plugin.planning import Planner, engine_group
from vhil.plugin.state import RUN, Run
from vhil.results.folder import write_file


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--vhil-feed", type=int, help="a descriptor, with a list of test ids a line")
    parser.addoption("--vhil-devices", type=int, help="the most that a test may lease")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(RemoteTestLoop(), "vhil-feed")


class RemoteTestLoop:
    def __init__(self) -> None:
        self._machine_failed = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        run = session.config.stash[RUN]
        manifest = json.dumps([asdict(_entry(run, item)) for item in session.items])
        try:
            _require_folders(run)
            write_file(run.folder / MANIFEST_FILE, manifest.encode())
        except VhilError as error:
            run.stop(error)
        items = {item.nodeid: item for item in session.items}
        with os.fdopen(session.config.getoption("vhil_feed")) as feed:
            for line in feed:
                if not self._run_batch(session, [items[nodeid] for nodeid in json.loads(line)]):
                    break
        return True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if encoded := getattr(report, RESULT_ATTRIBUTE, None):
            self._machine_failed |= json.loads(encoded)["outcome"] == Outcome.INFRA

    def _run_batch(self, session: pytest.Session, batch: list[pytest.Item]) -> bool:
        """Says whether to go on. After a fault of the machine, other devices take the rest."""
        config = session.config
        planner = config.pluginmanager.get_plugin("vhil-planner")
        cast(Planner, planner).warm_for(batch)
        for item, following in zip(batch, [*batch[1:], None], strict=True):
            demands = item.stash[DEMANDS]
            most = demands.device_count(config.getoption("vhil_devices"))
            item.stash[DEMANDS] = replace(demands, most_devices=most)
            config.hook.pytest_runtest_protocol(item=item, nextitem=following)
            if self._machine_failed or session.shouldfail or session.shouldstop:
                return False
        return True


def _entry(run: Run, item: pytest.Item) -> Entry:
    demands, rerun = item.stash[DEMANDS], rerun_command(run, item.stash.get(ARGUMENT, item.nodeid))
    fewest, most = demands.fewest_devices, demands.most_devices
    unmet = demands.unmet(run.target.profile.device, run.info.capabilities, fewest)
    return Entry(item.nodeid, engine_group(item), fewest, most, not unmet, rerun)


def _require_folders(run: Run) -> None:
    """These do not travel, and without the first the node would test another stack."""
    profile = run.target.profile
    folders = profile.environment.get("PYTHONPATH", "").split(os.pathsep)
    folders += [source.path for _, source in profile.models if source]
    if absent := [folder for folder in folders if folder and not Path(folder).exists()]:
        message = (
            f"it has no {', '.join(absent)}, which the profile names. Models and PYTHONPATH are "
            "not sent: put them at the same absolute path on every node."
        )
        run.post(problems=[Problem(message=message, exit_code=ExitCode.USAGE)])
