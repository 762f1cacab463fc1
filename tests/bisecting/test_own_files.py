"""A bisection removes and overwrites only what it wrote."""

import shutil
from pathlib import Path

import pytest

from rig.checkouts import Checkout
from vhil.bisect import building
from vhil.bisect.commits import Commits
from vhil.bisect.history import Unusable
from vhil.bisect.journal import open_journal
from vhil.core.errors import UsageError


@pytest.fixture
def checkout(tmp_path):
    made = Checkout(tmp_path / "verl")
    made.commit(sync="committed")
    return made


@pytest.fixture
def history(checkout):
    return Commits(checkout.path, "HEAD", "HEAD", None, Path("/elsewhere"))


@pytest.mark.parametrize("text", ["answer", "answer, and my notes"])
def test_resuming_withdraws_the_summary_unless_it_was_edited(tmp_path, text):
    with open_journal(tmp_path, {}) as journal:
        summary = journal.conclude("answer")
    summary.write_text(text)

    if text == "answer":
        with open_journal(tmp_path, {}):
            assert not summary.exists()
    else:
        with pytest.raises(UsageError, match="not as vhil wrote it"), open_journal(tmp_path, {}):
            pass
        assert summary.read_text() == text


def test_a_summary_that_appears_meanwhile_is_left(tmp_path):
    with open_journal(tmp_path, {}) as journal:
        (tmp_path / "summary.md").write_text("mine")

        with pytest.raises(UsageError, match="not as vhil wrote it"):
            journal.conclude("answer")


def test_another_programs_journal_is_left(tmp_path):
    (tmp_path / "bisect.json").write_text('{"question": {"why": "mine"}}')

    with pytest.raises(UsageError), open_journal(tmp_path, {}):
        pass


def test_a_run_folder_is_new_though_earlier_ones_were_deleted(tmp_path):
    with open_journal(tmp_path, {}) as journal:
        first, second = journal.new_run_folder("a"), journal.new_run_folder("b")
        first.rmdir()

        assert journal.new_run_folder("b") != second


def test_a_workspace_is_cleared_only_if_vhil_made_it(history, tmp_path):
    with history.cloned(tmp_path / "work"):
        shutil.copytree(tmp_path / "work", tmp_path / "killed")
    with history.cloned(tmp_path / "killed"):
        pass
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "mine").touch()

    with pytest.raises(UsageError, match="in the way"), history.cloned(tmp_path / "work"):
        pass
    assert (tmp_path / "work" / "mine").exists()


def test_the_repository_that_holds_the_workspace_is_never_reset(checkout, history, tmp_path):
    work, edited = checkout.path / "cache", checkout.path / "verl" / "sync.py"
    edited.write_text("uncommitted")

    with history.cloned(work), pytest.raises(Unusable):  # noqa: PT012
        shutil.rmtree(work / "verl" / ".git")
        history.prepare(history.bad, tmp_path)

    assert edited.read_text() == "uncommitted"


def test_bytecode_behind_a_link_is_left(tmp_path):
    package, mine = tmp_path / "tree" / "verl", tmp_path / "mine"
    package.mkdir(parents=True)
    mine.mkdir()
    (package / "__pycache__").symlink_to(mine)
    (package / "sync.py").touch()
    (mine / "other.pyc").touch()

    building.drop_orphaned_bytecode(package.parent)
    building.compile_changed(package)

    assert [file.name for file in mine.iterdir()] == ["other.pyc"]
