import subprocess
import sys
from dataclasses import replace

import pytest

from vhil.cli.main import main
from vhil.core.locations import ROOT
from vhil.core.records import Cause, Outcome, Result
from vhil.faults.loading import built_in_faults
from vhil.prove.choosing import shown_test
from vhil.prove.prover import judge

FAULTS = {fault.name: fault for fault in built_in_faults()}
FAULT = replace(FAULTS["strides-ignored"], cause="mismatch.*transposed")


def result(outcome, line="transposed differs"):
    return Result(nodeid="t", suite="s", outcome=outcome, cause=Cause(kind="mismatch", line=line))


@pytest.mark.parametrize(
    ("ended", "ran", "verdict", "reason"),
    [
        (result(Outcome.FAILED), True, "caught", "transposed"),
        (result(Outcome.FAILED), False, "missed", "never ran"),
        (result(Outcome.FAILED, "out of memory"), True, "missed", "another reason"),
        (result(Outcome.PASSED), True, "missed", "passed"),
        (result(Outcome.KNOWN), True, "missed", "known"),
        (result(Outcome.INFRA), True, "no verdict", ""),
    ],
)
def test_only_the_right_failure_counts(ended, ran, verdict, reason):
    proof = judge(FAULT, ended, ran)

    assert proof.verdict == verdict
    assert reason in proof.reason


@pytest.mark.parametrize("tier", ["premerge", "nightly"])
def test_every_faults_test_is_in_its_tier(tier):
    command = [sys.executable, "-m", "pytest", "suites", "--co", "-q", f"--vhil-tier={tier}"]
    collected = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout

    faults = [fault for fault in FAULTS.values() if tier == "nightly" or not fault.nightly]
    assert [
        shown_test(fault) for fault in faults if f"\n{shown_test(fault)}" not in f"\n{collected}"
    ] == []


def test_the_docs_list_every_fault():
    page = (ROOT / "docs" / "faults.md").read_text()

    assert [name for name in FAULTS if f"`{name}`" not in page] == []


def test_a_misspelt_fault_gets_the_nearest_name(capsys):
    assert main(["prove", "strides-ignore"]) == 2
    assert "Did you mean 'strides-ignored'?" in capsys.readouterr().err


def test_proving_nothing_is_not_a_pass(capsys, tmp_path):
    code = main(["prove", "sleep-frees-nothing", "--target", "cpu", "--report-dir", str(tmp_path)])

    assert code == 1
    assert "not applicable" in capsys.readouterr().out


def test_no_two_built_in_faults_have_one_name():
    assert len(FAULTS) == len(built_in_faults())
