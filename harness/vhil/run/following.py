"""What `vhil run` shows while its pytest works: a line of progress, and the children's output."""

import contextlib
import json
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from vhil.core.records import Outcome
from vhil.core.secrets import redact
from vhil.core.terminal import status_line
from vhil.process.debugger import is_stopped
from vhil.results.digest import tally
from vhil.results.folder import RESULTS
from vhil.run.recorder import Recorder
from vhil.selection.schedule import expected_seconds

_SECONDS_BETWEEN_LOOKS = 0.2


class _Tail:
    def __init__(self) -> None:
        self._read: dict[Path, int] = {}

    def new_lines(self, file: Path) -> list[bytes]:
        with contextlib.suppress(OSError):
            if file.stat().st_size > (done := self._read.get(file, 0)):
                with file.open("rb") as opened:
                    opened.seek(done)
                    *lines, _ = opened.read().split(b"\n")
                self._read[file] = done + sum(len(line) + 1 for line in lines)
                return lines
        return []


class Follower:
    def __init__(
        self, recorder: Recorder, durations: Mapping[str, float], progress: bool, output: bool
    ) -> None:
        self._recorder, self._durations = recorder, durations
        self._shows_progress, self._shows_output = progress, output
        self._tail, self._began, self._next_look = _Tail(), time.monotonic(), 0.0
        self._outcomes: dict[str, Outcome] = {}

    def look(self) -> None:
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
            self._show_output()
            if self._shows_progress:
                status_line.show("" if is_stopped() else self._progress())

    def finish(self) -> None:
        self._show_output()
        status_line.show("")

    def _show_output(self) -> None:
        for log in sorted(self._recorder.logs.rglob("*.log")) if self._shows_output else ():
            for line in self._tail.new_lines(log):
                print(f"[{log.stem}] {redact(line.decode(errors='replace'))}", flush=True)

    def _progress(self) -> str:
        for line in self._tail.new_lines(self._recorder.folder / RESULTS):
            result = json.loads(line)
            self._outcomes[result["nodeid"]] = Outcome(result["outcome"])
        if not (plan := self._recorder.info.planned):
            return "collecting"
        costs = {test.nodeid: expected_seconds(test, self._durations) for test in plan}
        done = sum(cost for nodeid, cost in costs.items() if nodeid in self._outcomes)
        # Until some tests have shown the real pace, the expected one counts for more.
        pace = (time.monotonic() - self._began + 30) / (done + 30)
        minutes, seconds = divmod(round(pace * (sum(costs.values()) - done)), 60)
        counts = tally(Counter(self._outcomes.values())) or "starting"
        return f"[{len(self._outcomes)}/{len(plan)}] about {minutes}:{seconds:02} left: {counts}"
