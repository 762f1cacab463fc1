"""A target's JUnit file, in the dialect that CI systems have in common."""

import io
import json
from collections import Counter
from pathlib import Path

from junitparser import Element, Error, Failure, JUnitXml, Skipped, TestCase, TestSuite

from vhil.core.records import Outcome, Result
from vhil.core.text import clip, one_line, printable
from vhil.results import digest, logs
from vhil.results.merge import Target, is_regression
from vhil.results.verdict import Verdict

# Jenkins cuts a case's output at 100,000 characters, and GitLab refuses a file over 30 MB.
_MOST_PER_CASE = 16_000
_MOST_PER_FILE = 4_000_000
_QUIET = (Outcome.PASSED, Outcome.SKIPPED, Outcome.NOT_RUN)


class FlakyFailure(Element):
    """Surefire's record of a failed attempt in a test that passed, which Jenkins shows."""

    _tag = "flakyFailure"

    def __init__(self, message: str, kind: str) -> None:
        super().__init__(self._tag)
        self._elem.attrib.update(message=message, type=kind)


def junit_xml(target: Target, verdict: Verdict, target_dir: Path) -> bytes:
    noisy = sum(result.outcome not in _QUIET for result in target.results)
    room = max(100, min(_MOST_PER_CASE, _MOST_PER_FILE // max(1, 2 * noisy)))
    cases: dict[str, list[TestCase]] = {}
    names: Counter[tuple[str, str]] = Counter()
    for result in target.results:
        classname, name = _names(target.name, result)
        names[classname, name] += 1
        # GitLab keeps only the first of two cases with one name.
        if names[classname, name] > 1:
            name += f" ({names[classname, name]})"
        case = TestCase(name, classname, round(result.seconds, 3))
        _describe(case, result, verdict.allow_flaky, target_dir, room)
        cases.setdefault(result.suite, []).append(case)

    # A run that is not good must never read as green, though no test of it failed.
    faults = [f.message for f in verdict.findings if f.target == target.name and f.exit_code]
    red = set(digest.TROUBLE) - ({Outcome.FLAKY} if verdict.allow_flaky else set())
    if faults and not any(result.outcome in red for result in target.results):
        case = TestCase("the run as a whole", one_line(f"{target.name}.vhil"), 0)
        _add(case, Error(one_line(clip("; ".join(faults), _MOST_PER_CASE)), "run"))
        cases.setdefault("vhil", []).append(case)

    report = JUnitXml(one_line(f"vhil {target.label}"))
    suites = [_suite(target, name, its_cases) for name, its_cases in cases.items()]
    for suite in suites:
        _add(report, suite)
    # Not `update_statistics`: its count of skips is not allowed at this level by the schema.
    for total in ("tests", "failures", "errors", "time"):
        setattr(report, total, round(sum(getattr(suite, total) for suite in suites), 3))
    content = io.BytesIO()
    report.write(content)
    return content.getvalue()


def _suite(target: Target, name: str, cases: list[TestCase]) -> TestSuite:
    # Jenkins merges suites of one name, so the target is in it.
    suite = TestSuite(one_line(f"{target.name}.{name}"))
    for fact, value in ({"target": target.name} | digest.environment(target)).items():
        suite.add_property(one_line(fact), one_line(value))
    suite.add_testcases(cases)
    return suite


def _names(target: str, result: Result) -> tuple[str, str]:
    address, bracket, parameters = result.nodeid.partition("[")
    *scopes, name = address.split("::")
    module = scopes[0].removesuffix(".py").removeprefix("suites/") if scopes else result.suite
    classname = ".".join([target, *filter(None, module.split("/")), *scopes[1:]])
    return one_line(classname), one_line(name + bracket + parameters) or "unnamed"


def _describe(
    case: TestCase, result: Result, allow_flaky: bool, target_dir: Path, room: int
) -> None:
    if result.outcome is not Outcome.PASSED:
        _add(case, _outcome(result, allow_flaky, room))
    output = []
    if result.known_issue and result.outcome is Outcome.PASSED:
        output.append(f"Passed, though it is listed as known issue {result.known_issue}")
    output += [f"model: {model}" for model in result.models]
    if result.evidence:
        output.append(clip(f"evidence: {json.dumps(result.evidence, ensure_ascii=False)}", room))
    output += digest.earlier_attempts(result)
    attachments = []
    if result.outcome not in _QUIET:
        telling = digest.telling_attempt(result)
        for log in logs.present(telling, target_dir)[:1]:
            output += [f"The end of {log}:", logs.tail(telling, target_dir, room)]
            attachments.append(f"[[ATTACHMENT|{one_line(_from_here(target_dir / log))}]]")
    if output:
        quoted = printable("\n".join(output)).replace("[[ATTACHMENT|", "[[ATTACHMENT |")
        case.system_out = "\n".join([quoted, *attachments])


def _outcome(result: Result, allow_flaky: bool, room: int) -> Element:
    cause = digest.cause_of(result)
    message, kind = digest.cause_line(cause, most=min(500, 2 * room)), one_line(cause.kind)
    if result.outcome is Outcome.SKIPPED:
        return Skipped(message, "skipped")
    if result.outcome is Outcome.KNOWN:
        return Skipped(f"{message} (known issue {one_line(result.known_issue or '')})", "known")

    if result.outcome is Outcome.FLAKY:
        message += " (flaky: it then passed)"
    if result.rerun:
        message += f"\nRerun: {one_line(result.rerun)}"
    if result.outcome is Outcome.FLAKY and allow_flaky:
        return FlakyFailure(message, kind)
    element = (Failure if is_regression(result) else Error)(message, kind)
    # GitLab shows the text and not the message, so the text repeats it.
    parts = [message, digest.cause_facts(cause), cause.advice, clip(cause.detail, room)]
    element.text = printable("\n\n".join(filter(None, parts)))
    return element


def _from_here(path: Path) -> str:
    """GitLab finds an attachment from the project's folder, where a job runs."""
    path = path.absolute()
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _add(parent: Element, child: Element) -> None:
    parent.append(child)  # type: ignore[no-untyped-call]
