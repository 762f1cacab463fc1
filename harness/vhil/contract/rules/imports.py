"""Imports, wherever they stand."""

import ast

from vhil.contract.findings import Kind
from vhil.contract.source import Module
from vhil.contract.survey import Survey

_MISSING = "cannot be imported"


def check(survey: Survey, module: Module) -> None:
    for plain in module.nodes(ast.Import):
        for alias in plain.names:
            _find_module(survey, module, alias, alias.name)
    for statement in module.nodes(ast.ImportFrom):
        source = _find_module(survey, module, statement, module.origin(statement))
        for alias in statement.names if source else ():
            if source and alias.name != "*" and survey.names.member(source, alias.name) is None:
                complaint = f"{_MISSING}: the module does not define it"
                survey.report(Kind.IMPORT, module, alias, f"{source.name}.{alias.name}", complaint)


def _find_module(
    survey: Survey, module: Module, node: ast.alias | ast.stmt, name: str
) -> Module | None:
    if name.partition(".")[0] != survey.provider.name:
        return None
    survey.uses[Kind.IMPORT] += 1
    found = survey.names.module(name)
    if found is None:
        wanted = ", ".join(alias.name for alias in getattr(node, "names", ()))
        complaint = f"{_MISSING}: there is no such module" + (f" (for {wanted})" if wanted else "")
        survey.report(Kind.IMPORT, module, node, name, complaint)
    return found
