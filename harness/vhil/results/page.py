"""`index.html`: one file with no script, which opens offline."""

import json
import shlex
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined

from vhil.core import text
from vhil.core.records import Attempt, Measurement, Outcome, Result
from vhil.results import changes, digest, logs, plots
from vhil.results.surveys import surveys
from vhil.results.verdict import Verdict

_LOG_TAIL = 4000
# Shapes, so that no outcome is told by colour alone.
_MARKS = {
    Outcome.FAILED: "✕",
    Outcome.FLAKY: "↻",
    Outcome.INFRA: "▲",
    Outcome.NOT_RUN: "∅",
    Outcome.KNOWN: "◆",
    Outcome.PASSED: "✓",
    Outcome.SKIPPED: "○",
}


def index_html(verdict: Verdict, out: Path, folders: Mapping[str, Path]) -> str:
    """`folders` says where, under `out`, each target's logs are."""

    def log_links(target: str, attempt: Attempt) -> list[tuple[str, str]]:
        folder = folders[target].relative_to(out)
        present = logs.present(attempt, folders[target])
        return [(Path(log).name, quote(bytes(folder / log))) for log in present]

    def log_tail(target: str, attempt: Attempt) -> str:
        return logs.tail(attempt, folders[target], _LOG_TAIL)

    templates = Environment(
        loader=PackageLoader("vhil.results"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        clip=text.clip,
        counted=text.count,
        evidence=_evidence,
        one_line=text.one_line,
        quantity=text.quantity,
        reading=_reading,
        remarks=_remarks,
        shell=shlex.join,
        worst=_worst,
    )
    templates.globals.update(
        digest=digest,
        history=changes,
        log_links=log_links,
        log_tail=log_tail,
        marks=_MARKS,
        Outcome=Outcome,
        plots=plots,
        zip=zip,
    )
    targets = verdict.targets
    tests: dict[tuple[str, str], list[Result]] = {}
    for target in targets:
        for result in sorted(target.results, key=lambda r: digest.WORST_FIRST.index(r.outcome)):
            tests.setdefault((result.suite, target.name), []).append(result)
    page = templates.get_template("index.html").render(
        verdict=verdict,
        comparisons=verdict.comparisons,
        grid=digest.grid(targets),
        groups=digest.by_cause(targets),
        environments={target.name: digest.environment(target) for target in targets},
        changed={comparison.target: comparison.stack for comparison in verdict.comparisons},
        standing={(c.target, c.test): c for c in verdict.changes if c.measurement is None},
        surveys=surveys(targets),
        tests=tests,
    )
    return text.printable(page)


def _worst(outcomes: Counter[Outcome]) -> Outcome:
    return next(outcome for outcome in digest.WORST_FIRST if outcomes[outcome])


def _evidence(value: Any, most: int) -> str:
    shown = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.clip(shown, most)


def _reading(measurement: Measurement) -> str:
    limit = "" if measurement.limit is None else f" (limit {text.quantity(measurement.limit)})"
    if measurement.extreme is not None:
        limit += f", and once {text.quantity(measurement.extreme)}"
    return text.quantity(measurement.value, measurement.unit) + limit


def _remarks(result: Result) -> str:
    """All that the list of tests says of one, in a single cell: there may be 20,000."""
    parts = [] if result.outcome is Outcome.PASSED else [digest.cause_line(digest.cause_of(result))]
    if result.known_issue:
        parts.append(f"listed as known issue {result.known_issue}")
    parts += digest.earlier_attempts(result)
    if result.outcome in digest.TROUBLE and result.rerun:
        parts.append(f"rerun: {text.one_line(result.rerun)}")
    parts += [f"{name}: {_reading(got)}" for name, got in result.measurements.items()]
    parts += [f"model: {model}" for model in result.models]
    parts += [f"{name}: {_evidence(value, 200)}" for name, value in result.evidence.items()]
    return "\n".join(parts)
