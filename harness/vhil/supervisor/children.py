"""Runs one test's children at a time, and keeps what the next test can share."""

import contextlib
import hashlib
import re
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from vhil.checks.record import Record
from vhil.child.context import confirm_devices
from vhil.child.preload import TORCH, TRANSFORMERS
from vhil.core.deferred import call
from vhil.core.device_plugin import DeviceEvent
from vhil.core.engine_spec import EngineSpec, Startup
from vhil.core.messages import Call
from vhil.devices.leases import Lease
from vhil.process.child import Child, gather
from vhil.profiles.choose import Target
from vhil.supervisor.fork_server import ForkServer
from vhil.supervisor.leased_devices import LeasedDevices

R = TypeVar("R")

_IDLE_CHECK_SECONDS = 0.05
_LATE_LEAKS = "leaks"


@dataclass
class SharedChild:
    """A child that later tests may reuse, until one changes it."""

    key: object
    child: Child
    reusable: bool = True
    startup: Sequence[Startup] = ()
    """For an engine, one a rank."""
    last_user: str = ""
    """Empty while it is with the test that started it."""


@dataclass
class Trial:
    """One attempt at one test."""

    name: str
    device_count: int
    log_dir: Path
    blocking: bool = False
    """Launches are synchronous, so that an error names its own operator."""
    preload: tuple[str, ...] = TORCH
    """What this test's children will import."""
    record: Record = field(default_factory=Record)
    logs: dict[Path, int] = field(default_factory=dict)
    """Each log, and the offset at which this test's part begins."""
    finished_logs: set[Path] = field(default_factory=set)
    """Of children that had ended before the latest began, and so cannot explain its failure."""
    devices: list[str] = field(default_factory=list)
    events: list[DeviceEvent] = field(default_factory=list)
    leaks: list[str] = field(default_factory=list)
    measure_at_the_end: list[Callable[[], None]] = field(default_factory=list)
    specs: list[EngineSpec] = field(default_factory=list)
    """Of its engines and servers. These three are for finding the module behind a mismatch."""
    last_engine: Any = None
    last_logits: tuple[object, list[int]] = (None, [])
    """The reference that was last asked for logits, and the longest sequence that it was given."""


