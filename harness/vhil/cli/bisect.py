"""`vhil bisect`."""

import argparse
import contextlib
import math
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from vhil.bisect.attempts import Attempts, stack_variables
from vhil.bisect.commits import Commits
from vhil.bisect.history import History
from vhil.bisect.journal import digest, open_journal
from vhil.bisect.measuring import Measuring
from vhil.bisect.proposal import propose
from vhil.bisect.releases import Releases
from vhil.bisect.report import markdown
from vhil.bisect.search import Attempt, Search
from vhil.cli.arguments import add_report_dir, whole_number
from vhil.core.errors import Stopped, UsageError
from vhil.core.locations import cache_dir
from vhil.core.packages import stack_packages
from vhil.core.text import count
from vhil.profiles.choose import Target, resolve_target
from vhil.results.folder import INFO
from vhil.run.suites import locate_suite


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    parser.epilog = (
        "If the bad point is the older one, the fix is looked for. Given run folders, it "
        "proposes what to bisect and runs nothing. After an interruption, give the same command."
    )
    add("test", nargs="?", metavar="TEST", help="a test id; or a suite or path, for its failure")
    add("--good", metavar="POINT", help="a commit, version or run folder where the test passes")
    add(
        "--bad", metavar="POINT", help="one where it fails; either defaults to HEAD or as installed"
    )
    add("--repo", metavar="DIR", help="a checkout of verl, vLLM or vllm-ascend; default: here")
    add("--build", metavar="COMMAND", help="a shell command that builds each commit in place")
    add("--package", metavar="NAME", help="search this package's releases, and not commits")
    add("--measurement", metavar="NAME", help="search for where this got worse, and not a failure")
    add(
        "--limit", type=float, help="the value that parts good from bad; default: between the ends'"
    )
    add("--target", metavar="T", help="a name or a profile's path")
    add("--tier", choices=("premerge", "nightly"), default="premerge", help="as for vhil run")
    add("--seed", type=whole_number, default=0, help="as for vhil run")
    add("--cold", action="store_true", help="as for vhil run")
    add_report_dir(parser, "where the runs and the report are kept; default: in vhil's cache")


def main(args: argparse.Namespace) -> int:
    repo = Path(args.repo or ".").expanduser()
    if not (args.good or args.bad):
        if not (args.test and _holds_runs(Path(args.test))):
            raise UsageError("give --good, --bad or both: commits, versions or run folders.")
        args.bad, args.test = args.test, None
    has_both = args.good and args.bad
    ends = [Path(end) for end in (args.good, args.bad) if end]
    if all(end.is_dir() if has_both else _holds_runs(end) for end in ends):
        name = args.target and Path(args.target).name.removesuffix(".toml")
        proposal = propose(ends[0] if has_both else None, ends[-1], args.test, name, repo)
        print(proposal.text)
        return proposal.exit_code
    if args.limit is not None and not (args.measurement and math.isfinite(args.limit)):
        raise UsageError(
            "--limit is a finite number, for the measurement that --measurement names."
        )
    if not args.test:
        raise UsageError("name the test that fails, or give two run folders as --good and --bad.")
    if args.package and (args.repo or args.build):
        raise UsageError("--package searches releases, and --repo and --build commits. Choose one.")

    test, target = locate_suite(args.test), resolve_target(args.target)
    history: History
    if args.package:
        history = Releases(args.package, args.good, args.bad)
    else:
        history = Commits(repo, args.good or "HEAD", args.bad or "HEAD", args.build, _file(test))
    if history.good == history.bad:
        raise UsageError(f"both ends are {history.label(history.bad)}. Give two that differ.")
    if target.note:
        _say(target.note)
    with _stopping_on_signals():
        return _bisect(args, history, test, target)


def _bisect(args: argparse.Namespace, history: History, test: str, target: Target) -> int:
    options = ["--tier", args.tier] * (args.tier != "premerge") + ["--cold"] * args.cold
    options += ["--seed", str(args.seed)] * bool(args.seed)
    question = _question(history, test, target) | {"options": str([*options, args.build])}
    if args.measurement:
        question["measurement"] = str([args.measurement, args.limit])
    with contextlib.ExitStack() as stack:
        journal = stack.enter_context(open_journal(args.report_dir, question))
        _say(f"the runs are kept in {journal.folder}")
        if journal.trials:
            _say(f"resuming after {count(len(journal.trials), 'run')}. To start anew, delete that.")
        if isinstance(history, Commits):
            workspace = cache_dir() / "bisect" / f"{digest(str(journal.folder.resolve()))}.work"
            stack.enter_context(history.cloned(workspace))
        attempt: Attempt
        attempt = Attempts(
            history, journal, test, target.name, ["--target", target.argument, *options]
        )
        if args.measurement:
            attempt = Measuring(attempt, journal, target.name, args.measurement)
            if args.limit is None:
                attempt.put_limit_between_the_ends(history, _say)
            else:
                attempt.limit = args.limit
        conclusion = Search(history, journal, attempt, _say).run()
        again = ["--target", args.target or target.name, *options]
        report = markdown(conclusion, history, journal, target, again)
        print(report, end="", flush=True)
        _say(f"this report is in {journal.conclude(report)}")
    return conclusion.exit_code


def _question(history: History, test: str, target: Target) -> dict[str, str]:
    """If any of this changes, earlier runs no longer count."""
    folder = _file(test) if _file(test).is_dir() else _file(test).parent
    files = filter(Path.is_file, sorted(folder.glob("*.py")))
    packages = stack_packages(target.profile.environment.get("PYTHONPATH"))
    # A new commit in vhil's own checkout must not cost hours of runs, unless it changes the test.
    varying = (history.module, "vhil")
    return {
        "range": str([history.package, history.good, history.bad]),
        "test": str([test, *map(Path.read_bytes, files)]),
        "target": str([target.name, target.profile]),
        "stack": str({n: found for n, found in packages.items() if n not in varying}),
        "variables": str(stack_variables()),
        "driver": str(target.plugin.versions()),
    }


def _holds_runs(folder: Path) -> bool:
    return folder.is_dir() and any(folder.rglob(INFO))


def _file(test: str) -> Path:
    return Path(test.partition("::")[0])


def _say(message: str) -> None:
    print(f"vhil: {message}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def _stopping_on_signals() -> Iterator[None]:
    def stop(number: int, frame: object) -> None:
        name = signal.Signals(number).name
        raise Stopped(f"stopped by {name}. Give the same command to go on.", 128 + number)

    earlier = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
