"""Gives each test an id of its own, and the command that runs it again."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import pytest

from vhil.core.locations import ROOT, SUITES
from vhil.core.secrets import redact_arguments, redact_values
from vhil.plugin.state import Run

ARGUMENT = pytest.StashKey[str]()
"""What selects the test on a command line."""


def path_in_id(path: Path, config: pytest.Config) -> str:
    """As `vhil run` takes it: a built-in suite's from anywhere, and any other from here."""
    if path.is_relative_to(SUITES):
        return os.path.relpath(path, ROOT)
    name = os.path.relpath(path, config.invocation_params.dir)
    # A copy of a built-in test must not pass for it.
    is_a_copy = name.startswith(f"{SUITES.name}/") and os.path.lexists(ROOT / name)
    return f"./{name}" if is_a_copy else name


class Ids:
    def __init__(self, run: Run) -> None:
        self._managed = run.settings.managed
        self._seen: Counter[str] = Counter()

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        argument = f"{path_in_id(item.path, item.config)}::{item.nodeid.partition('::')[2]}"
        item.stash[ARGUMENT] = argument
        # pytest gives a file outside its root folder no usable id.
        name, bracket, parameters = (argument if self._managed else item.nodeid).partition("[")
        nodeid = name + redact_values(bracket + parameters)
        self._seen[nodeid] += 1
        # Two `parametrize` marks can join their ids into the same one.
        if (number := self._seen[nodeid]) > 1:
            nodeid = f"{nodeid[:-1]}#{number}]" if nodeid.endswith("]") else f"{nodeid}[#{number}]"
        node: Any = item
        if nodeid == item.nodeid:
            return
        if hasattr(node, "_id"):  # From pytest 9.2.
            node._id = type(node._id).parse(nodeid)
        else:
            node._nodeid = nodeid


def argument_of(run: Run, nodeid: str) -> str:
    """For a process that has not collected the test."""
    name, separator, test = re.sub(r"\[#\d+\]$|#\d+(?=\]$)", "", nodeid).partition("::")
    if not run.settings.managed and (path := run.config.rootpath / name).is_file():
        name = path_in_id(path, run.config)
    return f"{name}{separator}{test}"


def rerun_command(run: Run, test: str) -> str:
    """For the folder that the run was started in."""
    settings, target = run.settings, run.target.argument
    options = [] if settings.managed else list(_options_of_pytest(run.config))
    built_in = test.startswith(f"{SUITES.name}/") and os.path.lexists(
        ROOT / test.partition("::")[0]
    )
    # `vhil run` may not load the plugins that a user's test or option needs.
    if not settings.managed and (options or not built_in):
        if built_in and run.config.invocation_params.dir != ROOT:
            test = f"{ROOT}/{test}"
        tier = [f"--vhil-tier={settings.tier}"] * (settings.tier != "premerge")
        return _joined(
            ["pytest", test, f"--vhil-target={target}", *tier, *redact_arguments(options)]
        )
    words = ["vhil", "run", test, "--target", target]
    if settings.tier != "premerge":
        words += ["--tier", settings.tier]
    if settings.seed:
        words += ["--seed", str(settings.seed)]
    words += ["--cold"] * settings.cold
    if settings.ray:
        words += ["--ray", settings.ray]
    if settings.pytest_arguments:
        words += ["--", *redact_arguments(settings.pytest_arguments)]
    return _joined(words)


def _joined(words: list[str]) -> str:
    # The same to a shell, but no longer a command to a CI service.
    return shlex.join(words).replace("##", "#''#")


def _options_of_pytest(config: pytest.Config) -> Iterator[str]:
    """The command line, less the tests that it names and vhil's own options."""
    paths = Counter(config.args)
    words = [str(word) for word in config.invocation_params.args]
    left = Counter(words)
    for before, word in pairwise(["", *words]):
        is_ours = word.startswith("--vhil-") or (before.startswith("--vhil-") and "=" not in before)
        # Of a word that is there twice, as in `-k sync sync`, one may be an option's value.
        is_path = paths[word] and (left[word] == paths[word] or not before.startswith("-"))
        left[word] -= 1
        if is_path:
            paths[word] -= 1
        elif not is_ours:
            yield word
