"""A package's Python source, read and parsed on demand and never run."""

from __future__ import annotations

import ast
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib.util import decode_source
from pathlib import Path
from typing import TypeVar, cast

from vhil.core.errors import UsageError

Function = ast.FunctionDef | ast.AsyncFunctionDef
Scope = ast.Module | ast.ClassDef | Function
Node = TypeVar("Node", bound=ast.AST)

COMPILED = (".so", ".pyd")
_PLAIN_IMPORT = re.compile(r"import (?<![\w.] import )([\w., ]+)")
_FROM_IMPORT = re.compile(r"from (\.*)([\w.]*) import (\([^)]*|.*)")
_BLOCKS = ("body", "handlers", "cases", "orelse", "finalbody")


@dataclass(frozen=True)
class Binding:
    """A statement that gives a name its value."""

    statement: ast.stmt
    alias: ast.alias | None = None
    value: ast.expr | None = None


@dataclass(frozen=True)
class Release:
    """One copy of a package."""

    folder: Path
    version: str | None

    @property
    def name(self) -> str:
        return self.folder.name

    def __str__(self) -> str:
        return f"{self.name} {self.version or '(version unknown)'}"


class Package:
    def __init__(self, release: Release) -> None:
        self.folder = release.folder
        self.name = release.name
        self.version = release.version

    @cached_property
    def modules(self) -> dict[str, Module]:
        found: dict[str, Module] = {}
        for parent, folders, files in os.walk(self.folder, followlinks=True):
            folders[:] = [name for name in folders if name.isidentifier() and name != "__pycache__"]
            prefix = ".".join(Path(parent).relative_to(self.folder.parent).parts)
            # A folder without source is what a removal leaves behind; it hides no module.
            if folders or any(file.endswith((".py", *COMPILED)) for file in files):
                found.setdefault(prefix, Module(self, prefix, Path(parent)))
            for file in sorted(files, key=lambda name: name.endswith(".py")):
                stem = file.partition(".")[0]
                if file == f"{stem}.py" or file.endswith(COMPILED):
                    name = prefix if stem == "__init__" else f"{prefix}.{stem}"
                    found[name] = Module(self, name, Path(parent, file))
        return dict(sorted(found.items()))

    def containing(self, text: str) -> list[Module]:
        return [module for module in self.modules.values() if text in module.text]

    def matches(self, word: str, pattern: str) -> bool:
        """Whether `pattern` occurs in any source, around where `word` is quoted or assigned."""
        search = re.compile(pattern).search
        return any(
            search(module.text, max(found.start() - 150, 0), found.end() + 10)
            for module in self.containing(word)
            for found in re.finditer(rf"{word}(?:[\"']| =)", module.text)
        )


