"""Runs the rules over the consumer and weighs what they find."""

from vhil.contract.findings import Finding, Kind, Mismatch, Report
from vhil.contract.guards import Guards
from vhil.contract.rules import attributes, calls, imports, overrides, patches, references, workers
from vhil.contract.source import Package, Release
from vhil.contract.survey import Survey
from vhil.contract.ty import type_server
from vhil.core.errors import UsageError
from vhil.core.garbage import no_collection


def check(consumer: Release, provider: Release) -> Report:
    """Compares what `consumer` uses of `provider` with what it has, running neither."""
    if consumer.name == provider.name:
        raise UsageError(f"both sides are {consumer.name}. Name two different packages.")
    with no_collection(), type_server([consumer.folder, provider.folder]) as server:
        survey = Survey(Package(consumer), Package(provider), server)
        _apply_rules(survey)
        guards = Guards(survey)
        findings = {_finding(mismatch, guards.find(mismatch)) for mismatch in survey.mismatches}
    ordered = sorted(findings, key=lambda finding: (finding.file, finding.line, str(finding)))
    return Report(consumer, provider, ordered, {kind: survey.uses[kind] for kind in Kind})


def _apply_rules(survey: Survey) -> None:
    for module in survey.modules:
        imports.check(survey, module)
        references.check(survey, module)
        workers.prepare(survey, module)
        patches.prepare(survey, module)
    if not survey.uses[Kind.IMPORT]:
        raise UsageError(
            f"{survey.consumer.folder} never imports {survey.provider.name}, so there is nothing "
            "to check. The consumer is the package that calls, and the provider the one called."
        )
    survey.values.infer(survey.modules)
    for rule in (attributes, calls, overrides, patches, workers):
        for module in survey.modules:
            rule.check(survey, module)


def _finding(use: Mismatch, guard: str | None) -> Finding:
    # In a chain that spans lines, the attribute is on the last.
    line = (hasattr(use.node, "attr") and use.node.end_lineno) or use.node.lineno
    return Finding(use.module.file, line, use.kind, use.symbol, use.argument, use.message, guard)
