"""`vhil run`'s side: starts the Ray driver, and closes each target's folder whatever befalls it."""

import contextlib
import importlib.util
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from vhil.core.errors import MachineFault, UsageError, VhilError
from vhil.core.locations import TARGETS
from vhil.core.secrets import redact
from vhil.devices.registry import load_plugin, plugin_names
from vhil.fleet.address import check_reachable, parse_address
from vhil.fleet.collector import ResultCollector
from vhil.fleet.jobs import Job
from vhil.fleet.messages import SuiteBundle
from vhil.fleet.suite_bundle import pack
from vhil.process.linux import describe_exit
from vhil.run.config_files import by_config_file
from vhil.run.mailbox import Mailbox
from vhil.run.recorder import Recorder
from vhil.run.signals import Forwarder

_RUN_DRIVER = (
    "import sys; del sys.path[0]; from vhil.fleet.driver import main; "
    "sys.exit(main(int(sys.argv[1])))"
)
_JOIN_SECONDS = 40
_LEAVE_SECONDS = 10
_POLL_SECONDS = 0.2


class Fleet:
    def __init__(self, address: str) -> None:
        self._address = parse_address(address)
        if importlib.util.find_spec("ray") is None:
            raise UsageError("--ray needs Ray, in the cluster's version: pip install 'vhil[ray]'.")
        self._driver: subprocess.Popen[bytes] | None = None
        self._signals = Forwarder()
        self._bundles: dict[str, list[SuiteBundle]] = {}

    def pack(self, tests: Mapping[str, Sequence[str]], pytest_arguments: Sequence[str]) -> None:
        """Takes each target's tests. A task's pytest reads one configuration file."""
        for target, paths in tests.items():
            self._bundles[target] = [
                pack(own, pytest_arguments, file) for file, own in by_config_file(paths).items()
            ]

    def default_targets(self) -> list[str]:
        """Each built-in accelerator that the cluster offers, or else `cpu`."""
        offered = self._join()
        plugins = {name: load_plugin(name) for name in plugin_names()}
        names = [
            name
            for name, plugin in plugins.items()
            if plugin.accelerator
            and plugin.ray_resource in offered
            and (TARGETS / f"{name}.toml").exists()
        ] or ["cpu"]
        print(f"vhil: no --target was given, so the cluster's own: {', '.join(names)}", flush=True)
        return names

    def run(
        self, recorders: Sequence[Recorder], signals: Forwarder, most_tasks: int | None
    ) -> None:
        self._signals, failure = signals, None

        def sync() -> None:
            for recorder in recorders:
                recorder.sync()

        try:
            jobs = [job for recorder in recorders for job in self._open(recorder)]
            if self._driver is None:
                self._join()
            self._exchange((jobs, most_tasks), meanwhile=sync)
        except VhilError as error:
            failure = error
        finally:
            self._leave()
        sync()
        for recorder in recorders:
            if recorder.info.finished:
                pass
            elif signals.received:
                recorder.stopped_by(signals.received[0])
            elif failure:
                recorder.problem(str(failure), failure.exit_code)
            recorder.close()

    def _open(self, recorder: Recorder) -> list[Job]:
        target, info = recorder.target, recorder.info
        # This machine's own stack is not what is tested.
        info.host, info.python, info.packages = f"Ray at {self._address}", "", {}
        if not (resource := target.plugin.ray_resource):
            raise UsageError(
                f"the device plugin {target.profile.device!r} does not say what Ray calls its "
                "devices. Set its `ray_resource`, or run without --ray."
            )
        settings = recorder.open()
        assert settings.mailbox
        collector = ResultCollector(recorder.folder, info, recorder.logs, Mailbox(settings.mailbox))
        # A node keeps a record of its own, and lists no suite.
        on_node: dict[str, Any] = {"mailbox": None, "info": None, "suites": [], "notes": []}
        settings = settings.model_copy(update={**on_node, "profile": target.profile, "dealt": True})
        bundles, jobs = self._bundles[target.name], []
        for bundle in bundles:
            file = Path(bundle.config_file) if bundle.config_file else None
            own = {"config_file": file, "one_of_several": len(bundles) > 1}
            its = settings.model_copy(update=own)
            jobs.append(Job(target.name, resource, target.profile.limits, its, bundle, collector))
        return jobs

    def _join(self) -> set[str]:
        check_reachable(self._address)
        self._channel, theirs = Pipe()
        try:
            self._complaints = tempfile.TemporaryFile()  # noqa: SIM115
        except OSError as error:
            raise MachineFault(
                f"cannot write a temporary file: {error.strerror}. Free space, or set TMPDIR."
            ) from None
        with theirs:
            self._driver = subprocess.Popen(
                [sys.executable, "-c", _RUN_DRIVER, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stderr=self._complaints,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        offered: set[str] = self._exchange(self._address, time.monotonic() + _JOIN_SECONDS)
        return offered

    def _exchange(
        self,
        message: object,
        deadline: float = float("inf"),
        meanwhile: Callable[[], None] = lambda: None,
    ) -> Any:
        assert self._driver
        self._signals.forward_to(self._driver)
        with contextlib.suppress(EOFError, ConnectionError):
            self._channel.send(message)
            while not self._channel.poll(_POLL_SECONDS):
                meanwhile()
                if self._signals.received:
                    return None
                if time.monotonic() > deadline:
                    self._driver.kill()
                    raise MachineFault(
                        f"no Ray cluster answered at {self._address} in {_JOIN_SECONDS} s. Check "
                        "the port: the head's is 6379 by default, and its ray:// port 10001."
                    )
            if isinstance(answer := self._channel.recv(), VhilError):
                raise answer
            return answer
        self._leave()
        self._complaints.seek(0)
        lines = self._complaints.read().decode(errors="replace").strip().splitlines()
        ending = f"lost the Ray cluster: its driver {describe_exit(self._driver.returncode)}"
        raise MachineFault(redact("\n".join([ending, *lines[-8:]])))

    def _leave(self) -> None:
        if self._driver:
            self._channel.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._driver.wait(_LEAVE_SECONDS)
            self._driver.kill()
            self._driver.wait()
