"""Real logs from public reports, where they are at hand. Their labels are model-labelled."""

import json
from pathlib import Path

import pytest

from vhil.triage import triage_files

LOGS = Path(__file__).parents[3] / "shared" / "samples" / "logs"
MISSES = LOGS.with_name("triage-misses")


@pytest.mark.skipif(not LOGS.is_dir(), reason="the sample logs are not beside this checkout")
def test_every_sample_gets_its_label():
    labels = [json.loads(line) for line in (LOGS / "labels.jsonl").read_text().splitlines()]
    assert labels
    for label in labels:
        triage = triage_files([LOGS / label["file"]])

        assert triage.failed == label["failed"], label["file"]
        assert triage.kind in label["kinds"], label["file"]
        assert (triage.rank, triage.operator) == (label["rank"], label["operator"]), label["file"]
        if triage.failed:
            assert any(words in triage.line for words in label["cause_contains"]), label["file"]


@pytest.mark.skipif(not MISSES.is_dir(), reason="the sample logs are not beside this checkout")
def test_every_hard_case_gets_its_answer():
    labels = [json.loads(line) for line in (MISSES / "expected.jsonl").read_text().splitlines()]
    assert labels
    for label in labels:
        triage = triage_files([MISSES / label["name"]])

        assert triage.failed == label["failed"], label["name"]
        assert triage.kind in label.get("kinds", [triage.kind]), label["name"]
        assert triage.blame == label.get("blame", triage.blame), label["name"]
        if triage.failed:
            assert any(words in triage.line for words in label["cause_contains"]), label["name"]
