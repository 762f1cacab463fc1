import pytest

from results.building import result, write_run
from vhil.core.records import Cause


def row(case, outcome, status, **fields):
    return result(f"sweep[{case}]", outcome, survey=True, evidence={"status": status}, **fields)


def skipped(case, **fields):
    cause = Cause(kind="skip", line="no <kernel>")
    return row(case, "skipped", "unsupported on this device", cause=cause, **fields)


def test_a_survey_is_a_table(tmp_path, gate):
    cause = Cause(kind="mismatch", line="it differs", module="model.layers.1.mlp")
    rows = [row("A", "passed", "agrees"), row("B", "failed", "differs", cause=cause), skipped("C")]
    write_run(tmp_path / "run", rows)

    out = gate("run").out

    page = (out / "index.html").read_text()
    assert "B<td>differs at <code>model.layers.1.mlp</code>" in page
    assert "no &lt;kernel&gt;" in page
    assert "unsupported on this device: 1" in (out / "summary.md").read_text()


@pytest.mark.parametrize(
    ("before", "listed", "code"),
    [(["passed", "skipped"], None, 1), (["passed"], "a link", 0), (["skipped"], None, 0)],
)
def test_a_case_that_once_agreed_may_not_skip(tmp_path, gate, before, listed, code):
    other = row("A", "passed", "agrees")
    for day, outcome in enumerate(before, start=1):
        case = row("B", outcome, "agrees") if outcome == "passed" else skipped("B")
        write_run(tmp_path / "history" / str(day), [other, case], started=f"2026-01-0{day}T01:00Z")
    write_run(tmp_path / "run", [other, skipped("B", known_issue=listed)])

    gated = gate("run", "--baseline", "history")

    assert gated.code == code
    assert ("sweep[B] passed in the run of 2026-01-01" in gated.text) == bool(code)


@pytest.mark.parametrize(("whole", "code"), [(["weight_sync"], 1), ([], 0)])
def test_a_case_may_not_vanish_from_a_suite_that_ran_whole(tmp_path, gate, whole, code):
    kept, lost = row("A", "passed", "agrees"), row("B", "passed", "agrees")
    write_run(tmp_path / "history", [kept, lost], started="2026-01-01T01:00Z")
    write_run(tmp_path / "run", [kept], required_suites=whole)

    assert gate("run", "--baseline", "history").code == code
