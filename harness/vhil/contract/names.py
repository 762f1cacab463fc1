"""Follows imports and aliases to the definition that a name stands for.

A look-up gives the candidate definitions; an empty list where the name may exist but nothing is
known of it; and None only where it is certainly missing.
"""

import ast
import re
from dataclasses import dataclass, field

from vhil.contract.source import (
    COMPILED,
    Binding,
    Function,
    Module,
    Package,
    Scope,
    last_name,
    parameters,
    statements,
)


@dataclass(frozen=True)
class Symbol:
    """A module, class, function or variable."""

    module: Module
    node: ast.AST
    name: str = field(compare=False)

    @property
    def short_name(self) -> str:
        return self.name.removeprefix(f"{self.module.name}.")

    @property
    def is_class(self) -> bool:
        return isinstance(self.node, ast.ClassDef)


class Names:
    def __init__(self, consumer: Package, provider: Package) -> None:
        self.consumer = consumer
        self.provider = provider
        self._packages = {consumer.name: consumer, provider.name: provider}
        self._members: dict[tuple[Module, str], list[Symbol] | None] = {}
        self._followed: dict[Binding, list[Symbol]] = {}

    def module(self, name: str) -> Module | None:
        package = self._packages.get(name.partition(".")[0])
        return package.modules.get(name) if package else None

    def is_provided(self, symbol: Symbol) -> bool:
        return symbol.module.package is self.provider

    def member(self, module: Module, name: str) -> list[Symbol] | None:
        """What `from module import name` gives."""
        if (module, name) not in self._members:
            self._members[module, name] = self._submodule(module, name)  # Ends import cycles.
            self._members[module, name] = self._member(module, name)
        return self._members[module, name]

    def _submodule(self, module: Module, name: str) -> list[Symbol]:
        child = self.module(f"{module.name}.{name}")
        return [module_symbol(child)] if child else []

    def _member(self, module: Module, name: str) -> list[Symbol] | None:
        bound = module.bindings(module.tree)
        bindings = bound.get(name, [])
        at_run_time = [b for b in bindings if not _only_for_typing(module, b.statement)]
        if at_run_time != bindings and not _may_make(module, name):
            bindings = at_run_time
        if bindings:
            return self._follow_all(module, name, bindings)
        if child := self._submodule(module, name):
            return child
        for star in bound.get("*", []):
            assert isinstance(star.statement, ast.ImportFrom)
            origin = self.module(module.origin(star.statement))
            if (found := self.member(origin, name) if origin else []) is not None:
                return found
        return [] if _may_make(module, name) else None

    def _follow_all(
        self, module: Module, name: str, bindings: list[Binding]
    ) -> list[Symbol] | None:
        results = [self._follow(module, name, binding) for binding in bindings]
        if all(result is None for result in results):
            return None
        return [] if [] in results else [s for result in results for s in result or ()]

    def _follow(self, module: Module, name: str, binding: Binding) -> list[Symbol] | None:
        statement, alias = binding.statement, binding.alias
        if alias and isinstance(statement, ast.ImportFrom):
            origin = module.origin(statement)
            if source := self.module(origin):
                return self.member(source, alias.name)
            return None if origin.partition(".")[0] == self.provider.name else []
        if alias:
            source = self.module(alias.name if alias.asname else name)
            return [module_symbol(source)] if source else []
        if binding not in self._followed:
            self._followed[binding] = []  # Ends alias cycles.
            self._followed[binding] = self.in_scope(module, binding.value) if binding.value else []
        return self._followed[binding] or [Symbol(module, statement, f"{module.name}.{name}")]

    def in_scope(self, module: Module, node: ast.expr) -> list[Symbol]:
        """What a name, or a dotted path through modules, means where it stands."""
        if isinstance(node, ast.Name):
            if module.package is self.provider:
                # Its top level is all that matters, and finding scopes means walking every node.
                scope: Scope = module.tree
                bindings = module.bindings(scope).get(node.id, [])
                here = True
            else:
                scope, bindings = visible(module, node)
                here = scope is module.scopes(node)[0]
            if here:
                bindings = [b for b in bindings if (b.statement.end_lineno or 0) < node.lineno]
            if len(bindings) > 1 and module.package is self.consumer:
                bindings = self._alternatives(module, node, bindings)
            return self._follow_all(module, node.id, bindings) or []
        if isinstance(node, ast.Attribute):
            return [
                symbol
                for owner in self.in_scope(module, node.value)
                if isinstance(owner.node, ast.Module)
                for symbol in self.member(owner.module, node.attr) or ()
            ]
        return []

    def _alternatives(
        self, module: Module, node: ast.Name, bindings: list[Binding]
    ) -> list[Binding]:
        """Of the bindings that can reach `node`, those from the provider if the rest stand in."""
        ancestors = {child for child, _ in module.lineage(node)}
        for index in reversed(range(len(bindings))):
            parent = module.parent(statement := bindings[index].statement)
            blocks = (getattr(parent, name, ()) for name in ("body", "orelse"))
            if any(statement in block and not ancestors.isdisjoint(block) for block in blocks):
                bindings = bindings[index:]
                break
        if not all(b.alias or isinstance(b.value, ast.Constant) for b in bindings):
            return bindings
        provided = [
            b
            for b in bindings
            if any(map(self.is_provided, self._follow(module, node.id, b) or ()))
        ]
        return provided or bindings


