"""What every Python process under a child does first."""

import faulthandler
import os
import pkgutil
import signal
import traceback
from collections.abc import Callable
from urllib.parse import quote, unquote_to_bytes

from vhil.process.created import note_creations

# Each hook is `module:function`, and then any arguments, quoted as in a URL, each after an @.
HOOKS_VARIABLE = "VHIL_STARTUP_HOOKS"
STACKS_VARIABLE = "VHIL_STACKS_FILE"
# A real-time signal, since vLLM, Ray and torch use the SIGUSR pair themselves.
DUMP_STACK_SIGNAL = signal.SIGRTMIN + 7


def prepare_process() -> None:
    enable_stack_dumps()
    note_creations()
    for hook in os.environ.get(HOOKS_VARIABLE, "").split():
        try:
            function, *arguments = hook.split("@")
            pkgutil.resolve_name(function)(*(os.fsdecode(unquote_to_bytes(a)) for a in arguments))
        except Exception:
            # Python would only warn, and go on without the adaptation.
            traceback.print_exc()
            os._exit(1)


def hook_for(function: Callable[..., None], *arguments: str) -> str:
    quoted = (quote(os.fsencode(argument)) for argument in arguments)
    return "@".join([f"{function.__module__}:{function.__name__}", *quoted])


def hand_down(function: Callable[..., None], *arguments: str) -> None:
    """Makes it a start-up hook of every Python process that this one starts."""
    hook, hooks = hook_for(function, *arguments), os.environ.get(HOOKS_VARIABLE, "")
    if hook not in hooks.split():
        os.environ[HOOKS_VARIABLE] = f"{hooks} {hook}"


def enable_stack_dumps() -> None:
    faulthandler.enable(2)
    if path := os.environ.get(STACKS_VARIABLE):
        try:
            stacks = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        except OSError:
            return
        faulthandler.register(DUMP_STACK_SIGNAL, stacks)
