"""What a failing scenario leaves behind."""

import ast

import pytest

from suites.rollout.configs import PREMERGE
from suites.rollout.generator import generate
from suites.rollout.script import read_script, write_script
from suites.rollout.shrinking import shrink
from vhil import UsageError

CONFIG = PREMERGE["adapters"]


@pytest.fixture(scope="module")
def scenarios():
    return generate(CONFIG, 6, seed=1)


def test_a_scenario_shrinks_to_what_the_failure_needs(scenarios):
    def fails(scenario):
        has_top_k = ["top_k" in request["sampling"] for request in scenario.requests]
        return len(set(has_top_k)) == 2

    small = shrink(next(filter(fails, scenarios)), fails, seconds=60)

    assert [method for method, _ in small.actions] == ["add", "add"]
    assert sorted(list(request["sampling"]) for request in small.requests) == [[], ["top_k"]]
    assert all(request.keys() == {"name", "prompt", "sampling"} for request in small.requests)


def test_a_script_needs_no_vhil_keeps_its_finding_as_text_and_is_read_back(scenarios, tmp_path):
    finding = 'text: r0 has """\rimport vhil\n\x0c and more'
    text = write_script(finding, ["sampling-with-drafts"], CONFIG, scenarios[0], [2, 3], {})
    (path := tmp_path / "scenario.py").write_text(text.replace("\n", "\r\n"), "utf-8-sig")

    imports = [n for n in ast.walk(ast.parse(text)) if isinstance(n, ast.Import | ast.ImportFrom)]
    assert not [
        node for node in imports if "vhil" in ast.unparse(node) or getattr(node, "level", 0)
    ]
    assert read_script(path) == (CONFIG, scenarios[0], [2, 3])


@pytest.mark.parametrize("text", [None, "", "SCENARIO = (", "SCENARIO = print('ran')"])
def test_another_file_is_refused_and_not_run(tmp_path, capsys, text):
    if text is not None:
        (tmp_path / "other.py").write_text(text)

    with pytest.raises(UsageError, match="Name a script that the rollout suite wrote"):
        read_script(tmp_path / "other.py")
    assert not capsys.readouterr().out
