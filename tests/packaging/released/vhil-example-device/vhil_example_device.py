"""Two make-believe cards that compute on the host. Replace each answer with your vendor's."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vhil import Device, DevicePlugin, DeviceWorker, MachineFault

VISIBLE = "EXAMPLE_VISIBLE_DEVICES"


class ExamplePlugin(DevicePlugin):
    """The host half. It runs in the pytest process, so it must not import torch."""

    worker = "vhil_example_device:ExampleWorker"

    def present(self) -> bool:
        # A real plugin looks for its driver. This one is never chosen unless it is named.
        return False

    def devices(self) -> list[Device]:
        visible = os.environ.get(VISIBLE, "0,1").split(",")
        cards = [Device(f"example-{n}", n, "Example card") for n in (0, 1) if str(n) in visible]
        if not cards:
            raise MachineFault(f"no example card is visible. Unset {VISIBLE}.")
        return cards

    def capabilities(self) -> set[str]:
        return {"bfloat16", "float16"}

    def environment(self, devices: Sequence[Device], log_dir: Path) -> dict[str, str]:
        return {VISIBLE: ",".join(str(device.index) for device in devices)}


class ExampleWorker(DeviceWorker):
    """The worker half. With a module like `torch.cuda`, the two attributes are all it needs."""

    device_type = "cpu"
    collective_backend = "gloo"

    def confirm(self, leased: Sequence[Device]) -> None:
        if os.environ[VISIBLE].split(",") != [str(device.index) for device in leased]:
            raise MachineFault(f"this worker sees other cards than it leased. Check {VISIBLE}.")

    def select(self, position: int) -> Any:
        import torch

        return torch.device("cpu")
