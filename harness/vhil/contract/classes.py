"""What a class has: its ancestors, descendants and members."""

import ast
import builtins
import re
from collections import defaultdict
from functools import cached_property

from vhil.contract.names import Names, Symbol
from vhil.contract.source import (
    Function,
    Module,
    decorators,
    last_name,
    statements,
    targets,
)

_TORCH_MODULE = """
    add_module apply bfloat16 buffers children compile cpu cuda double eval extra_repr float forward
    get_buffer get_parameter get_submodule half load_state_dict modules named_buffers named_children
    named_modules named_parameters parameters register_buffer register_forward_hook
    register_forward_pre_hook register_load_state_dict_post_hook register_load_state_dict_pre_hook
    register_module register_parameter requires_grad_ set_submodule state_dict to to_empty train
    training type zero_grad _apply _buffers _modules _parameters _non_persistent_buffers_set
    _forward_hooks _forward_pre_hooks _load_from_state_dict
"""
_ENUM = {"name", "value", "_name_", "_value_", "_member_map_", "_value2member_map_"}
# What well-known bases from other packages add. Any other such base may add anything.
_FOREIGN_MEMBERS: dict[str, set[str]] = {
    "ABC": {"register"},
    "Generic": set(),
    "Protocol": set(),
    "Struct": set(),
    "Enum": _ENUM,
    "IntEnum": _ENUM | set(dir(int)),
    "StrEnum": _ENUM | set(dir(str)),
    "NamedTuple": {"_asdict", "_fields", "_make", "_replace", *dir(tuple)},
    "Module": set(_TORCH_MODULE.split()),
}
_CLASS_HEADER = re.compile(r"class \w+(?:\[.*?\])?\(([^:]*)")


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
            self._fields[cls] = {
                target.attr
                for method in statements(cls.node)
                if isinstance(method, Function)
                for statement in statements(method)
                for target in targets(statement)
                if isinstance(target, ast.Attribute)
                and isinstance(target.value, ast.Name)
                and (target.value.id in ("self", "cls") or method.name == "__new__")
            }
        return self._fields[cls]

    def descendants(self, cls: Symbol) -> list[Symbol]:
        if cls not in self._descendants:
            children = [
                child
                for module in self._heirs.get(cls.name.rpartition(".")[2], ())
                for node in statements(module.tree)
                if isinstance(node, ast.ClassDef)
                and cls in self._split_bases(child := class_symbol(module, node))[0]
            ]
            found = [*children, *(d for child in children for d in self.descendants(child))]
            self._descendants[cls] = list(dict.fromkeys(found))
        return self._descendants[cls]

    @cached_property
    def _heirs(self) -> dict[str, dict[Module, None]]:
        """The modules that name each class as a base, found without parsing them all."""
        heirs: dict[str, dict[Module, None]] = defaultdict(dict)
        for package in (self._names.provider, self._names.consumer):
            for module in package.modules.values():
                for base in re.findall(r"\w+", " ".join(_CLASS_HEADER.findall(module.text))):
                    heirs[base][module] = None
        return heirs


def class_symbol(module: Module, node: ast.ClassDef) -> Symbol:
    return Symbol(module, node, f"{module.name}.{node.name}")


def is_abstract(symbol: Symbol) -> bool:
    return "abstractmethod" in decorators(symbol.node)


def _may_add(base: str, name: str) -> bool:
    if base in _FOREIGN_MEMBERS:
        return name in _FOREIGN_MEMBERS[base]
    return hasattr(getattr(builtins, base), name) if hasattr(builtins, base) else True
