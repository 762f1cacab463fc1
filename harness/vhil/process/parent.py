"""The warm parent: imports the stack once, touches no device, and forks a keeper a child."""

import faulthandler
import gc
import os
import signal
import socket
import sys
import traceback
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.connection import Connection

from vhil.core.attach import import_if_present
from vhil.core.garbage import no_collection
from vhil.core.messages import Extend, Launch
from vhil.process.keeper import keep
from vhil.process.linux import die_with_parent
from vhil.process.startup import DUMP_STACK_SIGNAL


def main(descriptor: int, modules: list[str]) -> None:
    die_with_parent()
    faulthandler.register(DUMP_STACK_SIGNAL, 2)
    requests = socket.socket(fileno=descriptor)
    _serve(requests, _preload(modules))


def _serve(requests: socket.socket, warm: bool) -> None:
    while True:
        _, descriptors, _, _ = socket.recv_fds(requests, 1, 2)
        if not descriptors:
            return
        channel, lifeline = descriptors[0], Connection(descriptors[1])
        try:
            launch: Launch | Extend = lifeline.recv()
        except (EOFError, ConnectionError):
            return
        sys.stdout.flush()
        # Forking twice leaves the keeper to init, so that the parent has none to reap.
        if (go_between := os.fork()) == 0:
            try:
                if os.fork() == 0:
                    requests.close()
                    if isinstance(launch, Extend):
                        lifeline.close()
                        warm = warm and _preload(launch.modules)
                        warm = warm and sys.modules.keys().isdisjoint(launch.without)
                        _serve(socket.socket(fileno=channel), warm)
                    else:
                        keep(launch if warm else replace(launch, fresh=True), channel, lifeline)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        os.waitpid(go_between, 0)
        os.close(channel)
        lifeline.close()


def _preload(modules: Sequence[str]) -> bool:
    """A failed import leaves half a stack behind. Fresh children then meet the error themselves."""
    with no_collection():
        try:
            for module in modules:
                import_if_present(module)
        except Exception:
            traceback.print_exc()
            return False
        finally:
            # Frozen objects are never scanned, so children go on sharing their pages.
            gc.freeze()
    return True


if __name__ == "__main__":
    del sys.path[0]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    arguments, sys.argv[1:] = sys.argv[1:], []
    main(int(arguments[0]), arguments[1:])
