"""The built-in suites have no more than a user's suite has."""

import ast
import re
import subprocess
import sys

import pytest

import vhil
import vhil.workload
from vhil.core.locations import ROOT, SUITES

PUBLIC = {"vhil": vhil.__all__, "vhil.workload": vhil.workload.__all__}


@pytest.mark.parametrize(
    "file", sorted(SUITES.rglob("*.py")), ids=lambda file: str(file.relative_to(SUITES))
)
def test_a_suite_uses_only_public_names_and_its_own_folder(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level <= 1, "it imports another suite"
            if not node.level and node.module.partition(".")[0] in ("vhil", "suites"):
                assert {alias.name for alias in node.names} <= set(PUBLIC.get(node.module, ()))
        elif isinstance(node, ast.Import):
            assert not [alias.name for alias in node.names if alias.name.startswith("vhil")]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            assert not re.match(r"vhil[.:]\w", node.value), "it names a module of vhil's in text"


def test_each_name_has_one_home():
    assert set(vhil.__all__) & set(vhil.workload.__all__) == set()


def test_the_names_for_tests_and_faults_import_no_stack():
    code = """
import sys
from vhil import *
from vhil.faults.loading import built_in_faults
assert built_in_faults()
print(*{"torch", "vllm", "verl", "transformers", "ray"} & sys.modules.keys())
"""

    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "\n"
