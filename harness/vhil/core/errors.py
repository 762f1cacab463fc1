"""Exit codes, and the errors that end a command with a message rather than a traceback."""

from enum import IntEnum


class ExitCode(IntEnum):
    OK = 0
    REGRESSION = 1
    USAGE = 2
    MACHINE = 75
    INTERRUPTED = 130
    TERMINATED = 143


class VhilError(Exception):
    """The message names the cause and the fix."""

    exit_code = ExitCode.USAGE


class UsageError(VhilError):
    """Bad arguments, input or set-up."""


class CannotAttach(UsageError):
    """The stack lacks a hook that vhil needs, which says nothing about the stack's health."""


class MachineFault(VhilError):
    """The machine is at fault, on evidence from the machine. Worth a retry."""

    exit_code = ExitCode.MACHINE


class Mismatch(AssertionError):
    """The numbers are wrong."""

    of_the_model = True
    """False where no module could be at fault, so that vhil does not go on to compare them."""


class ModuleMismatch(Mismatch):
    """They first go wrong in `module`. `rank` is None where several ranks have the error."""

    def __init__(self, message: str, module: str, rank: int | None, phase: str) -> None:
        super().__init__(message)
        self.module, self.rank, self.phase = module, rank, phase


class Stopped(VhilError):
    """A signal, or a run that gave no verdict, ends a command that makes many runs."""

    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = ExitCode(exit_code)
