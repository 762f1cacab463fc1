"""The clone in which commits are checked out, built and imported."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from rig.checkouts import Checkout
from vhil.bisect.commits import Commits
from vhil.bisect.history import Unusable


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path / "verl")


def history_of(checkout, build=None):
    return Commits(checkout.path, checkout.commits[0], "HEAD", build, Path("/elsewhere"))


def evaluate(stack, expression):
    command = [stack.python, "-c", f"import verl; print({expression})"]
    ended = subprocess.run(command, env=stack.variables, capture_output=True, text=True, cwd="/")
    return (ended.stdout or ended.stderr).splitlines()[-1]


def test_bytecode_never_hides_a_change(checkout, tmp_path):
    first = checkout.commit(**{"__init__": "x = 1", "gone/__init__": ""})
    second = checkout.commit(**{"__init__": "x = 2", "gone/__init__": None})
    history, seen = history_of(checkout), []
    source = tmp_path / "work" / "verl" / "verl" / "__init__.py"

    with history.cloned(tmp_path / "work"):
        for commit in (first, second):
            stack = history.prepare(commit, tmp_path)
            os.utime(source, (1, 1))
            seen.append(evaluate(stack, "verl.x"))

        assert seen == ["1", "2"]
        assert evaluate(stack, "__import__('os').path.exists(verl.__cached__)") == "True"
        assert "No module named" in evaluate(stack, "__import__('verl.gone')")


def test_a_build_starts_clean_and_installs_into_its_own_environment(checkout, tmp_path):
    checkout.commit()
    checkout.git("tag", "-a", "v1.2", "-m", "Release")
    build = (
        "test ! -e verl/built.py && touch verl/built.py && ! python -c 'import made' && "
        "git describe | sed \"s/.*/tag = '&'/\" > "
        '"$(python -c "import site; print(site.getsitepackages()[0])")/made.py"'
    )
    history = history_of(checkout, build)

    with history.cloned(tmp_path / "work"):
        history.prepare(checkout.commits[0], tmp_path)
        stack = history.prepare(checkout.commits[0], tmp_path)

        assert evaluate(stack, "__import__('made').tag, __import__('vhil').__name__") == "v1.2 vhil"
    assert not list(Path(sys.prefix).glob("lib/*/site-packages/made.py"))
    assert not (tmp_path / "work").exists()


def test_a_failed_build_makes_the_commit_unusable(checkout, tmp_path):
    checkout.commit()
    history = history_of(checkout, "echo no nvcc; exit 3")

    with history.cloned(tmp_path / "work"), pytest.raises(Unusable, match="status 3: no nvcc"):
        history.prepare(checkout.commits[0], tmp_path)


def test_a_change_is_transplanted_without_its_broken_parent(checkout, tmp_path):
    good = checkout.commit(sync="1", other="sound")
    checkout.commit(other="broken")
    culprit = checkout.commit(sync="2", other="sound")
    clashing = checkout.commit(sync="3")
    history = history_of(checkout)

    with history.cloned(tmp_path / "work"):
        alone = history.transplant(culprit, good)
        assert history.transplant(clashing, good) is None
        assert history.transplant(culprit, good) == alone
        history.prepare(alone, tmp_path)

        files = tmp_path / "work" / "verl" / "verl"
        assert [(files / f"{name}.py").read_text() for name in ("sync", "other")] == ["2", "sound"]


@pytest.mark.parametrize("kind", ["--depth=2", "--filter=blob:none", "worktree"])
def test_unusual_checkouts_work_and_stay_as_they_were(checkout, tmp_path, monkeypatch, kind):
    for number in range(3):
        checkout.commit(__init__=f"x = {number}")
    checkout.git("config", "uploadpack.allowFilter", "true")
    theirs = Checkout.__new__(Checkout)
    theirs.path = tmp_path / "theirs"
    if kind == "worktree":
        checkout.git("worktree", "add", theirs.path)
    else:
        checkout.git("clone", kind, checkout.path.as_uri(), theirs.path)
    before = checkout.state(), theirs.state()
    monkeypatch.setenv("GIT_DIR", str(checkout.path / ".git"))
    history = Commits(theirs.path / "verl", "HEAD~", "HEAD", None, tmp_path)

    with history.cloned(tmp_path / "work"):
        assert evaluate(history.prepare(history.good, tmp_path), "verl.x") == "1"
        assert history.span({history.good}, history.bad).suspects == (history.bad,)
    assert (checkout.state(), theirs.state()) == before
