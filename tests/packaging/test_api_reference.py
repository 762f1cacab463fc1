"""docs/api.md has the whole public API, as the code has it."""

import ast
import importlib.util
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

import vhil
import vhil.workload
from vhil.core.locations import ROOT
from vhil.plugin import fixtures
from vhil.plugin.markers import register_markers

PAGE = (ROOT / "docs" / "api.md").read_text()
SPANS = re.findall(r"`([^`]+)`", PAGE)
# What the page calls an instance, its class, and the members that are for vhil's own use.
OBJECTS = {
    "activity": ("core.engine_spec", "Activity", ""),
    "actor": ("supervisor.trainer", "VerlTrainer", ""),
    "completion": ("core.generation", "Completion", ""),
    "context": ("child.context", "Context", "worker_class encode"),
    "engine": ("supervisor.engine", "Engine", "child retire is_free_to_record weights_from"),
    "finding": ("contract.findings", "Finding", ""),
    "generation": ("core.generation", "Generation", ""),
    "model": ("supervisor.models", "Model", ""),
    "models": ("supervisor.models", "Models", ""),
    "record": ("checks.record", "Record", "measurements models curve module_curve attachments"),
    "report": ("contract.findings", "Report", ""),
    "sent": ("core.engine_spec", "Sent", ""),
    "server": ("supervisor.server", "Server", ""),
    "startup": ("core.engine_spec", "Startup", ""),
    "target": ("profiles.choose", "Target", "argument plugin note granted folders"),
    "trainer": ("supervisor.trainer", "Trainer", ""),
    "watch": ("core.device_plugin", "HealthWatch", "plugin watched"),
    "worker": ("core.device_worker", "DeviceWorker", ""),
}


def definition(module, name):
    """From the source, since importing some of them imports the stack."""
    tree = ast.parse(Path(importlib.util.find_spec(module).origin).read_text())
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.ImportFrom) else ():
            if (alias.asname or alias.name) == name:
                return definition(node.module, alias.name)
    return next((node for node in tree.body if getattr(node, "name", None) == name), None)


def members(owner):
    found = {node.name: node for node in owner.body if isinstance(node, ast.FunctionDef)}
    fields = [node.target.id for node in owner.body if isinstance(node, ast.AnnAssign)]
    fields += re.findall(r"\bself\.(\w+)(?:: [^=\n]+)? = ", ast.unparse(owner))
    return dict.fromkeys(fields) | found


def parameters(node):
    """As the page writes them: with their defaults, and with no types, `self` or `/`."""
    if isinstance(node, ast.ClassDef):
        if constructor := members(node).get("__init__"):
            return parameters(constructor)
        fields = [field for field in node.body if isinstance(field, ast.AnnAssign)]
        return ", ".join(
            field.target.id + (f"={ast.unparse(field.value)}" if field.value else "")
            for field in fields
        )
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return re.sub(r"^(self|cls)(, |$)|, /", "", ast.unparse(node.args))


def assert_shown(names, node):
    """A function is shown with its parameters, and a class or a field may be shown bare."""
    is_function = isinstance(node, ast.FunctionDef) and "property" not in "".join(
        map(ast.unparse, node.decorator_list)
    )
    first_cells = " ".join(re.findall(r"^\| (.+?) \|", PAGE, re.MULTILINE))
    calls = re.findall(rf"`(?:{'|'.join(map(re.escape, names))})\(([^`]*)\)`", first_cells)

    assert calls or (not is_function and set(names) & set(SPANS)), f"{names[0]} is not shown"
    for shown in calls:
        assert shown.replace('"', "'") == parameters(node), names[0]


@pytest.mark.parametrize("module", [vhil, vhil.workload], ids=lambda module: module.__name__)
def test_every_name_is_shown_with_its_parameters(module):
    for name in module.__all__:
        assert_shown([name], definition(module.__name__, name))


@pytest.mark.parametrize("instance", OBJECTS)
def test_every_member_is_shown_with_its_parameters_and_no_other(instance):
    module, name, private = OBJECTS[instance]
    found = members(definition(f"vhil.{module}", name))
    public = {member for member in found if not member.startswith("_")} - set(private.split())

    for member in sorted(public):
        assert_shown([f"{instance}.{member}", f"{name}.{member}"], found[member])
    assert set(re.findall(rf"`{instance}\.(\w+)", PAGE)) <= public


def test_every_fixture_and_marker_is_shown():
    tree = ast.parse(Path(fixtures.__file__).read_text())
    names = {node.name for node in tree.body if getattr(node, "decorator_list", None)}
    lines = []
    register_markers(SimpleNamespace(addinivalue_line=lambda _, line: lines.append(line)))

    for heading, expected in (
        ("Fixtures", names),
        ("Markers", {re.match(r"\w+", line)[0] for line in lines}),
    ):
        table = PAGE.partition(f"## {heading}\n\n")[2].partition("\n\n")[0]
        first_cells = " ".join(re.findall(r"^\| (.+?) \|", table, re.MULTILINE))

        assert set(re.findall(r"`(\w+)[`(]", first_cells)) == expected