class Module:
    def __init__(self, package: Package, name: str, path: Path) -> None:
        self.package = package
        self.name = name
        self.path = path
        self._scopes: dict[ast.AST, tuple[Scope, ...]] = {}
        self._bindings: dict[Scope, dict[str, list[Binding]]] = {}

    @property
    def file(self) -> str:
        return self.path.relative_to(self.package.folder.parent).as_posix()

    @cached_property
    def text(self) -> str:
        if self.path.suffix != ".py":
            return ""
        try:
            return decode_source(self.path.read_bytes())
        except (OSError, SyntaxError, UnicodeDecodeError) as error:
            raise UsageError(f"cannot read {self.path}: {error}. Fix or remove it.") from None

    @cached_property
    def tree(self) -> ast.Module:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return ast.parse(self.text)
        except (SyntaxError, ValueError) as error:
            raise UsageError(
                f"cannot parse {self.path}: {error}. Fix it, or run vhil on a Python that can."
            ) from None

    @cached_property
    def _walked(self) -> tuple[dict[ast.AST, ast.AST], dict[type, list[ast.AST]]]:
        parents: dict[ast.AST, ast.AST] = {}
        by_type: dict[type, list[ast.AST]] = defaultdict(list)
        nodes: list[ast.AST] = [self.tree]
        # By hand, since ast.walk would take most of a large package's time.
        for node in nodes:
            by_type[type(node)].append(node)
            for field in node._fields:
                value = getattr(node, field, None)
                for child in value if type(value) is list else (value,):
                    if isinstance(child, ast.AST) and field != "ctx":
                        parents[child] = node
                        nodes.append(child)
        return parents, by_type

    def nodes(self, kind: type[Node]) -> list[Node]:
        return cast("list[Node]", self._walked[1][kind])

    def parent(self, node: ast.AST) -> ast.AST | None:
        return self._walked[0].get(node)

    def lineage(self, node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
        """Each (child, parent) pair from `node` up to the module."""
        parents = self._walked[0]
        while (parent := parents.get(node)) is not None:
            yield node, parent
            node = parent

    def scopes(self, node: ast.AST) -> tuple[Scope, ...]:
        """The scopes whose bodies hold `node`, innermost first."""
        parents = self._walked[0]
        while node in parents and not isinstance(node, ast.stmt):
            node = parents[node]
        if node not in self._scopes:
            parent = parents.get(node)
            own = (parent,) if isinstance(parent, Scope) else ()
            self._scopes[node] = (*own, *self.scopes(parent)) if parent else ()
        return self._scopes[node]

    def bindings(self, scope: Scope) -> dict[str, list[Binding]]:
        if scope not in self._bindings:
            found = self._bindings[scope] = {}
            for statement in statements(scope):
                for name, binding in _bound_by(statement):
                    found.setdefault(name, []).append(binding)
        return self._bindings[scope]

    @cached_property
    def imports(self) -> set[str]:
        """The names of all that it may import, read from the text since parsing is slow."""
        found = set(re.findall(r"[\w.]+", " ".join(_PLAIN_IMPORT.findall(self.text))))
        for dots, path, names in _FROM_IMPORT.findall(self.text):
            origin = self.origin(ast.ImportFrom(path, [], len(dots)))
            found |= {origin, *(f"{origin}.{name}" for name in re.findall(r"\w+", names))}
        return found

    def origin(self, statement: ast.ImportFrom) -> str:
        """The absolute name of the module that `statement` imports from."""
        if not statement.level:
            return statement.module or ""
        parts = self.name.split(".")
        kept = len(parts) - statement.level + (self.path.stem == "__init__")
        return ".".join(filter(None, [*parts[:kept], statement.module]))


def statements(node: ast.AST) -> Iterator[ast.stmt]:
    """The statements under `node` in order, short of those in nested functions and classes."""
    for block in _BLOCKS:
        for child in getattr(node, block, ()):
            if isinstance(child, ast.stmt):
                yield child
            if not isinstance(child, Scope):
                yield from statements(child)


def targets(statement: ast.stmt) -> list[ast.expr]:
    """Everything that `statement` assigns to, with tuples unpacked."""
    found: list[ast.expr] = []
    match statement:
        case ast.Assign():
            found += statement.targets
        case ast.AnnAssign() | ast.AugAssign() | ast.For() | ast.AsyncFor():
            found.append(statement.target)
        case ast.With() | ast.AsyncWith():
            found += [item.optional_vars for item in statement.items if item.optional_vars]
    for target in found:
        if isinstance(target, ast.Tuple | ast.List):
            found += target.elts
    return found


def _bound_by(statement: ast.stmt) -> Iterator[tuple[str, Binding]]:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        for alias in statement.names:
            yield alias.asname or alias.name.partition(".")[0], Binding(statement, alias)
    elif isinstance(statement, ast.ClassDef | Function):
        yield statement.name, Binding(statement)
    elif type(statement).__name__ == "TypeAlias":  # Not in every supported Python's ast.
        yield vars(statement)["name"].id, Binding(statement)
    else:
        assigned = targets(statement)
        value = statement.value if isinstance(statement, ast.Assign | ast.AnnAssign) else None
        if any(isinstance(target, ast.Tuple | ast.List) for target in assigned):
            value = None
        for target in assigned:
            if isinstance(target, ast.Name):
                yield target.id, Binding(statement, value=value)


def last_name(node: ast.AST | None) -> str:
    """`c` for `a.b.c`, `a.b.c(...)` and `a.b.c[...]`."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
        case ast.Call(func=inner) | ast.Subscript(value=inner):
            return last_name(inner)
    return ""


def string(node: ast.AST | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def decorators(node: ast.AST) -> set[str]:
    return {last_name(decorator) for decorator in getattr(node, "decorator_list", ())}


def parameters(function: Function) -> list[ast.arg]:
    args = function.args
    return [*args.posonlyargs, *args.args, *args.kwonlyargs]
