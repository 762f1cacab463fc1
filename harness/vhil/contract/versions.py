"""Recognises checks of the provider's version, and works out how they come out."""

import ast
import operator
import re
from collections.abc import Callable
from typing import Any

from packaging.version import InvalidVersion, Version

from vhil.contract.names import Names, visible
from vhil.contract.source import Function, Module, parameters, string

_OPERATORS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


class Versions:
    def __init__(self, names: Names) -> None:
        self._names = names
        self._actual = _parse(names.provider.version)

    def is_check(self, module: Module, test: ast.expr) -> bool:
        if not isinstance(test, ast.Compare | ast.Call):
            return False
        text = ast.unparse(test)
        if isinstance(test, ast.Call) and any(
            re.fullmatch(r"[a-z][\w-]+", word) and word != self._names.provider.name
            for word in (string(node) or "" for node in ast.walk(test))
        ):
            return False  # As in `is_version_ge("torch", "2.8")`.
        if self._literals(module, test):
            text += self._explained(module, test, depth=2)
        text = text.lower().replace(self._names.consumer.name.lower(), "")
        return "version" in text and self._names.provider.name.lower() in text

    def outcome(self, module: Module, test: ast.expr) -> bool | None:
        """None where it cannot be told."""
        if isinstance(test, ast.Compare):
            sides = [self._literals(module, side) for side in (test.left, *test.comparators)]
            return self._compare(test, sides)
        if not isinstance(test, ast.Call):
            return None
        # A helper such as `vllm_version_is("0.10.1")`: its one comparison, with the literal put in.
        wanted = self._literals(module, test)
        for helper in self._names.in_scope(module, test.func):
            if not isinstance(helper.node, Function) or len(wanted) != 1:
                continue
            returned = [n.value for n in ast.walk(helper.node) if isinstance(n, ast.Return)]
            comparisons = [value for value in returned if isinstance(value, ast.Compare)]
            names = {p.arg for p in parameters(helper.node)[-1:]}
            if len(comparisons) == 1:
                (inner,) = comparisons
                sides = [
                    wanted if _depends_on(helper.module, side, names) else []
                    for side in (inner.left, *inner.comparators)
                ]
                return self._compare(inner, sides)
        return None

    def _compare(self, test: ast.Compare, sides: list[list[Version]]) -> bool | None:
        if self._actual is None or sides.count([]) != 1:
            return None
        actual = self._actual
        if "[:2]" in ast.unparse(test):
            actual = Version(f"{actual.major}.{actual.minor}")
        values = [side or [actual] for side in sides]
        results = []
        for op, left, right in zip(test.ops, values, values[1:], strict=False):
            if isinstance(op, ast.In | ast.NotIn) and hasattr(test.comparators[0], "elts"):
                results.append((left[0] in right) == isinstance(op, ast.In))
            elif type(op) in _OPERATORS and len(left) == len(right) == 1:
                results.append(_OPERATORS[type(op)](left[0], right[0]))
            else:
                return None
        return all(results)

    def _literals(self, module: Module, node: ast.AST, depth: int = 1) -> list[Version]:
        """The versions written out in `node`, or in a constant that it names."""
        if isinstance(node, ast.Tuple) and re.fullmatch(r"\(\d+(, \d+)+\)", ast.unparse(node)):
            return [Version(ast.unparse(node).strip("()").replace(", ", "."))]
        if isinstance(node, ast.Constant):
            text = (string(node) or "").lstrip("<>=!~")
            return [version] if "." in text and (version := _parse(text)) else []
        if isinstance(node, ast.Name) and depth:
            bindings = visible(module, node)[1]
            if len(bindings) == 1 and bindings[0].value:
                return self._literals(module, bindings[0].value, depth - 1)
        return [v for c in ast.iter_child_nodes(node) for v in self._literals(module, c, depth)]

    def _explained(self, module: Module, node: ast.AST, depth: int) -> str:
        """The text that defines the names in `node`: it says whose version they hold."""
        text = ""
        for name in ast.walk(node) if depth else ():
            if isinstance(name, ast.Name):
                for binding in visible(module, name)[1]:
                    if binding.value:
                        text += f" {ast.unparse(binding.value)}"
                        text += self._explained(module, binding.value, depth - 1)
                for symbol in self._names.in_scope(module, name):
                    if self._names.is_provided(symbol):
                        text += f" {symbol.name}"
                    elif "version" in symbol.short_name.lower():
                        text += f" {ast.unparse(symbol.node)}"
        return text


def _depends_on(module: Module, node: ast.expr, names: set[str]) -> bool:
    used = [name for name in ast.walk(node) if isinstance(name, ast.Name)]
    values = [b.value for name in used for b in visible(module, name)[1] if b.value]
    used += [name for value in values for name in ast.walk(value) if isinstance(name, ast.Name)]
    return any(name.id in names for name in used)


def _parse(text: str | None) -> Version | None:
    try:
        return Version(Version(text or "").public)
    except InvalidVersion:
        return None
