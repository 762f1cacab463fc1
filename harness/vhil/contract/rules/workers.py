"""vLLM's workers, which the consumer reaches by name: extension classes and `collective_rpc`."""

import ast

from vhil.contract import signatures
from vhil.contract.classes import class_symbol
from vhil.contract.findings import Kind
from vhil.contract.names import Symbol
from vhil.contract.rules.calls import dictionary_keys, report_refusals
from vhil.contract.source import Function, Module, last_name, parameters, statements, string
from vhil.contract.survey import Survey

_RPC = "collective_rpc"
_WORKER = "vllm.v1.worker.gpu_worker:Worker"
_WORKER_BASE = "vllm.v1.worker.worker_base:WorkerBase"
# It answers some calls itself, and passes the rest to the worker.
_WRAPPER = (
    "vllm.v1.worker.worker_base:WorkerWrapperBase",
    "vllm.worker.worker_base:WorkerWrapperBase",
)


def prepare(survey: Survey, module: Module) -> None:
    """vLLM mixes the class given as `worker_extension_cls` into its worker."""
    for node in module.nodes(ast.ClassDef):
        if node.name.endswith("WorkerExtension") and (worker := _find(survey, _WORKER)):
            survey.classes.grafted[class_symbol(module, node)] = worker


def check(survey: Survey, module: Module) -> None:
    for extension, worker in survey.classes.grafted.items():
        if extension.module is module:
            _check_extension(survey, extension, worker)
    # Other engines have a `collective_rpc` too.
    is_for_vllm = survey.imports_provider(module) or "vllm" in module.name
    if is_for_vllm and _RPC in module.text and (host := _find(survey, _WORKER)):
        senders = {_RPC, *_forwarders(module)}
        for call in module.nodes(ast.Call):
            if _sender(call) in senders and (name := string(_argument(call, 0, "method"))):
                _check_rpc(survey, module, call, host, name)


def _find(survey: Survey, *paths: str) -> Symbol | None:
    for home, _, name in (path.rpartition(":") for path in paths):
        module = survey.provider.modules.get(home)
        found = survey.names.member(module, name) if module else None
        if found and found[0].is_class:
            return found[0]
    return None


def _check_extension(survey: Survey, extension: Symbol, worker: Symbol) -> None:
    for method in statements(extension.node):
        if isinstance(method, Function) and not method.name.startswith("__"):
            survey.uses[Kind.OVERRIDE] += 1
            if survey.classes.member(worker, method.name):
                symbol = f"{worker.name}.{method.name}"
                complaint = f"exists, and vLLM refuses `{extension.short_name}` for redefining it"
                survey.report(Kind.OVERRIDE, extension.module, method, symbol, complaint)


def _sender(call: ast.Call) -> str:
    function = call.func
    through_ray = isinstance(function, ast.Attribute) and function.attr == "remote"
    return last_name(getattr(function, "value", None) if through_ray else function)


def _argument(call: ast.Call, index: int | None, name: str) -> ast.expr | None:
    if index is not None and len(call.args) > index:
        return call.args[index]
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def _forwarders(module: Module) -> set[str]:
    """The functions that pass their first parameter on as the method to call."""
    found = set()
    for call in module.nodes(ast.Call):
        method = _argument(call, 0, "method") if _sender(call) == _RPC else None
        scope = module.scopes(call)[0]
        if isinstance(method, ast.Name) and isinstance(scope, Function):
            own = [parameter.arg for parameter in parameters(scope) if parameter.arg != "self"]
            if own[:1] == [method.id]:
                found.add(scope.name)
    return found


def _check_rpc(survey: Survey, module: Module, call: ast.Call, worker: Symbol, name: str) -> None:
    survey.uses[Kind.CALL] += 1
    found = survey.classes.member(worker, name)
    if found is None:
        if not any(survey.classes.own(cls, name) for cls in _other_receivers(survey, worker)):
            complaint = f"does not exist, but is called through `{_RPC}`"
            survey.report(Kind.ATTRIBUTE, module, call, f"{worker.name}.{name}", complaint)
    elif found and isinstance(method := found[-1].node, Function):
        args, kwargs = _argument(call, None, "args"), _argument(call, None, "kwargs")
        keywords, is_open = dictionary_keys(module, kwargs) if kwargs else ({}, False)
        items = [item for item in getattr(args, "elts", ()) if not isinstance(item, ast.Starred)]
        is_open |= len(call.args) > 1 or (args is not None and items != getattr(args, "elts", None))
        passed = signatures.Arguments(len(items), list(keywords), is_open)
        callee = found[-1], signatures.of_method(method)
        report_refusals(survey, module, call, callee, passed, keywords)


def _other_receivers(survey: Survey, worker: Symbol) -> list[Symbol]:
    base = _find(survey, _WORKER_BASE) or worker
    ours = [cls for cls in survey.classes.descendants(base) if not survey.names.is_provided(cls)]
    return [*survey.classes.grafted, *ours, *filter(None, [_find(survey, *_WRAPPER)])]
