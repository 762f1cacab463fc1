"""An accelerator whose state is a folder of flags, such as `dev0.bad`, that a test can set."""

import os
from pathlib import Path
from types import MappingProxyType

from vhil import Device, DeviceEvent, DevicePlugin, DeviceWorker, HealthWatch
from vhil.devices.limits import run_tool


def flag(name):
    return Path(os.environ["STANDIN_STATE"]) / name


class Watch(HealthWatch):
    def events(self):
        blamed = [d.uid for d in self.watched if flag(f"{d.uid}.misused").exists()]
        return super().events() + [DeviceEvent(uid, "bad address", False) for uid in blamed]


class Plugin(DevicePlugin):
    worker = "standin_device:Worker"
    ray_resource = "NPU"
    blocking_environment = MappingProxyType({"STANDIN_BLOCKING": "1"})

    def present(self):
        return True

    def devices(self):
        if flag("tool.hung").exists():
            run_tool(["sleep", "600"])
        return [
            Device(
                uid=f"dev{index}",
                index=index,
                name="Stand-in",
                health="bad" if flag(f"dev{index}.bad").exists() else "ok",
                memory_used_mb=4000 if flag(f"dev{index}.leaky").exists() else 100,
                in_use=flag(f"dev{index}.busy").exists(),
                alone=flag(f"dev{index}.alone").exists(),
            )
            for index in range(int(os.environ.get("STANDIN_COUNT", "2")))
        ]

    def capabilities(self):
        return {"float16"}

    def environment(self, devices, log_dir):
        return {"STANDIN_VISIBLE": ",".join(device.uid for device in devices)}

    def watch(self, devices):
        return Watch(self, devices)


class OtherVendor(Plugin):
    ray_resource = "GPU"


class Worker(DeviceWorker):
    def confirm(self, leased):
        assert os.environ["STANDIN_VISIBLE"] == ",".join(device.uid for device in leased)

    def select(self, position):
        return position
