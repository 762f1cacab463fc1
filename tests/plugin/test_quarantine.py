"""Quarantines, and entries of the profile that have expired or match nothing."""

import pytest

from vhil.core.errors import UsageError
from vhil.profiles.choose import resolve_target

SUITE = """
def test_shaky(): assert 0, "now and then"
def test_steady(): pass
def test_misused(on_device): on_device("no_such_workload")
def test_overdue(): assert 0
def test_long_known(): assert 0, "as listed"
@pytest.mark.nightly
def test_nightly(): pass
"""
KNOWN = """
[[known]]
test = "{}"
link = "https://example.org/1"
package = "torch"
versions = ">=2"
cause = "as listed"
"""


def quarantine(name, expires="2999-01-01"):
    test = f"mine/test_it.py::test_{name}"
    who = 'owner = "infra"\nreason = "a race"'
    return f'[[quarantine]]\ntest = "{test}"\nexpires = {expires}\n{who}\n'


def test_a_quarantine_excuses_one_test_until_it_expires(rig):
    rig.suite(SUITE)
    rig.profile(
        "".join(map(quarantine, ["shaky", "steady", "misused", "nightly", "renamed"]))
        + quarantine("overdue", '"2020-01-01"')
        + KNOWN.format("mine/*_long_known")
        + 'owner = "core"\nexpires = 2020-01-01\n'
        + KNOWN.format("mine/test_it.py::test_lost[*]")
        + KNOWN.format("others/test_it.py::test_elsewhere")
    )

    run = rig.run().ended(1)

    failed = dict.fromkeys(["misused", "overdue", "long_known"], "failed")
    assert run.outcomes == {"shaky": "known", "steady": "passed", **failed}
    assert "infra's quarantine until 2999-01-01 (a race)" in run.text
    assert "test_steady passed, and is in quarantine" in run.text
    notes = [warning.partition(" for ")[2].split(" on ")[0] for warning in run.stored.info.warnings]
    assert [note.partition(". ")[0] for note in notes if note] == [
        "mine/*_long_known expired",
        "mine/test_it.py::test_overdue expired",
        "mine/test_it.py::test_lost[*] matches no test",
        "mine/test_it.py::test_renamed matches no test",
    ]


@pytest.mark.parametrize(
    ("entry", "complaint"),
    [(quarantine("*"), "one test's whole id"), (quarantine("a", '"soon"'), "is not a date")],
)
def test_a_quarantine_names_one_test_and_a_day(tmp_path, entry, complaint):
    (tmp_path / "own.toml").write_text(f'extends = "cpu"\n{entry}')

    with pytest.raises(UsageError, match=complaint):
        resolve_target(str(tmp_path / "own.toml"))
