"""The conclusion, in Markdown for an upstream report."""

import re
import shlex
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from vhil.bisect.attempts import stack_variables
from vhil.bisect.history import History
from vhil.bisect.journal import Journal, Trial
from vhil.bisect.search import Conclusion, side_of, why_skipped
from vhil.core.locations import ROOT
from vhil.core.secrets import redact, redact_arguments
from vhil.core.text import clip, count, printable, quantity
from vhil.profiles.choose import Target
from vhil.results.digest import cause_facts, environment
from vhil.results.folder import TargetRun, read_target
from vhil.results.logs import present
from vhil.results.markdown import code, code_block, table, words
from vhil.results.merge import merge
from vhil.triage import triage_files

_MOST_DETAIL = 4000
_LOG_LINES = 30
_MOST_ROWS = 60
# Where a package lies on this machine is of no use upstream, and often holds a user's name.
_INSTALLED = re.compile(r"/[^\s\"']*/(?:(?:site|dist)-packages|[0-9a-f]{12}\.work/[\w-]+)/")


def markdown(
    conclusion: Conclusion, history: History, journal: Journal, target: Target, again: Sequence[str]
) -> str:
    """`again` are the options with which `vhil run` runs the test."""
    failure = conclusion.failure
    assert failure.cause
    run = read_target(journal.folder / "runs" / failure.folder / target.name)
    described = history.describe(conclusion.culprit)
    detail = _public(failure.cause.detail).strip()
    where = f"{history.package} {history.label(failure.point)}"
    if failure.point == conclusion.transplanted:
        where = f"{history.package} {history.label(conclusion.culprit)}"
    variables = stack_variables()
    command = [*["env"] * bool(variables), *variables, "vhil", "run", failure.test, *again]
    blocks = [
        f"## {_headline(conclusion, history)}",
        *_findings(conclusion, history),
        described and code_block(_public(described)),
        "### Cause",
        f"Triaged as {words(_public(cause_facts(failure.cause)))}.",
        code_block(clip(_public(_logged(failure, run) or failure.cause.line), _MOST_DETAIL)),
        detail and "<details><summary>How the test failed</summary>",
        detail and code_block(clip(detail, _MOST_DETAIL)),
        detail and "</details>",
        f"To see it, with {words(where)} installed:",
        code_block(_public(shlex.join(redact_arguments(command)))),
        "### Environment of the failing run",
        table([["Part", "Version or setting"], *_environment(run, target)]),
        "### Runs",
        _runs(conclusion, history, journal.trials),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _headline(conclusion: Conclusion, history: History) -> str:
    test = code(_public(conclusion.failure.test.rpartition("/")[2].split("::", 1)[-1]))
    verb = "fixed" if conclusion.is_fix else "broke"
    if conclusion.failure.measured and conclusion.failure.cause:
        name = words(conclusion.failure.cause.line.rpartition(" is worse than ")[0])
        verb = f"{'improved' if conclusion.is_fix else 'worsened'} {name} in"
    subject = words(f"{history.package} {history.label(conclusion.culprit)}")
    if conclusion.doubts:
        return f"Not confirmed: {subject} may be what {verb} {test}"
    if conclusion.hidden:
        return f"{subject}, or a skipped {history.noun} just before it, {verb} {test}"
    return f"{subject} {verb} {test}"


def _findings(conclusion: Conclusion, history: History) -> Iterator[str]:
    def names(points: Sequence[str]) -> str:
        return words(clip(", ".join(map(history.label, points)), 1000))

    by_value = "is within the limit", "is beyond the limit"
    good, bad = by_value if conclusion.failure.measured else ("passes", "fails")
    old, new = (bad, good) if conclusion.is_fix else (good, bad)
    culprit, before = names([conclusion.culprit]), names(conclusion.span.before)
    if conclusion.doubts:
        yield (
            f"The search ended between {before} and {culprit}, but another run of "
            f"{names([trial.point for trial in conclusion.doubts])} did not bear that out. "
            + (
                "The machine was at fault: give the same command again."
                if all(trial.machine for trial in conclusion.doubts)
                else "The test may fail only at times."
            )
        )
    else:
        yield f"The test {old} at {before} and {new} at {culprit}. Further runs confirmed both."
    between = [point for point in conclusion.span.suspects if point != conclusion.culprit]
    if conclusion.transplanted:
        yield (
            f"What lies between them gave no verdict ({names(between)}), but the test {new} "
            f"with {culprit} alone, cherry-picked as {names([conclusion.transplanted])}."
        )
    elif between:
        yield f"What lies between them gave no verdict, and is not ruled out: {names(between)}."


def _logged(failure: Trial, run: TargetRun) -> str:
    """The log's lines up to the cause. A failure's own traceback often shows only its results."""
    results = [result for result in run.results if result.nodeid == failure.test]
    logs = [run.folder / log for result in results for log in present(result, run.folder)]
    found = triage_files([log for log in logs if log.suffix == ".log"])
    if not (found.file and found.line and failure.cause and failure.cause.line):
        return ""
    if not redact(found.message).startswith(failure.cause.line):
        return ""
    with Path(found.file).open("rb") as log:
        lines = deque(islice(log, found.line_number), _LOG_LINES)
    prefix = found.line.removesuffix(found.message)
    return "".join(printable(line.decode(errors="replace")).removeprefix(prefix) for line in lines)


def _environment(run: TargetRun, target: Target) -> Iterator[list[str]]:
    facts = environment(merge([run])[0])
    settings = redact_arguments([f"{k}={v}" for k, v in target.profile.environment.items()])
    facts["profile's variables"] = " ".join(settings)
    facts["vhil's adaptations"] = ", ".join(
        hook.rpartition(":")[2] for hook in run.info.adaptations
    )
    for name, value in facts.items():
        if value:
            yield [words(name), words(_public(value))]


def _runs(conclusion: Conclusion, history: History, trials: Sequence[Trial]) -> str:
    rows = [[history.noun.capitalize(), "Run as", "Result"]]
    for trial in trials[-_MOST_ROWS:]:
        side: str = side_of(trial, conclusion.failure)
        if side == "skipped":
            side += f": {code(_public(why_skipped(trial)))}"
        if got := trial.measured:
            side = f"{side}, " * (trial.purpose != "measure") + words(quantity(got.value, got.unit))
        rows.append([words(history.label(trial.point)), trial.purpose, side])
    return f"{count(sum(trial.ran for trial in trials), 'test run')}.\n\n{table(rows)}"


def _public(text: str) -> str:
    home = re.escape(str(Path.home()).rstrip("/") or "~")
    text = _INSTALLED.sub("", redact(text))
    text = re.sub(rf"(?<![\w./]){re.escape(str(ROOT))}/", "", text)
    return re.sub(rf"(?<![\w./]){home}/", "~/", text)
