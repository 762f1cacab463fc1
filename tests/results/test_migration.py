"""The folders in format-1/ were written by the release f405183. Only their paths are shortened."""

import json
import shutil
from pathlib import Path

import pytest

from vhil.core.records import FORMAT_VERSION
from vhil.results.folder import read_target
from vhil.results.ownership import is_ours

RELEASED = Path(__file__).with_name("format-1")


def _is_within(old, new):
    if isinstance(old, dict):
        return all(_is_within(value, new[name]) for name, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(_is_within, old, new))
    return old == new


@pytest.mark.parametrize("name", ["whole", "part", "mixed"])
def test_every_field_is_read(name):
    folder = RELEASED / name / "old"
    info = json.loads((folder / "run.json").read_text())
    lines = [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]

    run = read_target(folder)

    assert (info.pop("format_version"), run.info.format_version) == (1, FORMAT_VERSION)
    assert _is_within(info, run.info.model_dump(mode="json"))
    assert _is_within(lines, [result.model_dump(mode="json") for result in run.results])


@pytest.mark.parametrize(
    ("name", "alone", "required"), [("whole", 0, 0), ("part", 0, 1), ("mixed", 1, 1)]
)
def test_the_gate_judges_as_the_release_did(gate, name, alone, required):
    assert gate(RELEASED / name).code == alone
    assert gate(RELEASED / name, "--require", "old").code == required


def test_its_files_are_known_as_ours(tmp_path):
    shutil.copytree(RELEASED / "mixed", tmp_path / "run")

    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]

    assert [is_ours(path) for path in files] == [True] * 5
