"""Knows what a secret is. Records pass through here as they are stored, and text as it is shown."""

import functools
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote, unquote

REDACTED = "[redacted]"
# A shorter value, such as `1` or `true`, would match all over an innocent text.
_SHORTEST_SECRET = 6
_LONGEST_NAME = 200
# These are ids and fixed words, which must stay as they are. A test's id is cleaned when collected.
_NOT_FREE_TEXT = {
    *("nodeid", "suite", "outcome", "kind", "blame", "target", "tier", "logs", "files"),
    *("suite_tests", "required_suites", "profile_suites", "needed_suites", "plan_hash"),
    *("started", "finished", "uid", "health", "capabilities", "dtype", "emulation"),
}

# Their keys are a user's, and their values are records again.
_KEYED_BY_NAME = {"measurements", "packages", "skipped_files", "driver", "adaptations"}

_SECRET_NAME = re.compile(
    r"(?:token|secret|passw(?:or)?d|passphrase|credentials?|cookie|authorization|signature"
    r"|(?:api|access|secret|private|account|auth|license|encryption|signing|ssh)[-_]?keys?"
    r"|[-_]key|[-_]pwd|(?:^|[-_])(?:pass|pat|auth|sig|sk|jwt))$"
    r"|(?:^|[-_])(?:secret|passw(?:or)?d)[-_]|[-_]token[-_]\d+$",
    re.IGNORECASE,
)
# Language models have tokens too, and CI services and datasets have keys.
_HARMLESS_NAME = re.compile(
    r"(?:^|[-_])(?:[be]os|pad|unk|sep|cls|mask|stop|first|last|next|per|max|min)[-_]token$"
    r"|(?:^|[-_])(?:step|group|cache|prompt|response|image|video|fn|sort|public)[-_]key$"
    r"|(?-i:^test_)",
    re.IGNORECASE,
)
# Such as `decoded_token` and `HF_TOKEN_READ`. Only a value that is one long word makes it a secret.
_DOUBTFUL_NAME = re.compile(
    r"^(?!.*(?:hf|hub|api|access|auth|bearer|refresh|session|secret))[a-z_]*token$"
    r"|_TOKEN_(?!PATH|FILE|DIR|URL)[A-Z]+$"
)
_LONG_WORD = re.compile(r"[\w+/=.~-]{12,}")
_NO_SECRET = re.compile(r"None|null|[Tt]rue|[Ff]alse|-?\d{1,5}|\(\w*|\[\]?|\[+redacted\]*")
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])(?P<name>[\w-]+)(?:\\?["']\]?)?[ \t]*(?::[ \t]*str[ \t]*=|=(?!=)|:(?!:))[ \t]*"""
)
_FLAG = re.compile(r"""(?<![\w-])(?P<name>--[\w-]+)(?:\\?["'],[ \t]*|[ \t]+)(?!\\?["']?--)""")
_VALUE = re.compile(
    r"""(?P<list>\[(?=\\?["']))(?P<items>[^\]\n]*)"""
    r"""|(?:(?:Bearer|Basic|Token)[ \t]+)?(?:[br]?(?P<quote>\\?["']))?"""
    r"""(?P<value>(?(quote)(?!(?P=quote)).+?(?=(?<!\\)(?P=quote)|$)|[^\s"'&]*[^\s"'&,)\]}]))""",
    re.IGNORECASE | re.MULTILINE,
)
# `vllm serve --api-key` takes several.
_MORE_VALUES = re.compile(r"(?:[ \t]+(?=[\w-]*\d)\w[\w-]{7,})*")
_URL_CREDENTIALS = re.compile(r"""(?<=://)[^\s/]+(?=@)|(?<=[?&]key=)[^\s&"'\\]+""")
_KNOWN_SHAPES = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*PRIVATE KEY-----|\Z)"
    # A line from the middle of such a key.
    r"|(?<!\S)(?=[^\s]{0,63}[G-Z])(?=[^\s]{0,63}\d)[A-Za-z0-9+/]{64}(?:[A-Za-z0-9+/]{6})?(?![^\n])"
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


@functools.cache
def watch_environment() -> None:
    """From now on, notes each secret as it is set. A test may take it away before it has failed."""

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "os.putenv":
            _known.update(_forms(*map(os.fsdecode, arguments)))

    remember()
    sys.addaudithook(on_event)


def known() -> list[str]:
    return list(_known)


def adopt(values: Iterable[str]) -> None:
    """Takes over what another process has `known`."""
    _known.update(dict.fromkeys(values))


def redact_values(text: str) -> str:
    """Hides the secrets that are known by value or by shape, and credentials in URLs."""
    for value in sorted((value for value in known() if value in text), key=len, reverse=True):
        text = text.replace(value, REDACTED)
    if "..." in text:
        text = _hide_halves(text)
    return _URL_CREDENTIALS.sub(REDACTED, _KNOWN_SHAPES.sub(REDACTED, text))


def redact(text: str) -> str:
    """Also hides whatever is given as the value of a secret-looking name."""
    return _hide_values(_hide_values(redact_values(text), _ASSIGNMENT), _FLAG)


def redact_data(value: Any) -> Any:
    """Redacts one of vhil's records, as plain data."""
    if isinstance(value, list | tuple):
        return [redact_data(item) for item in value]
    if not isinstance(value, dict):
        return redact(value) if isinstance(value, str) else value
    redacted = {}
    for name, item in value.items():
        if name in _NOT_FREE_TEXT or item is None:
            redacted[name] = item
        elif name == "evidence":
            redacted[name] = _redact_evidence(item)
        elif name in _KEYED_BY_NAME and isinstance(item, dict):
            redacted[name] = {key: redact_data(each) for key, each in item.items()}
        elif name == "rerun" and isinstance(item, str):
            redacted[name] = redact_values(item)
        else:
            redacted[name] = redact_data(item)
    return redacted


def _redact_evidence(value: Any, name: str = "") -> Any:
    if isinstance(value, dict):
        return {redact_values(key): _redact_evidence(item, key) for key, item in value.items()}
    if isinstance(value, list):
        names = [item if isinstance(item, str) and item[:2] == "--" else name for item in value]
        return [_redact_evidence(*pair) for pair in zip(value, [name, *names], strict=False)]
    if not isinstance(value, str):
        return value
    return REDACTED if len(value) >= _SHORTEST_SECRET and _is_secret(name, value) else redact(value)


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


def _is_secret(name: str, value: str | None = None) -> bool:
    if _HARMLESS_NAME.search(name := name[-_LONGEST_NAME:]):
        return False
    if value is not None and _DOUBTFUL_NAME.search(name):
        return bool(_LONG_WORD.fullmatch(value))
    return bool(_SECRET_NAME.search(name))


@functools.lru_cache(maxsize=4096)
def _may_be_secret(name: str) -> bool:
    return _is_secret(name) or _is_secret(name, "a_value_that_is_long")


@functools.lru_cache(maxsize=4096)
def _forms(name: str, value: str) -> dict[str, None]:
    plain = [value, *value.splitlines()] if _is_secret(name, value) else []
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
    for value in known():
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
        if name.start() < done or not _may_be_secret(name["name"]):
            continue
        if not (found := _VALUE.match(text, name.end())):
            continue
        part = "items" if found["list"] else "value"
        value = found[part].strip("\\\"'")
        if _is_secret(name["name"], value) and not _NO_SECRET.fullmatch(value):
            kept += [text[done : found.start(part)], REDACTED]
            more = names is _FLAG and _MORE_VALUES.match(text, found.end())
            done = (more or found).end()
    return "".join(kept) + text[done:]


remember()
