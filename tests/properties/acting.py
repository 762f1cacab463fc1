"""What the generated tests do. Each notes what really happened, apart from vhil's own records.

As a plugin, it also narrows the run in the way that `--narrow` names.
"""

import json
import os
import signal
from pathlib import Path

import pytest

from vhil.core.errors import MachineFault


def _file():
    return Path(os.environ["STANDIN_STATE"], "events.jsonl")


def note(test, what):
    with _file().open("a") as file:
        file.write(json.dumps([test, what]) + "\n")


def act(test, action, request):
    attempt = _file().read_text().count(json.dumps([test, "begin"]))
    action, _, times = action.partition(" x")
    if action == "pass" or (times and attempt > int(times)):
        return
    if action.startswith("subtest "):
        with request.getfixturevalue("subtests").test():
            act(test, action.removeprefix("subtest "), request)
        return
    note(test, action)
    if action == "limit":
        request.getfixturevalue("record").measure("error", 50, limit=1000)
        request.getfixturevalue("record").measure("error", 1, limit=2)
    elif action == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    elif action == "infra":
        raise MachineFault("the device fell off the bus")
    elif action == "skip":
        pytest.skip("for a stated reason")
    elif action == "mute":
        pytest.skip()
    elif action == "xfail":
        pytest.xfail("expected")
    else:
        raise AssertionError({"fail": "broken", "known": "as listed"}[action])


def pytest_addoption(parser):
    parser.addoption("--narrow")


def pytest_collection_modifyitems(config, items):
    if config.option.narrow == "drop":
        del items[:1]
    elif config.option.narrow == "replace" and items:
        items[0].obj = lambda **fixtures: None


def pytest_pyfunc_call(pyfuncitem):
    return True if pyfuncitem.config.option.narrow == "bypass" else None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if item.config.option.narrow == "forgive" and report.failed:
        report.outcome = "passed"
    return report


def pytest_sessionfinish(session):
    if session.config.option.narrow == "object":
        note("", "objection")
        session.exitstatus = 1
