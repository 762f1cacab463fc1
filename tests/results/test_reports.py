"""The terminal's text and summary.md."""

import re

from markdown_it import MarkdownIt

from results.building import result, write_hostile_run, write_reports, write_run
from vhil.core.text import printable


def test_printable_keeps_text_and_spells_out_controls():
    assert printable("\x1b[1;31m红\tb\x1b[0m\r\n\x1b[2J\r\udc80") == "红\tb\n\\x1b[2J\\r\\udc80"


def test_failures_are_grouped_by_cause_before_their_rerun_commands(tmp_path, gate):
    lines = ["tried to allocate 20 MiB", "tried to allocate 512 MiB", "code 507011", "code 507015"]
    results = [result(f"t{n}", "failed", line=s, rerun=f"again {n}") for n, s in enumerate(lines)]
    write_run(tmp_path / "run", results)

    assert re.findall(r"(?:FAILED|rerun): (.*)", gate("run").text) == [
        *("tried to allocate 20 MiB", "again 0", "again 1"),
        *("code 507011", "again 2"),
        *("code 507015", "again 3"),
    ]


def test_a_known_issue_that_passed_is_flagged_everywhere(tmp_path, gate):
    write_run(tmp_path / "run", [result(known_issue="tracker/123")])

    gated = gate("run")

    assert gated.code == 0
    files = [(gated.out / n).read_text() for n in ("summary.md", "index.html", "cpu/junit.xml")]
    assert all("listed as known issue tracker/123" in text for text in (gated.text, *files))


def test_log_text_cannot_drive_the_terminal_or_the_ci_log(tmp_path, gate):
    write_hostile_run(tmp_path / "run")

    lines = gate("run").text.split("\n")

    assert any("$(touch pwned)" in line for line in lines)
    assert all(line.isprintable() for line in lines)
    assert not any(line.lstrip().startswith("::") for line in lines)


def test_log_text_stays_text_in_markdown(tmp_path):
    write_hostile_run(tmp_path)
    write_reports(tmp_path)

    page = MarkdownIt().enable("table").render((tmp_path / "summary.md").read_text())

    own_tags = {"h2", "h3", "p", "ul", "li", "code", "strong"}
    table_tags = {"table", "thead", "tbody", "tr", "th", "td"}
    assert set(re.findall(r"<(\w+)", page)) == own_tags | table_tags
    assert page.count("<td>") == 2
    assert "&lt;script&gt;alert(2)&lt;/script&gt;" in page
    assert not re.search(r"@someone|http://|<strong>b<", re.sub("<code>.*?</code>", "", page))


def test_the_summary_fits_in_a_comment(tmp_path):
    results = [
        result(f"t{n}" + "<" * 600, "failed", kind=f"kind{n % 30}", rerun="x" * 900)
        for n in range(120)
    ]
    write_run(tmp_path, results)

    write_reports(tmp_path)

    summary = (tmp_path / "summary.md").read_text()
    assert len(summary) < 65_536
    assert "120 tests in weight_sync failed" in summary


def test_the_summary_is_added_to_githubs_step_summary(tmp_path, monkeypatch):
    write_run(tmp_path / "run", [result()])
    (tmp_path / "step").write_text("earlier")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "step")

    write_reports(tmp_path / "run")

    summary = (tmp_path / "run" / "summary.md").read_text()
    assert (tmp_path / "step").read_text() == f"earlier\n{summary}"


def test_a_step_summary_that_cannot_be_written_changes_no_verdict(tmp_path, gate, monkeypatch):
    write_run(tmp_path / "run", [result()])
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "absent/step")

    gated = gate("run")

    assert gated.code == 0
    assert "step summary" in gated.error
