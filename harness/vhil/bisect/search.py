"""Verifies the ends, narrows the range and confirms the culprit.

Every step asks the journal first, so running it again is all that resuming takes.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NoReturn

from vhil.bisect.history import History, Span
from vhil.bisect.journal import Journal, Purpose, Trial
from vhil.core.errors import ExitCode, MachineFault, UsageError
from vhil.core.records import Cause
from vhil.core.text import clip, count, one_line, quantity
from vhil.results.digest import cause_line, without_numbers

Side = Literal["good", "bad", "skipped"]
# Takes the point, why it is tried, and the bad end's trial once there is one.
Attempt = Callable[[str, Purpose, Trial | None], Trial]
# Each point is installed in another folder, and each run has its own temporary ones.
_FOLDERS = re.compile(r"(?<![\w.])/(?:[^\s/'\"]+/)+")
_MOST_MACHINE_FAULTS = 3


@dataclass(frozen=True)
class Conclusion:
    culprit: str
    is_fix: bool
    span: Span
    failure: Trial
    """The failing trial that is nearest to the change."""
    hidden: list[Trial]
    """Skipped points just before the culprit, which cannot be ruled out."""
    doubts: list[Trial]
    """Confirming runs that did not confirm."""
    transplanted: str | None
    """The culprit's change alone, if that is what ruled out the skipped points."""

    @property
    def exit_code(self) -> ExitCode:
        if not (obstacles := self.hidden + self.doubts):
            return ExitCode.OK
        return ExitCode.MACHINE if all(t.machine for t in obstacles) else ExitCode.REGRESSION


def same_cause(one: Cause, other: Cause) -> bool:
    shapes = {(c.kind, without_numbers(_FOLDERS.sub("", c.line))) for c in (one, other)}
    # An asynchronous error does not always give its operator away.
    return len(shapes) == 1 and len({one.operator, other.operator} - {None}) <= 1


def side_of(trial: Trial, failure: Trial) -> Side:
    if trial.cause and failure.cause and same_cause(trial.cause, failure.cause):
        return "bad"
    return "good" if trial.passed else "skipped"


def _how_it_passed(trial: Trial) -> str:
    got = trial.measured
    return f"measures {quantity(got.value, got.unit)}" if got else "passes the test"


def why_skipped(trial: Trial) -> str:
    if trial.cause:
        return f"failed otherwise: {cause_line(trial.cause, 400)}"
    return one_line(clip(trial.obstacle, 400))


