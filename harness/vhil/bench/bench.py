"""Runs one test's children at a time, and keeps what the next test can share."""

import hashlib
import re
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vhil.bench.nursery import Nursery
from vhil.bench.station import Station
from vhil.checks.record import Record
from vhil.devices.leases import Lease
from vhil.devices.protocol import DeviceEvent
from vhil.process.child import Child, gather
from vhil.process.messages import Call
from vhil.profiles.choose import Target
from vhil.stack.preload import TORCH, TRANSFORMERS

_IDLE_CHECK_SECONDS = 0.5
_CONFIRM = "vhil.stack.context:confirm_devices"


@dataclass
class Tenant:
    """A child that later tests may reuse, until one changes it."""

    key: object
    child: Child
    reusable: bool = True
    state: Any = None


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
    devices: list[str] = field(default_factory=list)
    events: list[DeviceEvent] = field(default_factory=list)
    leaks: list[str] = field(default_factory=list)


class Bench:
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
        self.nursery = Nursery(target, log_root, hooks, cold)
        self._log_root = log_root
        self._station = Station(target, log_root / "set-aside", notify)
        self._children: list[Child] = []
        self._tenants: list[Tenant] = []
        self._idle: Tenant | None = None
        self._host_child: Child | None = None
        self._testing = False
        self._lock = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._yield_while_idle, daemon=True).start()

    def begin(self, name: str, device_count: int = 1, blocking: bool = False) -> Trial:
        with self._lock:
            self._testing = True
        self.trial = Trial(name, device_count, self._log_root / _folder_name(name), blocking)
        return self.trial

    def end(self, failed: bool = False) -> None:
        """Ends the test's children, and completes `trial` with what the devices have to say."""
        trial, last = self.trial, self._tenants[-1] if self._tenants else None
        if last and last.reusable and not (failed or trial.blocking or last.child.closed):
            self._drop_idle()
            self._idle = last
            self._children.remove(last.child)
        ended = bool(self._children)
        while self._children:
            self._children.pop().close()
        self._tenants.clear()
        if failed and trial.devices:
            self._drop_idle()
        if ended or (failed and trial.devices):
            trial.events = self._station.events()
            if any(event.hardware for event in trial.events):
                self._drop_idle()
            elif not self._idle:
                trial.leaks = self._station.leaks()
        with self._lock:
            if not self._idle or self._station.wanted_by_others:
                self._vacate()
            self._testing = False

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            for child in filter(None, [*self._children, self._host_child]):
                child.close()
            self._vacate()
        self.nursery.close()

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
        child = self.nursery.start(name, log_dir, lease, preload or self.trial.preload, stock, variables)
        self._children.append(child)
        self.trial.logs[child.log] = 0
        return child

    def share(self, key: object, start: Callable[[], Child]) -> Tenant:
        """The child that the last test left under `key`, or else a new one."""
        self._lease()
        if self._idle and self._idle.key == key:
            tenant, self._idle = self._idle, None
            self._children.append(tenant.child)
            self._note_log(tenant.child)
        else:
            tenant = Tenant(key, start())
        self._tenants.append(tenant)
        return tenant

    def run(self, function: str, *args: Any, **kwargs: Any) -> Any:
        """Calls a function on this test's devices, in a child that such calls share."""
        __tracebackhide__ = True
        key = "operators", self.trial.preload
        tenant = next((t for t in self._tenants if t.key == key and not t.child.closed), None)
        tenant = tenant or self.share(key, lambda: self.start_confirmed("operators"))
        timeout = kwargs.pop("timeout", None) or self.limits.call_seconds
        return tenant.child.call(function, *args, timeout=timeout, **kwargs)

    def run_together(self, calls: Sequence[tuple[Any, ...]], **options: Any) -> list[Any]:
        """Makes each `(function, *args)` call at once in a new child, with `start`'s options."""
        __tracebackhide__ = True
        children = [self.start("workload", **options) for _ in calls]
        gather([(child, Call(_CONFIRM, (), {})) for child in children], self.limits.start_seconds)
        work = [Call(function, tuple(args), {}) for function, *args in calls]
        results = gather(list(zip(children, work, strict=True)), self.limits.call_seconds)
        for child in children:
            child.close()
        return results

    def start_confirmed(self, name: str, **options: Any) -> Child:
        """As `start`, and the child has seen that it has the devices that were leased."""
        child = self.start(name, **options)
        child.call(_CONFIRM, timeout=self.limits.start_seconds)
        return child

    def run_on_host(self, function: str, *args: Any) -> Any:
        """Calls a function in a child that has no device."""
        __tracebackhide__ = True
        if self._host_child is None or self._host_child.closed:
            self._host_child = self.nursery.start("host", self.trial.log_dir, None, TRANSFORMERS)
        return self._host_child.call(function, *args, timeout=self.limits.start_seconds)

    def _lease(self) -> Lease:
        trial, lease = self.trial, self._station.lease
        if lease is None or len(lease.devices) != trial.device_count:
            # Never wait while holding devices: that is how deadlocks are made.
            self._vacate()
            lease = self._station.take(trial.device_count, trial.name)
        trial.devices = [device.uid for device in lease.devices]
        return lease

    def _note_log(self, child: Child) -> None:
        self.trial.logs.setdefault(child.log, child.log.stat().st_size)

    def _drop_idle(self) -> None:
        if self._idle:
            self._idle.child.close()
            self._idle = None

    def _vacate(self) -> None:
        self._drop_idle()
        self._station.release()

    def _yield_while_idle(self) -> None:
        """An xdist worker can sit between tests for as long as another waits for its devices."""
        while not self._closed.wait(_IDLE_CHECK_SECONDS):
            with self._lock:
                if not self._testing and self._station.wanted_by_others:
                    self._vacate()


def _folder_name(test: str) -> str:
    readable = re.sub(r"[^A-Za-z0-9_=-]+", "-", test.rpartition("::")[2]).strip("-")[:80]
    return f"{readable}-{hashlib.sha256(test.encode(errors='replace')).hexdigest()[:8]}"
