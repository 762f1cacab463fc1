"""Decides whether a scanned log failed, and which of its events is the first cause."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from vhil.triage.events import Event, Tier
from vhil.triage.lines import Level
from vhil.triage.progress import WORK
from vhil.triage.scan import Scan

# Raised to steer a program. What is raised while handling one says more.
_CONTROL_FLOW = {"KeyError", "StopIteration", "StopAsyncIteration", "Empty", "Again"}
_NEARBY_LINES = 300
_CLOCK = re.compile(r"(?<![\d:])(\d\d):(\d\d):(\d\d)(?![\d:])")
# Clocks further apart than this are more likely in two time zones than out of order.
_MOST_DISORDER_SECONDS = 25 * 60


@dataclass(frozen=True)
class Finding:
    scan: Scan
    event: Event
    """Where the failure showed."""
    stated_by: Event
    """The line that says most about it: the event itself, or a detail beside it."""
    certain: bool
    file: str | None


def find_cause(scan: Scan, file: str | None) -> Finding | None:
    for event in reversed(scan.events):
        if (raised := event.raised_next) and not raised.excused:
            event.fatal |= raised.fatal
            event.uncaught |= raised.uncaught
            event.handled = event.expected = False
    live = [event for event in scan.events if not event.excused]
    routine = {e.shape for e in live if _is_ordinary_print(scan, e) and _outlived(scan, e)}
    for event in live:
        event.handled = _is_ordinary_print(scan, event) and event.shape in routine
    standing = [event for event in live if not event.handled and not _outlived(scan, event)]
    if not standing:
        return None
    end = next((e for e in standing if e.fatal or e.uncaught), standing[0])
    near = [e for e in scan.events if not e.handled and end.life - e.life < _stamina(e)]
    suspects = [e for e in near if not e.expected and e.launch <= end.launch]
    if all(event.tier < Tier.SYMPTOM for event in suspects):
        # The run did fail, so what looked like part of a planned ending may be the cause.
        suspects = near
    suspects = list(_less_aftermath(scan, suspects))
    best = max(_weight(scan, event) for event in suspects)
    event = _earliest([event for event in suspects if _weight(scan, event) == best])
    event = _clearest_of_chain(scan, event)
    return Finding(scan, event, _most_specific(scan, event), end.fatal or end.uncaught, file)


def first_of(findings: Sequence[Finding], finished: bool) -> Finding | None:
    """Among the files of one run. `finished`: one of them saw the run to its end."""
    findings = [f for f in findings if f.certain or f.scan.progress.finished_at or not finished]
    if not findings:
        return None
    best = max(_weight(f.scan, f.event) for f in findings)
    tied = {f.event: f for f in findings if _weight(f.scan, f.event) == best}
    return tied[_earliest(list(tied))]


def _is_ordinary_print(scan: Scan, event: Event) -> bool:
    """Whether a run that has outlived it once may be trusted to outlive it again."""
    grave = event.fatal or event.uncaught or scan.catalog.is_severe(event.signature)
    return not grave and event.tier is Tier.CAUSE and event.line.level is Level.NONE


def _clearest_of_chain(scan: Scan, root: Event) -> Event:
    best, event = root, root.raised_next
    while event:
        kind = best.signature.kind if best.signature else "python-error"
        same_kind = event.signature is not None and event.signature.kind == kind
        clearer = same_kind and scan.catalog.reference.kinds[kind].last_word
        if event.tier >= best.tier and (clearer or best.exception in _CONTROL_FLOW):
            best = event
        event = event.raised_next
    return best


def _stamina(event: Event) -> float:
    """How much healthy output must follow an event to show that the run went on."""
    if event.fatal or event.uncaught or (event.signature and event.signature.asynchronous):
        return 5 * WORK
    if event.signature and event.signature.kind == "killed":
        return 3 * WORK  # Figures for the work before a death may be printed after it.
    return WORK if event.exception or event.tier >= Tier.SYMPTOM else WORK / 5


def _outlived(scan: Scan, event: Event) -> bool:
    progress = scan.progress
    last_launch = event.launch == len(progress.launches)
    if event.line.number < progress.finished_at and not (event.fatal and event.uncaught):
        return last_launch or not event.fatal
    # A server whose engine is dead may go on answering.
    if event.fatal and (event.frames or event.line.level is Level.ERROR):
        return False
    life = progress.life if last_launch or not event.fatal else progress.launches[event.launch]
    return life - event.life >= _stamina(event)


def _less_aftermath(scan: Scan, events: Sequence[Event]) -> Iterator[Event]:
    """Drops the ordinary errors that follow from a process's death or from its giving up."""
    killed = reported = False
    gave_up: set[str] = set()
    for event in events:
        signature, process = event.signature, event.line.process
        ordinary = event.tier is Tier.CAUSE and not scan.catalog.is_severe(signature)
        if ordinary and (killed or process in gave_up):
            continue
        if event.tier is Tier.COMPLAINT and reported:
            continue
        yield event
        reported |= event.exception is not None
        if signature and signature.role == "symptom" and not signature.vague:
            killed |= signature.kind == "killed" and signature.fatal
            if process and signature.kind == "collective-timeout":
                gave_up.add(process)


def _weight(scan: Scan, event: Event) -> tuple[int, bool]:
    if event.waiting:
        return Tier.SYMPTOM, True
    if event.tier is Tier.CAUSE:
        return event.tier, event.fatal or event.uncaught or scan.catalog.is_severe(event.signature)
    if event.tier is Tier.SYMPTOM:
        return event.tier, not (event.signature and event.signature.vague)
    if event.tier is Tier.COMPLAINT:
        return event.tier, event.signature is not None
    return event.tier, event.exception is not None


def _earliest(events: Sequence[Event]) -> Event:
    """The first in the log, unless clocks show that another process's error came before it."""
    first = events[0]
    for event in events[1:]:
        if 1 < _seconds(first) - _seconds(event) < _MOST_DISORDER_SECONDS:
            first = event
    return first


def _seconds(event: Event) -> float:
    # The last clock is the writer's own; CI puts the time of arrival before it.
    clocks = _CLOCK.findall(event.line.prefix)
    if not clocks:
        return float("nan")
    hours, minutes, seconds = map(int, clocks[-1])
    return hours * 3600 + minutes * 60 + seconds


def _most_specific(scan: Scan, event: Event) -> Event:
    """Signatures are listed from the most telling down, so the first listed wins."""
    if not (event.signature and event.signature.vague):
        return event
    order = {id(entry): index for index, entry in enumerate(scan.catalog.signatures.entries)}
    return min([event, *_details(scan, event)], key=lambda detail: order[id(detail.signature)])


def _details(scan: Scan, event: Event) -> Iterator[Event]:
    for other in neighbours(scan, event):
        signature = other.signature
        if not (signature and other.tier >= Tier.SYMPTOM) or (other.handled and other.frames):
            continue
        if signature.kind == "killed" and event.tier is Tier.CAUSE:
            continue
        own = other.line in event.after and not other.frames and signature.alone
        if own or scan.catalog.is_severe(signature):
            yield other


def neighbours(scan: Scan, event: Event) -> Iterator[Event]:
    """The events of the same burst of errors."""
    for other in scan.events:
        lines = abs(other.line.number - event.line.number)
        if lines <= _NEARBY_LINES and abs(other.life - event.life) < WORK:
            yield other
