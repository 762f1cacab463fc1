"""Follows how a run is going: how much healthy output it gave, and whether it is ending."""

from vhil.triage.catalog import Catalog, Meaning
from vhil.triage.events import Event, Tier
from vhil.triage.lines import Level, Line

# Signs of life are summed. An error with enough of them after it did not end the run.
WORK = 10.0
_MILESTONE, _INFO, _PLAIN = WORK / 2, WORK / 20, WORK / 100
_NO_DIGITS = str.maketrans("", "", "0123456789")
_MOST_REMEMBERED = 5000
# Their frames are on the stack for as long as an engine lives; a teardown may also import.
_STANDING_PHASES = ("generation", "start-up", "import")


class Progress:
    def __init__(self, catalog: Catalog) -> None:
        self.life = 0.0
        self.launches = [0.0]
        """The life at which each began."""
        self.finished_at = 0
        """The last line that said so, or 0."""
        self.worked_at = 0
        self.phase: str | None = None
        self._catalog = catalog
        self._state: Meaning = "launch"
        self._disabled = False
        self._seen: set[Meaning] = set()
        self._said: set[str] = set()

    @property
    def under_way(self) -> bool:
        return bool(self._seen - {"launch", "milestone"})

    def skip(self) -> None:
        """A long stretch was passed over, so whatever was ending has ended."""
        self._state, self._disabled = "work", False

    def note(self, line: Line, quiet: bool) -> None:
        """`quiet`: the line is no part of any error's text."""
        mark = self._catalog.marks.match(line.body)
        if mark is None:
            if line.level is Level.INFO:
                self.life += self._if_new(line, _INFO)
            elif quiet and line.level is Level.NONE:
                self.life += _PLAIN
            return
        means = mark.means
        # A refused request is routine only for a server that answers others.
        if means == "tick" or (means == "refused" and "answered" not in self._seen):
            return
        # A streamed answer's status is sent before the engine has done anything.
        self._disabled &= means in ("answered", "refused", "stop")
        if self._disabled and means != "stop":
            return
        if means in ("work", "answered", "batch-done"):
            self.worked_at = line.number
        if means == "launch":
            self.launches.append(self.life)
            self.phase = None
            self._seen.clear()
            self._said.clear()
        if means == "milestone":
            self.life += self._if_new(line, _MILESTONE)
        elif means != "stop":
            self.life += WORK
        if means == "finish":
            self.finished_at = line.number
        if phase := self._catalog.phases.match(line.body):
            self.phase = phase.name
        self._seen.add(means)
        # Requests in flight, and a last step's metrics, still come once the end has begun.
        if self._state not in ("stop", "finish") or means in ("launch", "milestone"):
            self._state = means

    def _if_new(self, line: Line, life: float) -> float:
        """Ranks that repeat each other, and heartbeats, show little."""
        shape = line.body[:60].translate(_NO_DIGITS)
        if shape in self._said:
            return _PLAIN
        if len(self._said) < _MOST_REMEMBERED:
            self._said.add(shape)
        return life

    def expects(self, event: Event) -> bool:
        """Whether a run that is going, or ending, as planned might print this."""
        signature = event.signature
        served = bool(self._seen & {"serving", "answered"})
        if signature and not event.handled:
            self._disabled |= event.fatal or signature.disabling or signature.asynchronous
        if event.role == "interruption":
            if served or self._state in ("batch-done", "stop", "finish"):
                self._state = "stop"
            return self._state == "stop"
        if signature and signature.doubtful and self.life >= WORK:
            return True
        if event.uncaught:
            return served and self._state == "stop" and event.tier < Tier.CAUSE
        if not event.vague and self._catalog.is_severe(signature):
            return False
        if self._state == "batch-done":
            if event.fatal:
                # A script that has benchmarked a server may end it with any signal.
                return served and event.kind == "killed"
            return not (event.frames and event.tier is Tier.CAUSE)
        if event.tier is Tier.COMPLAINT and event.line.level is Level.NONE and signature is None:
            return self.under_way
        return self._state in ("stop", "finish") and not self._is_new_work(event)

    def _is_new_work(self, event: Event) -> bool:
        """An ending upsets what was running. An error in any other phase is another job's."""
        phase = self._catalog.phases.match("\n".join(event.frames) + "\n")
        return event.tier is Tier.CAUSE and phase is not None and phase.name not in _STANDING_PHASES
