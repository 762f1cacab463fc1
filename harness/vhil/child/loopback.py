"""torch's rendezvous store listens on every interface, whatever host it is given."""

import contextlib
import socket
from typing import Any

from vhil.process.hooks import after_import
from vhil.process.startup import hand_down

LOOPBACK = "127.0.0.1"


def confine_stores() -> None:
    """In this process, and in every Python process that it starts."""
    hand_down(confine_stores)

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
