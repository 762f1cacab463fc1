import numpy as np
import pytest

from vhil import Mismatch, assert_same_tensors
from vhil.checks.evidence import assert_ran_as
from vhil.checks.record import Record
from vhil.core.engine_spec import Activity, Startup


def ran_as(mode, traced=1, graph_mode="NONE", breakable=False, **did):
    record = Record()
    assert_ran_as(mode, [Startup(1, traced, graph_mode, 0, breakable)], [Activity(**did)], record)
    return record.facts[mode]


def test_evidence_is_recorded():
    assert ran_as("full", graph_mode="FULL_DECODE_ONLY", steps=3, replays=2)["replays"] == [2]
    assert ran_as("eager", traced=0, steps=1, eager_layers=2)["eager_layers"] == [2]


@pytest.mark.parametrize(
    ("mode", "facts", "complaint"),
    [
        ("eager", {"steps": 0}, "ran nothing"),
        ("eager", {"eager_layers": 2, "replays": 1}, "replayed 1 graphs"),
        ("compile", {"traced": 0}, "nothing was compiled"),
        ("compile", {"eager_layers": 2}, "the interpreter ran 2 layers"),
        ("piecewise", {"graph_mode": "PIECEWISE"}, "no graph was replayed"),
        ("full", {"graph_mode": "PIECEWISE", "replays": 5}, "lowered the graph mode to PIECEWISE"),
    ],
)
def test_a_mode_without_proof_fails(mode, facts, complaint):
    with pytest.raises(AssertionError, match=complaint):
        ran_as(mode, **{"steps": 1, **facts})


def test_breakable_graphs_need_replays_and_no_compiler():
    facts = {"traced": 0, "graph_mode": "PIECEWISE", "steps": 3, "eager_layers": 2}

    assert ran_as("piecewise", breakable=True, replays=4, **facts)["replays"] == [4]
    with pytest.raises(AssertionError, match="no graph was replayed"):
        ran_as("piecewise", breakable=True, **facts)
    for mode, breakable in [("compile", True), ("piecewise", False)]:
        with pytest.raises(AssertionError, match="nothing was compiled"):
            ran_as(mode, breakable=breakable, **facts)


def test_differing_tensors_are_named_with_their_rank():
    good = {"norm": "a", "head": "b"}

    assert_same_tensors([good, good], [good, good], "synced")
    with pytest.raises(Mismatch, match="on rank 1, 2 of 2 tensors differ: head, norm"):
        assert_same_tensors([good, {"norm": "c"}], [good, good], "synced")


@pytest.mark.parametrize(("got", "expected"), [([], []), ([{}], [{}]), ([], [{"a": "b"}])])
def test_nothing_to_compare_is_a_failure(got, expected):
    with pytest.raises(Mismatch):
        assert_same_tensors(got, expected, "synced")


def test_the_worst_measurement_is_kept_and_evidence_is_plain():
    record = Record()
    for value, limit in [(1, 10), (0.5, 1), (2, 100)]:
        record.measure("error", value, limit=limit)
    record.evidence(sizes={2, 1}, count=np.int64(3))

    assert record.measurements["error"].value == 0.5
    assert record.facts == {"sizes": [1, 2], "count": 3}
    record.measure("error", float("nan"), limit=1)
    assert record.measurements["error"].value is None


@pytest.mark.parametrize(("full", "piecewise", "lacking"), [(3, 0, "piecewise"), (0, 3, "full")])
def test_full_and_piecewise_needs_both_kinds_of_graph(full, piecewise, lacking):
    facts = {"graph_mode": "FULL_AND_PIECEWISE", "steps": 3, "replays": 9}

    assert ran_as("full_and_piecewise", full_graph_passes=1, piecewise_passes=2, **facts)
    with pytest.raises(AssertionError, match=f"no {lacking} graph was replayed"):
        ran_as("full_and_piecewise", full_graph_passes=full, piecewise_passes=piecewise, **facts)
