"""Which suites a commit's changed paths can affect."""

import codecs
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from posixpath import normpath

from pydantic import BaseModel

from vhil.errors import UsageError
from vhil.results.text import one_line, some
from vhil.toml import read_toml

PATH_MAP = Path(__file__).with_name("paths.toml")
_STATUS = re.compile(r"[ACDMRTUXB][0-9]*")


class Rule(BaseModel):
    what: str
    paths: list[str]
    suites: list[str]


@dataclass
class Affected:
    suites: list[str]
    """Empty when the change can affect none."""
    reasons: list[str]


def affected(changed_file: Path, suites: Sequence[str]) -> Affected:
    """`changed_file` is what `git diff --name-only` prints, or `-` for standard input."""
    paths = _read_paths(changed_file)
    if not paths:
        # More often a failed `git diff` than an empty commit.
        return Affected(list(suites), [f"{changed_file} lists no path, so every suite runs"])

    table = read_toml(PATH_MAP)
    rules = [Rule(**rule) for rule in table["rule"]]
    # The map cannot say what a user's own suite depends on.
    unknown = [suite for suite in suites if suite not in table["suites"]]
    unmapped = Rule(what="not in the path map", paths=["*"], suites=list(suites))
    rules.append(unmapped)

    matched: dict[int, list[str]] = {}
    for path in paths:
        first = next(i for i, r in enumerate(rules) if any(fnmatchcase(path, p) for p in r.paths))
        matched.setdefault(first, []).append(one_line(path))

    chosen: set[str] = set()
    reasons = []
    for index, its_paths in sorted(matched.items()):
        rule = rules[index]
        hit = [s for s in suites if s in rule.suites or (rule.suites and s in unknown)]
        chosen.update(hit)
        effect = "every suite" if rule is unmapped else ", ".join(hit) or "no suite"
        reasons.append(f"{some(its_paths)} ({rule.what}) can affect {effect}")
    return Affected([suite for suite in suites if suite in chosen], reasons)


def _read_paths(changed_file: Path) -> list[str]:
    try:
        raw = sys.stdin.buffer.read() if str(changed_file) == "-" else changed_file.read_bytes()
    except OSError as error:
        raise UsageError(
            f"cannot read the changed paths in {changed_file}: {error.strerror}. "
            "Write them with `git diff --name-only --no-renames BASE... > FILE`."
        ) from None
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = raw.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    # Some tools print several paths on a line, which `docs/*` would take for a single one.
    if not re.search(r"[\r\n\0]", text.strip()):
        text = re.sub(r"[ ,]", "\n", text)
    text = re.sub(r'(\.\w+"?)[ ,;]', r"\1\n", text)
    entries = (entry.strip(' "').replace("\\", "/") for entry in re.split(r"[\t\r\n\0]", text))
    paths = (normpath(entry) for entry in entries if entry and not _STATUS.fullmatch(entry))
    return list(dict.fromkeys(paths))
