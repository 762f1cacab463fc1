"""Registers the plugin's features, each as a plugin object of its own."""

import pytest

from vhil.errors import VhilError
from vhil.plugin import fixtures
from vhil.plugin.attempts import Attempts
from vhil.plugin.journal import Journal
from vhil.plugin.markers import register_markers
from vhil.plugin.planning import Planner
from vhil.plugin.progress import Progress
from vhil.plugin.state import RUN, Run
from vhil.process.linux import die_with_parent


def register_features(config: pytest.Config) -> None:
    if RUN in config.stash:
        return
    try:
        run = config.stash[RUN] = Run(config)
    except VhilError as error:
        raise pytest.UsageError(str(error)) from None
    register_markers(config)
    features = {"fixtures": fixtures, "planner": Planner(run), "attempts": Attempts(run)}
    if run.is_worker or run.settings.managed:
        die_with_parent()
    if not run.is_worker and not run.collect_only:
        features["journal"] = Journal(run)
        if run.settings.managed:
            features["progress"] = Progress(run)
    for name, feature in features.items():
        config.pluginmanager.register(feature, f"vhil-{name}")
