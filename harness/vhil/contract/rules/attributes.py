"""Attributes and methods of the provider's modules, classes and objects."""

import ast
import re
from collections.abc import Iterator

from vhil.contract.classes import is_abstract
from vhil.contract.findings import Kind
from vhil.contract.names import Symbol, is_read_first, visible
from vhil.contract.source import Function, Module, last_name, statements, string
from vhil.contract.survey import Survey
from vhil.contract.values import Value


def check(survey: Survey, module: Module) -> None:
    for node in module.nodes(ast.Attribute):
        if isinstance(node.ctx, ast.Store) and not isinstance(module.parent(node), ast.AugAssign):
            _check_setting(survey, module, node)
        else:
            _check_read(survey, module, node, node.value, node.attr)
    for call in module.nodes(ast.Call):
        if last_name(call.func) == "getattr" and len(call.args) == 2 and string(call.args[1]):
            _check_read(survey, module, call, call.args[0], string(call.args[1]) or "")


def _check_read(survey: Survey, module: Module, node: ast.expr, owner: ast.expr, name: str) -> None:
    values = survey.values.provided(module, owner)
    if not values:
        return
    survey.uses[Kind.ATTRIBUTE] += 1
    blamed = survey.values.blame(values[0])
    assert blamed
    symbol = f"{blamed.name}.{name}"
    if all(survey.values.lacks(value, name) for value in values):
        if _imported_with(module, node) or _added_later(survey, owner, values, name):
            return
        what = f": `{blamed.short_name}` is a function" if isinstance(blamed.node, Function) else ""
        survey.report(Kind.ATTRIBUTE, module, node, symbol, f"does not exist{what}")
    elif all(_never_implemented(survey, value, name) for value in values):
        survey.report(
            Kind.ATTRIBUTE, module, node, symbol, "is declared by a base class, but not implemented"
        )


def _check_setting(survey: Survey, module: Module, node: ast.Attribute) -> None:
    """Setting a field that has gone raises nothing, and does nothing."""
    if last_name(node.value) in ("self", "cls"):
        return
    values = survey.values.provided(module, node.value)
    if not values or not all(_is_settings(survey, value) for value in values):
        return
    survey.uses[Kind.ATTRIBUTE] += 1
    name = node.attr
    if (
        all(survey.values.lacks(value, name) for value in values)
        and not is_read(survey, name)
        and not survey.provider.matches(name, rf"attr\([^()]*[\"']{name}[\"']")
    ):
        complaint = "does not exist, so setting it has no effect"
        survey.report(Kind.ATTRIBUTE, module, node, f"{values[0].symbol.name}.{name}", complaint)


def _is_settings(survey: Survey, value: Value) -> bool:
    """Other objects are often used to carry notes for a third package."""
    is_named_so = value.symbol.name.endswith(("Config", "Args", "Params"))
    return value.instance and is_named_so and survey.names.is_provided(value.symbol)


def is_read(survey: Survey, name: str) -> bool:
    """Whether the consumer reads an attribute of this name, and so may have added it for itself."""
    return any(
        any(a.attr == name and isinstance(a.ctx, ast.Load) for a in module.nodes(ast.Attribute))
        or re.search(rf"(get|has)attr\([^()]*[\"']{name}[\"']", module.text)
        for module in survey.consumer.containing(name)
    )


def _imported_with(module: Module, node: ast.expr) -> bool:
    """Whether this path was spelled out in an `import`, which is reported instead."""
    path, root = f"{ast.unparse(node)}.", node
    while isinstance(root, ast.Attribute):
        root = root.value
    bindings = visible(module, root)[1] if isinstance(root, ast.Name) else []
    return any(b.alias and f"{b.alias.name}.".startswith(path) for b in bindings)


def _added_later(survey: Survey, owner: ast.expr, values: list[Value], name: str) -> bool:
    # Layers are given their weights and helpers from outside.
    layer = any(v.instance and "Module" in survey.classes.foreign_bases(v.symbol) for v in values)
    quoted = rf"\([^()]*[\"']{name}[\"']"
    registered = rf"(register_\w+|add_module){quoted}"
    if layer and (
        survey.provider.matches(name, rf"(?<!self)\.{name} = |setattr{quoted}|{registered}")
        or survey.consumer.matches(name, registered)
    ):
        return True
    family = {ancestor for value in values for ancestor in survey.classes.mro(value.symbol)}
    for module in survey.consumer.containing(name):
        for other in _owners_set(module, name):
            known = {value.symbol for value in survey.values.provided(module, other)}
            alike = layer or (not known and last_name(other) == last_name(owner))
            if known & family or (alike and last_name(other) != "self"):
                return True
    return False


def _owners_set(module: Module, name: str) -> Iterator[ast.expr]:
    """The objects on which the module sets `name`, other than to wrap what was there."""
    if not re.search(rf"\.{name}\b.*=|setattr\(", module.text):
        return
    uses = [node for node in module.nodes(ast.Attribute) if node.attr == name]
    saved = [n for n in module.nodes(ast.Assign) if n.value in uses]
    settings: list[tuple[ast.expr, ast.expr]] = [
        (call, call.args[0])
        for call in module.nodes(ast.Call)
        if last_name(call) == "setattr" and len(call.args) == 3 and string(call.args[1]) == name
    ]
    for node, owner in settings + [(n, n.value) for n in uses if isinstance(n.ctx, ast.Store)]:
        path = f"{ast.unparse(owner)}.{name}"
        kept = any(s.lineno < node.lineno and ast.unparse(s.value) == path for s in saved)
        if not (kept or is_read_first(module, node, path)):
            yield owner


def _never_implemented(survey: Survey, value: Value, name: str) -> bool:
    """Whether only an ancestor's placeholder is left of a method."""
    classes = survey.classes
    cls = classes.grafted.get(value.symbol, value.symbol)
    if not value.instance or value.inherited or not survey.names.is_provided(cls):
        return False
    if not _is_placeholder(survey.values.member(value, name)) or classes.own(cls, name):
        return False
    return all(_is_placeholder(classes.member(heir, name)) for heir in classes.descendants(cls))


def _is_placeholder(found: list[Symbol] | None) -> bool:
    def only_raises(node: ast.AST) -> bool:
        steps = [step for step in statements(node) if not isinstance(step, ast.Expr)]
        return [last_name(getattr(step, "exc", None)) for step in steps] == ["NotImplementedError"]

    return bool(found) and all(is_abstract(s) or only_raises(s.node) for s in found or ())
