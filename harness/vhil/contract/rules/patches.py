"""Monkeypatches: the target must still be there, be of the same kind and take the same calls."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

from vhil.contract import signatures
from vhil.contract.findings import Kind
from vhil.contract.names import Symbol, module_symbol
from vhil.contract.rules.attributes import is_read
from vhil.contract.rules.stand_ins import Difference, StandIn, differences
from vhil.contract.source import Function, Module, decorators, last_name, string
from vhil.contract.survey import Survey
from vhil.contract.values import Value

_IMPORTERS = {"import_module", "__import__", "resolve_obj_by_qualname"}


@dataclass(frozen=True)
class Patch:
    node: ast.expr
    owner: Symbol
    name: str
    replacement: ast.expr | None


def prepare(survey: Survey, module: Module) -> None:
    """Notes what is replaced, and which functions become methods and so get a `self`."""
    for patch in _patches(survey, module):
        for original in survey.values.member(Value(patch.owner), patch.name) or ():
            survey.values.replaced.add(original.node)
        function = _function(survey, module, patch.replacement)
        if function and patch.owner.is_class and _is_plain_method(patch, function):
            survey.values.patched_into[function] = patch.owner


def check(survey: Survey, module: Module) -> None:
    for node, path in _dotted_paths(survey, module):
        imported = last_name(module.parent(node)) in _IMPORTERS
        kind = Kind.IMPORT if imported else Kind.PATCH
        survey.uses[kind] += 1
        if missing := follow_path(survey, path)[1]:
            survey.report(kind, module, node, missing, f'does not exist, but "{path}" needs it')
    for patch in _patches(survey, module):
        survey.uses[Kind.PATCH] += 1
        for gap in _problems(survey, module, patch):
            survey.report(Kind.PATCH, module, patch.node, f"{patch.owner.name}.{patch.name}", *gap)


def _problems(survey: Survey, module: Module, patch: Patch) -> list[Difference]:
    owner = patch.owner
    function = _function(survey, module, patch.replacement)
    found = survey.values.member(Value(owner), patch.name)
    if isinstance(owner.node, Function):
        complaint = f"is patched to no effect: `{owner.short_name}` is a function"
        return [Difference(complaint)] if function else []
    if found is None and not _is_addition(survey, module, patch, function):
        return [Difference("does not exist, so the patch has no effect")]
    if not (found and function and isinstance(original := found[-1].node, Function)):
        return []
    if last_name(patch.replacement) in signatures.PROPERTIES:
        return []
    bound = owner.is_class and not _is_static(patch, function)
    if "staticmethod" in decorators(original):
        bound = _is_plain_method(patch, function)
    ours = signatures.of_function(function, bound=bound)
    theirs = signatures.of_method(original, on_instance=owner.is_class)
    return [
        gap._replace(complaint=f"is patched with `{function.name}`, which {gap.complaint}")
        for gap in differences(survey, StandIn(function, ours, found[-1], theirs, owner))
    ]


def _is_addition(survey: Survey, module: Module, patch: Patch, function: Function | None) -> bool:
    """Whether the name is set for someone to find, rather than to replace what was there."""
    name = patch.name
    set_by_name = isinstance(patch.node, ast.Call)
    return (
        is_read(survey, name)
        or (not set_by_name and f'"{name}"' in module.text)
        or any(function and last_name(call) == function.name for call in module.nodes(ast.Call))
        or survey.provider.matches(name, rf"attr\([^()]*[\"']{name}[\"']")
        or not survey.values.lacks(Value(patch.owner, instance=patch.owner.is_class), name)
    )


def _is_static(patch: Patch, function: Function) -> bool:
    return "staticmethod" in {last_name(patch.replacement), *decorators(function)}


def _is_plain_method(patch: Patch, function: Function) -> bool:
    return not _is_static(patch, function) and [a.arg for a in function.args.args[:1]] == ["self"]


def _function(survey: Survey, module: Module, node: ast.expr | None) -> Function | None:
    """The consumer's function that `node` names, bare or wrapped as a kind of method."""
    wrappers = {"staticmethod", "classmethod", *signatures.PROPERTIES}
    if isinstance(node, ast.Call) and last_name(node) in wrappers and node.args:
        node = node.args[0]
    found = survey.values.definitions(module, node) if node else []
    if len(found) == 1 and not survey.names.is_provided(found[0]):
        return found[0].node if isinstance(found[0].node, Function) else None
    return None


