"""Reads a unified diff, and lays it over the version of a file that coverage was recorded on."""

import hashlib
import re
from dataclasses import dataclass, field
from itertools import groupby

from unidiff.errors import UnidiffParseError
from unidiff.patch import Line, PatchedFile, PatchSet

_IS_DIFF = re.compile(r"^(diff --git |--- .*\n\+\+\+ )", re.MULTILINE)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_NO_FILE = "/dev/null"
# Fewer lines than this could match in the wrong place.
_SURE_LINES = 2


@dataclass
class Edit:
    """Two versions of a file. Lines count from 1."""

    old: list[str] = field(default_factory=list)
    new: list[str] = field(default_factory=list)
    is_recorded_new: bool = False
    """The record was made after the change, and not before it."""
    origin: dict[int, int] = field(default_factory=dict)
    """For a new line, the old one that it is or that it replaces."""
    added: dict[int, int] = field(default_factory=dict)
    """For each added line, its number in the diff."""
    removed: dict[int, int] = field(default_factory=dict)
    """For each old line that nothing replaces, where the diff's new file would have had it."""


def read_diff(text: str) -> list[PatchedFile] | None:
    """None unless the text is a diff. Raises `ValueError` for one that is damaged."""
    text = re.sub(r"\r\n?", "\n", _COLOUR.sub("", text))
    if not _IS_DIFF.search(text):
        return None
    try:
        return list(PatchSet(text))
    except (UnidiffParseError, UnboundLocalError) as error:
        raise ValueError(str(error)) from None


def paths_of(file: PatchedFile) -> list[str]:
    """Before and after, less git's prefixes."""
    names = [name for name in _names(file) if name != _NO_FILE]
    return list(dict.fromkeys(re.sub(r'^("?)[abciwo]/', r"\1", name) for name in names))


def is_edited_in_place(file: PatchedFile) -> bool:
    is_whole = _NO_FILE in _names(file)
    return bool(file) and not is_whole and len(paths_of(file)) == 1


def lay_over(file: PatchedFile, recorded: str) -> Edit | None:
    """None if the recorded source has neither side of each hunk."""
    lines = recorded.removesuffix("\n").split("\n")
    blobs = re.search(r"^index (\w{7,})\.\.(\w{7,})", str(file.patch_info or ""), re.MULTILINE)
    content = recorded.encode()
    blob = hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()
    exact = [side for side in (0, 1) if blobs and blob.startswith(blobs[side + 1])]
    tries = [(is_new, cut) for cut in (0, 1, 2) for is_new in exact or (0, 1)]
    edits = (_edit(file, lines, bool(is_new), cut, bool(exact)) for is_new, cut in tries)
    return next(filter(None, edits), None)


def _edit(file: PatchedFile, lines: list[str], is_new: bool, cut: int, exact: bool) -> Edit | None:
    """`cut` lines of context are ignored at each end of a hunk, as `patch` does with its fuzz."""
    edit, done, offset = Edit(is_recorded_new=is_new), 0, 0
    bare = [line.rstrip() for line in lines]  # A diff copied from a terminal is padded.
    for hunk in file:
        rows = [row for row in hunk if row.line_type in "+- " and row.line_type]
        for end in (0, -1) * cut:
            if rows and rows[end].is_context:
                rows.pop(end)
        own = (row for row in rows if not (row.is_removed if is_new else row.is_added))
        side = [_text(row).rstrip() for row in own]
        start = hunk.target_start if is_new else hunk.source_start
        stated = start - bool(side) + offset
        places = [n for n in range(done, len(lines) + 1) if bare[n : n + len(side)] == side]
        is_sure = sum(bool(text.strip()) for text in side) >= _SURE_LINES or len(places) == 1
        if not places or not (exact or is_sure):
            return None
        place = min(places, key=lambda each: abs(each - stated))
        _keep(edit, lines[done:place])
        _apply(edit, rows, hunk.target_start)
        done, offset = place + len(side), offset + place - stated
    _keep(edit, lines[done:])
    return edit


def _keep(edit: Edit, lines: list[str]) -> None:
    for text in lines:
        edit.old.append(text)
        edit.new.append(text)
        edit.origin[len(edit.new)] = len(edit.old)


def _apply(edit: Edit, rows: list[Line], number: int) -> None:
    for is_context, group in groupby(rows, lambda row: row.is_context):
        block = list(group)
        if is_context:
            _keep(edit, [_text(row) for row in block])
            number = (block[-1].target_line_no or number) + 1
            continue
        gone, come = ([row for row in block if row.line_type == mark] for mark in "-+")
        old = range(len(edit.old) + 1, len(edit.old) + len(gone) + 1)
        edit.old += map(_text, gone)
        for place, row in enumerate(come):
            edit.new.append(_text(row))
            edit.added[len(edit.new)] = row.target_line_no or number
            if gone:
                edit.origin[len(edit.new)] = old[min(place, len(gone) - 1)]
        if not come:
            edit.removed |= dict.fromkeys(old, max(number, 1))


def _names(file: PatchedFile) -> tuple[str, str]:
    return file.source_file.rstrip(), file.target_file.rstrip()


def _text(row: Line) -> str:
    return str(row.value).removesuffix("\n")
