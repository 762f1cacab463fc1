"""The manual names only what exists."""

import re
import shlex
import subprocess
import sys

import pytest

from vhil.cli.main import COMMANDS, parse
from vhil.core.locations import ROOT, SUITES

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
# A synopsis, or the diagram's line about the command.
NO_COMMAND = re.compile(r"\[--|\.\.\.|one pytest a target")
# These name something that only the reader has.
READERS_OWN = re.compile(r"\.toml|\.txt|reports/|my_suite|--ray")


def shown_commands():
    found = set()
    for page in PAGES:
        for block in re.findall(r"^```\w*\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
            start = rf"(?:^|^\$ |\| |scripts/)vhil ((?:{'|'.join(COMMANDS)})\b.*)"
            lines = re.findall(start, block.replace("\\\n", " "), re.MULTILINE)
            found |= {
                shlex.join(shlex.split(line, comments=True))
                for line in lines
                if not NO_COMMAND.search(line)
            }
    return sorted(found)


def test_every_command_is_shown_and_takes_the_arguments_shown():
    used = {parse(shlex.split(line))[0].__name__.rpartition(".")[2] for line in shown_commands()}

    assert used == set(COMMANDS)


@pytest.mark.parametrize(
    "line",
    [line for line in shown_commands() if line.startswith("run") and not READERS_OWN.search(line)],
)
@pytest.mark.slow
def test_the_runs_shown_select_tests(line, tmp_path):
    words = shlex.split(line)
    words += ["--"] * ("--" not in words) + ["--collect-only", "-q"]

    ended = subprocess.run(
        [sys.executable, "-m", "vhil", *words], cwd=tmp_path, capture_output=True, text=True
    )

    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert "::test_" in ended.stdout


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())

    assert [link for link in links if not (page.parent / link).exists()] == []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text()):
        headings = re.findall(r"^#+ (.+)", (page.parent / (path or page.name)).read_text(), re.M)
        anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
        assert anchor in anchors, f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()

    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)}" not in readme] == []


def test_the_suites_page_names_real_tests():
    source = "".join(path.read_text() for path in SUITES.glob("*/test_*.py"))
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs" / "suites.md").read_text()))

    assert named
    assert {name for name in named if f"def {name}(" not in source} == set()
