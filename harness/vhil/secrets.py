"""Knows what a secret is. Records pass through here as they are stored, and text as it is shown."""

import functools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote, unquote

REDACTED = "[redacted]"
# A shorter value, such as `1` or `true`, would match all over an innocent text.
_SHORTEST_SECRET = 6
# These are ids and fixed words, which must stay as they are. A test's id is cleaned when collected.
_NOT_FREE_TEXT = {
    *("nodeid", "suite", "group", "outcome", "kind", "blame", "target", "tier", "logs", "files"),
    *("suite_tests", "required_suites", "profile_suites", "needed_suites", "plan_hash"),
    *("started", "finished", "uid", "health", "capabilities", "dtype", "emulation"),
}

_SECRET_NAME = re.compile(
    r"(?:token|secret|passw(?:or)?d|passphrase|credentials?|cookie|authorization|signature"
    r"|(?:api|access|secret|private|account|auth|license|encryption|signing|ssh)[-_]?keys?"
    r"|[-_]key|[-_]pwd|(?:^|[-_])(?:pass|pat|auth|sig|sk))$"
    r"|(?:^|[-_])(?:secret|passw(?:or)?d)[-_]|[-_]token[-_]\d+$",
    re.IGNORECASE,
)
# Language models have tokens too.
_VOCABULARY_NAME = re.compile(
    r"(?:^|[-_])(?:[be]os|pad|unk|sep|cls|mask|stop|first|last|next|per|max|min)[-_]token$|^test_",
    re.IGNORECASE,
)
_ASSIGNMENT = re.compile(r"""(?<![\w-])(?P<name>[\w-]+)\\?["']?[ \t]*(?:=(?!=)|:(?!:))[ \t]*""")
_FLAG = re.compile(r"(?<![\w-])(?P<name>--[\w-]+)[ \t]+(?!--)")
_VALUE = re.compile(
    r"""(?:(?:Bearer|Basic|Token)[ \t]+)?(?P<quote>\\?["'])?"""
    r"""(?P<value>(?(quote).+?(?=(?<!\\)(?P=quote)|$)|[^\s"'&]+))""",
    re.IGNORECASE | re.MULTILINE,
)
_URL_CREDENTIALS = re.compile(r"(?<=://)[^\s/]+(?=@)|(?<=[?&]key=)[^\s&]+")
_KNOWN_SHAPES = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*PRIVATE KEY-----|\Z)"
    r"|(?<=Bearer )[\w.~+/=-]{8,}"
    r"|(?<![A-Za-z0-9])(?:hf_[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}"
    r"|(?:glpat|sk|xox[a-z]|nvapi)-[\w-]{16,}|pypi-[\w-]{50,}|bk[a-z]{2,3}_[A-Za-z0-9.]{30,}"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{30,}|eyJ[\w-]{8,2000}\.[\w-]{8,8000}\.[\w-]*)",
    re.DOTALL,
)
_URL_PASSWORD = re.compile(r"://(?:[^\s/:]*:)?([^\s/]+)@")

_known: dict[str, None] = {}
"""Every secret value that this process has seen set, in each form that it may be printed in."""


def remember(settings: Mapping[str, Any] | None = None) -> None:
    """Notes the secrets among these settings, at any depth; by default, in the environment."""
    for name, value in (os.environ if settings is None else settings).items():
        if isinstance(value, Mapping):
            remember(value)
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, str):
                _known.update(_forms(str(name), each))


def known() -> list[str]:
    return list(_known)


def adopt(values: Iterable[str]) -> None:
    """Takes over what another process has `known`."""
    _known.update(dict.fromkeys(values))


def redact_values(text: str) -> str:
    """Hides the secrets that are known by value or by shape, and credentials in URLs."""
    for value in sorted((value for value in _known if value in text), key=len, reverse=True):
        text = text.replace(value, REDACTED)
    if "..." in text:
        text = _hide_halves(text)
    return _URL_CREDENTIALS.sub(REDACTED, _KNOWN_SHAPES.sub(REDACTED, text))


def redact(text: str) -> str:
    """Also hides whatever is given as the value of a secret-looking name."""
    return _hide_values(_hide_values(redact_values(text), _ASSIGNMENT), _FLAG)


def redact_data(value: Any, own_fields: bool = True) -> Any:
    """Redacts plain data. Under `evidence`, the names are a test's and not vhil's `own_fields`."""
    if isinstance(value, str):
        return redact(value)
    if isinstance(value, list | tuple):
        return [redact_data(item, own_fields) for item in value]
    if not isinstance(value, dict):
        return value
    redacted = {}
    for name, item in value.items():
        if own_fields and name in _NOT_FREE_TEXT:
            redacted[name] = item
        elif own_fields and name == "rerun":
            redacted[name] = redact_values(item)
        elif own_fields:
            redacted[name] = redact_data(item, name != "evidence")
        else:
            secret = isinstance(item, str) and len(item) >= _SHORTEST_SECRET and _is_secret(name)
            redacted[redact_values(name)] = REDACTED if secret else redact_data(item, False)
    return redacted


def redact_arguments(argv: Sequence[str]) -> list[str]:
    """As `redact`, but a secret argument is hidden whole, whatever characters it holds."""
    redacted = []
    value_is_next = False
    for argument in argv:
        name, equals, _ = argument.partition("=")
        secret = bool(re.fullmatch(r"[\w.+-]+", name)) and _is_secret(name.rpartition(".")[2])
        if value_is_next and not argument.startswith("--"):
            redacted.append(REDACTED)
        else:
            redacted.append(f"{name}={REDACTED}" if secret and equals else redact(argument))
        value_is_next = secret and not equals and name.startswith("-")
    return redacted


def _is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _VOCABULARY_NAME.search(name)


@functools.lru_cache(maxsize=4096)
def _forms(name: str, value: str) -> dict[str, None]:
    plain = [value, *value.splitlines()] if _is_secret(name) else []
    plain += [form for found in _URL_PASSWORD.findall(value) for form in (found, unquote(found))]
    forms = (form for each in plain for form in _spellings(each.strip()))
    return dict.fromkeys(form for form in forms if len(form) >= _SHORTEST_SECRET)


def _spellings(value: str) -> Iterator[str]:
    if len(value) >= _SHORTEST_SECRET:
        yield from (value, repr(value)[1:-1], json.dumps(value)[1:-1])
        yield quote(value, safe="", errors="replace")


def _hide_halves(text: str) -> str:
    """pytest shortens a long value to its two ends, with dots between."""
    parts = text.split("...")
    for value in _known:
        head, tail = value[:_SHORTEST_SECRET], value[-_SHORTEST_SECRET:]
        if head not in text and tail not in text:
            continue
        for index, part in enumerate(parts):
            start = part.find(head, max(0, len(part) - len(value)))
            if index < len(parts) - 1 and start >= 0 and value.startswith(part[start:]):
                part = part[:start] + REDACTED
            end = part.rfind(tail, 0, len(value)) + len(tail)
            if index and end >= len(tail) and value.endswith(part[:end]):
                part = REDACTED + part[end:]
            parts[index] = part
    return "...".join(parts)


def _hide_values(text: str, names: re.Pattern[str]) -> str:
    kept, done = [], 0
    for name in names.finditer(text):
        if name.start() < done or not _is_secret(name["name"]):
            continue
        value = _VALUE.match(text, name.end())
        # A model's token, as in `token: 349`.
        if value and not (name["name"] == "token" and len(value["value"]) < 2 * _SHORTEST_SECRET):
            kept += [text[done : value.start("value")], REDACTED]
            done = value.end()
    return "".join(kept) + text[done:]


remember()
