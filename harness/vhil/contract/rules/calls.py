"""Calls, bound to the provider's signatures."""

import ast
import re
from collections.abc import Iterable

from vhil.contract import signatures
from vhil.contract.findings import Kind
from vhil.contract.names import Symbol, visible
from vhil.contract.signatures import Arguments, Signature
from vhil.contract.source import Function, Module, decorators, last_name, string
from vhil.contract.survey import Survey
from vhil.contract.values import Value, names_a_class

Callee = tuple[Symbol, Signature | None]
Keywords = dict[str, ast.expr | ast.keyword]

_PLAIN_TYPES = {"None", "bool", "int", "float", "str", "list", "dict", "set", "tuple"}


def check(survey: Survey, module: Module) -> None:
    for call in module.nodes(ast.Call):
        _check_class_test(survey, module, call)
        callees = _callees(survey, module, call)
        if not callees or not survey.names.is_provided(callees[0][0]):
            continue
        survey.uses[Kind.CALL] += 1
        keywords, is_open = _keywords(module, call)
        positional = [arg for arg in call.args if not isinstance(arg, ast.Starred)]
        passed = Arguments(len(positional), list(keywords), is_open or positional != call.args)
        if not all(_refuses(callee, passed) for callee in callees):
            _check_kind(survey, module, call, [symbol for symbol, _ in callees])
        elif not _is_patched(survey, module, callees[0][0]) and _refused_by_heirs(
            survey, module, call, passed
        ):
            report_refusals(survey, module, call, callees[0], passed, keywords)


def report_refusals(
    survey: Survey,
    module: Module,
    call: ast.Call,
    callee: Callee,
    passed: Arguments,
    keywords: Keywords,
) -> None:
    symbol, signature = callee
    for argument, complaint in signatures.refusals(signature, passed) if signature else ():
        node = keywords.get(argument or "", call)
        survey.report(Kind.CALL, module, node, symbol.name, complaint, argument)


def _is_patched(survey: Survey, module: Module, callee: Symbol) -> bool:
    """Whether the call may reach the consumer's own replacement, in the module that makes it."""
    name = callee.name.rpartition(".")[2]
    return callee.node in survey.values.replaced and f".{name} = " in module.text


def _refuses(callee: Callee, passed: Arguments) -> bool:
    return callee[1] is not None and any(signatures.refusals(callee[1], passed))


def _refused_by_heirs(survey: Survey, module: Module, call: ast.Call, passed: Arguments) -> bool:
    """An object declared as a base class may be a descendant that takes other arguments."""
    if not isinstance(call.func, ast.Attribute):
        return True
    heirs = [
        Value(heir, instance=True)
        for value in survey.values.provided(module, call.func.value)
        if value.instance and not value.inherited
        for heir in survey.classes.descendants(value.symbol)
    ]
    return all(_refuses(callee, passed) for callee in _members(survey, heirs, call.func))


def _callees(survey: Survey, module: Module, call: ast.Call) -> list[Callee]:
    if found := survey.values.definitions(module, call.func):
        return [_definition(survey, s) for s in found if "overload" not in decorators(s.node)]
    if isinstance(call.func, ast.Attribute):
        return _members(survey, survey.values.provided(module, call.func.value), call.func)
    return []


def _definition(survey: Survey, symbol: Symbol) -> Callee:
    if isinstance(symbol.node, Function):
        return symbol, signatures.of_function(symbol.node, bound=False)
    return _constructor(survey, Value(symbol)) if symbol.is_class else (symbol, None)


def _constructor(survey: Survey, value: Value) -> Callee:
    classes = survey.classes
    signature = signatures.of_constructor(classes, value.symbol, inherited=value.inherited)
    # A consumer's class answers for its own constructor, and the provider for an inherited one.
    for ancestor in classes.mro(value.symbol)[value.inherited :]:
        if survey.names.is_provided(ancestor) or classes.own(ancestor, "__init__"):
            return ancestor, signature
    return value.symbol, None


def _members(survey: Survey, values: Iterable[Value], node: ast.Attribute) -> list[Callee]:
    callees: list[Callee] = []
    for value in values:
        if node.attr == "__init__" and value.inherited:
            callees.append(_constructor(survey, value))
            continue
        found = survey.values.member(value, node.attr)
        if found == []:
            callees.append((value.symbol, None))
        on_instance = value.instance and not names_a_class(node.value)
        for symbol in found or ():
            method = symbol.node
            if isinstance(method, Function) and not decorators(method) & signatures.PROPERTIES:
                callees.append((symbol, signatures.of_method(method, on_instance=on_instance)))
            else:
                callees.append((symbol, None))
    return callees


