"""Signatures, and whether a call or a stand-in fits one."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field

from vhil.contract.classes import Classes
from vhil.contract.names import Symbol
from vhil.contract.source import Function, decorators, last_name, statements

PROPERTIES = {"property", "cached_property"}
# vLLM's `config` makes a dataclass too.
_DATACLASSES = {"dataclass", "config"}
_RECORDS = {"Struct", "NamedTuple", "TypedDict"}
_PLAIN_BASES = {"ABC", "Generic", "Protocol", "object"}


@dataclass
class Signature:
    positional: list[str] = field(default_factory=list)
    keywords: list[str] = field(default_factory=list)
    required: list[str] = field(default_factory=list)
    any_positional: bool = False
    any_keyword: bool = False


@dataclass
class Arguments:
    """What a call passes. `open` means that it may pass more, through `*` or `**`."""

    positional: int = 0
    keywords: list[str] = field(default_factory=list)
    open: bool = False


def of_function(node: Function, *, bound: bool) -> Signature:
    args = node.args
    positional = [arg.arg for arg in (*args.posonlyargs, *args.args)]
    required = positional[: len(positional) - len(args.defaults)]
    required += [a.arg for a, d in zip(args.kwonlyargs, args.kw_defaults, strict=True) if not d]
    keywords = [arg.arg for arg in (*args.args, *args.kwonlyargs)]
    receiver = positional[:1] if bound else []
    positional, keywords, required = (
        [name for name in names if name not in receiver]
        for names in (positional, keywords, required)
    )
    return Signature(positional, keywords, required, bool(args.vararg), bool(args.kwarg))


def of_method(node: Function, *, on_instance: bool = True) -> Signature:
    marks = decorators(node)
    bound = "staticmethod" not in marks and (on_instance or "classmethod" in marks)
    return of_function(node, bound=bound)


def of_constructor(classes: Classes, cls: Symbol, *, inherited: bool = False) -> Signature | None:
    foreign = classes.foreign_bases(cls)
    ancestors = classes.mro(cls)[inherited:]
    for index, ancestor in enumerate(ancestors):
        if own := classes.own(ancestor, "__init__"):
            return of_method(own[-1].node) if isinstance(own[-1].node, Function) else None
        if foreign & _RECORDS or decorators(ancestor.node) & _DATACLASSES:
            if foreign - _RECORDS - _PLAIN_BASES:
                return None
            records = [
                a
                for a in ancestors[index:]
                if foreign & _RECORDS or decorators(a.node) & _DATACLASSES
            ]
            return _of_fields(records, optional="TypedDict" in foreign)
    return None


def _of_fields(records: list[Symbol], *, optional: bool) -> Signature:
    required: dict[str, bool] = {}
    keyword_only = set()
    for record in reversed(records):
        assert isinstance(record.node, ast.ClassDef)
        header = [*record.node.decorator_list, *record.node.keywords]
        by_keyword = any("kw_only=True" in ast.unparse(part) for part in header)
        for statement in statements(record.node):
            if not isinstance(statement, ast.AnnAssign):
                continue
            name, annotation = last_name(statement.target), ast.unparse(statement.annotation)
            value = statement.value
            options = {}
            has_default = value is not None or name in required
            if isinstance(value, ast.Call) and last_name(value).lower() == "field":
                options = {keyword.arg: ast.unparse(keyword.value) for keyword in value.keywords}
                has_default = bool(value.args or options.keys() & {"default", "default_factory"})
            if "KW_ONLY" in annotation:
                by_keyword = True
            elif "ClassVar" not in annotation and options.get("init") != "False":
                required[name] = not has_default and not optional
                if by_keyword or options.get("kw_only") == "True":
                    keyword_only.add(name)
    positional = [name for name in required if name not in keyword_only]
    return Signature(positional, list(required), [name for name in required if required[name]])


def refusals(signature: Signature, passed: Arguments) -> Iterator[tuple[str | None, str]]:
    """Each (argument, complaint) that would make the call a TypeError."""
    most = len(signature.positional)
    if passed.positional > most and not signature.any_positional:
        yield None, f"takes {most} positional arguments, not {passed.positional}"
    filled = signature.positional[: passed.positional]
    for name in passed.keywords:
        if name in signature.keywords and name in filled:
            yield name, f"is given `{name}` twice, by position and by name"
        elif name not in signature.keywords and not signature.any_keyword:
            yield name, f"takes no argument `{name}`"
    for name in signature.required:
        if name not in filled and name not in passed.keywords and not passed.open:
            yield name, f"requires the argument `{name}`"


def renamed(original: Signature, stand_in: Signature) -> dict[str, str]:
    """The positional parameters that the two only call by different names."""
    return {
        theirs: ours
        for theirs, ours in zip(original.positional, stand_in.positional, strict=False)
        if theirs not in stand_in.keywords and ours not in original.keywords
    }


def gaps(original: Signature, stand_in: Signature) -> Iterator[tuple[str, str]]:
    """Each (argument, complaint) by which a call that fits `original` could break `stand_in`."""
    aliases = renamed(original, stand_in)
    offered = list(dict.fromkeys([*original.positional, *original.keywords]))
    taken = {*stand_in.positional, *stand_in.keywords, *aliases}
    lost = [
        name
        for name in offered
        if name not in taken
        and not stand_in.any_keyword
        and not (stand_in.any_positional and name in original.positional)
    ]
    for name in lost:
        yield name, f"does not take its argument `{name}`"
    if original.any_keyword or original.any_positional:
        return
    for name in stand_in.required:
        if name not in offered and name not in aliases.values():
            yield name, f"requires `{name}`, which it does not have"
