import sys

import pytest

from vhil.core import attach
from vhil.core.attach import hook, reinterpreted
from vhil.core.errors import CannotAttach


def raised(statement, file):
    try:
        exec(compile(statement, file, "exec"), {"engine": object(), "start": lambda: None})
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")


def test_the_first_hook_that_exists_is_taken():
    assert hook("no_such_module.part:name", "sys:no_such_name", "sys:path") is sys.path


def test_a_missing_hook_is_no_verdict_on_the_stack():
    with pytest.raises(CannotAttach, match=r"no sys:gone\. This is no verdict"):
        hook("sys:gone")


def test_a_stack_that_cannot_import_is_not_excused(tmp_path, monkeypatch):
    (tmp_path / "broken_stack.py").write_text("import its_missing_dependency")
    monkeypatch.syspath_prepend(tmp_path)

    with pytest.raises(ModuleNotFoundError, match="its_missing_dependency"):
        hook("broken_stack:anything")


@pytest.mark.parametrize("statement", ["engine.renamed", "start(removed=1)"])
def test_drift_is_vhils_only_in_vhils_own_call(statement):
    theirs = raised(statement, "/site-packages/verl/server.py")

    assert isinstance(reinterpreted(raised(statement, attach.__file__)), CannotAttach)
    assert reinterpreted(theirs) is theirs


def test_a_missing_result_is_the_stacks_fault():
    error = raised("start().outputs", attach.__file__)

    assert reinterpreted(error) is error
