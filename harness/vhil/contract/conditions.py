"""Whether a condition keeps a use from running against this provider."""

import ast
from collections.abc import Iterable

from vhil.contract import signatures
from vhil.contract.findings import Kind, Mismatch
from vhil.contract.names import is_typing_check, visible
from vhil.contract.source import Function, Module, last_name, statements, string
from vhil.contract.survey import Survey
from vhil.contract.versions import Versions

_MAX_DEPTH = 6


class Conditions:
    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._versions = Versions(survey.names)
        self._provider = survey.provider.name
        raising = [m for m in survey.mismatches if m.kind is not Kind.OVERRIDE]
        self._failing = {node for m in raising for node, _ in m.module.lineage(m.node)}

    def fails(self, block: Iterable[ast.stmt]) -> bool:
        return not self._failing.isdisjoint(block)

    def excludes(
        self, module: Module, test: ast.expr, needed: bool, use: Mismatch, depth: int = 0
    ) -> str | None:
        """The kind of guard by which `test` fails to be `needed`, or may fail to be."""
        if depth > _MAX_DEPTH:
            return None
        match test:
            case ast.UnaryOp(op=ast.Not(), operand=inner):
                return self.excludes(module, inner, not needed, use, depth)
            case ast.BoolOp(op=op, values=values):
                guards = [self.excludes(module, value, needed, use, depth) for value in values]
                needs_all = isinstance(op, ast.And) == needed
                return next(filter(None, guards), None) if needs_all or all(guards) else None
            case ast.Compare(ops=[ast.Is() | ast.IsNot() as op], comparators=[ast.Constant(None)]):
                present = needed == isinstance(op, ast.IsNot)
                return self.excludes(module, test.left, present, use, depth)
        if is_typing_check(test):
            return "TYPE_CHECKING" if needed else None
        if self._versions.is_check(module, test):
            return "version check" if self._versions.outcome(module, test) is not needed else None
        if isinstance(test, ast.Compare):
            probes = [s for s in (test.left, *test.comparators) if last_name(s) == "getattr"]
            if any(string(arg) == _missing(use) for p in probes for arg in getattr(p, "args", ())):
                return "getattr"
            return self._signature_check(module, test, needed, use)
        if isinstance(test, ast.Call):
            return self._call(module, test, needed, use, depth)
        return self._flag(module, test, needed, use, depth)

    def _call(
        self, module: Module, test: ast.Call, needed: bool, use: Mismatch, depth: int
    ) -> str | None:
        values = self._survey.values
        match last_name(test.func), test.args:
            case ("hasattr" | "getattr") as probe, [owner, ast.Constant(str(name)), *_]:
                found = values.provided(module, owner)
                if needed and name == _missing(use):
                    return probe
                if found and all(values.lacks(value, name) for value in found):
                    return probe if needed else None
                has = found and all(values.member(value, name) is not None for value in found)
                return probe if has and not needed and probe == "hasattr" else None
            case ("isinstance", [owner, ast.Name("type")]) | ("isclass", [owner]):
                kinds = {symbol.is_class for symbol in values.definitions(module, owner)}
                return "class check" if kinds == {not needed} else None
            case "find_spec", [ast.Constant(str(name))] if name.startswith(f"{self._provider}."):
                exists = self._survey.names.module(name) is not None
                return "find_spec" if exists != needed else None
        for helper in values.definitions(module, test.func):
            if isinstance(helper.node, Function) and not self._survey.names.is_provided(helper):
                returned = [s.value for s in statements(helper.node) if isinstance(s, ast.Return)]
                if len(returned) == 1 and returned[0]:
                    return self.excludes(helper.module, returned[0], needed, use, depth + 1)
                if needed and any(
                    isinstance(s, ast.Try) and self.fails(s.body) for s in helper.node.body
                ):
                    return "try"
        return None

    def _signature_check(
        self, module: Module, test: ast.Compare, needed: bool, use: Mismatch
    ) -> str | None:
        """As in `"tags" in inspect.signature(wake_up).parameters`."""
        name = string(test.left)
        if not name or not isinstance(test.ops[0], ast.In | ast.NotIn):
            return None
        present = needed == isinstance(test.ops[0], ast.In)
        inspected = _inspected(module, test.comparators[0], depth=3)
        if inspected is None:
            return "signature check" if present and name == _missing(use) else None
        values = self._survey.values
        found = values.definitions(module, inspected)
        if not found and isinstance(inspected, ast.Attribute):
            owners = values.provided(module, inspected.value)
            found = [s for owner in owners for s in values.member(owner, inspected.attr) or ()]
        answers = {
            name in signatures.of_function(symbol.node, bound=False).keywords
            for symbol in found
            if isinstance(symbol.node, Function)
        }
        return "signature check" if answers != {present} else None

    def _flag(
        self, module: Module, test: ast.expr, needed: bool, use: Mismatch, depth: int
    ) -> str | None:
        """A name that holds the result of an earlier check."""
        if not isinstance(test, ast.Name):
            return None
        bindings = visible(module, test)[1]
        if len(bindings) == 1 and (alias := bindings[0].alias):
            statement = bindings[0].statement
            if isinstance(statement, ast.ImportFrom):
                home = self._survey.consumer.modules.get(module.origin(statement))
                if home:
                    module, bindings = home, home.bindings(home.tree).get(alias.name, [])
        for binding in bindings:
            block = module.parent(binding.statement)
            if isinstance(block, ast.Try) and binding.statement in (*block.body, *block.orelse):
                value = binding.value
                if any(node in block.body for node, _ in module.lineage(test)):
                    break  # Inside the `try`, the name says nothing of how it ended.
                if self.fails(block.body):
                    when_set = bool(value.value) if isinstance(value, ast.Constant) else True
                    return "try" if when_set == needed else None
                if value and not isinstance(value, ast.Constant):
                    return self.excludes(module, value, needed, use, depth + 1)
                if self.only_imports_provider(module, block.body):
                    return "try" if bool(getattr(value, "value", True)) != needed else None
        if len(bindings) == 1 and bindings[0].value:
            return self.excludes(module, bindings[0].value, needed, use, depth + 1)
        return None

    def only_imports_provider(self, module: Module, block: list[ast.stmt]) -> bool:
        """Whether the block imports from the provider, and from no other package."""
        roots = {
            (module.origin(s) if isinstance(s, ast.ImportFrom) else s.names[0].name).split(".")[0]
            for s in block
            if isinstance(s, ast.Import | ast.ImportFrom)
        }
        return roots - {self._survey.consumer.name} == {self._provider}


def _missing(use: Mismatch) -> str:
    return use.argument or use.symbol.rpartition(".")[2]


def _inspected(module: Module, node: ast.expr, depth: int) -> ast.expr | None:
    """The function whose signature `node` is derived from."""
    for inner in ast.walk(node) if depth else ():
        if isinstance(inner, ast.Call) and last_name(inner) in ("signature", "getfullargspec"):
            return inner.args[0] if inner.args else None
        if isinstance(inner, ast.Name):
            for binding in visible(module, inner)[1]:
                if binding.value and (found := _inspected(module, binding.value, depth - 1)):
                    return found
    return None