def _keywords(module: Module, call: ast.Call) -> tuple[Keywords, bool]:
    """Where each keyword is given, and whether there may be more."""
    found: Keywords = {}
    is_open = False
    for keyword in call.keywords:
        if keyword.arg:
            found[keyword.arg] = keyword
        else:
            keys, more = dictionary_keys(module, keyword.value)
            found |= keys
            is_open |= more
    return found, is_open


def dictionary_keys(module: Module, node: ast.expr) -> tuple[Keywords, bool]:
    """Where each key of a dictionary is given, and whether there may be more."""
    if isinstance(node, ast.Dict):
        keys: Keywords = {name: key for key in node.keys if key and (name := string(key))}
        return keys, len(keys) < len(node.keys)
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict":
        keys = {keyword.arg: keyword for keyword in node.keywords if keyword.arg}
        return keys, len(keys) < len(node.keywords) + len(node.args)
    if not isinstance(node, ast.Name):
        return {}, True
    scope, bindings = visible(module, node)
    value = bindings[0].value if len(bindings) == 1 else None
    if not isinstance(value, ast.Dict | ast.Call):
        return {}, True
    keys, is_open = dictionary_keys(module, value)
    for use in ast.walk(scope):
        if not (isinstance(use, ast.Name) and use.id == node.id and isinstance(use.ctx, ast.Load)):
            continue
        match module.parent(use):
            case ast.keyword(arg=None):
                pass
            case ast.Subscript(ctx=ast.Store(), slice=key) if name := string(key):
                if use.lineno < node.lineno:
                    keys[name] = key
            case ast.Attribute(attr="update" | "setdefault"):
                is_open = True
            case _:
                return {}, True
    return keys, is_open


def _check_kind(survey: Survey, module: Module, call: ast.Call, found: list[Symbol]) -> None:
    parent = module.parent(call)
    nodes = [symbol.node for symbol in found]
    if all(map(_is_plain_property, nodes)):
        survey.report(Kind.CALL, module, call, found[0].name, "is called, but is a property")
    elif isinstance(parent, ast.Await) and all(map(_gives_no_awaitable, nodes)):
        survey.report(Kind.CALL, module, call, found[0].name, "is awaited, but is not async")
    elif isinstance(parent, ast.Expr) and all(isinstance(n, ast.AsyncFunctionDef) for n in nodes):
        complaint = "is async and is not awaited, so it never runs"
        survey.report(Kind.CALL, module, call, found[0].name, complaint)


def _is_plain_property(node: ast.AST) -> bool:
    """A property whose value cannot be called."""
    if not isinstance(node, Function) or not decorators(node) & signatures.PROPERTIES:
        return False
    declared = re.findall(r"\w+", ast.unparse(node.returns)) if node.returns else []
    return bool(declared) and declared[0] in _PLAIN_TYPES


def _gives_no_awaitable(node: ast.AST) -> bool:
    if not isinstance(node, ast.FunctionDef) or decorators(node) - {"staticmethod", "classmethod"}:
        return False
    if node.returns:
        declared = ast.unparse(node.returns)
        return not any(
            word in declared for word in ("Awaitable", "Coroutine", "Future", "Task", "Any")
        )
    return not any(isinstance(inner, ast.Return) and inner.value for inner in ast.walk(node))


def _check_class_test(survey: Survey, module: Module, call: ast.Call) -> None:
    if last_name(call.func) in ("isinstance", "issubclass") and len(call.args) == 2:
        for wanted in getattr(call.args[1], "elts", call.args[1:]):
            report_if_function(survey, module, wanted, Kind.CALL, "tested for")


def report_if_function(
    survey: Survey, module: Module, node: ast.expr, kind: Kind, use: str
) -> None:
    found = survey.values.definitions(module, node)
    if found and all(survey.names.is_provided(s) and isinstance(s.node, Function) for s in found):
        complaint = f"is a function, not a class, so it cannot be {use}"
        survey.report(kind, module, node, found[0].name, complaint)
