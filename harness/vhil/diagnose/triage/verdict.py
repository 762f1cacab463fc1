"""Decides whether a scanned log failed, and which of its events is the first cause."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from vhil.diagnose.triage.events import Event, Tier
from vhil.diagnose.triage.lines import Level
from vhil.diagnose.triage.scan import WORK, Scan

# Raised to steer a program. What is raised while handling one says more.
_CONTROL_FLOW = {"KeyError", "StopIteration", "StopAsyncIteration", "Empty", "Again"}
_NEARBY_LINES = 150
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
    live = [event for event in scan.events if not event.excused]
    for event in reversed(live):
        if event.raised_next:
            event.fatal |= event.raised_next.fatal
            event.uncaught |= event.raised_next.uncaught
    standing = [event for event in live if not _outlived(scan, event)]
    if not standing:
        return None
    end = next((e for e in standing if e.fatal or e.uncaught), standing[0])
    suspects = [event for event in live if _in_episode(scan, event, end)]
    if all(event.tier < Tier.SYMPTOM for event in suspects):
        # A shutdown that a failure set off excuses nothing.
        suspects += [e for e in scan.events if e.fatal and e.line.number > end.line.number]
    best = max(_weight(scan, event) for event in suspects)
    event = _earliest([event for event in suspects if _weight(scan, event) == best])
    while event.raised_next and event.exception in _CONTROL_FLOW:
        if event.raised_next.tier < event.tier:
            break
        event = event.raised_next
    return Finding(scan, event, _most_specific(scan, event), end.fatal or end.uncaught, file)


def first_of(findings: Sequence[Finding], finished: bool) -> Finding | None:
    """Among the files of one run. `finished`: one of them saw the run to its end."""
    findings = [f for f in findings if f.certain or f.scan.finished or not finished]
    if not findings:
        return None
    best = max(_weight(f.scan, f.event) for f in findings)
    tied = {f.event: f for f in findings if _weight(f.scan, f.event) == best}
    return tied[_earliest(list(tied))]


def _is_severe(scan: Scan, event: Event) -> bool:
    signature = event.signature
    return signature is not None and scan.catalog.reference.kinds[signature.kind].severe


def _stamina(scan: Scan, event: Event) -> float:
    """How much healthy output must follow an event to show that the run went on."""
    if event.tier <= Tier.COMPLAINT and not event.fatal:
        return WORK / 5
    if event.fatal or event.uncaught or _is_severe(scan, event):
        return 5 * WORK
    return WORK


def _outlived(scan: Scan, event: Event) -> bool:
    if event.fatal and (event.frames or event.line.level is Level.ERROR):
        return False
    relaunched = event.fatal and event.launch < len(scan.launch_lives)
    life = scan.launch_lives[event.launch] if relaunched else scan.life
    return life - event.life >= _stamina(scan, event)


def _in_episode(scan: Scan, event: Event, end: Event) -> bool:
    if event.line.number < end.line.number:
        return end.life - event.life < _stamina(scan, event)
    return event.launch == end.launch or event.life - end.life < WORK / 2


def _weight(scan: Scan, event: Event) -> tuple[int, bool]:
    if event.tier is Tier.CAUSE:
        return event.tier, event.fatal or event.uncaught or _is_severe(scan, event)
    if event.tier is Tier.COMPLAINT:
        # An unknown complaint says less than a wrapper that names how the run ended.
        return (event.tier, True) if event.signature or event.line.level else (-1, False)
    if event.tier is Tier.WRAPPER:
        return event.tier, event.exception is not None
    return event.tier, not (event.signature and event.signature.vague)


def _earliest(events: Sequence[Event]) -> Event:
    """The first in the log, unless clocks show that another process's error came before it."""
    first = events[0]
    for event in events[1:]:
        lead = _seconds(first) - _seconds(event)
        if 1 < lead < _MOST_DISORDER_SECONDS:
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
    order = scan.catalog.signatures.entries
    details = [event, *_details(scan, event)]
    return min(details, key=lambda e: order.index(e.signature) if e.signature else len(order))


def _details(scan: Scan, event: Event) -> Iterator[Event]:
    for other in scan.events:
        near = abs(other.line.number - event.line.number) <= _NEARBY_LINES
        if not (near and other.signature and other.tier >= Tier.SYMPTOM):
            continue
        own = other.line in event.after and not other.frames
        if (own and other.signature.alone) or (other.tier is Tier.CAUSE and _is_severe(scan, other)):
            yield other
