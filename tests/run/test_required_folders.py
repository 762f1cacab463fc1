"""A profile requires a folder of the user's as it does a built-in suite."""

import shutil

import pytest

from rig.runs import VHIL
from vhil.core.errors import UsageError
from vhil.core.locations import suite_names
from vhil.profiles.choose import resolve_target


@pytest.fixture(autouse=True)
def _required(rig):
    rig.profile('without = ["vllm"]\nrequires.suites = ["./hil"]')
    rig.suite("def test_a(): ...\n@pytest.mark.nightly\ndef test_night(): ...", "hil/test_a.py")
    rig.suite("def test_b(): ...", "hil/deeper/test_b.py")
    rig.suite("def test_other(): ...", "other/test_other.py")


def gate(rig, *runs):
    return rig.start(*VHIL, "gate", *(run.folder for run in runs), "--require", "standin")


@pytest.mark.slow
def test_the_whole_folder_passes_from_one_run_or_several(rig):
    whole, parts = rig.run("hil"), [rig.run("hil/test_a.py"), rig.run("hil/deeper")]

    assert whole.ended(0).stored.info.required_suites == ["./hil"]
    gate(rig, whole).ended(0)
    gate(rig, *(part.ended(0) for part in parts)).ended(0)
    gate(rig, rig.pytest("hil").ended(0)).ended(0)


@pytest.mark.parametrize(
    "arguments",
    [
        ["other"],
        ["hil/test_a.py"],
        ["hil", "--", "-k", "test_a"],
        ["hil", "--", "--ignore=hil/deeper"],
    ],
)
def test_less_than_the_whole_folder_fails_the_gate(rig, arguments):
    run = rig.run(*arguments).ended(0)

    assert "the profile requires all of ./hil" in gate(rig, run).ended(1).text


@pytest.mark.parametrize(
    ("addopts", "variable"),
    [("-k test_a", ""), ("", "--ignore=hil/deeper")],
    ids=["file", "variable"],
)
def test_addopts_cannot_narrow_a_required_folder(rig, addopts, variable):
    (rig.root / "pytest.ini").write_text(f"[pytest]\naddopts = {addopts}")
    rig.environment["PYTEST_ADDOPTS"] = variable

    run = rig.run("hil").ended(1)

    assert "1 of 2 tests left out: hil/deeper/test_b.py::test_b" in run.text


def test_a_file_that_cannot_be_collected_is_not_left_off_the_list(rig):
    rig.suite("import absent", "hil/deeper/test_b.py")

    run = rig.run("hil/test_a.py").ended(2)

    assert "cannot list the tests of ./hil" in run.text
    assert "No module named 'absent'" in run.text


def test_an_emptied_folder_fails(rig):
    for file in (rig.root / "hil").rglob("test_*.py"):
        file.unlink()

    assert "./hil, which the profile requires, has no" in rig.run("hil", "other").ended(1).text


def test_a_deleted_folder_is_named(rig):
    shutil.rmtree(rig.root / "hil")

    text = rig.run("other").ended(2).text

    assert f"{rig.root}/hil is not a folder. Restore it" in text
    assert "Traceback" not in text


def test_a_bare_run_has_the_built_in_suites_and_the_folders_of_its_tier(rig):
    rig.profile('requires = {suites = ["./hil"], nightly_suites = ["./other"]}')

    premerge, nightly = rig.run("--", "--co", "-q"), rig.run("--tier=nightly", "--", "--co", "-q")

    assert all(f"suites/{name}/" in nightly.ended(0).text for name in suite_names())
    assert "other/test_other.py" in nightly.text
    assert "hil/test_a.py" in premerge.ended(0).text
    assert "other/test_other.py" not in premerge.text


def test_every_change_calls_for_a_required_folder(rig):
    (rig.root / "changed").write_text("docs/index.md\n")

    bare, other = rig.run("--changed", "changed"), rig.run("other", "--changed", "changed")

    assert bare.ended(0).outcomes == {"a": "passed", "b": "passed"}
    gate(rig, bare).ended(0)
    gate(rig, other.ended(0)).ended(1)


@pytest.mark.slow
def test_shards_from_two_checkouts_pass_a_gate_that_has_neither(rig, tmp_path):
    shards = []
    for index in (1, 2):
        checkout = tmp_path / f"runner{index}" / ("x/" * index)
        shutil.copytree(tmp_path / "hil", checkout / "hil")
        shutil.copy(tmp_path / "standin.toml", checkout)
        (checkout / "pytest.ini").touch()
        command = (
            "run",
            "hil",
            "--target=standin.toml",
            f"--shard={index}/2",
            "--report-dir={out}",
        )
        shards.append(rig.start("env", "-C", checkout, *VHIL, *command).ended(0))
        shutil.rmtree(checkout)

    gate(rig, *shards).ended(0)


@pytest.mark.slow
def test_a_folder_and_a_built_in_suite_of_one_name_do_not_pass_for_each_other(rig):
    rig.suite("def test_mine(): ...", "serving/test_requests.py")
    rig.profile('without = ["vllm"]\nrequires.suites = ["serving"]')

    gate(rig, rig.run("./serving").ended(0)).ended(1)
    both = rig.run("./serving", "serving").ended(1)
    assert "suite serving, which the profile requires, was wholly skipped" in both.text
    assert both["mine"].suite == "./serving"

    rig.profile('without = ["vllm"]\nrequires.suites = ["./serving"]')
    assert "all of ./serving" in gate(rig, rig.run("serving", "other").ended(0)).ended(1).text


def test_a_folder_is_relative_to_the_profile_that_names_it(tmp_path):
    (tmp_path / "base.toml").write_text('extends = "cpu"\nrequires.suites = ["device", "hil/"]')
    own = tmp_path / "other" / "own.toml"
    own.write_text('extends = "../base.toml"\nrequires.nightly_suites = [".", "../hil/deeper"]')

    assert resolve_target(str(own)).folders == {
        "./hil": tmp_path / "hil",
        "./": tmp_path / "other",
        "../hil/deeper": tmp_path / "hil" / "deeper",
    }


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("hil", r"For a folder, write '\./hil'"),
        ("./hil", "stands for both"),
        ("./own.toml", "is not a folder"),
        ("./a\\u0000b", "is not a folder"),
    ],
)
def test_a_wrong_entry_is_explained(tmp_path, entry, message):
    (tmp_path / "other" / "hil").mkdir()
    own = tmp_path / "other" / "own.toml"
    own.write_text(f'extends = "../standin.toml"\nrequires.nightly_suites = ["{entry}"]')

    with pytest.raises(UsageError, match=message):
        resolve_target(str(own))
