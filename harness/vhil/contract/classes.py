"""What a class has: its ancestors, descendants and members."""

import ast
import builtins
import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from vhil.contract.names import Names, Symbol, is_read_first
from vhil.contract.source import Function, Module, decorators, last_name, statements, targets
from vhil.core.toml import read_toml

_FOREIGN_MEMBERS = read_toml(Path(__file__).with_name("foreign.toml"))
_CLASS_HEADER = re.compile(r"class \w+(?:\[.*?\])?\(((?:[^:#]|#.*)*)")
# The right halves of `Old as New` and `New = Old`. A pattern that begins with text is fast.
_AS, _EQUALS = re.compile(r" as (\w+)"), re.compile(r" = (?:\w+\.)*(_*[A-Z]\w*)(?![\w.(])")


class Classes:
    def __init__(self, names: Names) -> None:
        self._names = names
        # Bases that a class is given at run time.
        self.grafted: dict[Symbol, Symbol] = {}
        self._bases: dict[Symbol, tuple[list[Symbol], list[str]]] = {}
        self._fields: dict[Symbol, set[str]] = {}
        self._descendants: dict[Symbol, list[Symbol]] = {}

    def _split_bases(self, cls: Symbol) -> tuple[list[Symbol], list[str]]:
        if cls not in self._bases:
            known, foreign = self._bases[cls] = [], []
            for base in getattr(cls.node, "bases", ()):
                base = base.value if isinstance(base, ast.Subscript) else base
                found = self._names.in_scope(cls.module, base)
                if found and all(symbol.is_class for symbol in found):
                    known += found
                else:
                    foreign.append(last_name(base))
        return self._bases[cls]

    def mro(self, cls: Symbol) -> list[Symbol]:
        """The class and its ancestors in the two packages, in look-up order."""
        bases = [*self._split_bases(cls)[0], *filter(None, [self.grafted.get(cls)])]
        order = [cls, *(ancestor for base in bases for ancestor in self.mro(base))]
        return list(reversed(dict.fromkeys(reversed(order))))

    def foreign_bases(self, cls: Symbol) -> set[str]:
        return {name for ancestor in self.mro(cls) for name in self._split_bases(ancestor)[1]}

    def provided_ancestor(self, cls: Symbol) -> Symbol | None:
        return next(filter(self._names.is_provided, self.mro(cls)), None)

    def own(self, cls: Symbol, name: str) -> list[Symbol]:
        """What the body of this very class defines under `name`."""
        assert isinstance(cls.node, ast.ClassDef)
        return [
            Symbol(cls.module, binding.statement, f"{cls.name}.{name}")
            for binding in cls.module.bindings(cls.node).get(name, [])
            if not decorators(binding.statement) & {"overload", "setter", "deleter"}
        ]

    def member(self, cls: Symbol, name: str, *, inherited: bool = False) -> list[Symbol] | None:
        """What `cls().name` gives, or `super().name` if `inherited`. See `names` for the result."""
        ancestors = self.mro(cls)[inherited:]
        for ancestor in ancestors:
            if found := self.own(ancestor, name):
                return found
        if name.startswith("__") or any(
            name in self.fields(ancestor) or self.own(ancestor, "__getattr__")
            for ancestor in ancestors
        ):
            return []
        return [] if any(_may_add(base, name) for base in self.foreign_bases(cls)) else None

    def fields(self, cls: Symbol) -> set[str]:
        """The attributes that the methods of this very class assign."""
        if cls not in self._fields:
            provided = self._names.is_provided(cls)
            self._fields[cls] = {
                target.attr
                for method in statements(cls.node)
                if isinstance(method, Function)
                for statement in statements(method)
                for target in targets(statement)
                if isinstance(target, ast.Attribute)
                and isinstance(target.value, ast.Name)
                and (target.value.id in ("self", "cls") or method.name == "__new__")
                and (provided or not is_read_first(cls.module, target, ast.unparse(target)))
            }
        return self._fields[cls]

    def descendants(self, cls: Symbol) -> list[Symbol]:
        if cls not in self._descendants:
            heirs, aliases = self._index
            names = [cls.name.rpartition(".")[2]]
            for name in names:
                names += sorted(aliases[name].difference(names))
            children = [
                child
                for module in dict.fromkeys(module for name in names for module in heirs[name])
                for node in statements(module.tree)
                if isinstance(node, ast.ClassDef)
                and cls in self._split_bases(child := class_symbol(module, node))[0]
            ]
            found = [*children, *(d for child in children for d in self.descendants(child))]
            self._descendants[cls] = list(dict.fromkeys(found))
        return self._descendants[cls]

    @cached_property
    def _index(self) -> tuple[dict[str, list[Module]], dict[str, set[str]]]:
        """The modules that use each name as a base, and its aliases, found without parsing."""
        heirs: dict[str, list[Module]] = defaultdict(list)
        aliases: dict[str, set[str]] = defaultdict(set)
        for package in (self._names.provider, self._names.consumer):
            for module in package.modules.values():
                for base in re.findall(r"\w+", " ".join(_CLASS_HEADER.findall(module.text))):
                    heirs[base].append(module)
                for found in (*_AS.finditer(module.text), *_EQUALS.finditer(module.text)):
                    start = module.text.rfind("\n", 0, found.start()) + 1
                    left = re.findall(r"[\w.]+", module.text[start : found.start()]) or [""]
                    old, new = (left[-1], found[1]) if found.re is _AS else (found[1], left[0])
                    aliases[old].add(new)
        return heirs, aliases


def class_symbol(module: Module, node: ast.ClassDef) -> Symbol:
    return Symbol(module, node, f"{module.name}.{node.name}")


def is_abstract(symbol: Symbol) -> bool:
    return "abstractmethod" in decorators(symbol.node)


def _may_add(base: str, name: str) -> bool:
    members = _FOREIGN_MEMBERS.get(base, f"<{base}>")
    types = [getattr(builtins, word, None) for word in re.findall(r"<(\w*)>", members)]
    return name in members.split() or any(kind is None or hasattr(kind, name) for kind in types)
