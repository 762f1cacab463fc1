"""What a check reports."""

import ast
import re
from dataclasses import dataclass
from enum import Enum

from vhil.contract.source import Module, Release


class Kind(str, Enum):
    IMPORT = "import"
    ATTRIBUTE = "attribute"
    CALL = "call"
    OVERRIDE = "override"
    PATCH = "patch"


@dataclass(frozen=True)
class Mismatch:
    """A use that the provider does not support, before its guards are weighed."""

    kind: Kind
    module: Module
    node: ast.expr | ast.stmt | ast.alias | ast.keyword
    symbol: str
    message: str
    argument: str | None = None
    # Set where the rule itself knows that nothing comes of it.
    guard: str | None = None


@dataclass(frozen=True)
class Finding:
    file: str
    line: int
    kind: Kind
    symbol: str
    argument: str | None
    message: str
    guard: str | None

    @property
    def guarded(self) -> bool:
        return self.guard is not None

    @property
    def label(self) -> str:
        """A short name that survives edits which only move lines."""
        name = ".".join(self.symbol.split(".")[-2:])
        return f"{name}({self.argument})" if self.argument else name

    def __str__(self) -> str:
        guard = f" (guarded: {self.guard})" if self.guard else ""
        return f"{self.file}:{self.line}: {self.message}{guard}"


@dataclass(frozen=True)
class Report:
    consumer: Release
    provider: Release
    findings: list[Finding]
    uses: dict[Kind, int]

    @property
    def unguarded(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.guarded]


def describe_drift(findings: list[Finding]) -> str:
    """Known issues match the first line, so it names every finding and nothing that varies."""
    labels = sorted({finding.label for finding in findings})
    only_these = f"^API drift: (({'|'.join(map(re.escape, labels))})(, |$))+$"
    return "\n".join(
        [
            f"API drift: {', '.join(labels)}",
            *map(str, findings),
            f"To list these and no others as a known issue: cause = '{only_these}'",
        ]
    )