def module_symbol(module: Module) -> Symbol:
    return Symbol(module, module.tree, module.name)


def visible(module: Module, node: ast.Name) -> tuple[Scope, list[Binding]]:
    """The scope that a name belongs to, and its bindings there: none for a parameter."""
    for depth, scope in enumerate(module.scopes(node)):
        if isinstance(scope, ast.ClassDef) and depth:
            continue
        if isinstance(scope, Function) and any(p.arg == node.id for p in parameters(scope)):
            return scope, []
        if bindings := module.bindings(scope).get(node.id):
            return scope, bindings
    return module.tree, []


def is_read_first(module: Module, setting: ast.expr, path: str) -> bool:
    """Whether the code reads `path` whenever it comes to `setting`, so that it adds nothing."""
    for child, parent in module.lineage(setting):
        for block in (getattr(parent, name, ()) for name in ("body", "orelse", "finalbody")):
            ran = block[: block.index(child) + 1] if type(block) is list and child in block else ()
            if any(_reads(statement, path) for statement in ran):
                return True
    return False


def _reads(node: ast.AST, path: str) -> bool:
    match node:
        case ast.Attribute(attr=name, ctx=ast.Load()) | ast.AugAssign(ast.Attribute(attr=name)):
            if path.endswith(name) and ast.unparse(getattr(node, "target", node)) == path:
                return True
        case ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(name))]):
            return f"{ast.unparse(owner)}.{name}" == path
        case ast.BoolOp() | ast.IfExp() | ast.Lambda():
            return False
    inner = (c for c in ast.iter_child_nodes(node) if not isinstance(c, ast.stmt))
    return any(_reads(child, path) for child in inner)


def is_typing_check(test: ast.expr) -> bool:
    return last_name(test) == "TYPE_CHECKING"


def _only_for_typing(module: Module, statement: ast.stmt) -> bool:
    return any(
        isinstance(block, ast.If) and is_typing_check(block.test) and statement in block.body
        for block in module.tree.body
    )


def _may_make(module: Module, name: str) -> bool:
    """Whether the module could come by `name` in a way that no statement shows."""
    if module.path.suffix in COMPILED or re.fullmatch(r"__(file|path|name|doc|dict|spec)__", name):
        return True
    word = re.escape(name)
    if re.search(rf"global .*\b{word}\b|globals\(\)(\.update|\[.*\] =)", module.text):
        return True
    hooks = module.bindings(module.tree).get("__getattr__", [])
    refuses = all(any(isinstance(s, ast.Raise) for s in statements(h.statement)) for h in hooks)
    served = re.sub(r"__all__ = [\[(][^\])]*", "", module.text) if hooks else ""
    return bool(hooks) and (not refuses or bool(re.search(rf"[\"']{word}[\"']", served)))
