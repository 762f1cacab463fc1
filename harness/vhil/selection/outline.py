"""Parts a Python file into its functions, its imports, and all else that runs at its import."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from vhil.selection.coverage_record import Lines

Definition = ast.FunctionDef | ast.AsyncFunctionDef
# These do nothing until the function is called.
_PLAIN_DECORATORS = (
    *("staticmethod", "classmethod", "property", "cached_property", "abstractmethod", "override"),
    *("contextmanager", "cache", "lru_cache", "no_grad", "inference_mode"),
)


@dataclass(frozen=True)
class Function:
    node: Definition

    @property
    def body(self) -> Lines:
        return span(self.node.body[0].lineno, self.node.end_lineno or 0)

    @property
    def code(self) -> str:
        return ast.dump(self.node)

    @property
    def names(self) -> set[str]:
        """All that it mentions."""
        nodes = list(ast.walk(self.node))
        attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        return attributes | {node.id for node in nodes if isinstance(node, ast.Name)}


class Outline:
    """Comments, docstrings and layout are no part of it. Raises `SyntaxError`."""

    def __init__(self, lines: list[str]) -> None:
        self.functions: dict[str, Function] = {}
        self.imports: set[tuple[str, str]] = set()
        """Each name that an import binds, and to what."""
        tree = ast.parse("\n".join(lines))
        for node in ast.walk(tree):
            if isinstance(node, ast.Module | ast.ClassDef | Definition) and ast.get_docstring(node):
                node.body = node.body[1:] or [ast.copy_location(ast.Pass(), node.body[0])]
        self._take_out(tree, "")
        self.rest = ast.dump(tree)
        self.names_in_rest = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}

    def function_at(self, line: int) -> tuple[str, Function] | None:
        holding = (
            (name, each)
            for name, each in self.functions.items()
            if each.node.lineno <= line <= (each.node.end_lineno or 0)
        )
        return next(holding, None)

    def _take_out(self, node: ast.AST, prefix: str) -> None:
        for block in _blocks(node):
            kept: list[ast.stmt] = []
            for each in block:
                if isinstance(each, Definition):
                    name = f"{prefix}{each.name}"
                    while name in self.functions:  # As a property and its setter are.
                        name += "'"
                    self.functions[name] = Function(each)
                    kept += [ast.Expr(d) for d in each.decorator_list if not _is_plain(d)]
                elif isinstance(each, ast.Import | ast.ImportFrom) and not _is_for_effect(each):
                    module = "." * getattr(each, "level", 0) + (getattr(each, "module", "") or "")
                    self.imports |= {(a.asname or a.name, f"{module}:{a.name}") for a in each.names}
                else:
                    inside = f"{prefix}{each.name}." if isinstance(each, ast.ClassDef) else prefix
                    self._take_out(each, inside)
                    kept += [] if _does_nothing(each) else [each]
            block[:] = kept


def span(first: int, last: int) -> Lines:
    return (1 << last + 1) - (1 << first) if last >= first else 0


def statements_around(node: ast.AST, line: int) -> Iterator[tuple[ast.stmt, list[ast.stmt]]]:
    """Each that holds the line, the innermost first, with the block that it stands in."""
    for block in _blocks(node):
        for each in block:
            if each.lineno <= line <= (each.end_lineno or 0):
                yield from statements_around(each, line)
                yield each, block


def own_lines(statement: ast.stmt) -> range:
    """Without those of the blocks under it."""
    under = [block[0].lineno for block in _blocks(statement) if block]
    last = max(statement.lineno, min(under) - 1) if under else statement.end_lineno or 0
    return range(statement.lineno, last + 1)


def _blocks(node: ast.AST) -> Iterator[list[ast.stmt]]:
    for part in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
        for name in ("body", "orelse", "finalbody"):
            if isinstance(block := getattr(part, name, None), list):
                yield block


def _does_nothing(statement: ast.stmt) -> bool:
    """Such as what is left of `if TYPE_CHECKING:`."""
    if isinstance(statement, ast.If) and isinstance(statement.test, ast.Name):
        return not (statement.body or statement.orelse)
    return isinstance(statement, ast.Pass)


def _is_plain(decorator: ast.expr) -> bool:
    return ast.unparse(decorator).partition("(")[0].rpartition(".")[2] in _PLAIN_DECORATORS


def _is_for_effect(statement: ast.Import | ast.ImportFrom) -> bool:
    is_future = isinstance(statement, ast.ImportFrom) and statement.module == "__future__"
    return is_future or any(alias.name == "*" for alias in statement.names)
