"""Subclasses of the provider's classes, which the provider calls as it would its own."""

import ast

from vhil.contract import signatures
from vhil.contract.classes import class_symbol, is_abstract
from vhil.contract.findings import Kind
from vhil.contract.names import Symbol
from vhil.contract.rules.calls import report_if_function
from vhil.contract.rules.stand_ins import StandIn, differences
from vhil.contract.source import Function, Module, decorators, last_name, statements
from vhil.contract.survey import Survey

_CONSTRUCTORS = {"__init__", "__new__", "__post_init__", "__init_subclass__"}


def check(survey: Survey, module: Module) -> None:
    for node in module.nodes(ast.ClassDef):
        for base in node.bases:
            report_if_function(survey, module, base, Kind.OVERRIDE, "subclassed")
        cls = class_symbol(module, node)
        parent = survey.classes.provided_ancestor(cls)
        if parent is None or cls in survey.classes.grafted:
            continue
        for method in statements(node):
            if isinstance(method, Function) and method.name not in _CONSTRUCTORS:
                _check_method(survey, cls, parent, method)
        _check_abstract(survey, cls, node)


def _check_method(survey: Survey, cls: Symbol, parent: Symbol, method: Function) -> None:
    marks = decorators(method)
    if marks & {"overload", "setter", "deleter"}:
        return
    found = survey.classes.member(cls, method.name, inherited=True)
    if found is None and "override" in marks:
        complaint = f"does not exist, so nothing calls the override in `{cls.short_name}`"
        survey.report(Kind.OVERRIDE, cls.module, method, f"{parent.name}.{method.name}", complaint)
    elif found and survey.names.is_provided(original := found[-1]):
        if not isinstance(original.node, Function) or _is_in_protocol(original):
            return
        survey.uses[Kind.OVERRIDE] += 1
        ours, theirs = signatures.of_method(method), signatures.of_method(original.node)
        for gap in differences(survey, StandIn(method, ours, original, theirs, cls)):
            complaint = f"is overridden in `{cls.short_name}` by one that {gap.complaint}"
            survey.report(Kind.OVERRIDE, cls.module, method, original.name, complaint, *gap[1:])


def _is_in_protocol(method: Symbol) -> bool:
    """A protocol's signature is a sketch that the provider's own classes depart from too."""
    bases = getattr(method.module.parent(method.node), "bases", ())
    return any(last_name(base) == "Protocol" for base in bases)


def _check_abstract(survey: Survey, cls: Symbol, node: ast.ClassDef) -> None:
    classes = survey.classes
    ancestors = classes.mro(cls)
    keywords = [ast.unparse(k) for a in ancestors for k in getattr(a.node, "keywords", ())]
    enforced = "ABC" in classes.foreign_bases(cls) or any("ABCMeta" in k for k in keywords)
    if not enforced or any("abstractmethod" in decorators(s) for s in node.body):
        return
    declared = {
        method.name
        for ancestor in filter(survey.names.is_provided, ancestors)
        for method in statements(ancestor.node)
        if isinstance(method, Function) and "abstractmethod" in decorators(method)
    }
    for name in sorted(declared):
        found = classes.member(cls, name) or []
        if found and all(map(is_abstract, found)) and _is_instantiated(survey, cls):
            complaint = f"is abstract, and `{cls.short_name}` does not implement it"
            survey.report(Kind.OVERRIDE, cls.module, node, found[0].name, complaint)


def _is_instantiated(survey: Survey, cls: Symbol) -> bool:
    """False for a base of further classes, and for one used only for its static methods."""
    own = [s for s in statements(cls.node) if isinstance(s, Function)]
    static = own and all(decorators(m) & {"staticmethod", "classmethod"} for m in own)
    return not static and not survey.classes.descendants(cls)
