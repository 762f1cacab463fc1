"""Searches on a measurement: a point is bad if its value is worse than a limit."""

import math
from collections.abc import Callable
from statistics import median

from vhil.bisect.attempts import Attempts
from vhil.bisect.history import History
from vhil.bisect.journal import Journal, Purpose, Trial
from vhil.bisect.search import why_skipped
from vhil.core.errors import UsageError
from vhil.core.records import Cause
from vhil.core.text import quantity, some
from vhil.results.folder import read_target
from vhil.results.trends import RULES
from vhil.run.suites import locate_suite

# A timing within this factor of the limit is the median of three runs.
_CLOSE = 1.5


class Measuring:
    """Takes the place of `Attempts` in a search."""

    def __init__(self, attempts: Attempts, journal: Journal, target: str, name: str) -> None:
        self.limit = math.nan
        self._attempts, self._journal, self._target, self._name = attempts, journal, target, name

    def __call__(self, point: str, purpose: Purpose, failure: Trial | None) -> Trial:
        trial = self._measured(point, purpose, failure)
        if (got := trial.measured) and got.is_worse_than(self.limit):
            line = f"{self._name} is worse than {quantity(self.limit, got.unit)}"
            detail = f"{self._name} is {quantity(got.value, got.unit)}"
            trial.passed, trial.cause = False, Cause(kind="measurement", line=line, detail=detail)
        return trial

    def put_limit_between_the_ends(self, history: History, say: Callable[[str], None]) -> None:
        ends = []
        for point in (history.good, history.bad):
            trial = self._journal.latest(point, "measure")
            if not (trial and trial.measured):
                say(f"measuring {history.label(point)}")
                self._journal.add(trial := self._measured(point, "measure", None))
            if not (trial.measured and (trial.measured.value or 0) > 0):
                why = why_skipped(trial) or "its value is not above zero. Give a --limit"
                raise UsageError(f"{history.label(point)} cannot be measured: {why}")
            ends.append(trial.measured)
        good, bad = (end.value or 0 for end in ends)
        self.limit = float(f"{math.sqrt(good * bad):.4g}")
        values = (
            f"{quantity(good)} at the good end and {quantity(bad, ends[1].unit)} at the bad one"
        )
        say(f"{self._name} is {values}")
        if abs(math.log(bad / good)) < RULES[ends[1].kind].least or ends[0].is_worse_than(
            self.limit
        ):
            self._journal.forget()
            raise UsageError(f"{self._name} did not get clearly worse: it is {values}.")

    def _measured(self, point: str, purpose: Purpose, failure: Trial | None) -> Trial:
        trials = [self._once(point, purpose, failure)]
        got = trials[0].measured
        value = got.value if got and got.value else math.nan
        is_clear = value > self.limit * _CLOSE or value < self.limit / _CLOSE
        if got and got.kind in ("time", "rate") and not is_clear:
            trials += [self._once(point, purpose, failure) for _ in range(2)]
            values = [t.measured.value for t in trials if t.measured and t.measured.value]
            got.value = median(values) if values else None
        return trials[0]

    def _once(self, point: str, purpose: Purpose, failure: Trial | None) -> Trial:
        trial = self._attempts(point, purpose, failure)
        if trial.cause:  # A test that fails has measured nothing that can be trusted.
            trial.obstacle, trial.cause = why_skipped(trial), None
        elif trial.passed:
            results = read_target(
                self._journal.folder / "runs" / trial.folder / self._target
            ).results
            having = [result for result in results if self._name in result.measurements]
            if len(having) > 1:
                raise UsageError(f"{len(having)} of those tests measure {self._name}. Name one.")
            if having:
                trial.measured, trial.test = having[0].measurements[self._name], having[0].nodeid
                trial.test_path = locate_suite(trial.test)
            else:
                names = some(sorted({name for each in results for name in each.measurements}), 20)
                trial.passed = False
                trial.obstacle = f"it measures no {self._name}, only: {names or 'nothing'}"
        return trial
