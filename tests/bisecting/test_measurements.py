"""From a history of nights to the commit that made a measurement worse."""

import json
import shlex

import pytest

from rig.checkouts import Checkout
from rig.runs import VHIL

SUITE = """
def test_sync(record):
    from verl import sync
    record.measure("held", sync.megabytes, unit="MB", kind="memory")
"""


@pytest.mark.slow
def test_the_printed_command_finds_the_commit(rig):
    checkout, versioned = Checkout(rig.root / "verl"), {"__init__": "__version__ = '1.0'"}
    rig.suite(SUITE)
    rig.environment["PYTHONPATH"] += f":{checkout.path}"
    for night, sizes in enumerate([[400], [400, 1600, 1600]]):
        for size in sizes:
            checkout.commit(sync=f"megabytes = {size}", **versioned)
        rig.run("mine", "--report-dir", f"nights/{night}").ended(0)
    culprit = checkout.commits[2]

    rig.start(*VHIL, "gate", "nights/1", "--baseline", "nights").ended(0)
    [change] = json.loads((rig.root / "reports/gate/verdict.json").read_text())["changes"]
    [command] = change["bisect"]
    proposed = rig.start(*VHIL, "bisect", "nights").ended(0)
    words = [word for word in shlex.split(command)[1:] if not word.startswith("--limit")]
    found = rig.start(*VHIL, *words).ended(0)

    assert command in proposed.text
    assert "--limit=800" in command
    assert "held is 400 at the good end and 1,600 MB at the bad one" in found.text
    assert f"## verl {culprit[:10]}" in found.text
    assert "worsened held in `test_sync`" in found.text
