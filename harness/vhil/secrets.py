"""Removes secrets from text that people paste into bug reports."""

import os
import re
from collections.abc import Sequence

REDACTED = "[redacted]"
# A shorter value, such as `1` or `true`, would match all over an innocent text.
_SHORTEST_INHERITED_SECRET = 6

_SECRET_NAME = re.compile(
    r"(?:token|secret|passw(?:or)?d|passphrase|credentials?|cookie|authorization|signature"
    r"|(?:api|access|secret|private|account|auth|license|encryption|signing|ssh)[-_]?keys?"
    r"|[-_]key|[-_]pwd|(?:^|[-_])(?:pass|pat|auth|sig|sk))$"
    r"|(?:^|[-_])(?:secret|passw(?:or)?d)[-_]|[-_]token[-_]\d+$",
    re.IGNORECASE,
)
# Language models have tokens too.
_VOCABULARY_NAME = re.compile(
    r"(?:^|[-_])(?:[be]os|pad|unk|sep|cls|mask|stop|first|last|next|per|max|min)[-_]token$",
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
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)",
    re.DOTALL,
)


def redact(text: str) -> str:
    """Hides well-known tokens, URL credentials, and the values of secret-looking names."""
    for value in _inherited_secrets():
        text = text.replace(value, REDACTED)
    text = _KNOWN_SHAPES.sub(REDACTED, text)
    text = _URL_CREDENTIALS.sub(REDACTED, text)
    return _hide_values(_hide_values(text, _ASSIGNMENT), _FLAG)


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


def _inherited_secrets() -> list[str]:
    values = (value.strip() for name, value in os.environ.items() if _is_secret(name))
    long_enough = {value for value in values if len(value) >= _SHORTEST_INHERITED_SECRET}
    return sorted(long_enough, key=len, reverse=True)


def _hide_values(text: str, names: re.Pattern[str]) -> str:
    kept, done = [], 0
    for name in names.finditer(text):
        if name.start() < done or not _is_secret(name["name"]):
            continue
        if value := _VALUE.match(text, name.end()):
            kept += [text[done : value.start("value")], REDACTED]
            done = value.end()
    return "".join(kept) + text[done:]
