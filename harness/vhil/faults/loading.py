"""Reads a suite's `faults.py`, in `vhil prove` and again at the start of each faulty process."""

import inspect
import re
import traceback
from dataclasses import replace
from pathlib import Path

from vhil.core.device_plugin import CAPABILITIES
from vhil.core.errors import UsageError
from vhil.core.locations import SUITES
from vhil.core.spelling import suggest
from vhil.faults.declaration import Fault
from vhil.process.failures import summarise
from vhil.process.loading import import_privately
from vhil.process.startup import hook_for

FILE = "faults.py"
_DTYPES = ("float32", "bfloat16", "float16")


def built_in_faults() -> list[Fault]:
    return [fault for file in sorted(SUITES.glob(f"*/{FILE}")) for fault in load_faults(file)]


def load_faults(file: Path) -> list[Fault]:
    try:
        faults = _declared(file)
    except UsageError as error:
        raise UsageError(f"cannot load {file}: {error}") from None
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        where = "".join([f":{f.lineno}" for f in frames if f.filename == str(file)][-1:])
        raise UsageError(f"cannot load {file}{where}: {summarise(error)}") from None
    for fault in faults:
        if problem := _problem(fault):
            raise UsageError(f"{file}: the fault {fault.name} {problem}")
    return faults


def hook_of(fault: Fault, size: float | None = None) -> str:
    sized = [] if fault.size is None else [repr(size or fault.size)]
    return hook_for(inject, str(fault.file), fault.name, *sized)


def inject(file: str, name: str, *size: str) -> None:
    next(fault for fault in _declared(Path(file)) if fault.name == name).install(*map(float, size))


def _declared(file: Path) -> list[Fault]:
    found = vars(import_privately(file)).values()
    return [replace(each, file=file) for each in found if isinstance(each, Fault)]


def _problem(fault: Fault) -> str | None:
    if not all(isinstance(text, str) for text in (fault.mechanism, fault.test, fault.cause)):
        return "needs text for its mechanism, its test and its cause."
    if not fault.file.parent.joinpath(name := fault.test.partition("::")[0]).exists():
        return f"names {name}, which is not there. Give the test's path from the suite's folder."
    try:
        re.compile(fault.cause)
    except re.error as error:
        return f"has a cause that is no regular expression: {error}."
    if any(isinstance(names, str) for names in (fault.needs, fault.lacks, fault.dtypes)):
        return 'takes tuples for needs, lacks and dtypes, as in needs=("graphs",).'
    for name in {*fault.needs, *fault.lacks}.difference(CAPABILITIES):
        return f"names the unknown capability {name!r}. {suggest(str(name), CAPABILITIES)}"
    for name in set(fault.dtypes).difference(_DTYPES):
        return f"names the unknown dtype {name!r}. {suggest(str(name), _DTYPES)}"
    return _problem_with_its_call(fault)


def _problem_with_its_call(fault: Fault) -> str | None:
    if inspect.iscoroutinefunction(fault.install):
        return "is never awaited. Write it with `def`."
    given = ["source"] if fault.edits else [] if fault.size is None else ["size"]
    try:
        inspect.signature(fault.install).bind(*given)
    except TypeError:
        return (
            f"is called as {fault.install.__name__}({', '.join(given)}). "
            "It takes one parameter if @fault has `size` or `edits`, and otherwise none."
        )
    return None
