"""Makes text from logs and test names safe to show."""

import re

_COLOUR = re.compile(r"\x1b\[[0-9;:]*[mK]")
# Controls, line separators, direction overrides, and what XML or UTF-8 cannot hold.
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """Drops colour codes and spells out every other control but newline and tab."""
    if text.isprintable():
        return text
    plain = _COLOUR.sub("", text).replace("\r\n", "\n")
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], plain)


def one_line(text: str) -> str:
    return printable(text).strip().replace("\n", "\\n").replace("\t", "\\t")


def clip(text: str, most: int) -> str:
    """Keeps both ends, since a failure names its subject first and its cause last."""
    if len(text) <= most:
        return text
    half = most // 2
    return f"{text[:half]} [... {len(text) - 2 * half:,} characters cut ...] {text[-half:]}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(names: list[str], most: int = 3) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def matches_stars(pattern: str, text: str) -> bool:
    """`*` stands for anything, and every other character for itself."""
    # No regular expression: Python caches only so many, and stars could make one backtrack.
    first, *others = pattern.split("*")
    if not (others and text.startswith(first)):
        return text == pattern
    done = len(first)
    for part in others[:-1]:
        if (found := text.find(part, done)) < 0:
            return False
        done = found + len(part)
    return text[done:].endswith(others[-1])


def quantity(value: float | None, unit: str = "") -> str:
    if value is None:
        return "not finite"
    number = f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.3g}"
    return f"{number} {unit}".strip()
