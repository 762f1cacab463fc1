"""The classes that ty infers for the consumer's expressions."""

import ast
from collections.abc import Hashable, Mapping

from vhil.contract.classes import Classes, class_symbol
from vhil.contract.names import Names, Symbol, visible
from vhil.contract.overlay import Overlay
from vhil.contract.source import Function, Module, parameters
from vhil.contract.ty import TypeServer


class Inference:
    def __init__(self, names: Names, classes: Classes, server: TypeServer) -> None:
        self._names = names
        self._classes = classes
        self._server = server
        self._overlays: dict[Module, Overlay] = {}
        self._answers: dict[ast.AST, list[Symbol]] = {}
        self._classes_by_place: dict[tuple[str, int], Symbol | None] = {}

    def show(self, modules: list[Module], hints: Mapping[ast.AST, Symbol]) -> None:
        """All at once, since each file that ty is shown makes it forget what it has inferred."""
        for module in modules:
            self._overlays[module] = Overlay(module, hints)
            self._server.open(module.file, self._overlays[module].text)

    def classes_of(self, module: Module, node: ast.expr) -> list[Symbol]:
        """Empty unless `node` is known to be of classes that come from the provider."""
        if node not in self._answers:
            self.ask(module, [node])
        return self._answers[node]

    def ask(self, module: Module, nodes: list[ast.expr]) -> None:
        """Asks about one of each group of like expressions, and about the rest only on a hit."""
        groups: dict[Hashable, list[ast.expr]] = {}
        for node in nodes:
            self._answers[node] = []
            if module in self._overlays and (key := self._likeness(module, node)):
                groups.setdefault(key, []).append(node)
        self._ask(module, [group[0] for group in groups.values()])
        hits = (group for group in groups.values() if self._answers[group[0]])
        self._ask(module, [node for group in hits for node in group[1:]])

    def _ask(self, module: Module, nodes: list[ast.expr]) -> None:
        overlay = self._overlays.get(module)
        asked = {node: at for node in nodes if overlay and (at := overlay.position(node))}
        answers = self._server.type_definitions(module.file, list(asked.values()))
        for node, places in zip(asked, answers, strict=True):
            found = [self._class_at(place) for place in places if not _says_nothing(place[0])]
            if all(cls and self._classes.provided_ancestor(cls) for cls in found):
                self._answers[node] = list(filter(None, found))

    def _likeness(self, module: Module, node: ast.expr) -> Hashable:
        """Equal for one path from one value; None where that value's type cannot be known."""
        path = []
        root = node
        while isinstance(root, ast.Attribute | ast.Subscript | ast.Call | ast.Await):
            path.append(root.attr if isinstance(root, ast.Attribute) else type(root).__name__)
            root = root.func if isinstance(root, ast.Call) else root.value
        if not isinstance(root, ast.Name):
            return None
        scope, bindings = visible(module, root)
        if root.id == "self" and isinstance(owner := module.parent(scope), ast.ClassDef):
            return owner, *path
        if bindings and all(binding.alias for binding in bindings):
            return (root.id, *path) if self._names.in_scope(module, root) else None
        if isinstance(scope, Function) and root.id in (p.arg for p in parameters(scope)):
            bindings = module.bindings(scope).get(root.id, [])
        elif not bindings:
            return node
        earlier = sum((b.statement.end_lineno or 0) < root.lineno for b in bindings)
        begun = sum(b.statement.lineno <= root.lineno for b in bindings)
        return scope, root.id, earlier, begun, *path

    def _class_at(self, place: tuple[str, int]) -> Symbol | None:
        if place not in self._classes_by_place:
            self._classes_by_place[place] = self._find_class(*place)
        return self._classes_by_place[place]

    def _find_class(self, file: str, line: int) -> Symbol | None:
        name = file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        module = self._names.module(name)
        if module is None:
            return None
        line -= module in self._overlays
        for bindings in module.bindings(module.tree).values():
            for statement in (binding.statement for binding in bindings):
                if statement.lineno == line and isinstance(statement, ast.ClassDef):
                    return class_symbol(module, statement)
        return None


def _says_nothing(file: str) -> bool:
    """True for the homes of `None` and of ty's `Unknown`, which join many unions."""
    return file.endswith("/stdlib/types.pyi") or "/ty_extensions" in file
