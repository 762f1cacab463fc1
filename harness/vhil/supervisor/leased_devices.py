"""The devices that one pytest process holds, and their health."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from vhil.core.device_plugin import Device, DeviceEvent, HealthWatch
from vhil.core.errors import MachineFault
from vhil.core.locations import lease_dir
from vhil.devices.leases import Lease, LeaseQueue
from vhil.profiles.choose import Target

# A driver frees a dead process's memory a little after the process has gone.
_SETTLE_SECONDS = 20.0
_MEMORY_SLACK_MB = 512


class LeasedDevices:
    def __init__(self, target: Target, set_aside: Path, notify: Callable[[str], None]) -> None:
        """`set_aside` is a folder, so that all of a run's processes shun the same devices."""
        self.lease: Lease | None = None
        self._target = target
        self._set_aside = set_aside
        self._notify = notify
        self._shared = "exclusive" in target.profile.without
        leases = set_aside.with_name("leases") if self._shared else lease_dir()
        self._queue = LeaseQueue(leases, self._healthy_devices)
        self._watch: HealthWatch | None = None
        self._gave_up: tuple[int, MachineFault] | None = None

    @property
    def wanted_by_others(self) -> bool:
        return self.lease is not None and self._queue.is_wanted(self.lease)

    def is_set_aside(self, uid: str) -> bool:
        return self._note(uid).exists()

    def take(self, count: int, purpose: str) -> Lease:
        if self._gave_up and count >= self._gave_up[0]:
            raise self._gave_up[1]  # Or each later test would wait as long again.
        patience = self._target.profile.limits.lease_seconds
        try:
            self.lease = self._queue.acquire(count, purpose, patience, self._notify)
            self._watch = self._target.plugin.watch(self.lease.devices)
        except MachineFault as fault:
            self.release()
            self._gave_up = count, fault
            raise
        return self.lease

    def events(self) -> list[DeviceEvent]:
        """Reads health again, and sets aside each device that has gone bad."""
        if not self.lease or not self._watch:
            return []
        try:
            events = self._watch.events()
        except MachineFault as fault:
            events = [DeviceEvent(device.uid, str(fault), True) for device in self.lease.devices]
        for event in events:
            if event.hardware:
                self._shun(event.uid, event.description)
        return events

    def leaks(self) -> list[str]:
        """With every child gone, the devices whose memory is not back to its baseline."""
        baseline = {d.uid: d.memory_used_mb for d in self.lease.devices} if self.lease else {}
        if all(used is None for used in baseline.values()):
            return []
        deadline = time.monotonic() + min(_SETTLE_SECONDS, self._target.profile.limits.call_seconds)
        while (kept := self._memory_over(baseline)) and time.monotonic() < deadline:
            time.sleep(0.5)
        leaks = []
        for uid, megabytes in kept.items():
            leaks.append(f"{uid} holds {megabytes} MB more than before, with every child ended")
            self._shun(uid, leaks[-1])
        return leaks

    def release(self) -> None:
        if self._watch:
            self._watch.close()
        if self.lease:
            self.lease.release()
        self.lease = self._watch = None

    def _memory_over(self, baseline: dict[str, int | None]) -> dict[str, int]:
        over = {}
        with contextlib.suppress(MachineFault):  # `events` reports a tool that has stopped.
            for device in self._target.plugin.devices():
                before, now = baseline.get(device.uid), device.memory_used_mb
                if before is not None and now is not None and now - before > _MEMORY_SLACK_MB:
                    over[device.uid] = now - before
        return over

    def _healthy_devices(self) -> list[Device]:
        granted = self._target.granted
        devices = [d for d in self._target.plugin.devices() if granted is None or d.uid in granted]
        if self._shared:
            # Other runs' processes are expected, and their memory is no leak of ours.
            devices = [replace(device, in_use=False, memory_used_mb=None) for device in devices]
        return [device for device in devices if device.usable and not self.is_set_aside(device.uid)]

    def _shun(self, uid: str, reason: str) -> None:
        if not self.is_set_aside(uid):
            self._notify(f"{uid} is set aside for the rest of the run: {reason}")
            with contextlib.suppress(OSError):
                self._set_aside.mkdir(parents=True, exist_ok=True)
                self._note(uid).write_text(reason, errors="replace")

    def _note(self, uid: str) -> Path:
        return self._set_aside / f"{quote(uid, safe='')}.txt"
