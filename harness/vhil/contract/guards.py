"""Finds what keeps a mismatch from breaking the consumer, if anything does."""

import ast
import re
from collections.abc import Iterator

from vhil.contract.conditions import Conditions
from vhil.contract.findings import Kind, Mismatch
from vhil.contract.source import Function, Module, last_name, statements, string, targets
from vhil.contract.survey import Survey

_CAUGHT_BY = {
    Kind.IMPORT: {"ImportError", "ModuleNotFoundError"},
    Kind.ATTRIBUTE: {"AttributeError"},
    Kind.CALL: {"TypeError"},
    Kind.OVERRIDE: set(),
    Kind.PATCH: {"AttributeError", "ImportError", "ModuleNotFoundError"},
}
_CATCH_ALL = {"Exception", "BaseException"}
_REPORTING = re.compile(
    r"(?i)(?:\b|_)(?:log|logger|logging|p?print|warn|warning|warnings|traceback|stderr|exit)(?:\b|_)"
)
_MAX_CALLERS = 4


class Guards:
    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._conditions = Conditions(survey)
        self._importing: dict[str, list[Module]] = {}

    def find(self, use: Mismatch) -> str | None:
        return use.guard or self._find(use.module, use.node, use, path=())

    def _find(
        self, module: Module, node: ast.AST, use: Mismatch, path: tuple[ast.AST, ...]
    ) -> str | None:
        """`path` holds the functions and modules through which `node` leads to the use."""
        # An exception climbs only as far as the function: it is raised when that is called.
        called = not path or isinstance(module.parent(node), ast.Call) or isinstance(node, ast.stmt)
        holder: Function | None = None
        for child, parent in module.lineage(node):
            for test, needed in _conditions(child, parent):
                if guard := self._conditions.excludes(module, test, needed, use):
                    return guard
            if self._is_unused_fallback(module, child, parent):
                return "unused fallback"
            if called and not holder and self._catches(child, parent, use, nearby=not path):
                return "try"
            if isinstance(parent, Function) and isinstance(child, ast.stmt) and not holder:
                holder = parent
        if len(path) >= _MAX_CALLERS:
            return None
        if holder and holder not in path:
            mentions = self._mentions(module, holder)
            if guard := self._all_guarded(mentions, use, (*path, holder)):
                return guard
        if module.tree in path:
            return None
        path = (*path, module.tree)
        guard = self._all_guarded(self._importers(module.name), use, path)
        # A `try` around an import does nothing for a function that is called later.
        if guard and not (holder and guard == "try"):
            return guard
        # A whole package may be kept for other versions, its modules importing one another.
        package = module.name.rpartition(".")[0]
        guard = self._all_guarded(self._importers(package), use, path) if "." in package else None
        return guard if guard == "version check" else None

    def _all_guarded(
        self, places: Iterator[tuple[Module, ast.AST]], use: Mismatch, path: tuple[ast.AST, ...]
    ) -> str | None:
        """None unless there is a place, other than for typing, and each one is guarded."""
        found = None
        for module, node in places:
            guard = self._find(module, node, use, path)
            if guard is None:
                return None
            if guard != "TYPE_CHECKING":
                found = guard
        return found

    def _catches(self, child: ast.AST, parent: ast.AST, use: Mismatch, *, nearby: bool) -> bool:
        # A catch-all far up the call chain is error handling, not a fallback for this use.
        wanted = _CAUGHT_BY[use.kind] | (_CATCH_ALL if nearby else set())
        if isinstance(use.module.parent(use.node), ast.ImportFrom):
            wanted = wanted - {"ModuleNotFoundError"}  # The module is there; the name is not.
        if isinstance(parent, ast.With) and child in parent.body:
            calls = [
                i.context_expr for i in parent.items if last_name(i.context_expr) == "suppress"
            ]
            return any(last_name(arg) in wanted for c in calls for arg in getattr(c, "args", ()))
        if isinstance(parent, ast.Try) and child in parent.body:
            for handler in parent.handlers:
                types = getattr(handler.type, "elts", [handler.type])
                if caught := wanted & {last_name(t) if t else "BaseException" for t in types}:
                    meant = caught - _CATCH_ALL or use.kind is Kind.IMPORT
                    return _recovers(handler) and bool(meant or _falls_back(use, parent, handler))
        return False

    def _is_unused_fallback(self, module: Module, child: ast.AST, parent: ast.AST) -> bool:
        """The old way, in the handler of a new way that works; or the rest of one that fails."""
        if not isinstance(parent, ast.Try):
            return False
        fails = self._conditions.fails(parent.body)
        if child in parent.orelse:
            return fails
        if not isinstance(child, ast.ExceptHandler) or fails:
            return False
        caught = {last_name(each) for each in getattr(child.type, "elts", [child.type])}
        return bool(caught & {"AttributeError", "TypeError"}) or (
            self._conditions.only_imports_provider(module, parent.body)
        )

    def _mentions(self, home: Module, function: Function) -> Iterator[tuple[Module, ast.AST]]:
        """Where the consumer refers to a function; nowhere, if others may call it too."""
        name = function.name
        is_method = isinstance(home.scopes(function)[0], ast.ClassDef)
        if is_method and (name.startswith("__") or not name.startswith("_")):
            return
        for module in self._survey.consumer.containing(name):
            nodes: list[ast.Name | ast.Attribute] = [
                *module.nodes(ast.Name),
                *module.nodes(ast.Attribute),
            ]
            for node in nodes:
                if last_name(node) == name and isinstance(node.ctx, ast.Load):
                    found = self._survey.values.definitions(module, node)
                    if not found or any(symbol.node is function for symbol in found):
                        yield module, node

    def _importers(self, home: str) -> Iterator[tuple[Module, ast.AST]]:
        """Where a module or package is imported from outside, by a statement or by its name."""
        inside = f"{home}."
        if home not in self._importing:
            self._importing[home] = [
                module
                for module in self._survey.consumer.modules.values()
                if not f"{module.name}.".startswith(inside)
                and (
                    f'"{home}' in module.text
                    or any(f"{n}.".startswith(inside) for n in module.imports)
                )
            ]
        for module in self._importing[home]:
            for text in module.nodes(ast.Constant):
                if f"{string(text)}.".startswith(inside):
                    yield module, text
            for alias in module.nodes(ast.alias):
                statement = module.parent(alias)
                origin = (
                    f"{module.origin(statement)}." if isinstance(statement, ast.ImportFrom) else ""
                )
                if statement and f"{origin}{alias.name}.".startswith(inside):
                    yield module, statement


