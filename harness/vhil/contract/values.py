"""What an expression in the consumer stands for, and whether that has a given attribute."""

import ast
import re
from dataclasses import dataclass
from functools import cached_property

from vhil.contract.classes import Classes, class_symbol
from vhil.contract.inference import Inference
from vhil.contract.names import Names, Symbol, visible
from vhil.contract.source import Function, Module, decorators, last_name
from vhil.contract.ty import TypeServer

_DEFINITION = ast.Module | ast.ClassDef | Function
_CLASS_LIKE = re.compile(r"(.*_)?(cls|class|type)_*")


@dataclass(frozen=True)
class Value:
    symbol: Symbol
    # An instance of the class or of one of its descendants, rather than the definition itself.
    instance: bool = False
    # Seen through `super()`.
    inherited: bool = False


class Values:
    def __init__(self, names: Names, classes: Classes, server: TypeServer) -> None:
        self.names = names
        self.classes = classes
        # The provider's class that a patch function becomes a method of.
        self.patched_into: dict[ast.AST, Symbol] = {}
        # The provider's functions that patches replace.
        self.replaced: set[ast.AST] = set()
        self._inference = Inference(names, classes, server)
        self._definitions: dict[ast.AST, list[Symbol]] = {}
        self._known: dict[ast.AST, list[Value]] = {}

    def infer(self, modules: list[Module]) -> None:
        """Has the type of every object with an attribute worked out, which is faster in bulk."""
        grafted = {cls.node: host for cls, host in self.classes.grafted.items()}
        made: dict[ast.AST, Symbol] = {
            call: cls
            for module in modules
            for call in module.nodes(ast.Call)
            if (cls := self._made_by_factory(module, call))
        }
        self._inference.show(modules, {**grafted, **self.patched_into, **made})
        for module in modules:
            owners = (attribute.value for attribute in module.nodes(ast.Attribute))
            self._inference.ask(module, [o for o in owners if self._evident(module, o) is None])

    def definitions(self, module: Module, node: ast.expr) -> list[Symbol]:
        """The modules, classes and functions that `node` names outright."""
        if node not in self._definitions:
            found = self.names.in_scope(module, node)
            is_outright = all(isinstance(symbol.node, _DEFINITION) for symbol in found)
            self._definitions[node] = found if is_outright else []
        return self._definitions[node]

    def provided(self, module: Module, node: ast.expr) -> list[Value]:
        """Everything that `node` may be, if all of it comes from the provider."""
        if node not in self._known:
            values = self._values(module, node)
            self._known[node] = values if all(self.blame(value) for value in values) else []
        return self._known[node]

    def blame(self, value: Value) -> Symbol | None:
        """The provider's definition that answers for `value`."""
        if value.symbol.is_class:
            return self.classes.provided_ancestor(value.symbol)
        return value.symbol if self.names.is_provided(value.symbol) else None

    def member(self, value: Value, name: str) -> list[Symbol] | None:
        symbol = value.symbol
        if isinstance(symbol.node, ast.Module):
            return self.names.member(symbol.module, name)
        if symbol.is_class:
            return self.classes.member(symbol, name, inherited=value.inherited)
        return [] if name.startswith("__") or decorators(symbol.node) else None

    def lacks(self, value: Value, name: str) -> bool:
        if self.member(value, name) is not None:
            return False
        if not value.instance:
            return True
        stands_for_others = "Protocol" in self.classes.foreign_bases(value.symbol)
        if stands_for_others and self.names.is_provided(value.symbol):
            return False
        heirs = self.classes.descendants(value.symbol)
        if value.inherited:
            # In a descendant with several bases, `super()` reaches the others too.
            ours = set(self.classes.mro(value.symbol)) | set(heirs)
            heirs = [a for heir in heirs for a in self.classes.mro(heir) if a not in ours]
        return all(self.classes.member(heir, name) is None for heir in heirs)

    def _values(self, module: Module, node: ast.expr) -> list[Value]:
        if (evident := self._evident(module, node)) is not None:
            return evident
        return [Value(cls, instance=True) for cls in self._inference.classes_of(module, node)]

    def _evident(self, module: Module, node: ast.expr) -> list[Value] | None:
        """None where it takes type inference to tell."""
        if isinstance(node, ast.Call) and last_name(node.func) == "super":
            return self._super(module, node)
        if found := self.definitions(module, node):
            return [Value(symbol) for symbol in found]
        if isinstance(node, ast.Name) and (cls := self._class_of_self(module, node)):
            return [Value(cls, instance=True)]
        return None

    def _made_by_factory(self, module: Module, call: ast.Call) -> Symbol | None:
        """ty takes nothing from a function with no return type, such as `from_cli_args`."""
        if not isinstance(call.func, ast.Attribute):
            return None
        for cls in self.definitions(module, call.func.value):
            for method in self.member(Value(cls), call.func.attr) or ():
                node = method.node
                is_bare = isinstance(node, ast.FunctionDef) and not node.returns
                if is_bare and "classmethod" in decorators(node) and " cls(" in ast.unparse(node):
                    return cls
        return None

    def _super(self, module: Module, call: ast.Call) -> list[Value]:
        if call.args:
            found = self.definitions(module, call.args[0])
        else:
            owners = [s for s in module.scopes(call) if isinstance(s, ast.ClassDef)]
            found = [class_symbol(module, owner) for owner in owners[:1]]
        return [Value(cls, instance=True, inherited=True) for cls in found if cls.is_class]

    def _class_of_self(self, module: Module, node: ast.Name) -> Symbol | None:
        if node.id not in ("self", "cls"):
            return None
        function, bindings = visible(module, node)
        if bindings or not isinstance(function, Function):
            return None
        if function in self.patched_into:
            return self.patched_into[function]
        owner = module.scopes(function)[0]
        if not isinstance(owner, ast.ClassDef) or owner.name in self._donors:
            return None
        return class_symbol(module, owner)

    @cached_property
    def _donors(self) -> set[str]:
        """The classes whose methods are patched into others, so that `self` is something else."""
        return {
            name
            for module in self.names.consumer.modules.values()
            for name in re.findall(r"= ([A-Z]\w+)\.[a-z_]+$", module.text, re.MULTILINE)
        }


def names_a_class(node: ast.expr) -> bool:
    """ty gives one answer for a class and its instances, so this goes by the name."""
    if isinstance(node, ast.Call):
        return last_name(node) == "type"
    return bool(_CLASS_LIKE.fullmatch(last_name(node)))
