"""Registers the plugin's features, each as a plugin object of its own."""

import pytest

from vhil.core.errors import VhilError
from vhil.core.secrets import redact
from vhil.core.terminal import as_text
from vhil.plugin import fixtures
from vhil.plugin.attempts import Attempts
from vhil.plugin.covering import Covering
from vhil.plugin.ids import Ids
from vhil.plugin.journal import Journal
from vhil.plugin.markers import register_markers
from vhil.plugin.planning import Planner
from vhil.plugin.progress import Progress
from vhil.plugin.recording import Recording
from vhil.plugin.scheduling import Scheduling
from vhil.plugin.state import RUN, Run
from vhil.process.linux import die_with_parent


def register_features(config: pytest.Config) -> None:
    if RUN in config.stash:
        return
    if hasattr(config, "workerinput") or config.getoption("vhil_settings"):
        die_with_parent()
    try:
        run = config.stash[RUN] = Run(config)
    except VhilError as error:
        raise pytest.UsageError(as_text(redact(str(error)))) from None
    register_markers(config)
    features = {
        "fixtures": fixtures,
        "ids": Ids(run),
        "planner": Planner(run),
        "attempts": Attempts(run),
    }
    if run.settings.coverage and not run.collect_only:
        features["covering"] = Covering(run)
    if not run.is_worker and not run.collect_only:
        progress = Progress(run) if run.settings.managed else None
        features["journal"] = Journal(run, progress.show if progress else lambda result: None)
        if run.settings.mailbox is None:
            features["recording"] = Recording(run)
        features["scheduling"] = Scheduling(run)
        if progress:
            features["progress"] = progress
    for name, feature in features.items():
        config.pluginmanager.register(feature, f"vhil-{name}")
