"""An emulation is never taken for a device."""

import json

import pytest

from results.building import result, write_run
from vhil.cli.main import main
from vhil.profiles import choose
from vhil.run.opening import describe_run
from vhil.run.settings import Settings


def gate(tmp_path, *arguments):
    return main(["gate", str(tmp_path / "runs"), "--out", str(tmp_path / "gate"), *arguments])


def test_it_is_never_chosen_by_default(monkeypatch):
    monkeypatch.setattr(choose, "plugin_names", lambda: ["cpu", "emulated"])

    assert choose.resolve_target(None).name == "cpu"


def test_a_profile_that_extends_it_is_an_emulation_too(tmp_path):
    (tmp_path / "cuda.toml").write_text('extends = "emulated"')
    targets = map(choose.resolve_target, [str(tmp_path / "cuda.toml"), "cpu"])

    infos = [describe_run(target, Settings(report_dir=tmp_path)) for target in targets]

    assert [(info.target, info.emulation) for info in infos] == [
        ("cuda", "emulated"),
        ("cpu", None),
    ]


@pytest.mark.parametrize("device", ["cuda", "ascend"])
@pytest.mark.parametrize("renamed", [False, True])
def test_it_never_satisfies_a_required_device(tmp_path, device, renamed):
    name = device if renamed else "emulated"
    write_run(tmp_path / "runs" / "a", [result()], name, emulation="emulated")

    assert gate(tmp_path, "--require", device) == 1
    assert gate(tmp_path, "--require", "emulated") == int(renamed)


def test_its_shards_do_not_merge_with_a_devices(tmp_path, capsys):
    write_run(tmp_path / "runs" / "a", [result()], "h100", emulation="emulated")
    write_run(tmp_path / "runs" / "b", [result()], "h100")

    assert gate(tmp_path) == 1
    assert "tested different stacks: emulation" in capsys.readouterr().out


def test_every_report_says_so(tmp_path, capsys):
    write_run(tmp_path / "runs" / "a", [result()], "mine", emulation="emulated")

    assert gate(tmp_path) == 0

    files = [tmp_path / "gate" / name for name in ("summary.md", "index.html", "mine/junit.xml")]
    for text in (capsys.readouterr().out, *(file.read_text() for file in files)):
        assert "mine (emulation)" in text.replace("\\", "")
    [note] = json.loads((tmp_path / "gate" / "verdict.json").read_text())["notes"]
    assert note.startswith("mine: this is an emulation")


def test_a_known_issue_says_that_it_was_read_from_source(tmp_path, capsys):
    listed = {"known_issue": "link", "known_from_source": True}
    write_run(tmp_path / "runs", [result("test_a", "known", **listed), result("test_b", **listed)])

    assert gate(tmp_path) == 0

    text = capsys.readouterr().out
    assert "which was read from source" in text
    assert "remove the listing if it was misread from source" in text
