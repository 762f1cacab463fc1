"""Which suites a commit's changed paths can affect."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from fnmatch import translate
from pathlib import Path

import webencodings
from pydantic import BaseModel
from unidiff.patch import PatchedFile

from vhil.core.errors import UsageError
from vhil.core.reading import open_input, read_within, refuse_wide
from vhil.core.text import clip, one_line, some
from vhil.core.toml import read_toml
from vhil.selection.diffs import paths_of, read_diff

PATH_MAP = Path(__file__).with_name("paths.toml")
MOST_MEGABYTES = 16
MOST_SECONDS = 30

_LONGEST_PATH = 4096
_ADVICE = "Write them with `git diff --no-renames BASE... > FILE`."
# What `git diff --name-status` puts before a path.
_STATUS = re.compile(r"(?<![^\r\n\0])[ACDMRTUXB][0-9]{0,3}[\t\0]")
# Anywhere else, a space parts two paths.
_SPACED_DOCUMENT = re.compile(r'"?docs/(?:[\w-]+/)*[\w -]+\.(?:md|rst|png|jpe?g|gif|svg|pdf)"?')
# A folder with an extension, like a file with two, is more likely two paths run together.
_PLAIN = re.compile(r"(?:\.?[\w-]+(?:\.\d[\w-]*)*/)*\.?[\w-]+(?:\.[\w-]+)*")
_RUN_TOGETHER = re.compile(r"\.(?:py|md|rst|txt|toml|json|ya?ml|sh|cpp|cu(?!da))[^./]*\.")
_ESCAPE = re.compile(r"\\[nrtvfxu0-9]")


class Rule(BaseModel):
    what: str
    paths: list[str]
    suites: list[str]


@dataclass
class Affected:
    suites: list[str]
    """Empty when the change can affect none."""
    reasons: list[str]


@dataclass
class Changed:
    entries: list[str]
    """Each should be a path."""
    diff: list[PatchedFile] | None
    source: Path


def read_changed(changed_file: Path) -> Changed:
    """What `git diff` prints, with `--name-only` or without. `-` is standard input."""
    text = _read(changed_file)
    try:
        diff = read_diff(text)
    except ValueError as error:
        return Changed([f"a damaged diff ({error})"], None, changed_file)
    paths = _entries(text) if diff is None else (path for file in diff for path in paths_of(file))
    return Changed(list(dict.fromkeys(paths)), diff, changed_file)


def affected(changed: Changed, suites: Sequence[str]) -> Affected:
    """By the path map."""
    if not (entries := changed.entries):
        # More often a failed `git diff` than an empty commit.
        return Affected(list(suites), [f"{changed.source} lists no path, so every suite runs"])

    table = read_toml(PATH_MAP)
    rules = [Rule(**rule) for rule in table["rule"]]
    # The map cannot say what a user's own suite depends on.
    unknown = [suite for suite in suites if suite not in table["suites"]]
    unmapped = Rule(what="not in the path map", paths=["*"], suites=list(suites))
    unread = Rule(what="not readable as one path", paths=[], suites=list(suites))
    rules.append(unmapped)
    patterns = ("|".join(map(translate, rule.paths)) for rule in rules)
    first_rule = re.compile("|".join(f"(?P<rule{i}>{each})" for i, each in enumerate(patterns)))
    rules.append(unread)

    matched: dict[int, list[str]] = {}
    for entry in entries:
        path = _as_path(entry)
        found = first_rule.match(path) if path else None
        index = int(str(found.lastgroup).removeprefix("rule")) if found else len(rules) - 1
        # A backslash before an `n` may part two folders, or two paths.
        if not rules[index].suites and "/" not in entry and _ESCAPE.search(entry):
            index = len(rules) - 1
        matched.setdefault(index, []).append(clip(entry, 200))

    chosen: set[str] = set()
    reasons = []
    for index, its_paths in sorted(matched.items()):
        rule = rules[index]
        hit = [s for s in suites if s in rule.suites or (rule.suites and s in unknown)]
        chosen.update(hit)
        effect = "every suite" if rule in (unmapped, unread) else ", ".join(hit) or "no suite"
        reasons.append(f"{one_line(some(its_paths))} ({rule.what}) can affect {effect}")
    return Affected([suite for suite in suites if suite in chosen], reasons)


def _read(changed_file: Path) -> str:
    piped = str(changed_file) == "-"
    what = f"the list of changed paths in {'standard input' if piped else changed_file}"
    if piped and (sys.stdin is None or sys.stdin.closed):
        raise UsageError(f"cannot read the changed paths: standard input is closed. {_ADVICE}")
    try:
        with nullcontext(sys.stdin.buffer) if piped else open_input(changed_file) as stream:
            raw = read_within(stream, what, MOST_MEGABYTES, MOST_SECONDS)
    except OSError as error:
        raise UsageError(f"cannot read {what}: {error.strerror}. {_ADVICE}") from None
    text: str = webencodings.decode(raw, "utf-8")[0]
    refuse_wide(text, what)
    return text


def _entries(text: str) -> Iterator[str]:
    for field in re.findall(r"[^\t\r\n\0]+", _STATUS.sub("", text)):
        if _SPACED_DOCUMENT.fullmatch(field.strip(" ")):
            yield field.strip(" ")
        else:
            yield from re.findall(r"[^ ,;]+", field)


def _as_path(entry: str) -> str | None:
    """None unless it is plainly one path from the repository's root."""
    if len(entry) > _LONGEST_PATH:
        return None
    if entry[0] == entry[-1] == '"':
        # git quotes a name that is not ASCII, and writes its bytes in octal.
        entry = re.sub(r"\\[23][0-7]{2}", "_", entry[1:-1])
    elif "/" not in entry:
        entry = entry.replace("\\", "/")
    path = entry.removeprefix("./").replace(" ", "_")
    return path if _PLAIN.fullmatch(path) and not _RUN_TOGETHER.search(path) else None
