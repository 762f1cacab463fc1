"""Follows a log process by process: its tracebacks, its progress and its shutdown."""

import re
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from vhil.diagnose.triage.catalog import Catalog, Meaning
from vhil.diagnose.triage.events import Event, Tier, recognise
from vhil.diagnose.triage.lines import Level, Line, parse
from vhil.diagnose.triage.source import Block

# Signs of life are summed. An error with enough of them after it did not end the run.
WORK = 10.0
_LIFE: dict[Meaning, float] = {
    "milestone": WORK / 2, "work": WORK, "serving": WORK, "batch-done": WORK, "finish": 100 * WORK,
}  # fmt: skip
_INFO_LIFE, _PLAIN_LIFE = WORK / 20, WORK / 100
_DETAIL_LINES = 60
_MOST_EVENTS, _MOST_PROCESSES, _MOST_FRAMES = 2000, 500, 200

_HEADER = re.compile(r"Traceback \(most recent call last\)")
_FRAME = re.compile(r'File "([^"]{1,400})", line \d+(?:, in (\S+))?')
_PYTEST_FRAME = re.compile(r"(\S{1,400}\.py):\d+: in (\S+)$")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_IGNORED = ("Exception ignored ", "Error in atexit.", "--- Logging error ---")
_STACK = re.compile(r"vllm|verl|torch|ray/|hydra")


@dataclass
class _Process:
    recent: deque[Line] = field(default_factory=lambda: deque(maxlen=4))
    frames: list[str] = field(default_factory=list)
    traceback_lines: int = 0
    """How many more lines may pass with no frame before the traceback counts as cut off."""
    collecting: list[Event] = field(default_factory=list)
    last_exception: Event | None = None
    chained: bool = False
    ignoring: bool = False
    doomed_until: int = 0
    """A fatal headline speaks for the traceback that starts by this line."""


