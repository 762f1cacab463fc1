"""The views of a verdict that every report shows."""

import re
from collections import Counter
from dataclasses import dataclass, field

from vhil.core.records import Attempt, Cause, Node, Outcome, Result, RunInfo
from vhil.core.text import clip, count, one_line
from vhil.results.completeness import stack_of
from vhil.results.merge import Target

WORST_FIRST = (
    Outcome.FAILED,
    Outcome.FLAKY,
    Outcome.INFRA,
    Outcome.NOT_RUN,
    Outcome.KNOWN,
    Outcome.PASSED,
    Outcome.SKIPPED,
)
TROUBLE = WORST_FIRST[:4]
# Sizes, addresses and process ids differ between tests that share a cause; error codes do not.
_NUMBER = re.compile(
    r"(?P<code>(?:code|errno|signal|status|xid)\W{0,3}(?:is )?\w+)"
    r"|0x[0-9a-f]+|-?(?<![a-z0-9])\d+(?:\.\d+)?(?:e[-+]?\d+)?",
    re.IGNORECASE,
)


@dataclass
class CauseGroup:
    outcome: Outcome
    cause: Cause
    """That of the first test."""
    tests: list[tuple[str, Result]] = field(default_factory=list)
    """Each with its target."""


def grid(targets: list[Target]) -> dict[str, dict[str, Counter[Outcome]]]:
    """Outcomes by suite and then target, with a row for a required suite that has none."""
    suites = {result.suite for target in targets for result in target.results}
    suites.update(s for target in targets for run in target.runs for s in run.info.required_suites)
    rows: dict[str, dict[str, Counter[Outcome]]] = {
        suite: {target.name: Counter() for target in targets} for suite in sorted(suites)
    }
    for target in targets:
        for result in target.results:
            rows[result.suite][target.name][result.outcome] += 1
    return rows


def tally(outcomes: Counter[Outcome]) -> str:
    return ", ".join(f"{outcomes[o]:,} {o.value}" for o in WORST_FIRST if outcomes[o])


def totals(targets: list[Target]) -> Counter[Outcome]:
    return Counter(result.outcome for target in targets for result in target.results)


def telling_attempt(result: Result) -> Attempt:
    """A flaky test's story is in the attempt that failed."""
    if result.outcome is Outcome.FLAKY:
        return next((a for a in result.earlier_attempts if a.outcome is Outcome.FAILED), result)
    return result


def cause_of(result: Result) -> Cause:
    if cause := telling_attempt(result).cause or result.cause:
        return cause
    if result.outcome is Outcome.NOT_RUN:
        return Cause(kind="not-run", line="the run ended without a result for this test")
    return Cause(kind=result.outcome.value, line="no cause was recorded")


def cause_line(cause: Cause, most: int = 500) -> str:
    return one_line(clip(cause.line, most))


def cause_facts(cause: Cause) -> str:
    facts = {
        "module": cause.module,
        "rank": cause.rank,
        "operator": cause.operator,
        "phase": cause.phase,
    }
    known = [f"{name} {value}" for name, value in facts.items() if value is not None]
    blame = [] if cause.blame == "undetermined" else [f"blame: {cause.blame}"]
    return one_line(", ".join([cause.kind, *known, *blame]))


def without_numbers(line: str) -> str:
    return _NUMBER.sub(lambda found: found["code"] or "#", line)


def by_cause(targets: list[Target], outcomes: tuple[Outcome, ...] = TROUBLE) -> list[CauseGroup]:
    """The worst outcome first, and within it the cause that most tests share."""
    groups: dict[tuple[object, ...], CauseGroup] = {}
    for target in targets:
        for result in target.results:
            if result.outcome in outcomes:
                cause = cause_of(result)
                shape = without_numbers(cause.line[:500])
                key = (
                    result.outcome,
                    cause.kind,
                    cause.operator,
                    cause.module,
                    shape,
                    result.known_issue,
                )
                group = groups.setdefault(key, CauseGroup(result.outcome, cause))
                group.tests.append((target.name, result))
    return sorted(groups.values(), key=lambda g: (WORST_FIRST.index(g.outcome), -len(g.tests)))


def earlier_attempts(result: Result) -> list[str]:
    return [
        f"attempt {number} was {attempt.outcome.value}"
        + (f": {cause_line(attempt.cause)}" if attempt.cause else "")
        for number, attempt in enumerate(result.earlier_attempts, start=1)
    ]


def known_issues(targets: list[Target]) -> list[str]:
    return [
        f"{count(len(group.tests), 'test')} failed as listed in "
        f"{group.tests[0][1].known_issue or 'the profile'} ({cause_line(group.cause)})"
        + (", which was read from source" if group.tests[0][1].known_from_source else "")
        for group in by_cause(targets, (Outcome.KNOWN,))
    ]


def selection_reasons(targets: list[Target]) -> list[str]:
    runs = (run for target in targets for run in target.runs)
    return list(dict.fromkeys(reason for run in runs for reason in run.info.selection_reasons))


def environment(target: Target) -> dict[str, str]:
    """What was tested, and on what. Where shards differ, every value is given."""
    values: dict[str, set[str]] = {}
    for run in target.runs:
        for name, value in machine_facts(run.info).items():
            if value:
                values.setdefault(name, set()).add(value)
    return {name: ", ".join(sorted(found)) for name, found in values.items()}


def machine_facts(info: RunInfo, node: Node | None = None) -> dict[str, str]:
    machine = node or info
    cards = Counter(device.name for device in machine.devices)
    devices = " + ".join(f"{number} x {name}" for name, number in sorted(cards.items()))
    return stack_of(info, node) | {"python": machine.python} | machine.driver | {"devices": devices}