class Search:
    def __init__(
        self, history: History, journal: Journal, attempt: Attempt, say: Callable[[str], None]
    ) -> None:
        self._history = history
        self._journal = journal
        self._attempt = attempt
        self._say = say
        self._failure: Trial | None = None
        self._machine_faults = 0

    def run(self) -> Conclusion:
        history = self._history
        self._verify_ends()
        start = history.start()
        is_fix = self._side_of_start(start) == "bad"
        old: Side = "bad" if is_fix else "good"
        culprit, span = self._narrow(start, history.good if is_fix else history.bad, old)

        hidden = [self._trial(point, "search") for point in span.suspects if point != culprit]
        alone = self._alone(culprit, span, old) if hidden else None
        after = alone or self._trial(culprit, "confirm", retry=True)
        before = [self._trial(point, "confirm", retry=True) for point in span.before]
        doubts = [] if self._side(after) not in (old, "skipped") else [after]
        # Of a merge's parents, one that can be judged is enough.
        excused = (old, "skipped") if old in map(self._side, before) else (old,)
        doubts += [trial for trial in before if self._side(trial) not in excused]
        assert self._failure
        failures = (trial for trial in [after, *before] if self._side(trial) == "bad")
        return Conclusion(
            culprit=culprit,
            is_fix=is_fix,
            span=span,
            failure=next(failures, self._failure),
            hidden=[] if alone else hidden,
            doubts=doubts,
            transplanted=alone.point if alone else None,
        )

    def _verify_ends(self) -> None:
        bad = self._trial(self._history.bad, "end", retry=True)
        if bad.passed:
            self._refuse(
                bad,
                f"{_how_it_passed(bad)}, so it is not bad. Check that --good and --bad are not "
                "swapped, and that the test, --target and --seed are those that failed",
            )
        if not bad.cause:
            self._refuse(bad, f"gives no verdict: {why_skipped(bad)}")
        self._failure = bad
        good = self._trial(self._history.good, "end", retry=True)
        if good.cause:
            self._refuse(
                good,
                f"fails the test, so it is not good: {cause_line(good.cause)}\nChoose another "
                "--good. If both ends fail alike, the cause may lie outside the package"
                + (", or it needs a --build command" if self._history.noun == "commit" else ""),
            )
        if not good.passed:
            self._refuse(good, f"gives no verdict: {why_skipped(good)}")

    def _refuse(self, trial: Trial, finding: str) -> NoReturn:
        if not trial.transient:
            # The set-up that the user now mends may have spoilt the other end's run as well.
            self._journal.forget()
        message = (
            f"{self._history.package} {self._history.label(trial.point)} {finding}\n"
            f"Its logs are in {self._journal.folder / 'runs' / trial.folder}"
        )
        raise MachineFault(message) if trial.machine else UsageError(message)

    def _side_of_start(self, start: str) -> Side:
        if start in (self._history.good, self._history.bad):
            return "good" if start == self._history.good else "bad"
        trial = self._trial(start, "search", retry=True)
        if self._side(trial) == "skipped":
            error = MachineFault if trial.machine else UsageError
            raise error(
                f"the ends' branches part at {self._history.label(start)}, which does not show "
                f"which of them changed: {why_skipped(trial)}\nGive two ends on one branch."
            )
        return self._side(trial)

    def _narrow(self, start: str, new: str, old_side: Side) -> tuple[str, Span]:
        old, skipped = {start}, dict[str, Trial]()
        while True:
            span = self._history.span(old, new)
            skipped = {point: trial for point, trial in skipped.items() if point in span.suspects}
            if left := len(span.suspects) - len(skipped) - 1:
                point = self._history.choose(span, new, frozenset(skipped))
                trial = self._trial(point, "search", note=f"{count(left, self._history.noun)} left")
            elif again := [p for p, t in skipped.items() if self._journal.worth_retrying(t)]:
                trial = self._trial(point := again[0], "search", retry=True, note="in the way")
                del skipped[point]
            else:
                return new, span
            if self._side(trial) == "skipped":
                skipped[point] = trial
            elif self._side(trial) == old_side:
                old.add(point)
            else:
                new = point

    def _alone(self, culprit: str, span: Span, old_side: Side) -> Trial | None:
        """If its change does the same without the skipped points, those are not to blame."""
        point = self._history.transplant(culprit, span.before[0])
        if point is None:
            return None
        note = f"{self._history.label(culprit)} without what was skipped"
        trial = self._trial(point, "cherry-pick", retry=True, note=note)
        return None if self._side(trial) in (old_side, "skipped") else trial

    def _trial(self, point: str, purpose: Purpose, retry: bool = False, note: str = "") -> Trial:
        trial = self._journal.latest(point, purpose)
        if trial and not (retry and self._journal.worth_retrying(trial)):
            return trial
        note = note or {"end": "an end", "search": "the merge base"}.get(purpose, "to confirm")
        self._say(f"testing {self._history.label(point)} ({note})")
        trial = self._attempt(point, purpose, self._failure)
        self._journal.add(trial)
        if trial.cause and not self._failure:
            self._say(f"  bad: {cause_line(trial.cause)}")
        else:
            side = self._side(trial)
            self._say(f"  skipped, {why_skipped(trial)}" if side == "skipped" else f"  {side}")
        self._machine_faults = self._machine_faults + 1 if trial.machine else 0
        if self._machine_faults == _MOST_MACHINE_FAULTS:
            raise MachineFault(
                f"the machine spoilt {_MOST_MACHINE_FAULTS} runs in a row. "
                "Run `vhil doctor`, then give the same command to go on."
            )
        return trial

    def _side(self, trial: Trial) -> Side:
        return side_of(trial, self._failure or trial)
