"""Helps a user past a misspelt name."""

import difflib
from collections.abc import Iterable


def suggest(wrong: str, names: Iterable[str]) -> str:
    choices = sorted(names)
    if nearest := difflib.get_close_matches(wrong.strip().lower(), choices, n=1, cutoff=0.5):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(choices)}."
