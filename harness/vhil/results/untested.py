"""Changed code that no test runs, on any of the targets."""

from collections.abc import Sequence
from itertools import groupby

from vhil.core.records import UntestedChange
from vhil.results.merge import Target


def untested_changes(targets: Sequence[Target]) -> list[UntestedChange]:
    """A line is tested if any run that could judge its file has a test for it."""
    lines: dict[str, set[int]] = {}
    for info in (run.info for target in targets for run in target.runs):
        own = {each.file: set(each.lines) for each in info.untested_changes}
        for file in [*own, *info.coverage_judged]:
            lines[file] = own.get(file, set()) & lines.get(file, own.get(file, set()))
    return [UntestedChange(file=file, lines=sorted(left)) for file, left in lines.items() if left]


def describe_untested(targets: Sequence[Target]) -> list[str]:
    return [f"{each.file}: {_ranges(each.lines)}" for each in untested_changes(targets)]


def _ranges(lines: list[int]) -> str:
    runs = [[n for _, n in run] for _, run in groupby(enumerate(lines), lambda p: p[1] - p[0])]
    ranges = (f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"{'lines' if lines[1:] else 'line'} {', '.join(ranges)}"