class Supervisor:
    def __init__(
        self,
        target: Target,
        log_root: Path,
        *,
        hooks: Sequence[str] = (),
        cold: bool = False,
        notify: Callable[[str], None] = lambda message: print(message, file=sys.stderr),
    ) -> None:
        self.target = target
        self.limits = target.profile.limits
        self.cold = cold
        self.trial = Trial("", 1, log_root)
        self.fork_server = ForkServer(target, log_root, hooks, cold)
        self._log_root = log_root
        self._devices = LeasedDevices(target, log_root / "set-aside", notify)
        self._children: list[Child] = []
        self._shared: list[SharedChild] = []
        self._idle: SharedChild | None = None
        self._host_child: Child | None = None
        self._testing = False
        self._lock = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._yield_while_idle, daemon=True).start()

    def is_set_aside(self, uid: str) -> bool:
        return self._devices.is_set_aside(uid)

    def begin(self, name: str, device_count: int = 1, blocking: bool = False) -> Trial:
        with self._lock:
            self._testing = True
        folder = log_folder(self._log_root, name)
        if lines := self.fork_server.lines:
            lines.begin_test()
        self.trial = Trial(name, device_count, folder, blocking, record=Record(folder))
        return self.trial

    def end(self, failed: bool = False, last: bool = False) -> None:
        """Ends the test's children, and completes `trial` with what the devices have to say.

        Unless this test is the `last`, one child may stay for the next.
        """
        trial, kept = self.trial, self._shared[-1] if self._shared else None
        for measure in () if failed else trial.measure_at_the_end:
            measure()
        if kept and kept.reusable and kept.child.alive and not (failed or last or trial.blocking):
            self._idle, kept.last_user = kept, trial.name
            self._children.remove(kept.child)
            if lines := self.fork_server.lines:
                lines.collect_from(kept.child)
        ended = bool(self._children)
        self.close_children()
        if ended or (failed and trial.devices):
            trial.events, trial.leaks = self._inspect()
        spoilt = any(event.hardware for event in trial.events)
        with self._lock:
            if spoilt or last or not self._idle or self._devices.wanted_by_others:
                self._vacate()
            self._testing = False

    def close_children(self) -> None:
        while self._children:
            self._children.pop().close()
        self._shared.clear()

    def finish(self) -> None:
        """No test follows, so the idle child goes, and its devices are checked."""
        with self._lock:
            self._vacate()

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            idle = self._idle.child if self._idle else None
            for child in filter(None, [*self._children, idle, self._host_child]):
                child.close()
            self._devices.release()
        self.fork_server.close()

    def start(
        self,
        name: str,
        preload: tuple[str, ...] | None = None,
        stock: bool = False,
        environment: Mapping[str, str] | None = None,
    ) -> Child:
        """A child on this test's devices, ended with the test."""
        self._drop_idle()
        blocking = self.target.plugin.blocking_environment if self.trial.blocking else {}
        variables = {**blocking, **(environment or {})}
        lease, log_dir = self._lease(), self.trial.log_dir
        child = self.fork_server.start(
            name, log_dir, lease, preload or self.trial.preload, stock, variables
        )
        self.trial.finished_logs.update(other.log for other in self._children if other.closed)
        child.peers = self._children
        self._children.append(child)
        self.trial.logs[child.log] = 0
        return child

    def share(self, key: object, start: Callable[[], Child]) -> SharedChild:
        """The child that the last test left under `key`, or else a new one."""
        self._lease()
        if self._idle and self._idle.key == key and self._idle.child.alive:
            shared, self._idle = self._idle, None
            self._children.append(shared.child)
            self._note_log(shared.child)
        else:
            shared = SharedChild(key, start())
        self._shared.append(shared)
        return shared

    def mark_started(self, child: Child) -> None:
        """All that it has run so far counts for each test that comes to use it."""
        if lines := self.fork_server.lines:
            lines.mark_started(child)

    def run(self, work: Call[R], timeout: float) -> R:
        """Makes the call on this test's devices, in a child that such calls share."""
        __tracebackhide__ = True
        key = "operators", self.trial.preload
        shared = next((s for s in self._shared if s.key == key and not s.child.closed), None)
        shared = shared or self.share(key, lambda: self.start_confirmed("operators"))
        return shared.child.run(work, timeout)

    def run_together(self, calls: Sequence[Call[R]], **options: Any) -> list[R]:
        """Makes each call at once in a new child, with `start`'s options."""
        __tracebackhide__ = True
        children = [self.start("workload", **options) for _ in calls]
        gather([(child, call(confirm_devices)) for child in children], self.limits.start_seconds)
        results = gather(list(zip(children, calls, strict=True)), self.limits.call_seconds)
        for child in children:
            child.close()
        return results

    def start_confirmed(self, name: str, **options: Any) -> Child:
        """As `start`, and the child has seen that it has the devices that were leased."""
        child = self.start(name, **options)
        child.run(call(confirm_devices), self.limits.start_seconds)
        return child

    def run_on_host(self, work: Call[R]) -> R:
        """Makes the call in a child that has no device."""
        __tracebackhide__ = True
        if self._host_child is None or self._host_child.closed:
            log_dir = self.trial.log_dir
            self._host_child = self.fork_server.start("host", log_dir, None, TRANSFORMERS)
        return self._host_child.run(work, self.limits.start_seconds)

    def _lease(self) -> Lease:
        trial, lease = self.trial, self._devices.lease
        if lease is None or len(lease.devices) != trial.device_count:
            # Never wait while holding devices: that is how deadlocks are made.
            self._vacate()
            lease = self._devices.take(trial.device_count, trial.name)
        trial.devices = [device.uid for device in lease.devices]
        return lease

    def _note_log(self, child: Child) -> None:
        self.trial.logs.setdefault(child.log, child.log.stat().st_size)

    def _drop_idle(self) -> None:
        """An idle child is the only one on its devices, so they can be checked once it has gone."""
        idle, self._idle = self._idle, None
        if idle is None:
            return
        idle.child.before_closing = lambda: None  # What it ran is no part of the present test.
        idle.child.close()
        events, leaks = self._inspect()
        if leaks:
            # That test has its result already, so the run as a whole answers for this.
            note = log_folder(self._log_root / _LATE_LEAKS, idle.last_user).with_suffix(".txt")
            with contextlib.suppress(OSError):
                note.parent.mkdir(parents=True, exist_ok=True)
                who = f"the {idle.child.name} that {idle.last_user} used last"
                note.write_text(f"{who} leaked: {leaks[0]}", errors="replace")
        if leaks or any(event.hardware for event in events):
            self._devices.release()

    def _inspect(self) -> tuple[list[DeviceEvent], list[str]]:
        """Health, and with no child left, memory. A bad device's memory says nothing."""
        events = self._devices.events()
        unreadable = self._idle or any(event.hardware for event in events)
        return events, [] if unreadable else self._devices.leaks()

    def _vacate(self) -> None:
        self._drop_idle()
        self._devices.release()

    def _yield_while_idle(self) -> None:
        """An xdist worker can sit between tests for as long as another waits for its devices."""
        while not self._closed.wait(_IDLE_CHECK_SECONDS):
            with self._lock:
                if not self._testing and self._devices.wanted_by_others:
                    self._vacate()


def late_leaks(log_root: Path) -> list[str]:
    """Those found when a child that tests had shared was ended, by any process of the run."""
    notes = sorted((log_root / _LATE_LEAKS).glob("*.txt"))
    return [note.read_text(errors="replace") for note in notes]


def log_folders(log_root: Path, tests: Iterable[str]) -> list[Path]:
    """All that a run of these tests may write in."""
    shared = [log_root / name for name in ("parents", "set-aside", _LATE_LEAKS)]
    return [*shared, *(log_folder(log_root, test) for test in tests)]


def log_folder(log_root: Path, test: str) -> Path:
    readable = re.sub(r"[^A-Za-z0-9_=-]+", "-", test.rpartition("::")[2]).strip("-")[:80]
    digest = hashlib.sha256(test.encode(errors="replace")).hexdigest()[:8]
    return log_root / f"{readable}-{digest}"
