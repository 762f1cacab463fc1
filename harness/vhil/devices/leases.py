"""Leases: all of the devices asked for or none, first come first served, across a whole host.

Only file locks say who is alive, since a pid means nothing in another container. For each device
`<uid>.lock` is held by the lessee, and `<uid>.users` is share-locked by it and by its children. A
waiter holds a ticket, and leaves alone the devices that an older live ticket could use.

An earlier vhil takes `.lock` through filelock, where some releases remove the file and others will
lock one that has been removed. No vhil removes `.users`, and each keeps off while that is locked.
"""

import contextlib
import fcntl
import getpass
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from vhil.core.device_plugin import Device
from vhil.core.errors import MachineFault

_QUICKEST_POLL_SECONDS = 0.002
_SLOWEST_POLL_SECONDS = 0.05
_SURVEY_SECONDS = 2.0
_NOTICE_SECONDS = 30.0


@dataclass
class Lease:
    devices: tuple[Device, ...]
    user_files: tuple[Path, ...]
    """A child share-locks these, which keeps the devices taken if the lessee is killed."""
    _locks: list[contextlib.ExitStack]

    def release(self) -> None:
        while self._locks:
            self._locks.pop().close()


class LeaseQueue:
    def __init__(self, folder: Path, survey: Callable[[], Sequence[Device]]) -> None:
        """`survey` lists the devices that may be leased, as they are now."""
        self._folder = folder
        self._survey = survey

    def acquire(
        self, count: int, purpose: str, timeout: float, notify: Callable[[str], None]
    ) -> Lease:
        try:
            if not self._folder.is_dir():
                self._folder.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(PermissionError):  # Another user made it first.
                    self._folder.chmod(0o777)
            return self._wait(count, purpose, timeout, notify)
        except OSError as error:
            raise MachineFault(
                f"cannot use the lease folder {self._folder}: {error}. "
                "Set VHIL_LEASE_DIR to a local folder that every job on this host can write to."
            ) from error

    def is_wanted(self, lease: Lease) -> bool:
        """Whether anyone waits for a device that the lease holds."""
        held = {_key(device) for device in lease.devices}
        return any(held & wanted for wanted in self._live_tickets())

    def _wait(
        self, count: int, purpose: str, timeout: float, notify: Callable[[str], None]
    ) -> Lease:
        devices = self._enough_devices(count)
        began = surveyed = time.monotonic()
        next_notice = began + _SURVEY_SECONDS
        with self._ticket(devices) as ticket:
            while True:
                ahead = list(self._live_tickets(before=ticket))
                promised = set().union(*ahead)
                open_to_us = [device for device in devices if _key(device) not in promised]
                if lease := self._take(open_to_us, count, purpose):
                    return lease
                now = time.monotonic()
                if now - began > timeout:
                    raise MachineFault(
                        f"gave up waiting for {count} device(s) after {timeout:g} s: "
                        f"{self._holders(devices)}. Retry later, or raise limits.lease_seconds."
                    )
                if now > next_notice:
                    notify(f"waiting for {count} device(s): {self._holders(devices)}")
                    next_notice = now + _NOTICE_SECONDS
                if now - surveyed > _SURVEY_SECONDS:
                    devices, surveyed = self._enough_devices(count), time.monotonic()
                # Those near the front look most often, until the wait has proved a long one.
                pause = max(_QUICKEST_POLL_SECONDS * (1 + len(ahead)) ** 2, (now - began) / 100)
                time.sleep(min(pause, _SLOWEST_POLL_SECONDS))

    def _enough_devices(self, count: int) -> Sequence[Device]:
        devices = [device for device in self._survey() if count == 1 or not device.alone]
        if len(devices) < count:
            raise MachineFault(
                f"{count} device(s) are needed, and {len(devices)} are healthy. Run `vhil doctor`."
            )
        return devices

    def _take(self, devices: Sequence[Device], count: int, purpose: str) -> Lease | None:
        locks: dict[str, contextlib.ExitStack] = {}
        taken: list[Device] = []
        try:
            for device in devices:
                if len(locks) < count and not device.in_use and (lock := self._claim(device)):
                    locks[device.uid] = lock
            if len(locks) < count:
                return None
            # Looked at again under the locks: a stranger may have come since the last survey.
            free = [now for now in self._survey() if now.uid in locks and not now.in_use]
            if len(free) < count:
                time.sleep(_SURVEY_SECONDS / 4)
                return None
            for device in free:
                # In place: in a sticky folder, one user cannot replace another's file.
                _overwrite(self._path(device, "holder"), f"{_whoami()} for {purpose}")
            taken = sorted(free, key=lambda device: device.index)
            user_files = tuple(self._path(device, "users") for device in taken)
            return Lease(tuple(taken), user_files, list(locks.values()))
        finally:
            if not taken:
                for lock in locks.values():
                    lock.close()

    def _claim(self, device: Device) -> contextlib.ExitStack | None:
        with contextlib.suppress(BlockingIOError), contextlib.ExitStack() as locks:
            locks.enter_context(_locked(self._path(device, "lock")))
            # Alone at first, which shows that nobody is left; then open to our own children.
            fcntl.flock(locks.enter_context(_locked(self._path(device, "users"))), fcntl.LOCK_SH)
            return locks.pop_all()
        return None

    @contextlib.contextmanager
    def _ticket(self, devices: Sequence[Device]) -> Iterator[Path]:
        # The monotonic clock is the host's, and unlike the wall clock never steps back.
        ticket = self._folder / f"{time.monotonic_ns():020d}-{secrets.token_hex(4)}.ticket"
        with _locked(ticket.with_suffix(".waiting")):
            try:
                self._write(ticket, "\n".join(_key(device) for device in devices))
                yield ticket
            finally:
                _discard_ticket(ticket)

    def _live_tickets(self, before: Path | None = None) -> Iterator[set[str]]:
        for ticket in sorted(self._folder.glob("*.ticket")):
            if before is not None and ticket >= before:
                return
            with contextlib.suppress(FileNotFoundError):
                if _is_locked(ticket.with_suffix(".waiting")):
                    yield set(ticket.read_text().split())
                else:
                    _discard_ticket(ticket)

    def _holders(self, devices: Sequence[Device]) -> str:
        notes = []
        for device in devices:
            if any(_is_locked(self._path(device, kind)) for kind in ("lock", "users")):
                holder = self._path(device, "holder")
                who = holder.read_text(errors="replace") if holder.exists() else "another run"
                notes.append(f"{device.uid} is held by {who}")
            elif device.in_use:
                notes.append(f"{device.uid} is in use by a process outside vhil")
        return "; ".join(notes) or "an earlier request comes first"

    def _path(self, device: Device, kind: str) -> Path:
        return self._folder / f"{_key(device)}.{kind}"

    def _write(self, path: Path, text: str) -> None:
        draft = self._folder / f"{secrets.token_hex(8)}.draft"
        try:
            _overwrite(draft, text)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _key(device: Device) -> str:
    return quote(device.uid, safe="")


def _open_shared(path: Path) -> int:
    try:
        # In a sticky folder, Linux may refuse O_CREAT for a file that another user owns.
        return os.open(path, os.O_WRONLY | os.O_NOFOLLOW)
    except FileNotFoundError:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    with contextlib.suppress(PermissionError):  # Another user's, who has done this already.
        os.fchmod(descriptor, 0o666)
    return descriptor


def _overwrite(path: Path, text: str) -> None:
    with os.fdopen(_open_shared(path), "w", errors="replace") as file:
        file.truncate()
        file.write(text)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[int]:
    """Raises BlockingIOError if another has it."""
    while True:
        descriptor = _open_shared(path)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Its last holder may have removed the file since it was opened.
            if os.fstat(descriptor).st_nlink:
                yield descriptor
                return
        finally:
            # Closing alone would leave it locked by any fork of this process.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


def _discard_ticket(ticket: Path) -> None:
    for path in (ticket, ticket.with_suffix(".waiting")):
        with contextlib.suppress(FileNotFoundError, PermissionError):
            path.unlink()


def _whoami() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = f"uid {os.getuid()}"
    return f"{user}@{socket.gethostname()} (pid {os.getpid()})"
