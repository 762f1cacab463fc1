"""The manual names only what exists."""

import re
import subprocess
import sys

import pytest

from vhil.locations import ROOT, SUITES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())

    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()

    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_suites_page_names_real_tests():
    source = "".join(path.read_text() for path in SUITES.glob("*/test_*.py"))
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs" / "suites.md").read_text()))

    assert named
    assert {name for name in named if f"def {name}(" not in source} == set()


def test_the_example_workload_runs(tmp_path, monkeypatch):
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    monkeypatch.setenv("VHIL_LEASE_DIR", str(tmp_path / "leases"))
    page = (ROOT / "docs" / "writing-tests.md").read_text()
    (tmp_path / "my_suite").mkdir()
    for path, code in re.findall(r"```python\n# (my_suite/\S+)\n(.*?)```", page, re.DOTALL):
        (tmp_path / path).write_text(code)

    command = [sys.executable, "-m", "vhil", "run", "my_suite/test_sum.py", "--target", "cpu"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert "1 passed" in ended.stdout
