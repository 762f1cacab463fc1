"""Whether a GPU is fit now, and what happened to it during a test."""

import contextlib
from collections.abc import Sequence
from typing import Any

from vhil.core.device_plugin import Device, DeviceEvent, DevicePlugin, Health, HealthWatch
from vhil.core.errors import MachineFault
from vhil.devices.cuda.messages import Report, parse_kernel_log, read_kernel_log, short_address
from vhil.devices.cuda.nvml import Gpu, Nvml, text

_RECOVERY_ACTIONS = {1: "a GPU reset", 2: "a reboot", 3: "peer traffic to stop", 4: "a GPU reset"}
# A faulting kernel can raise Xids without end.
_MOST_EVENTS = 1000
_NO_INSTANCE = 0xFFFFFFFF


def judge(gpu: Gpu) -> tuple[Health, tuple[str, ...]]:
    action = _RECOVERY_ACTIONS.get(gpu.recovery_action, f"recovery action {gpu.recovery_action}")
    disabling = {
        str(gpu.error): gpu.error,
        "row remapping failed, so the GPU needs replacing": gpu.remap_failed,
        "a memory repair is pending, so the GPU needs a reset": gpu.repair_pending,
        f"the driver asks for {action}": gpu.recovery_action,
        "its compute mode is Prohibited": gpu.compute_prohibited,
        "MIG is on, with no instance made": gpu.mig_enabled and not gpu.parent_uuid,
    }
    if notes := tuple(note for note, applies in disabling.items() if applies):
        return "bad", notes
    if gpu.uncorrected_errors:
        return "degraded", (f"{gpu.uncorrected_errors} uncorrected ECC error(s) since its reset",)
    return "ok", ()


def is_about(logged: Report, gpu: Gpu) -> bool:
    on_it = logged.address == short_address(gpu.bus_id or "")
    return on_it and logged.reaches(gpu.gpu_instance, gpu.compute_instance)


class CudaWatch(HealthWatch):
    """Xids come from NVML's events, and from the kernel log where those may be lacking."""

    def __init__(self, plugin: DevicePlugin, devices: Sequence[Device], nvml: Nvml) -> None:
        super().__init__(plugin, devices)
        self._nvml = nvml
        watched = {device.uid for device in devices}
        self._before = [gpu for gpu in nvml.gpus() if gpu.uuid in watched] if watched else []
        self._xids: list[DeviceEvent] = []
        self._event_set = nvml.ask(self._subscribe) if self._before else None
        # Without privileges, NVML delivers no event that is confined to a MIG instance.
        needs_log = any(gpu.parent_uuid or self._event_set is None for gpu in self._before)
        self._log_before = read_kernel_log() if needs_log else None

    def _subscribe(self, nvml: Any) -> Any:
        event_set = None
        try:
            event_set = nvml.nvmlEventSetCreate()
            for index in {gpu.index for gpu in self._before}:
                handle = nvml.nvmlDeviceGetHandleByIndex(index)
                nvml.nvmlDeviceRegisterEvents(handle, nvml.nvmlEventTypeXidCriticalError, event_set)
        except nvml.NVMLError:
            if event_set is not None:
                nvml.nvmlEventSetFree(event_set)
            return None
        return event_set

    def events(self) -> list[DeviceEvent]:
        if not self.watched:
            return []
        if self._event_set is not None:
            self._nvml.ask(self._drain)
        events = self._xids + self._logged()
        now = {gpu.uuid: gpu for gpu in self._nvml.gpus()}
        before = {gpu.uuid: gpu for gpu in self._before}
        for uid in (device.uid for device in self.watched):
            changes = _changes(before.get(uid), now.get(uid))
            events += [DeviceEvent(uid, change, hardware=True) for change in changes]
        return list(dict.fromkeys(events))

    def _drain(self, nvml: Any) -> None:
        for _ in range(_MOST_EVENTS):
            try:
                event = nvml.nvmlEventSetWait_v2(self._event_set, 0)
            except nvml.NVMLError:
                # A time-out means that none is left. A lost GPU shows when it is read again.
                return
            ids = event.gpuInstanceId, event.computeInstanceId
            instance = (None if each == _NO_INSTANCE else each for each in ids)
            report = Report(int(event.eventData), "", None, *instance)
            self._xids += [
                DeviceEvent(gpu.uuid, str(report), report.hardware)
                for gpu in self._concerned(nvml, event.device)
                if report.reaches(gpu.gpu_instance, gpu.compute_instance)
            ]

    def _concerned(self, nvml: Any, handle: Any) -> list[Gpu]:
        try:
            uuid = text(nvml.nvmlDeviceGetUUID(handle))
        except nvml.NVMLError:
            # It no longer answers, so it is among those that no longer do.
            return [gpu for gpu in self._before if not _answers(nvml, gpu)]
        return [gpu for gpu in self._before if uuid in (gpu.uuid, gpu.parent_uuid)]

    def _logged(self) -> list[DeviceEvent]:
        if self._log_before is None:
            return []
        old = set(self._log_before.splitlines())
        new = "\n".join(line for line in (read_kernel_log() or "").splitlines() if line not in old)
        return [
            DeviceEvent(gpu.uuid, str(report), report.hardware)
            for report in parse_kernel_log(new)
            for gpu in self._before
            if is_about(report, gpu)
        ]

    def close(self) -> None:
        event_set, self._event_set = self._event_set, None
        if event_set is not None:
            with contextlib.suppress(MachineFault):
                self._nvml.ask(lambda nvml: nvml.nvmlEventSetFree(event_set))


def _answers(nvml: Any, gpu: Gpu) -> bool:
    try:
        nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetHandleByIndex(gpu.index))
    except nvml.NVMLError:
        return False
    return True


def _changes(before: Gpu | None, now: Gpu | None) -> list[str]:
    if now is None:
        return ["the GPU is lost: NVML no longer lists it"]
    health, notes = judge(now)
    changes = list(notes) if health == "bad" else []
    if before:
        counters = {
            "new uncorrected ECC error(s)": (before.uncorrected_errors, now.uncorrected_errors),
            "newly remapped row(s)": (before.rows_remapped, now.rows_remapped),
        }
        for what, (old, new) in counters.items():
            if old is not None and new is not None and new > old:
                changes.append(f"{new - old} {what}")
    return changes
