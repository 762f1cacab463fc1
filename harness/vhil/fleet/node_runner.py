"""Runs on a node, in a Ray actor: starts one pytest, feeds it tests, and reports on it."""

import contextlib
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterable
from io import FileIO
from pathlib import Path

from vhil.fleet.folder_tail import RunFolderTail
from vhil.fleet.messages import (
    MANIFEST_FILE,
    PYTEST_LOG,
    SETTINGS_FILE,
    Entry,
    LaunchSpec,
    Placement,
    TaskUpdate,
)
from vhil.fleet.suite_bundle import unpack
from vhil.run.pytest_command import TERSE, pytest_command, pytest_environment

_QUIET_SECONDS = 1.0
_POLL_SECONDS = 0.02
# A node that is going down may kill a test's processes first, which is no failure of the test.
_OUTLIVE_SECONDS = 2.0
# Orphaned at once, so that it outlasts a killed task. It waits for its input to close.
_JANITOR = 'exec 3<&0; (cat <&3; rm -rf -- "$0") &'


class NodeRunner:
    """Ray calls these methods on the main thread, whose end is what kills pytest."""

    def locate(self, resource: str) -> Placement:
        import ray

        context = ray.get_runtime_context()
        ids = context.get_accelerator_ids().get(resource, [])
        return Placement(context.get_node_id(), in_order(ids))

    def begin(self, spec: LaunchSpec) -> TaskUpdate:
        top = Path(tempfile.mkdtemp(prefix="vhil-task-")).resolve()
        self._keeps_folder = _remove_when_closed(top)
        working_folder, paths = unpack(spec.bundle, top / "files")
        self._folder = top / "run" / spec.target
        config = spec.bundle.config_file
        config_file = Path(f"{top}/files{config}") if config else None
        places = {"report_dir": str(top / "run"), "logs": str(self._folder / "logs")}
        (top / SETTINGS_FILE).write_text(json.dumps(json.loads(spec.settings) | places))
        (self._folder / "logs").mkdir(parents=True)
        self._tail = RunFolderTail(self._folder)
        self._unsent: list[bytes] = []
        self._ready = False
        self._info = b""

        theirs, ours = os.pipe()
        self._feed = os.fdopen(ours, "w")
        arguments = [
            *("-p", "vhil.fleet.feed", f"--vhil-feed={theirs}", f"--vhil-devices={spec.devices}"),
            *TERSE,
            *paths,
            *spec.bundle.pytest_arguments,
            *("-n", "0"),
        ]
        with (self._folder / "logs" / PYTEST_LOG).open("ab") as log:
            self._pytest = subprocess.Popen(
                pytest_command(top / SETTINGS_FILE, arguments, config_file),
                env=pytest_environment(_node_environment(), config_file),
                cwd=working_folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs, self._keeps_folder.fileno()],
                start_new_session=True,
            )
        os.close(theirs)
        return self.update()

    def run(self, nodeids: list[str]) -> TaskUpdate:
        with contextlib.suppress(BrokenPipeError):  # The update will say that pytest has ended.
            print(json.dumps(nodeids), file=self._feed, flush=True)
        return self.update()

    def finish(self) -> TaskUpdate:
        with contextlib.suppress(BrokenPipeError):
            self._feed.close()
        return self.update()

    def update(self) -> TaskUpdate:
        """Answers as soon as there is more to tell than logs, and else within a second."""
        manifest, deadline = self._folder / MANIFEST_FILE, time.monotonic() + _QUIET_SECONDS
        while True:
            # In this order, nothing that pytest wrote before it ended is missed.
            status = self._pytest.poll()
            newly_ready = not self._ready and manifest.exists()
            results = self._tail.results()
            self._unsent += results
            if status is not None or newly_ready or self._unsent or time.monotonic() > deadline:
                break
            time.sleep(_POLL_SECONDS)
        if status not in (None, 0, 1) or any(map(_has_failed, results)):
            time.sleep(_OUTLIVE_SECONDS)
        logs, caught_up = self._tail.logs()
        if not caught_up:
            return TaskUpdate(logs)
        update, self._unsent = TaskUpdate(logs, self._unsent, status=status), []
        if newly_ready:
            self._ready = True
            update.manifest = [Entry(**entry) for entry in json.loads(manifest.read_bytes())]
        with contextlib.suppress(FileNotFoundError):
            info = (self._folder / "run.json").read_bytes()
            if newly_ready or status is not None or info != self._info:
                update.info = self._info = info
        return update


def plan_only(spec: LaunchSpec) -> TaskUpdate:
    """Runs a pytest that is given no test, and merges its updates into one."""
    task = NodeRunner()
    update = task.begin(spec)
    while update.status is None:
        later = task.finish()
        update.logs += later.logs
        update.manifest = update.manifest if later.manifest is None else later.manifest
        update.info, update.status = later.info, later.status
    return update


def in_order(device_ids: Iterable[str]) -> list[str]:
    """Ray takes them from a set, and some runtimes see no device unless the ids ascend."""
    return sorted(device_ids, key=lambda device_id: (len(device_id), device_id))


def _has_failed(result: bytes) -> bool:
    return bool(json.loads(result)["outcome"] == "failed")


def _node_environment() -> dict[str, str]:
    """As the worker began, before Ray hid devices and limited threads for this task.

    pytest then judges the whole machine, as a local run does, and leases only what Ray gave.
    """
    entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    pairs = (entry.partition("=") for entry in entries if "=" in entry)
    return {name: value for name, _, value in pairs if name and not name.startswith("RAY_")}


def _remove_when_closed(folder: Path) -> FileIO:
    """The folder goes when no process has this open any more, however they ended."""
    theirs, ours = os.pipe()
    subprocess.run(
        ["/bin/sh", "-c", _JANITOR, str(folder)],
        stdin=theirs,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        check=True,
    )
    os.close(theirs)
    return FileIO(ours, "w")
