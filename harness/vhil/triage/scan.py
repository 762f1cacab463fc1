"""Reads a log process by process, and collects its events."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from vhil.triage.catalog import Catalog, holds
from vhil.triage.events import Event, Tier, recognise, sign
from vhil.triage.forms import form
from vhil.triage.lines import Level, Line, margin_of, parse
from vhil.triage.progress import WORK, Progress
from vhil.triage.source import Block
from vhil.triage.tracebacks import Tracebacks

_DETAIL_LINES = 60
# A run of one short line is padding, and slow to read.
_SHORT_LINE = 30
_MOST_EVENTS, _MOST_PROCESSES, _MOST_HINTS = 1000, 500, 100
_UNFINISHED, _RECOVERY = form("unfinished"), form("recoveries")


@dataclass
class _Process:
    tracebacks: Tracebacks = field(default_factory=Tracebacks)
    recent: deque[Line] = field(default_factory=lambda: deque(maxlen=2))
    collecting: list[Event] = field(default_factory=list)


class Scan:
    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.progress = Progress(catalog)
        self.events: list[Event] = []
        self.hints: list[Event] = []
        self._processes: dict[str, _Process] = {}

    def read(self, blocks: Iterable[Block | None]) -> "Scan":
        """None stands for an uneventful stretch that was skipped."""
        after_gap, level = False, Level.NONE
        for block in blocks:
            if block is None:
                self._processes.clear()
                self.progress.skip()
                after_gap = True
                continue
            raws = block.data.decode(errors="replace").split("\n")
            previous, margin = None, margin_of(raws)
            for index, raw in enumerate(raws):
                if not raw or (raw == previous and len(raw) < _SHORT_LINE):
                    continue
                previous = raw
                if index == 0 and block.continued and level is Level.INFO and "\r" not in raw:
                    continue
                for line in parse(block.first_line + index, raw, margin):
                    level = line.level
                    self._take(line, after_gap)
            after_gap = False
        return self

    def _take(self, line: Line, after_gap: bool) -> None:
        process = self._process(line.process)
        framed = process.tracebacks.follow(line)
        in_traceback = process.tracebacks.open
        event = recognise(line, self.catalog, in_traceback)
        if process.collecting:
            self._add_detail(line, process, plain=not (framed or (event and event.exception)))
        if event:
            # What would explain an event right after a gap may lie in the gap.
            event.expected = after_gap
            self._record(event, process)
        if not framed and not (event and event.exception):
            self.progress.note(line, quiet=not (event or in_traceback or process.collecting))
        process.recent.append(line)

    def _process(self, name: str) -> _Process:
        if name not in self._processes:
            if len(self._processes) >= _MOST_PROCESSES:
                del self._processes[next(iter(self._processes))]
            self._processes[name] = _Process()
        return self._processes[name]

    def _add_detail(self, line: Line, process: _Process, plain: bool) -> None:
        latest = process.collecting[-1]
        process.collecting = [e for e in process.collecting if len(e.after) < _DETAIL_LINES]
        for event in process.collecting:
            event.after.append(line)
        if not (plain and latest.exception and len(latest.after) <= 2):
            return
        if line.level in (Level.INFO, Level.WARNING):
            latest.handled |= not (latest.fatal or latest.uncaught) and _recovers(line, latest)
        elif " " in line.body and _UNFINISHED.search(latest.message):
            latest.before, latest.after, latest.line = [latest.line], [], line
            latest.message += f" {line.body}"
            signatures = self.catalog.signatures
            sign(latest, signatures.match(line.body) or signatures.match(latest.message))

    def _record(self, event: Event, process: _Process) -> None:
        if event.exception:
            process.tracebacks.close(event)
            if self._is_forgiven(event):
                event.handled = True
                for headline in process.collecting[-1:]:
                    leads = headline.after[0].body.startswith("Traceback")
                    headline.handled |= leads and headline.tier is Tier.COMPLAINT
        elif event.fatal and event.tier is Tier.WRAPPER:
            process.tracebacks.doom(event.line)
        role, progress = event.role, self.progress
        if role == "hint" and len(self.hints) < _MOST_HINTS:
            self.hints.append(event)
        usual = event.signature and event.signature.usual_at_start and not progress.under_way
        if usual or role in ("hint", "noise"):
            return
        event.expected |= progress.expects(event)
        event.life, event.launch = progress.life, len(progress.launches)
        event.phase, event.before = progress.phase, list(process.recent)
        if event.kind == "collective-timeout" and role == "symptom" and not event.exception:
            for headline in process.collecting:
                headline.waiting |= headline.vague and len(headline.after) <= 6
        if len(self.events) >= _MOST_EVENTS:
            self._forget()
        self.events.append(event)
        process.collecting = [*process.collecting[-8:], event]

    def _is_forgiven(self, event: Event) -> bool:
        """Some code, such as a reward function's, prints a traceback and carries on."""
        if event.fatal or event.uncaught or self.progress.life < WORK:
            return False
        frames = "\n".join(event.frames).lower()
        return any(holds(frames, phrase) for phrase in self.catalog.reference.forgiving_frames)

    def _forget(self) -> None:
        """Bounds memory. What matters is the first of each error, the first fatal, and the end."""
        half = _MOST_EVENTS // 2
        firsts = {_sort_of(event): event for event in reversed(self.events[:-half])}
        kept = sorted(firsts.values(), key=lambda e: (not e.fatal, -e.tier, e.line.number))
        self.events[:-half] = sorted(kept[: half // 2], key=lambda event: event.line.number)


def _sort_of(event: Event) -> object:
    return id(event.signature), event.exception, event.fatal, event.excused


def _recovers(line: Line, event: Event) -> bool:
    return line.number - event.line.number <= 4 and bool(_RECOVERY.search(line.body))
