"""torch's rendezvous store listens on every interface, whatever host it is given."""

import contextlib
import os
import socket
from typing import Any

from vhil.process.hooks import after_import
from vhil.process.startup import HOOKS_VARIABLE

LOOPBACK = "127.0.0.1"


def confine_stores() -> None:
    """In this process, and in every Python process that it starts."""
    hook, hooks = f"{__name__}:{confine_stores.__name__}", os.environ.get(HOOKS_VARIABLE, "")
    if hook not in hooks:
        os.environ[HOOKS_VARIABLE] = f"{hooks} {hook}"

    @after_import("torch.distributed.rendezvous")
    def patch(module: Any) -> None:
        store = module.TCPStore

        def on_loopback(*args: Any, **kwargs: Any) -> Any:
            if kwargs.get("is_master") and kwargs.get("host_name") == LOOPBACK:
                # If the port is taken, torch raises the error that its callers retry on.
                with contextlib.suppress(OSError):
                    listener = socket.create_server((LOOPBACK, kwargs["port"]))
                    kwargs["master_listen_fd"] = listener.detach()
            return store(*args, **kwargs)

        module.TCPStore = on_loopback
