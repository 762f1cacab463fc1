"""Runs `npu-smi`. Only `npu-smi info` has to answer; the other queries add detail."""

import os
import shutil
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from vhil.core.errors import MachineFault
from vhil.devices.ascend import smi
from vhil.devices.ascend.ids import VISIBLE
from vhil.devices.limits import NoAnswer, excerpt, run_tool

T = TypeVar("T")

# A service's or a cron job's PATH often lacks the folders that the driver installs into.
USUAL_FOLDERS = ("/usr/local/sbin", "/usr/local/bin", "/usr/local/Ascend/driver/tools")


def find_npu_smi() -> str | None:
    return shutil.which("npu-smi") or shutil.which("npu-smi", path=os.pathsep.join(USUAL_FOLDERS))


class NpuSmi:
    def __init__(self) -> None:
        self._latest: smi.Table | MachineFault | None = None
        self._answers: dict[str, str] = {}
        self.hang: NoAnswer | None = None
        """Once a query for detail has hung, no more are tried: each would cost the whole limit."""

    def read(self) -> smi.Table:
        try:
            self._latest = smi.parse_info(self._run(""))
        except MachineFault as fault:
            self._latest = fault
            raise
        return self._latest

    def latest(self) -> smi.Table | None:
        """The last reading, for what does not change. None if that reading failed."""
        try:
            latest = self._latest or self.read()
        except MachineFault:
            return None
        return latest if isinstance(latest, smi.Table) else None

    def mapping(self) -> list[smi.MappedChip] | None:
        return self._detail("-m", smi.parse_mapping)

    def cards(self) -> tuple[int, list[int]] | None:
        return self._detail("-l", smi.parse_cards)

    def board(self, card: int) -> dict[str, str] | None:
        parse = partial(smi.parse_fields, required="Software Version")
        return self._detail(f"-t board -i {card}", parse)

    def soc_name(self, chip: smi.Chip) -> str | None:
        return self._detail(
            f"-t board -i {chip.card} -c {chip.chip}",
            lambda output: smi.soc_name(smi.parse_fields(output, "Chip Name")),
        )

    def faults(self, chip: smi.Chip) -> dict[str, str] | None:
        query = f"-t health -i {chip.card} -c {chip.chip}"
        self._answers.pop(query, None)
        return self._detail(query, partial(smi.parse_fields, required="Error Code"))

    def _detail(self, query: str, parse: Callable[[str], T]) -> T | None:
        try:
            if query not in self._answers and not self.hang:
                self._answers[query] = self._run(query)
            return parse(self._answers.get(query, ""))
        except NoAnswer as hang:
            self.hang = hang
        except MachineFault:
            self._answers[query] = ""
        return None

    def _run(self, query: str) -> str:
        path = find_npu_smi()
        if not path:
            raise MachineFault(
                f"no Ascend NPU was found: npu-smi is neither on PATH nor in "
                f"{', '.join(USUAL_FOLDERS)}. Install the driver, or mount npu-smi and the "
                "devices into this container."
            )
        # CANN does not support the variable together with the interface that npu-smi uses.
        environment = {name: value for name, value in os.environ.items() if name != VISIBLE}
        done = run_tool([path, "info", *query.split()], environment)
        # A tool that dies between two chips leaves what looks like a smaller machine's table.
        cut_short = "Bus-Id" in done.stdout and "Process id" not in done.stdout
        if done.returncode < 0 or (done.returncode and cut_short):
            how = "exit status" if done.returncode > 0 else "signal"
            raise MachineFault(
                f"npu-smi ended with {how} {abs(done.returncode)} after printing "
                f'"{excerpt(done.stdout)}". Run it by hand, and check the driver.'
            )
        return done.stdout
