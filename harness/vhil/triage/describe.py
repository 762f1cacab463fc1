"""Fills in a finding's kind, rank, operator, phase and advice."""

import re
from collections.abc import Iterable, Iterator, Sequence

from vhil.triage.catalog import Catalog, Kind, Signature, holds
from vhil.triage.events import Event, Tier
from vhil.triage.lines import Level, Line
from vhil.triage.result import Triage
from vhil.triage.verdict import Finding, neighbours

_REJECTIONS = {"ValueError", "AssertionError", "NotImplementedError", "ValidationError"}
_HAS_OPERATOR = {"device-memory-fault", "operator-failure", "collective-timeout", "driver-mismatch"}


def describe(finding: Finding, others: Sequence[Finding]) -> Triage:
    event, stated_by, catalog = finding.event, finding.stated_by, finding.scan.catalog
    reference = catalog.reference
    line = stated_by.line
    echoes = [echo for other in others for echo in other.scan.events if echo.shape == event.shape]
    related = [stated_by, event, *echoes[:8], *_same_failure(finding)]
    texts = [own.text for other in related for own in _own_lines(other)]
    phase = _phase(finding, echoes)
    signature = _signature(stated_by)
    kind: Kind = signature.kind if signature else "python-error"
    if kind == "python-error" and phase == "config" and event.exception in _REJECTIONS:
        kind = "bad-config"
    defaults = reference.kinds[kind]

    asynchronous = bool(signature and signature.asynchronous) or (
        kind != "device-oom"
        and any(holds(text.lower(), p) for text in texts for p in reference.asynchronous)
    )
    advice = [(signature and signature.advice) or defaults.advice]
    if stated_by.tier is Tier.WRAPPER and not (signature and signature.advice):
        advice = [reference.wrapper_advice]
    if asynchronous:
        advice.append(reference.asynchronous_advice)
    hints = (hint.signature for hint in finding.scan.hints if hint.signature)
    advice += dict.fromkeys(hint.advice for hint in hints if hint.kind == kind)

    rank = _rank(catalog, finding, echoes)
    ranks = {rank, *(_number(reference.ranks, [echo.line.text]) for echo in echoes)}
    return Triage(
        failed=True,
        kind=kind,
        line=line.text,
        line_number=line.number,
        rank=rank,
        operator=_first(reference.operators, texts) if kind in _HAS_OPERATOR else None,
        phase=phase,
        blame=(signature and signature.blame) or defaults.blame,
        advice=" ".join(advice),
        asynchronous=asynchronous,
        message=stated_by.message,
        file=finding.file,
        ranks=tuple(sorted(rank for rank in ranks if rank is not None)),
        context=_context(stated_by),
    )


def _signature(event: Event) -> Signature | None:
    # A library may explain a plain error by raising its own from it.
    raised = event.raised_next
    if event.signature is None and raised and raised.tier is Tier.CAUSE:
        explained = any("direct cause" in line.body for line in event.after[:10])
        return raised.signature if explained else None
    return event.signature


def _same_failure(finding: Finding) -> Iterator[Event]:
    """A device's fault comes in several reports, each with a part of the story."""
    catalog = finding.scan.catalog
    if catalog.is_severe(finding.stated_by.signature):
        for other in neighbours(finding.scan, finding.event):
            if catalog.is_severe(other.signature) and not (other.handled and other.frames):
                yield other


def _own_lines(event: Event) -> Iterator[Line]:
    yield event.line
    for line in event.after:
        if line.level is Level.INFO:
            return
        yield line


def _phase(finding: Finding, echoes: Sequence[Event]) -> str | None:
    """A native error has no frames, so those of the exceptions that it led to stand in."""
    event = finding.event
    later = [e for e in neighbours(finding.scan, event) if e.line.number > event.line.number]
    others = [e.frames for e in (*echoes, *later) if e.launch == event.launch and not e.handled]
    # A crash prints its stack after itself.
    dump = [] if event.frames else [line.body for line in event.after if 'File "' in line.body]
    for frames in (event.frames, *others, dump[::-1]):
        if phase := finding.scan.catalog.phases.match("\n".join(frames) + "\n"):
            return phase.name
    return event.phase


def _rank(catalog: Catalog, finding: Finding, echoes: Sequence[Event]) -> int | None:
    event, patterns = finding.event, catalog.reference.ranks
    own = [finding.stated_by.line.text, *(line.text for line in list(_own_lines(event))[:8])]
    if (rank := _number(patterns, own)) is not None:
        return rank
    # A launcher's summary names the rank that failed first.
    for other in finding.scan.events:
        if other.message.startswith("Root Cause") and other.line.number >= event.line.number:
            return _number(patterns, [line.body for line in other.after[:6]])
    return _number(patterns, [other.line.text for other in (*echoes, *_same_failure(finding))])


def _number(patterns: Iterable[re.Pattern[str]], texts: Sequence[str]) -> int | None:
    found = _first(patterns, texts)
    return None if found is None else int(found)


def _first(patterns: Iterable[re.Pattern[str]], texts: Sequence[str]) -> str | None:
    matches = (pattern.search(text) for pattern in patterns for text in texts)
    return next((match[1] for match in matches if match), None)


def _context(event: Event) -> tuple[tuple[int, str], ...]:
    after = [line for line in event.after[:2] if line.number <= event.line.number + 6]
    return tuple((line.number, line.body) for line in (*event.before, event.line, *after))