class Scan:
    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.events: list[Event] = []
        self.hints: list[Event] = []
        self.life = 0.0
        self.launch_lives = [0.0]
        self.finished = False
        self._processes: dict[str, _Process] = {}
        self._state: Meaning = "launch"
        self._served = False
        self._phase: str | None = None
        self._last_level = Level.NONE

    def read(self, blocks: Iterable[Block | None]) -> "Scan":
        """None stands for an uneventful stretch that was skipped."""
        after_gap = False
        for block in blocks:
            if block is None:
                self._processes.clear()
                self._state, self.life, after_gap = "work", self.life + 10 * WORK, True
                continue
            for index, raw in enumerate(block.data.decode(errors="replace").split("\n")):
                if index == 0 and block.continued and self._last_level is Level.INFO:
                    continue
                for line in parse(block.first_line + index, raw):
                    self._last_level = line.level
                    self._take(line, after_gap)
            after_gap = False
        return self

    def _take(self, line: Line, familiar: bool) -> None:
        process = self._processes.get(line.process)
        if process is None:
            if len(self._processes) >= _MOST_PROCESSES:
                del self._processes[next(iter(self._processes))]
            process = self._processes[line.process] = _Process()
        if process.collecting:
            process.collecting = [e for e in process.collecting if len(e.after) < _DETAIL_LINES]
            for earlier in process.collecting:
                earlier.after.append(line)

        framed = self._follow_traceback(line, process)
        in_traceback = process.traceback_lines > 0
        plain_frame = framed and "Error" not in line.body and "Exception" not in line.body
        event = None if plain_frame else recognise(line, self.catalog, in_traceback)
        if event and in_traceback and not event.exception and event.signature is None:
            event = None  # Source text, logged at the error level.
        if event:
            event.excused |= familiar
            self._record(event, process)
        if not framed and not (event and event.exception):
            self._note_life(line, quiet=not (event or in_traceback or process.collecting))
        process.recent.append(line)

    def _follow_traceback(self, line: Line, process: _Process) -> bool:
        body = line.body
        if body.startswith(_CHAINED):
            process.chained, process.traceback_lines = True, 0
            return True
        if body.startswith(_IGNORED):
            process.ignoring, process.traceback_lines = True, 3
            return True
        if header := _HEADER.search(body):
            process.frames = []
        frames = _FRAME.findall(body) or _PYTEST_FRAME.findall(line.text)
        if header or frames:
            if not process.frames and line.number <= process.doomed_until:
                process.doomed_until = line.number + 2000
            process.frames += [f"{path} in {function}" for path, function in frames]
            del process.frames[1:-_MOST_FRAMES]
            process.traceback_lines = 12
            return True
        if process.traceback_lines:
            process.traceback_lines -= 1
            if not process.traceback_lines:
                process.frames, process.ignoring = [], False
        return False

    def _record(self, event: Event, process: _Process) -> None:
        role = event.signature.role if event.signature else "cause"
        if event.exception:
            self._close_traceback(event, process)
        elif event.fatal and event.tier is Tier.WRAPPER:
            process.doomed_until = event.line.number + 20
        if role == "hint" and len(self.hints) < 100:
            self.hints.append(event)
        if role in ("hint", "noise"):
            return
        if role == "interruption" and not event.excused and (self._served or self._done):
            self._state = "stop"
        event.excused |= self._expected(event)
        event.life, event.launch, event.phase = self.life, len(self.launch_lives), self._phase
        event.before = list(process.recent)
        if len(self.events) >= _MOST_EVENTS:
            self._forget()
        self.events.append(event)
        process.collecting = [*process.collecting[-8:], event]

    def _close_traceback(self, event: Event, process: _Process) -> None:
        previous = process.last_exception
        event.frames = process.frames
        if process.chained and previous:
            previous.raised_next = event
            event.excused |= previous.excused
        if event.frames and event.line.level is Level.NONE and _is_main(event):
            event.uncaught = True
            event.fatal |= any(_STACK.search(frame) for frame in event.frames)
        event.fatal |= event.line.number <= process.doomed_until
        if process.ignoring:
            event.excused, event.fatal, event.uncaught = True, False, False
        if event.tier > Tier.WRAPPER:
            process.doomed_until = 0
        process.frames, process.traceback_lines, process.last_exception = [], 0, event
        process.chained = process.ignoring = False

    @property
    def _done(self) -> bool:
        return self._state in ("batch-done", "stop", "finish")

    def _expected(self, event: Event) -> bool:
        """Whether a run that is ending as planned would print this."""
        if self._state == "batch-done":
            return event.tier <= Tier.COMPLAINT and not event.exception
        if not self._done:
            return False
        kind = event.signature.kind if event.signature else "python-error"
        grave = event.uncaught or self.catalog.reference.kinds[kind].severe
        return not (event.tier is Tier.CAUSE and grave)

    def _forget(self) -> None:
        """Bounds memory. What matters is near the first fatal event, or else recent."""
        fatal = (i for i, event in enumerate(self.events) if event.fatal and not event.excused)
        first, half = next(fatal, _MOST_EVENTS), _MOST_EVENTS // 2
        start = 0 if first >= half + half // 4 else half
        del self.events[start : start + half // 2]

    def _note_life(self, line: Line, quiet: bool) -> None:
        mark = self.catalog.marks.match(line.body)
        if mark is None:
            if line.level is Level.INFO:
                self.life += _INFO_LIFE
            elif quiet and line.level is Level.NONE:
                self.life += _PLAIN_LIFE
            return
        means = mark.means
        self.life += _LIFE.get(means, 0)
        if means == "launch":
            self.launch_lives.append(self.life)
            self._served, self._phase = False, None
        self._served |= means == "serving"
        self.finished |= means == "finish"
        if phase := self.catalog.phases.match(line.body):
            self._phase = phase.name
        # Requests in flight, and a last step's metrics, still come once the end has begun.
        ending = self._state in ("stop", "finish") and means not in ("launch", "milestone")
        if means != "tick" and not ending:
            self._state = means


def _is_main(event: Event) -> bool:
    outermost, process = event.frames[0], event.line.process
    if "pid=" in process and not process.startswith("(APIServer"):
        return False
    if outermost.startswith(("<string>", "<stdin>")):
        return False
    return outermost.endswith((" in <module>", " in _run_module_as_main"))
