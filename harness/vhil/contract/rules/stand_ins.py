"""Compares an override or a patch with the provider's function that it stands in for."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from vhil.contract import signatures
from vhil.contract.names import Symbol
from vhil.contract.signatures import Arguments, Signature
from vhil.contract.source import Function, Module, decorators, last_name, statements
from vhil.contract.survey import Survey


class StandIn(NamedTuple):
    node: Function
    signature: Signature
    original: Symbol
    original_signature: Signature
    # The class whose instances get it, or the module that it is patched into.
    owner: Symbol


class Difference(NamedTuple):
    complaint: str
    argument: str | None = None
    guard: str | None = None


def differences(survey: Survey, stand_in: StandIn) -> list[Difference]:
    if complaint := _change_of_kind(stand_in.original.node, stand_in.node):
        return [Difference(complaint)]
    theirs, ours = stand_in.original_signature, stand_in.signature
    gaps = dict(signatures.gaps(theirs, ours))
    renamed = {} if ours.any_keyword else signatures.renamed(theirs, ours)
    if not gaps and not renamed:
        return []
    # A renamed argument matters only where it is passed by name, and parsing is slow.
    clues = [""] if gaps else [f"{old}=" for old in renamed]
    calls = [
        (passed, _is_replaced(survey, stand_in.owner, module, call))
        for module, call in _calls(survey, stand_in, clues)
        if not any(signatures.refusals(theirs, passed := _arguments(call)))
    ]
    breaking = [p for p, replaced in calls if not replaced and any(signatures.refusals(ours, p))]
    guard = f"{survey.provider.name} makes no such call" if calls and not breaking else None
    return [
        *(Difference(complaint, argument, guard) for argument, complaint in gaps.items()),
        *(
            Difference(f"calls its argument `{old}` by the name `{new}`", old)
            for old, new in renamed.items()
            if any(old in passed.keywords for passed in breaking)
        ),
    ]


def _change_of_kind(original: ast.AST, stand_in: Function) -> str | None:
    was, now = (bool(decorators(node) & signatures.PROPERTIES) for node in (original, stand_in))
    if was != now:
        return "is a method, not a property" if was else "is a property, not a method"
    if isinstance(original, ast.FunctionDef) and isinstance(stand_in, ast.AsyncFunctionDef):
        declared = ast.unparse(original.returns) if original.returns else ""
        if not any(word in declared for word in ("Async", "Awaitable", "Coroutine")):
            return "is async, which it is not"
    if isinstance(original, ast.AsyncFunctionDef) and isinstance(stand_in, ast.FunctionDef):
        returned = (s.value for s in statements(stand_in) if isinstance(s, ast.Return))
        if not any(isinstance(value, ast.Call) for value in returned):
            return "is not async"
    return None


def _calls(
    survey: Survey, stand_in: StandIn, clues: list[str]
) -> Iterator[tuple[Module, ast.Call]]:
    """The provider's calls that may reach the stand-in, going by name, in files with a clue."""
    name = stand_in.original.name.rpartition(".")[2]
    is_method = stand_in.owner.is_class
    if name == "__init__":
        name, is_method = stand_in.owner.short_name, False
    family = {cls.node for cls in survey.classes.mro(stand_in.owner)}
    homes = {cls.module for cls in survey.classes.mro(stand_in.owner)}
    for module in survey.provider.containing(f".{name}(" if is_method else f"{name}("):
        if not any(clue in module.text for clue in clues):
            continue
        own_calls = sum(module.text.count(f"{me}.{name}(") for me in ("self", "super()"))
        if module not in homes and own_calls == module.text.count(f".{name}(") > 0:
            continue
        for call in module.nodes(ast.Call):
            if last_name(call.func) == name and (
                last_name(getattr(call.func, "value", None)) not in ("self", "cls", "super")
                or not family.isdisjoint(module.scopes(call))
            ):
                yield module, call


def _arguments(call: ast.Call) -> Arguments:
    positional = [arg for arg in call.args if not isinstance(arg, ast.Starred)]
    keywords = [keyword.arg for keyword in call.keywords if keyword.arg]
    is_open = len(positional) + len(keywords) < len(call.args) + len(call.keywords)
    return Arguments(len(positional), keywords, is_open)


def _is_replaced(survey: Survey, owner: Symbol, module: Module, call: ast.Call) -> bool:
    """Whether the call is in a function that the consumer replaces as well."""
    caller = module.scopes(call)[0]
    if not isinstance(caller, Function):
        return False
    if caller in survey.values.replaced:
        return True
    ancestors = survey.classes.mro(owner) if owner.is_class else []
    if not any(ancestor.node is module.parent(caller) for ancestor in ancestors):
        return False
    return any(
        not survey.names.is_provided(override)
        and f"super().{caller.name}(" not in ast.unparse(override.node)
        for override in survey.classes.member(owner, caller.name) or ()
    )
