"""Reads the TOML files that users write."""

import re
import sys
from pathlib import Path
from typing import Any

import webencodings

from vhil.core.errors import UsageError
from vhil.core.reading import open_input, read_within, refuse_wide

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MOST_MEGABYTES = 4
MOST_SECONDS = 5
MOST_LEVELS = 32
MOST_ITEMS = 10_000

# Every closing quote is optional, so that no text is scanned twice.
_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]+|\\.?|"(?!""))*"{0,5}|"(?:[^"\\\n]+|\\.?)*"?'
    r"|'''(?:[^']+|'(?!''))*'{0,5}|'[^'\n]*'?|#[^\n]*",
    re.DOTALL,
)
_LONG_KEY = re.compile(rf"(?:\.[ \t]*[\w-]+[ \t]*){{{MOST_LEVELS}}}")
_TOO_DEEP = f"is nested deeper than the limit of {MOST_LEVELS} levels"
_TOO_LARGE = "has a whole number beyond the limit of 64 bits"


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with open_input(path) as stream:
            raw = read_within(stream, str(path), MOST_MEGABYTES, MOST_SECONDS)
        text = webencodings.decode(raw, "utf-8", errors="strict")[0]
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 (byte {error.start}). Save it as UTF-8.") from None
    refuse_wide(text, str(path))
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    # The parser's cost is the square of a dotted key's length, so this cannot wait for it.
    if _LONG_KEY.search(_STRING_OR_COMMENT.sub("_", text)):
        raise UsageError(f"{path} {_TOO_DEEP}.")
    try:
        table: dict[str, Any] = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {str(error)[-300:]}") from None
    except RecursionError:
        raise UsageError(f"{path} {_TOO_DEEP}.") from None
    except ValueError:  # Python's own limit on a number's digits.
        raise UsageError(f"{path} {_TOO_LARGE}.") from None
    _check_limits(table, path)
    return table


def _check_limits(value: object, path: Path, level: int = 0) -> None:
    if level > MOST_LEVELS:
        raise UsageError(f"{path} {_TOO_DEEP}.")
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise UsageError(f"{path} {_TOO_LARGE}.")
    if isinstance(value, dict | list):
        if len(value) > MOST_ITEMS:
            raise UsageError(f"{path} has a list or table past the limit of {MOST_ITEMS:,} items.")
        for item in value.values() if isinstance(value, dict) else value:
            _check_limits(item, path, level + 1)
