"""Recognises, in one line, a sign that something went wrong."""

import re
from dataclasses import dataclass, field
from enum import IntEnum

from vhil.triage.catalog import Catalog, Kind, Role, Signature
from vhil.triage.forms import form
from vhil.triage.lines import Level, Line

_VARYING = re.compile(r"0x[0-9a-f]+|\d+")


class Tier(IntEnum):
    """How much a line says about the cause."""

    WRAPPER = 0
    COMPLAINT = 1
    SYMPTOM = 2
    CAUSE = 3


@dataclass(eq=False, slots=True)
class Event:
    line: Line
    message: str
    tier: Tier
    signature: Signature | None = None
    exception: str | None = None
    """The class, less its module."""
    fatal: bool = False
    uncaught: bool = False
    """It ended the main program, or a test."""
    handled: bool = False
    """The program caught it, or only warned of it."""
    warned: bool = False
    expected: bool = False
    """A run that ends as planned might print it."""
    waiting: bool = False
    """Its details show that it only timed out, waiting for another rank."""
    life: float = 0
    """How much healthy output came before it."""
    launch: int = 0
    phase: str | None = None
    frames: list[str] = field(default_factory=list)
    before: list[Line] = field(default_factory=list)
    after: list[Line] = field(default_factory=list)
    raised_next: "Event | None" = None
    """The next exception of its chain."""

    @property
    def shape(self) -> str:
        """The message less its numbers, which is the same on every rank."""
        return _VARYING.sub("", self.message[:200])

    @property
    def role(self) -> Role:
        return self.signature.role if self.signature else "cause"

    @property
    def kind(self) -> Kind:
        return self.signature.kind if self.signature else "python-error"

    @property
    def vague(self) -> bool:
        return self.signature is not None and self.signature.vague

    @property
    def excused(self) -> bool:
        return self.handled or self.expected


_NAMED, _AFTER_FRAMES = form("exceptions"), form("exceptions_after_frames")
_EMBEDDED, _EMBEDDED_NAME = form("embedded_exceptions"), form("embedded_names")
_GLUED = form("embedded_exceptions", "bare_assertions")
_PYTEST = re.compile(r"E {3,}")
_NATIVE, _SHELL, _WARNS = form("native_errors"), form("shell_errors"), form("warnings")
_SOURCE = ("raise ", "assert ", "return ", "logger.", "print(")


def recognise(line: Line, catalog: Catalog, in_traceback: bool = False) -> Event | None:
    if event := _exception(line, in_traceback):
        event.handled = line.level in (Level.INFO, Level.WARNING)
        return sign(event, catalog.signatures.match(event.message))
    if line.level is Level.INFO:
        signature = catalog.info.match(line.body)
        return sign(Event(line, line.body, Tier.COMPLAINT), signature) if signature else None
    if in_traceback and (line.indent > 2 or line.body.startswith(_SOURCE)):
        return None

    body, warning = line.body, line.level is Level.WARNING
    native = not warning and _NATIVE.match(body)
    complains = line.level is Level.ERROR or _EMBEDDED.search(body) or _SHELL.match(body)
    if not (native or (complains and not (warning or in_traceback)) or catalog.alone.match(body)):
        return None
    signature = catalog.signatures.match(body)
    event = sign(Event(line, body, Tier.CAUSE if native else Tier.COMPLAINT), signature)
    if signature and not (signature.alone or native) and event.tier is Tier.CAUSE:
        event.tier = Tier.COMPLAINT
    event.warned = not event.fatal and (warning or bool(_WARNS.search(body, 0, 200)))
    aside = event.role == "detail" and line.level is not Level.ERROR
    event.handled = aside or (event.warned and event.role != "wait")
    return event


def _exception(line: Line, in_traceback: bool) -> Event | None:
    reported = _PYTEST.match(line.body)
    body = line.body[reported.end() :] if reported else line.body
    if reported and body.startswith("assert "):
        return Event(line, body, Tier.CAUSE, exception="AssertionError", uncaught=True)
    found = _NAMED.match(body) if in_traceback or line.indent < 4 or line.level else None
    if not found and in_traceback and line.indent < 2:
        found = _AFTER_FRAMES.match(body)
        # `self.weight` alone is a line of source that lost its indent.
        if found and not found[0].endswith(":") and not found[1][0].isupper():
            found = None
    if found:
        return Event(line, body, Tier.CAUSE, exception=found[1], uncaught=bool(reported))

    source = line.indent > 2 or body.startswith(_SOURCE)
    if in_traceback and ('File "' in body or not source) and (glued := _GLUED.search(body)):
        stop = glued.start() + len(glued[0].rstrip(": ").partition("(")[0])
        if name := _EMBEDDED_NAME.search(body, max(0, stop - 120), stop):
            return Event(line, body[name.start() :], Tier.CAUSE, exception=name[1])
    return None


_TIERS = {"cause": Tier.CAUSE, "symptom": Tier.SYMPTOM, "interruption": Tier.SYMPTOM}


def sign(event: Event, signature: Signature | None) -> Event:
    if signature:
        event.signature = signature
        event.fatal |= signature.fatal
        if signature.role not in ("detail", "wait"):
            event.tier = _TIERS.get(signature.role, Tier.WRAPPER)
    return event
