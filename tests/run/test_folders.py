"""A report folder shows the last command's verdict or none, and loses nobody else's file."""

import json

import pytest

from rig.runs import VHIL, until

PASSING = "def test_a(on_device): on_device('say', 'hello')"


def vhil(rig, *arguments, target="standin.toml"):
    return rig.start(*VHIL, "run", "--target", target, "--report-dir", "out", *arguments)


def gate(rig, *arguments):
    return rig.start(*VHIL, "gate", "--out", "merged", *arguments)


def says_passed(folder):
    return [file.name for file in folder.glob("*.*") if "vhil: Passed" in file.read_text()]


def test_a_second_run_removes_only_the_first_one_s_files(rig):
    rig.suite(PASSING)
    vhil(rig, "mine").ended(0)
    [old] = rig.root.glob("out/standin/logs/test_a*/oper*.log")
    mine = [old.with_name("notes.txt"), rig.root / "out/standin/logs/notes.txt"]
    for file in mine:
        file.write_text("mine")

    vhil(rig, "mine").ended(0)

    assert [file.read_text() for file in mine] == ["mine", "mine"]
    assert not old.exists()


@pytest.mark.parametrize("name", ["summary.md", "index.html", "standin/logs/train.log"])
def test_another_program_s_file_is_refused_before_any_test(rig, name):
    rig.suite("def test_a(): flag('ran').touch()")
    file = rig.root / "out" / name
    file.parent.mkdir(parents=True)
    file.write_text("mine")

    vhil(rig, "mine").ended(2)

    assert file.read_text() == "mine"
    assert not rig.flag("ran").exists()


def test_a_folder_in_use_is_refused_and_left_alone(rig):
    rig.suite("def test_a(on_device): on_device('meet', 'began', 'go')")
    first = vhil(rig, "mine")
    until(rig.flag("began").exists)

    assert "in use by another vhil command" in vhil(rig, "mine").ended(2).text

    rig.flag("go").touch()
    first.ended(0)


@pytest.mark.parametrize("wrong", [["absent"], ["mine", "--shard", "3/2"], ["--no-such-flag"]])
@pytest.mark.slow
def test_a_refused_run_leaves_no_earlier_pass(rig, wrong):
    rig.suite("def test_a(): pass")
    vhil(rig, "mine").ended(0)
    assert says_passed(rig.root / "out")

    vhil(rig, *wrong).ended(2)

    assert not says_passed(rig.root / "out")
    gate(rig, "out").ended(2)


def test_a_refused_gate_leaves_no_earlier_pass(rig):
    rig.suite("def test_a(): pass")
    vhil(rig, "mine").ended(0)
    gate(rig, "out").ended(0)

    gate(rig, "absent").ended(2)

    assert not says_passed(rig.root / "merged")
    assert not (rig.root / "merged" / "verdict.json").exists()


def test_an_earlier_run_s_target_is_named_and_not_judged(rig):
    rig.profile(name="other")
    rig.suite("def test_a(target): assert target.name == 'standin'")
    vhil(rig, "mine", target="other.toml").ended(1)

    assert "other is an earlier run's" in vhil(rig, "mine").ended(0).text


def test_the_gate_names_what_it_did_not_read(rig):
    rig.suite("def test_a(): pass")
    vhil(rig, "mine").ended(0)
    (rig.root / "out" / "empty").mkdir()
    assert "empty was not read" in gate(rig, "out").ended(0).text

    (rig.root / "out" / "job.tar.zst").write_bytes(b"\x28\xb5\x2f\xfd")

    assert "job.tar.zst was not read" in gate(rig, "out").ended(2).text


def test_a_folder_that_a_built_in_name_shadows_is_named(rig):
    rig.suite("def test_a(): pass", "device/test_it.py")

    listed = rig.run("device", "--", "--collect-only").ended(0)

    assert "To run those, name ./device" in listed.text


def test_a_closed_output_changes_no_exit_code(rig):
    rig.suite("def test_a(): pass")
    command = " ".join([*VHIL, "run mine --target standin.toml --report-dir out"])

    rig.start("bash", "-c", f"{command} >&- && set -o pipefail && {command} | true").ended(0)

    assert json.loads((rig.root / "out/standin/results.jsonl").read_text())["outcome"] == "passed"


@pytest.mark.parametrize("wrong", ["--no-such-flag", "broken", "--vhil-target=absent"])
@pytest.mark.slow
def test_a_pytest_that_never_began_leaves_no_earlier_pass(rig, wrong):
    rig.suite("def test_a(): pass")
    rig.suite("import absent", "broken/conftest.py")
    rig.pytest("mine", "--vhil-report-dir=out").ended(0)

    rig.pytest("mine", "--vhil-report-dir=out", wrong).ended(4)

    assert not says_passed(rig.root / "out")


def test_what_others_write_during_a_run_is_left(rig):
    rig.suite("""
        def test_a():
            os.makedirs("out/standin/logs/monitor", exist_ok=True)
            open("out/standin/logs/monitor/smi.csv", "a").write("a line;")
    """)

    for _ in range(2):
        vhil(rig, "mine").ended(0)

    assert (rig.root / "out/standin/logs/monitor/smi.csv").read_text() == "a line;" * 2


def test_a_user_s_own_latest_link_is_left(rig):
    rig.suite("def test_a(): pass")
    (rig.root / "reports" / "mine").mkdir(parents=True)
    (rig.root / "reports" / "latest").symlink_to("mine")

    rig.start(*VHIL, "run", "mine", "--target", "standin.toml").ended(0)

    assert str((rig.root / "reports" / "latest").readlink()) == "mine"