def _conditions(child: ast.AST, parent: ast.AST) -> Iterator[tuple[ast.expr, bool]]:
    """Each (test, outcome) that must hold for `parent` to run `child`."""
    if isinstance(parent, ast.If | ast.While) and child is not parent.test:
        yield parent.test, child in parent.body
    elif isinstance(parent, ast.IfExp) and child is not parent.test:
        yield parent.test, child is parent.body
    elif isinstance(parent, ast.BoolOp) and isinstance(child, ast.expr):
        for earlier in parent.values[: parent.values.index(child)]:
            yield earlier, isinstance(parent.op, ast.And)
    elif isinstance(child, ast.expr):
        for generator in getattr(parent, "generators", ()):
            yield from ((test, True) for test in generator.ifs)
    if isinstance(child, ast.stmt):
        for block in (getattr(parent, name, ()) for name in ("body", "orelse", "finalbody")):
            for statement in block[: block.index(child)] if child in block else ():
                yield from _exits(statement)


def _exits(statement: ast.stmt) -> Iterator[tuple[ast.expr, bool]]:
    """What must hold for the code after `statement` to be reached."""
    if isinstance(statement, ast.If):
        if _leaves(statement.body):
            yield statement.test, False
            for alternative in statement.orelse:
                yield from _exits(alternative)
        elif _leaves(statement.orelse):
            yield statement.test, True


def _leaves(block: list[ast.stmt]) -> bool:
    return bool(block) and isinstance(block[-1], ast.Return | ast.Raise | ast.Continue | ast.Break)


def _recovers(handler: ast.ExceptHandler) -> bool:
    returns = any(isinstance(statement, ast.Return) for statement in statements(handler))
    return returns or not isinstance(handler.body[-1], ast.Raise)


def _falls_back(use: Mismatch, attempt: ast.Try, handler: ast.ExceptHandler) -> bool:
    """False for a handler that reports the error and does nothing in place of the use."""
    steps = list(statements(handler))
    if _leaves(attempt.orelse or attempt.body) and not _leaves(handler.body):
        # What follows the `try` runs only after a failure.
        around = statements(use.module.parent(attempt) or attempt)
        steps += [step for step in around if step.lineno > (attempt.end_lineno or 0)]
    lineage = (node for node, _ in use.module.lineage(use.node) if isinstance(node, ast.stmt))
    results = {ast.unparse(target) for target in targets(next(lineage))}
    reported = False
    for step in steps:
        value = getattr(step, "value", None)
        called = [ast.unparse(n.func) for n in ast.walk(value or step) if isinstance(n, ast.Call)]
        replaces = isinstance(value, ast.Name | ast.Attribute) or (value and set(called) - {"dict"})
        named = {last_name(node) for node in ast.walk(step)}
        if handler.name in named or _REPORTING.search(" ".join(called)):
            reported = True
        elif replaces or results & set(map(ast.unparse, targets(step))):
            return True
    return not reported
