"""Follows one process's Python tracebacks, and ties each exception to its frames and its chain."""

from dataclasses import dataclass, field

from vhil.triage.events import Event, Tier
from vhil.triage.forms import form
from vhil.triage.lines import Level, Line

_FRAME, _PYTEST_FRAME, _RICH_FRAME = form("frames"), form("pytest_frames"), form("rich_frames")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_IGNORED = ("Exception ignored ", "Error in atexit.", "--- Logging error ---")
_STACK, _ENGINE, _LIBRARY = form("stack_files"), form("engine_files"), form("library_files")
_MOST_FRAMES = 200
# After this many lines with no frame, a traceback counts as cut off.
_PATIENCE = 15


@dataclass
class Tracebacks:
    _frames: list[str] = field(default_factory=list)
    _outer_frames: list[str] = field(default_factory=list)
    _lines_left: int = 0
    _last: Event | None = None
    _chained: bool = False
    _ignored: bool = False
    _doomed_until: int = 0

    @property
    def open(self) -> bool:
        return self._lines_left > 0

    def doom(self, headline: Line) -> None:
        """A fatal headline speaks for the traceback that follows it."""
        self._doomed_until = headline.number + 20

    def follow(self, line: Line) -> bool:
        """Whether the line is a traceback's header, frame or link."""
        body = line.body
        if body.startswith(_CHAINED):
            self._chained, self._lines_left = True, 0
            return True
        if body.startswith(_IGNORED):
            self._ignored, self._lines_left = True, 3
            return True
        if header := "Traceback (most recent call last)" in body:
            self._frames, self._outer_frames = [], []
        frames = _FRAME.findall(body)
        if short := _PYTEST_FRAME.match(line.text) or _RICH_FRAME.match(body):
            frames = [short.groups()]
        if header or frames:
            if line.number <= self._doomed_until:
                self._doomed_until = line.number + 200
            if (last := self._last) and not self._chained and _quotes(last, line):
                last.tier = Tier.WRAPPER
            # Ray goes on from its wrapper to the remote frames with no new header.
            self._frames, self._outer_frames = self._frames or self._outer_frames, []
            self._frames += [f"{path} in {function}" for path, function in frames]
            del self._frames[1:-_MOST_FRAMES]
            self._lines_left = _PATIENCE
            return True
        if self.open:
            self._lines_left -= 1
            if not self.open:
                self._frames, self._ignored = [], False
        return False

    def close(self, event: Event) -> None:
        event.frames = self._frames
        if self._chained and self._last:
            self._last.raised_next = event
            event.handled |= self._last.handled
            event.fatal |= self._last.fatal
        if event.frames and event.line.level is Level.NONE:
            _judge_by_outermost_frame(event)
        if event.line.number <= self._doomed_until:
            event.fatal = True
            # A launcher prints the main program's traceback itself, less the outer frames.
            event.uncaught |= event.line.level is Level.NONE and not event.line.process
        if self._ignored:
            event.handled, event.fatal, event.uncaught = True, False, False
        if event.tier is Tier.CAUSE:
            self._doomed_until = 0
        self._outer_frames = list(event.frames) if event.tier is Tier.WRAPPER else []
        self._frames, self._lines_left, self._last = [], 0, event
        self._chained = self._ignored = False


def _quotes(event: Event, frame: Line) -> bool:
    """Whether the traceback is the rest of the exception's message, as in `It failed with:`."""
    introduces = event.signature is None and " " in event.message and event.message.endswith(":")
    return introduces and frame.number - event.line.number <= 4


def _judge_by_outermost_frame(event: Event) -> None:
    outermost, process = event.frames[0], event.line.process
    if outermost.endswith("process.py in _bootstrap"):
        event.fatal |= any(_ENGINE.search(frame) for frame in event.frames)
    elif "pid=" in process and "(APIServer" not in process:
        return  # An actor's output, which includes what its model wrote.
    elif outermost.endswith(" in _run_module_as_main") or _is_script(outermost):
        ours = any(_STACK.search(frame) for frame in event.frames)
        inline = outermost.startswith(("<string>", "<stdin>"))
        event.uncaught = ours or not inline
        event.fatal |= ours and not inline


def _is_script(frame: str) -> bool:
    # A library that catches an error while it is imported also prints from `<module>`.
    return frame.endswith(" in <module>") and not _LIBRARY.search(frame)
