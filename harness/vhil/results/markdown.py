"""Puts text from logs and test names into Markdown, where it stays text."""

import html
import re
from collections.abc import Sequence

from vhil.core.text import one_line, printable

# No Markdown reader makes markup, a link or a mention out of such a word.
_PLAIN_WORD = re.compile(r"\(?(?!www\.)[^\W_]+(?:[-.,'_/][^\W_]+)*\)?[.,:;]?", re.IGNORECASE)


def words(text: str) -> str:
    return " ".join(map(_word, printable(text).split()))


def _word(word: str) -> str:
    if _PLAIN_WORD.fullmatch(word):
        return word
    bare = word.rstrip(",;") or word
    return code(bare) + word[len(bare) :]


def code(text: str) -> str:
    text = one_line(text)
    if text and not re.search(r"[`<|]|\]\(", text):
        return f"`{text}`"
    # What could end a code span or a table's cell is spelled as entities, with all other markup.
    spelled = re.sub(r"[\\`*_\[\]|~$@:!]", lambda found: f"&#{ord(found[0])};", html.escape(text))
    return f"<code>{spelled}</code>"


def code_block(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{printable(text).rstrip()}\n{fence}"


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the heading, and each cell is Markdown already."""
    ruled = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(row)} |" for row in ruled)
