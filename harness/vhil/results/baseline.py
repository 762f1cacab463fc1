"""What changed since earlier runs. It informs the reader, and fails nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median

from vhil.core.records import Measurement, Outcome, Result, RunInfo
from vhil.core.text import count, quantity, some
from vhil.results.completeness import unsatisfied_suites
from vhil.results.digest import environment
from vhil.results.folder import TargetRun
from vhil.results.merge import RAN, Target, cannot_attach, merge

FEWEST_TIMINGS = 3
_TIMINGS = ("time", "rate")
# The least half-width of a usual range, as a share of the median. Numeric error is rounding
# noise, which any change of kernel moves.
_SLACK = {"error": 1.0, "memory": 0.1, "time": 0.1, "rate": 0.1}
# Four standard deviations of a normal spread, in median absolute deviations.
_DEVIATIONS = 4 * 1.4826
_BAD = (Outcome.FAILED, Outcome.FLAKY)

History = dict[str, list[tuple[RunInfo, Result]]]


@dataclass
class Trend:
    nodeid: str
    name: str
    now: Measurement
    past: list[float]
    """Oldest first."""
    usual: tuple[float, float] | None
    """None when there are too few runs to say."""

    @property
    def drift(self) -> str:
        """`worse`, `better`, or nothing when it is in its usual range."""
        if self.usual is None:
            return ""
        if self.now.value is None:
            return "worse"
        low, high = self.usual
        if low <= self.now.value <= high:
            return ""
        return "better" if (self.now.value > high) == (self.now.kind == "rate") else "worse"


@dataclass
class Comparison:
    target: str
    newly_failing: list[str] = field(default_factory=list)
    newly_found: list[str] = field(default_factory=list)
    fixed: list[str] = field(default_factory=list)
    gone: list[str] = field(default_factory=list)
    stack: dict[str, tuple[str, str]] = field(default_factory=dict)
    """Before and now, by name."""
    trends: list[Trend] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)

    @property
    def tests(self) -> dict[str, list[str]]:
        lists = {
            "newly failing": self.newly_failing,
            "newly found": self.newly_found,
            "fixed": self.fixed,
            "gone": self.gone,
        }
        return {what: nodeids for what, nodeids in lists.items() if nodeids}


def compare(targets: list[Target], baselines: Sequence[TargetRun]) -> list[Comparison]:
    oldest_first = sorted(baselines, key=lambda run: run.info.started)
    return [
        _compare(target, [run for run in oldest_first if run.info.target == target.name])
        for target in targets
    ]


def describe(comparisons: Sequence[Comparison]) -> list[str]:
    return [f"{c.target}: {line}" for c in comparisons for line in _lines(c)]


def _lines(comparison: Comparison) -> list[str]:
    lines = [
        f"{count(len(nodeids), 'test')} {what}: {some(nodeids, 5)}"
        for what, nodeids in comparison.tests.items()
    ]
    lines += [f"{name} went from {old} to {new}" for name, (old, new) in comparison.stack.items()]
    lines += comparison.caveats
    for trend in comparison.trends:
        if trend.drift and trend.usual:
            now, (low, high) = trend.now, trend.usual
            lines.append(
                f"{'warning: ' if trend.drift == 'worse' else ''}{trend.name} left its usual range "
                f"({quantity(low)} to {quantity(high, now.unit)}) for the {trend.drift}: "
                f"{quantity(now.value, now.unit)} in {trend.nodeid}"
            )
    return lines or ["nothing changed"]


def _compare(target: Target, past: list[TargetRun]) -> Comparison:
    comparison = Comparison(target.name)
    history: History = {}
    telling = []
    for run in past:
        judged = [result for result in merge([run])[0].results if _judged(result)]
        for result in judged:
            history.setdefault(result.nodeid, []).append((run.info, result))
        if judged:
            telling.append(run)
    if not telling:
        comparison.caveats.append("no baseline has results for this target")
        return comparison

    for result in filter(_judged, target.results):
        before = history[result.nodeid][-1][1].outcome if result.nodeid in history else None
        if result.exploratory:
            comparison.newly_found += [result.nodeid] * (result.outcome in _BAD)
        elif result.outcome in _BAD and before not in _BAD:
            comparison.newly_failing.append(result.nodeid)
        elif result.outcome is Outcome.PASSED and before in (*_BAD, Outcome.KNOWN):
            comparison.fixed.append(result.nodeid)

    last = _last_round(telling)
    comparison.gone = _gone(target, last)
    old, new = environment(last), environment(target)
    comparison.stack = {
        name: (old.get(name, "absent"), new.get(name, "absent"))
        for name in old | new
        if new and old.get(name) != new.get(name)
    }

    order = {"worse": 0, "better": 1, "": 2}
    comparison.trends = sorted(_trends(target, history), key=lambda trend: order[trend.drift])
    if unjudged := sum(trend.usual is None for trend in comparison.trends):
        comparison.caveats.append(
            f"{count(unjudged, 'timing')} not compared: "
            f"that takes {FEWEST_TIMINGS} baseline runs on like hardware"
        )
    return comparison


def _judged(result: Result) -> bool:
    return result.outcome in RAN and not cannot_attach(result)


def _last_round(runs: list[TargetRun]) -> Target:
    """The newest run with its sibling shards: back to where a test comes round again."""
    last: list[TargetRun] = []
    seen: set[str] = set()
    for run in reversed(runs):
        nodeids = {result.nodeid for result in run.results}
        if seen & nodeids or run.info.shard.plan_hash != runs[-1].info.shard.plan_hash:
            break
        last.append(run)
        seen |= nodeids
    return merge(last)[0]


def _gone(target: Target, last: Target) -> list[str]:
    """Tests that ran then and do not now, but for those that this selection leaves out."""
    infos = [run.info for run in target.runs]
    now = {result.nodeid: result.outcome for result in target.results}
    suites = {result.suite for result in target.results}
    narrower = not now or (infos[-1].tier, last.runs[-1].info.tier) == ("premerge", "nightly")
    by_suite = bool(unsatisfied_suites(target)) or any(info.selection_reasons for info in infos)
    return [
        result.nodeid
        for result in filter(_judged, last.results)
        if now.get(result.nodeid) is Outcome.SKIPPED
        or (result.nodeid not in now and not narrower and (result.suite in suites or not by_suite))
    ]


def _trends(target: Target, history: History) -> Iterator[Trend]:
    ran_on = {result.nodeid: run.info for run in target.runs for result in run.results}
    for result in target.results:
        passes = [(i, r) for i, r in history.get(result.nodeid, []) if r.outcome is Outcome.PASSED]
        for name, now in result.measurements.items():
            measured = [
                (_hardware(info, earlier), then.value)
                for info, earlier in passes
                if (then := earlier.measurements.get(name))
                and then.value is not None
                and (then.unit, then.kind) == (now.unit, now.kind)
            ]
            if not measured:
                continue
            timing = now.kind in _TIMINGS
            if timing:
                here = _hardware(ran_on.get(result.nodeid, target.runs[-1].info), result)
                measured = [(where, value) for where, value in measured if where == here]
            past = [value for _, value in measured]
            enough = len(past) >= (FEWEST_TIMINGS if timing else 1)
            usual = _usual_range(past, _SLACK[now.kind]) if enough else None
            yield Trend(result.nodeid, name, now, past, usual)


def _hardware(info: RunInfo, result: Result) -> list[str]:
    machine = next((node for node in info.nodes if node.name == result.node), info)
    return sorted(device.name for device in machine.devices) or [machine.host]


def _usual_range(past: list[float], slack: float) -> tuple[float, float]:
    middle = median(past)
    spread = _DEVIATIONS * median(abs(value - middle) for value in past)
    width = max(spread, slack * abs(middle))
    low = min(middle - width, *past)
    return (max(low, 0.0) if min(past) >= 0 else low), max(middle + width, *past)