def _patches(survey: Survey, module: Module) -> Iterator[Patch]:
    for node, target, name, replacement in _settings(survey, module):
        found = survey.values.definitions(module, target)
        if len(found) == 1 and survey.names.is_provided(found[0]):
            yield Patch(node, found[0], name, replacement)
    for node, path in _dotted_paths(survey, module):
        parent, _, name = path.rpartition(".")
        owners, missing = follow_path(survey, parent)[0], follow_path(survey, path)[1]
        # As in `patch(path, replacement)`, or a table of such pairs.
        holder = module.parent(node)
        match getattr(holder, "args", None) or getattr(holder, "elts", None):
            case [first, replacement] if first is node and len(owners) == 1 and not missing:
                yield Patch(node, owners[0], name, replacement)


def _settings(
    survey: Survey, module: Module
) -> Iterator[tuple[ast.expr, ast.expr, str, ast.expr | None]]:
    """Each (place, object, attribute, value) where an attribute is set."""
    for assignment in module.nodes(ast.Assign):
        for target in assignment.targets:
            if isinstance(target, ast.Attribute):
                yield target, target.value, target.attr, assignment.value
    for call in module.nodes(ast.Call):
        name = string(call.args[1]) if len(call.args) in (2, 3) else None
        if name and _sets_attributes(survey, module, call):
            yield call, call.args[0], name, call.args[2] if call.args[2:] else None


def _sets_attributes(survey: Survey, module: Module, call: ast.Call) -> bool:
    if last_name(call.func) == "setattr" or ast.unparse(call.func).endswith("patch.object"):
        return True
    helper = _function(survey, module, call.func)
    if helper is None or len(helper.args.args) != 3:
        return False
    target, name, _ = (arg.arg for arg in helper.args.args)
    return f"setattr({target}, {name}," in ast.unparse(helper)


def _dotted_paths(survey: Survey, module: Module) -> Iterator[tuple[ast.expr, str]]:
    """The strings that name something in the provider, in order to patch or import it."""
    provider = survey.provider.name
    if not re.search(rf"[\"']{provider}\.", module.text):
        return
    for node in module.nodes(ast.Constant):
        path = string(node) or ""
        if not re.fullmatch(rf"{provider}(\.[^\W\d]\w*)+", path):
            continue
        parent = module.parent(node)
        if isinstance(parent, ast.Call):
            if last_name(parent.func) in {"patch", *_IMPORTERS}:
                yield node, path
        # Held for later, it may as well be a logger or an operator: a class's name settles it.
        elif (
            isinstance(parent, ast.Assign | ast.Tuple)
            and re.search(r"\w\.\w+\.[A-Z]", path)
            and not isinstance(module.parent(parent), ast.Compare)
        ):
            yield node, path


def follow_path(survey: Survey, path: str) -> tuple[list[Symbol], str | None]:
    """What a dotted path leads to, or else the first part of it that is missing."""
    parts = path.split(".")
    found = [module_symbol(survey.provider.modules[parts[0]])]
    for depth, name in enumerate(parts[1:], start=2):
        members = [survey.values.member(Value(symbol), name) for symbol in found]
        if members and all(member is None for member in members):
            return [], ".".join(parts[:depth])
        found = [symbol for member in members for symbol in member or ()]
        found = [s for s in found if isinstance(s.node, ast.Module | ast.ClassDef | Function)]
    return found, None
