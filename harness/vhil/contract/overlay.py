"""A module's text as ty is shown it: the same program, edited so that ty can answer more."""

import ast
import re
from collections import defaultdict
from collections.abc import Mapping

from vhil.contract.names import Symbol
from vhil.contract.source import Function, Module, last_name

_NAMED = b"(_vhil:="


class Overlay:
    def __init__(self, module: Module, hints: Mapping[ast.AST, Symbol]) -> None:
        """`hints` gives the class that a function or class joins, or that a call makes."""
        # Under `hasattr`, ty takes the attribute on trust and forgets the object's class.
        self._lines = re.sub(r"\bhasattr\(", "has_att(", module.text).encode().split(b"\n")
        self._insertions: dict[int, list[tuple[int, bytes]]] = defaultdict(list)
        self._named: dict[ast.AST, int] = {}
        self._imports = ["from typing import cast as _vhil_cast"]
        for attribute in module.nodes(ast.Attribute):
            value = attribute.value
            # ty tells the type of a name, but of a call only what is called.
            if isinstance(value, ast.Call | ast.Await) and last_name(value) != "super":
                ancestors = (parent for _, parent in module.lineage(value))
                if not any(isinstance(parent, ast.JoinedStr) for parent in ancestors):
                    self._named[value] = self._insert(value.lineno, value.col_offset, _NAMED)
                    self._insert(value.end_lineno or 0, value.end_col_offset or 0, b")")
        for node, host in hints.items():
            if module.parent(node):
                self._hint(node, host)

    def _insert(self, line: int, column: int, text: bytes) -> int:
        """Returns how many bytes were inserted at the same place before."""
        before = sum(len(other) for at, other in self._insertions[line] if at == column)
        self._insertions[line].append((column, text))
        return before

    def _hint(self, node: ast.AST, host: Symbol) -> None:
        alias = f"_vhil_host{len(self._imports)}"
        self._imports.append(f"from {host.module.name} import {host.short_name} as {alias}")
        if isinstance(node, Function) and node.args.args and not node.args.args[0].annotation:
            first = node.args.args[0]
            self._insert(first.lineno, first.end_col_offset or 0, f": {alias}".encode())
        elif isinstance(node, ast.Call):
            self._insert(node.lineno, node.col_offset, f"_vhil_cast({alias}, ".encode())
            self._insert(node.end_lineno or 0, node.end_col_offset or 0, b")")
        elif isinstance(node, ast.ClassDef):
            header = re.match(rb"\s*class \w+(?=:)", self._lines[node.lineno - 1])
            if header:
                self._insert(node.lineno, header.end(), f"({alias})".encode())

    @property
    def text(self) -> str:
        """One line longer than the module, at the top."""
        lines = list(self._lines)
        for number, insertions in self._insertions.items():
            for column, text in sorted(insertions, key=lambda item: item[0])[::-1]:
                line = lines[number - 1]
                lines[number - 1] = line[:column] + text + line[column:]
        return "; ".join(self._imports) + "\n" + b"\n".join(lines).decode(errors="replace")

    def position(self, node: ast.expr) -> tuple[int, int] | None:
        """Where to ask for the type of `node`."""
        if node in self._named:
            line, column, within = node.lineno, node.col_offset, self._named[node] + 1
            shift = sum(len(text) for at, text in self._insertions[line] if at < column)
            return line + 1, column + shift + within
        if not isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            return None
        line, column = node.end_lineno or 0, node.end_col_offset or 0
        ending = "]" if isinstance(node, ast.Subscript) else last_name(node)
        # Before Python 3.12, positions inside f-strings can be wrong.
        if not self._lines[line - 1][:column].endswith(ending.encode()):
            return None
        shift = sum(len(text) for at, text in self._insertions[line] if at < column)
        return line + 1, column + shift - 1
