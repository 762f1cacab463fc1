"""Strings of the form `module:name`, as entry points and `pkgutil.resolve_name` take them."""

import ast
import re
from collections import defaultdict

from vhil.contract.findings import Kind
from vhil.contract.rules.patches import follow_path
from vhil.contract.source import Module, string
from vhil.contract.survey import Survey


def check(survey: Survey, module: Module) -> None:
    """Those that stand in one call or tuple are candidates, of which one is enough."""
    form = re.compile(rf"{survey.provider.name}(\.\w+)*:[^\W\d]\w*(\.\w+)*")
    candidates: dict[ast.AST, list[tuple[ast.expr, str, str | None]]] = defaultdict(list)
    for node in (*module.nodes(ast.Constant), *module.nodes(ast.JoinedStr)):
        parent = module.parent(node)
        if not isinstance(parent, ast.JoinedStr) and form.fullmatch(
            text := _text(survey, module, node)
        ):
            group = parent if isinstance(parent, ast.Call | ast.Tuple) else node
            candidates[group].append((node, text, follow_path(survey, text.replace(":", "."))[1]))
    for group_members in candidates.values():
        survey.uses[Kind.IMPORT] += len(group_members)
        guard = None if all(missing for *_, missing in group_members) else "another candidate"
        for place, text, missing in group_members:
            if missing:
                complaint = f'does not exist, but "{text}" needs it'
                survey.report(Kind.IMPORT, module, place, missing, complaint, guard=guard)


def _text(survey: Survey, module: Module, node: ast.AST | None) -> str:
    """With an f-string's constants filled in, and a `?` for what cannot be known."""
    match node:
        case ast.JoinedStr(values=parts):
            return "".join(_text(survey, module, part) for part in parts)
        case ast.FormattedValue(value=ast.Name() as name):
            match survey.names.in_scope(module, name):
                case [symbol] if isinstance(symbol.node, ast.Assign):
                    return _text(survey, symbol.module, symbol.node.value)
    return string(node) or "?"
