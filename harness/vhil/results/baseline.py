"""Compares a night with those before it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

from vhil.core.records import Outcome, Result
from vhil.core.text import count
from vhil.results.bisect_command import bisect_commands
from vhil.results.changes import Change, Comparison, Kind, Trend, differences
from vhil.results.completeness import unsatisfied_suites
from vhil.results.flakiness import WINDOW, standing
from vhil.results.history import History, Seen, as_night
from vhil.results.merge import Target
from vhil.results.trends import Series, find_changes, series_of
from vhil.results.verdict import Finding, Verdict

_MOST_ROWS, _MOST_STEADY = 300, 12
# How many runs on each side of a change are enough to find it again.
_GOOD_KEPT, _BAD_KEPT = 8, 3


def compare(verdict: Verdict, histories: Mapping[str, History], repo: Path | None = None) -> None:
    """Adds a comparison for each target, and a finding for each change that a profile forbids."""
    for target in verdict.targets:
        history = histories.get(target.name)
        if history and history.runs:
            comparer = _Comparer(target, history, repo)
            verdict.comparisons.append(comparer.compare())
            verdict.findings += comparer.findings
        else:
            caveats = ["no baseline has results for this target"]
            verdict.comparisons.append(Comparison(target.name, caveats=caveats))


class _Comparer:
    def __init__(self, target: Target, history: History, repo: Path | None) -> None:
        self.findings: list[Finding] = []
        self._target, self._history, self._repo = target, history, repo
        self._info = target.runs[-1].info
        self._results = {result.nodeid: result for result in target.results}
        self._tonight = as_night(target, history.runs[-1].night + 1)
        self._seen = {
            test: [*history.tests.get(test, ()), now] for test, now in self._tonight.items()
        }
        self._found = Comparison(target.name)

    def compare(self) -> Comparison:
        found = self._found
        found.changes = [*self._of_outcomes(), *self._of_measurements(), *self._gone()]
        found.changes.sort(key=lambda c: (get_args(Kind).index(c.kind), not c.new, -c.factor))
        if self._tonight:
            now = next(iter(self._tonight.values())).run.stack
            found.stack = differences(self._history.runs[-1].stack, now)
        self._fill_grid()
        return found

    def _change(self, test: str, kind: Kind, seen: Sequence[Seen], at: int) -> Change:
        """`at` is the first run that shows it."""
        change = Change(self._target.name, test, kind, seen[at].run.info.started, None)
        change.runs = len(seen) - at
        if at:
            change.last_good = seen[at - 1].run.info.started
            change.differences = differences(seen[at - 1].run.stack, seen[at].run.stack)
        kept = seen[max(0, at - _GOOD_KEPT) : at + _BAD_KEPT]
        if at and kind in ("still-failing", "worse"):
            self._found.needed.update(str(each.run.folder) for each in kept)
        return change

    def _commands(self, change: Change, old: Seen, new: Seen, options: Sequence[str] = ()) -> None:
        good, bad = (new, old) if change.kind in ("fixed", "better") else (old, new)
        result = self._results[change.test]
        change.bisect = bisect_commands(result, good.run.info, bad.run.info, options, self._repo)

    def _of_outcomes(self) -> Iterator[Change]:
        for test, seen in self._seen.items():
            result = self._results[test]
            if result.exploratory:
                if seen[-1].outcome in (Outcome.FAILED, Outcome.FLAKY):
                    yield self._change(test, "newly-found", seen[-1:], 0)
                continue
            alike = [each for each in seen if each.platform == seen[-1].platform]
            seen = alike if len(alike) > 1 else seen
            outcomes = [each.outcome for each in seen]
            if not (now := standing(outcomes)):
                continue
            change = self._change(test, now.kind, seen, now.at)
            change.runs, change.failure_rate = now.runs, now.failure_rate
            change.quarantined = result.quarantined
            if now.kind in ("flaky", "still-failing"):
                was = standing(outcomes[:-1]) if outcomes[1:] else None
                change.new = (now.kind == "flaky") != (was is not None and was.kind == "flaky")
            # One run of a flaky test says nothing of a commit.
            if now.at and now.kind != "flaky":
                self._commands(change, seen[now.at - 1], seen[now.at])
            yield change

    def _of_measurements(self) -> Iterator[Change]:
        every = [
            series
            for test, seen in self._seen.items()
            for series in series_of(
                test, seen, self._results[test].measurements, self._info.accepted
            )
        ]
        find_changes(every)
        changed = [series for series in every if series.shifts]
        last_night = [
            replace(s, values=s.values[:-1] if s.latest else s.values, shifts=[]) for s in changed
        ]
        find_changes(last_night)
        for series, earlier in zip(changed, last_night, strict=True):
            changes = list(self._of_series(series, earlier))
            self._found.trends.append(_trend(series, changes))
            yield from changes
        self._found.trends.sort(key=lambda t: (not t.changes[0].is_worse, -t.changes[0].factor))
        steady = [s for s in every if not s.shifts and s.key[2] != "error" and s.values[1:]]
        steady.sort(key=lambda series: not (series.latest and series.latest.noise))
        self._found.trends += [_trend(series, []) for series in steady[:_MOST_STEADY]]
        if short := sum(len(each.values) <= each.rule.fewest for each in every):
            self._found.caveats.append(
                f"{count(short, 'measurement')} not compared: too few earlier runs on like "
                "hardware with the same model and dtype"
            )

    def _of_series(self, series: Series, earlier: Series) -> Iterator[Change]:
        (name, unit, kind), seen = series.key, series.seen
        for number, shift in enumerate(series.shifts):
            is_worse = shift.after > shift.before
            word: Kind = "worse" if is_worse else "better"
            change = self._change(series.test, word, seen, shift.at)
            change.measurement, change.unit, change.gradual = name, unit, shift.gradual
            change.before, change.after = map(series.value_at, (shift.before, shift.after))
            reported = [s for s in earlier.shifts if (s.after > s.before) == is_worse]
            change.new = number >= len(reported)
            later = series.shifts[number + 1 :]
            end = (later[0].at if later else len(seen)) - 1 if shift.gradual else shift.at
            change.differences = differences(seen[shift.at - 1].run.stack, seen[end].run.stack)
            if limit := series.value_at((shift.before + shift.after) / 2):
                options = [f"--measurement={name}", f"--limit={limit:g}"]
                self._commands(change, seen[shift.at - 1], seen[end], options)
            # A pull request does not answer for what the nightly found before it.
            is_own = self._info.tier == "nightly" or seen[shift.at].run.info.tier != "nightly"
            if (
                is_worse
                and change.runs > 1
                and is_own
                and {name, kind} & {*self._info.fail_on_worse}
            ):
                message = (
                    f"{change.what} in {change.test}, {change.when}. Undo that, or accept it in "
                    f'the profile with since = "{change.since}"'
                )
                self.findings.append(Finding(change.target, message))
            yield change

    def _gone(self) -> Iterator[Change]:
        """Tests that ran then and do not now, but for those that this selection leaves out."""
        target, last = self._target, self._history.runs[-1]
        suites = {result.suite for result in target.results}
        narrower = not suites or (self._info.tier, last.info.tier) == ("premerge", "nightly")
        by_change = any(run.info.selection_reasons for run in target.runs)
        by_suite = by_change or bool(unsatisfied_suites(target))
        for test, (*_, then) in self._history.tests.items():
            result: Result | None = self._results.get(test)
            is_asked_for = not narrower and (then.suite in suites or not by_suite)
            is_gone = result.outcome is Outcome.SKIPPED if result else is_asked_for
            if is_gone and then.run.night == last.night:
                yield Change(target.name, test, "gone", self._info.started, then.run.info.started)

    def _fill_grid(self) -> None:
        found, tonight = self._found, self._history.runs[-1].night + 1
        began = {run.night: run.info.started for run in reversed(self._history.runs)}
        nights = range(max(0, tonight + 1 - WINDOW), tonight + 1)
        found.nights = [began.get(night, self._info.started) for night in nights]
        every = self._history.tests | self._seen
        changed = dict.fromkeys(c.test for c in found.changes if c.measurement is None)
        troubled = [t for t, seen in self._seen.items() if _has_failed(seen[-WINDOW:])]
        for test in list(dict.fromkeys([*changed, *troubled, *self._seen]))[:_MOST_ROWS]:
            outcomes = {each.run.night: each.outcome for each in every[test]}
            found.outcomes[test] = [outcomes.get(night) for night in nights]


def _has_failed(seen: Sequence[Seen]) -> bool:
    return any(each.outcome in (Outcome.FAILED, Outcome.FLAKY) for each in seen)


def _trend(series: Series, changes: list[Change]) -> Trend:
    runs = [each.run for each in series.seen]
    started, stacks = [run.info.started for run in runs], [run.stack for run in runs]
    return Trend(series.test, *series.key[:2], started, stacks, series.values, changes)
