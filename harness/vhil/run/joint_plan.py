"""Makes one plan for a target whose tests need several pytests, one per configuration file."""

from collections.abc import Sequence

import pytest

from vhil.core.errors import UsageError
from vhil.core.records import RunInfo
from vhil.process.linux import describe_exit
from vhil.run.mailbox import Mailbox, unnamed_file
from vhil.run.pytest_call import PytestCall, call_pytest
from vhil.run.signals import Forwarder
from vhil.selection.shards import share_out


def plan_jointly(calls: Sequence[PytestCall], signals: Forwarder) -> RunInfo:
    """Assigns each call its tests. Returns the plan, which is empty after a signal."""
    settings, listed = calls[0].settings, []
    plan = RunInfo(target="")
    for call in calls:
        found = _collect(call, signals)
        if signals.received:
            return plan
        listed.append(found.planned)
        plan.skipped_files |= found.skipped_files
    groups = [{test.nodeid: test.group for test in tests} for tests in listed]
    shares, plan.shard = share_out(groups, settings.durations, settings.shard)
    for call, tests, share in zip(calls, listed, shares, strict=True):
        call.settings.assigned = {test.nodeid: test.nodeid in share for test in tests}
        plan.planned += [test for test in tests if test.nodeid in share]
    return plan


def _collect(call: PytestCall, signals: Forwarder) -> RunInfo:
    found = RunInfo(target="")
    with unnamed_file() as mailbox:
        settings = call.settings.model_copy(update={"listing": "selected", "mailbox": mailbox})
        listing = PytestCall(settings, [*call.arguments, "--collect-only"])
        status = call_pytest(listing, signals, quiet=True)
        posted = Mailbox(mailbox).deliver(found)
    if found.problems:
        raise UsageError(found.problems[0].message)
    refused = status == pytest.ExitCode.USAGE_ERROR
    if (refused or not posted) and not signals.received:
        advice = "Run those suites alone to see all that it says."
        if refused and settings.pytest_arguments:
            advice = "Arguments after -- must suit every suite. Put a suite's own in its `addopts`."
        file = settings.config_file or "vhil's own settings"
        raise UsageError(
            f"cannot collect the tests that run under {file}: pytest {describe_exit(status)}. "
            + advice
        )
    return found
