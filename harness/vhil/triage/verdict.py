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
    survived = (e for e in live if e.line.number < scan.progress.worked_at and _outlived(scan, e))
    routine = {site for event in survived for site in _sites(event)}
    for event in live:
        # A run that has outlived an ordinary error may be trusted to outlive it again.
        grave = event.fatal or event.uncaught or scan.catalog.is_severe(event.signature)
        ending = event.tier is Tier.WRAPPER or event.kind in ("killed", "collective-timeout")
        if _sites(event) & routine and not (grave or ending):
            # A logged exception may yet be what a failed request or a wrapper stands for.
            event.expected, event.handled = True, not (event.exception and event.line.level)
    standing = [event for event in live if not event.excused and not _outlived(scan, event)]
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


def first_of(findings: Sequence[Finding], finished: bool, worked: bool) -> Finding | None:
    """Among the files of one run, one of which may have `finished`, or `worked` with no failure."""
    findings = [f for f in findings if f.certain or f.scan.progress.finished_at or not finished]
    findings = [f for f in findings if not (worked and f.event.role == "detail" and not f.certain)]
    if not findings:
        return None
    best = max(_weight(f.scan, f.event) for f in findings)
    tied = {f.event: f for f in findings if _weight(f.scan, f.event) == best}
    return tied[_earliest(list(tied))]


def _sites(event: Event) -> set[str]:
    """What stays the same from one sample to the next: the opening words, and who caught it."""
    return {event.shape[:28], *(frame for frame in event.frames[:1] if "_bootstrap" not in frame)}


def _clearest_of_chain(scan: Scan, root: Event) -> Event:
    best, event = root, root.raised_next
    while event:
        clearer = event.kind == best.kind and scan.catalog.reference.kinds[best.kind].last_word
        if event.tier >= best.tier and (clearer or best.exception in _CONTROL_FLOW):
            best = event
        event = event.raised_next
    return best


def _stamina(event: Event) -> float:
    """How much healthy output must follow an event to show that the run went on."""
    if event.fatal or event.uncaught or (event.signature and event.signature.asynchronous):
        return 5 * WORK
    if event.kind == "killed":
        return 3 * WORK  # Figures for the work before a death may be printed after it.
    slight = event.tier < Tier.SYMPTOM and not event.exception and event.role != "wait"
    return WORK / 5 if slight else WORK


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
        if signature and event.role == "symptom" and not event.vague:
            killed |= event.kind == "killed" and signature.fatal
            if process and event.kind == "collective-timeout":
                gave_up.add(process)


def _weight(scan: Scan, event: Event) -> tuple[int, bool]:
    if event.waiting:
        return Tier.SYMPTOM, True
    if event.tier is Tier.CAUSE:
        return event.tier, event.fatal or event.uncaught or scan.catalog.is_severe(event.signature)
    if event.tier is Tier.SYMPTOM:
        return event.tier, not event.vague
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
    """A cause says more than its effect. Otherwise the signature that is listed first wins."""
    order = {id(entry): index for index, entry in enumerate(scan.catalog.signatures.entries)}
    details = [other for other in neighbours(scan, event) if _explains(scan, other, event)]
    causes = [other for other in details if event.tier < other.tier == Tier.CAUSE]
    return min(causes or [event, *details], key=lambda e: order.get(id(e.signature), len(order)))


def _explains(scan: Scan, other: Event, event: Event) -> bool:
    if other.role == "detail":
        return event.vague and other.kind == event.kind
    if not other.signature or other.tier < Tier.SYMPTOM or (other.handled and other.frames):
        return False
    if other.warned and other.tier is Tier.CAUSE and (event.vague or event.tier < Tier.CAUSE):
        return True
    if not event.vague or (other.kind == "killed" and event.tier is Tier.CAUSE):
        return False
    own = other.line in event.after and not other.frames and other.signature.alone
    return own or scan.catalog.is_severe(other.signature)


def neighbours(scan: Scan, event: Event) -> Iterator[Event]:
    """The events of the same burst of errors."""
    for other in scan.events:
        lines = abs(other.line.number - event.line.number)
        if lines <= _NEARBY_LINES and abs(other.life - event.life) < WORK:
            yield other
