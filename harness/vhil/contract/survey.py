"""The state that the rules share during one check."""

import ast
import re
from collections import Counter
from functools import cached_property

from vhil.contract.classes import Classes
from vhil.contract.findings import Kind, Mismatch
from vhil.contract.names import Names
from vhil.contract.source import Module, Package
from vhil.contract.ty import TypeServer
from vhil.contract.values import Values


class Survey:
    def __init__(self, consumer: Package, provider: Package, server: TypeServer) -> None:
        self.consumer = consumer
        self.provider = provider
        self.names = Names(consumer, provider)
        self.classes = Classes(self.names)
        self.values = Values(self.names, self.classes, server)
        self.uses: Counter[Kind] = Counter()
        self.mismatches: list[Mismatch] = []

    def report(
        self,
        kind: Kind,
        module: Module,
        node: ast.expr | ast.stmt | ast.alias | ast.keyword,
        symbol: str,
        complaint: str,
        argument: str | None = None,
        guard: str | None = None,
    ) -> None:
        message = f"`{symbol}` {complaint}"
        self.mismatches.append(Mismatch(kind, module, node, symbol, message, argument, guard))

    @cached_property
    def modules(self) -> list[Module]:
        """The consumer's modules that use the provider, or import from one that imports it."""
        word = self.provider.name
        named = {
            module
            for module in self.consumer.modules.values()
            if self.imports_provider(module)
            or word in module.name
            or re.search(rf"[\"']{word}[.:]", module.text)
        }
        importers = {module.name for module in named if self.imports_provider(module)}
        return [
            module
            for module in self.consumer.modules.values()
            if module in named or not importers.isdisjoint(module.imports)
        ]

    def imports_provider(self, module: Module) -> bool:
        return any(name.partition(".")[0] == self.provider.name for name in module.imports)
