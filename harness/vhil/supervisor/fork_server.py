"""Starts children: from a warm parent where that is safe, and as new interpreters otherwise."""

import contextlib
import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from vhil.child.context import CONTEXT_VARIABLE, Context, touch_devices
from vhil.child.preload import PARENT_NAMES, layers_of
from vhil.core.deferred import call
from vhil.core.errors import VhilError
from vhil.core.messages import Launch
from vhil.devices.leases import Lease
from vhil.process.child import Child
from vhil.process.failures import ChildFailure
from vhil.process.launcher import Launcher, Parent, new_scratch_path
from vhil.process.lines import FILE_VARIABLE, IN_A_CHILD
from vhil.process.shared_parents import Wanted, shared_parent
from vhil.profiles.choose import Target
from vhil.supervisor.environment import base_environment, require_caches
from vhil.supervisor.line_collector import LineCollector


@dataclass(frozen=True)
class Sharing:
    """`vhil run` holds the warm parents, and hands them out at this address."""

    address: Path
    for_edits: bool


class ForkServer:
    def __init__(self, target: Target, log_root: Path, hooks: Sequence[str], cold: bool) -> None:
        self.sharing: Sharing | None = None
        self.lines: LineCollector | None = None
        self._target = target
        self._log_root = log_root
        self._hooks = [*target.plugin.adaptations, *hooks]
        self._cold = cold
        self._launchers: dict[tuple[str, ...], Parent] = {}
        self._fork_is_safe: dict[tuple[str, ...], bool] = {}

    def start(
        self,
        name: str,
        log_dir: Path,
        lease: Lease | None,
        preload: tuple[str, ...],
        stock: bool = False,
        environment: Mapping[str, str] | None = None,
    ) -> Child:
        require_caches(self._target)
        fresh = stock or self._cold or not self._may_fork(log_dir, lease, preload)
        return self._start(name, log_dir, lease, () if fresh else preload, fresh, environment or {})

    def warm(self, preload: tuple[str, ...]) -> None:
        """Starts a parent's imports ahead of its first child, who will hear of any trouble."""
        with contextlib.suppress(OSError, VhilError):
            self._launcher(preload)

    def close(self) -> None:
        while self._launchers:
            self._launchers.popitem()[1].close()

    def _start(
        self,
        name: str,
        log_dir: Path,
        lease: Lease | None,
        preload: tuple[str, ...],
        fresh: bool,
        environment: Mapping[str, str],
    ) -> Child:
        target, devices = self._target, lease.devices if lease else ()
        context = Context(
            target.plugin.worker, target.dtype, devices, tuple(sorted(target.capabilities)), log_dir
        )
        log = _new_log(log_dir, name)
        scratch = new_scratch_path()
        launch = Launch(
            log=log,
            scratch=scratch,
            log_limit=target.profile.limits.log_mb << 20,
            environment={
                **target.plugin.environment(devices, log_dir),
                **({} if fresh else target.plugin.warm_environment),
                **environment,
                CONTEXT_VARIABLE: context.encode(),
                **({FILE_VARIABLE: str(scratch / IN_A_CHILD)} if self.lines else {}),
            },
            fresh=fresh,
            hold=lease.user_files if lease else (),
        )
        child = self._launcher(preload).start(name, launch)
        if self.lines and lease:
            self.lines.follow(child, None if fresh else PARENT_NAMES[preload])
        return child

    def _launcher(self, preload: tuple[str, ...]) -> Parent:
        """One for each set of imports: vLLM patches torch, and verl patches vLLM."""
        if preload not in self._launchers or not self._launchers[preload].alive:
            self._launchers[preload] = self._new_parent(preload)
        return self._launchers[preload]

    def _new_parent(self, preload: tuple[str, ...]) -> Parent:
        name, environment, hooks = (
            PARENT_NAMES[preload],
            base_environment(self._target),
            self._hooks,
        )
        if self.lines:
            environment[FILE_VARIABLE] = str(self.lines.file_of_parent(name))
            hooks = [self.lines.hook, *hooks]
        elif sharing := self.sharing:
            layers = layers_of(preload, sharing.for_edits)
            wanted = Wanted(tuple(sorted(environment.items())), tuple(hooks), layers)
            return shared_parent(sharing.address, wanted)
        log = self._log_root / "parents" / f"{name}-{os.getpid()}.log"
        return Launcher(environment, hooks, log, preload)

    def _may_fork(self, log_dir: Path, lease: Lease | None, preload: tuple[str, ...]) -> bool:
        """Importing a stack can start a vendor's runtime, which then does not survive a fork."""
        if lease is None or not self._target.plugin.accelerator:
            return True
        if preload not in self._fork_is_safe:
            probe = self._start("fork-probe", log_dir, lease, preload, False, {})
            try:
                timeout = self._target.profile.limits.start_seconds
                probe.run(call(touch_devices), timeout)
                self._fork_is_safe[preload] = True
            except (ChildFailure, VhilError):
                self._fork_is_safe[preload] = False
            finally:
                probe.close()
        return self._fork_is_safe[preload]


def _new_log(folder: Path, name: str) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    paths = (folder / f"{name}{f'-{n}' if n > 1 else ''}.log" for n in itertools.count(1))
    log = next(path for path in paths if not path.exists())
    log.touch()
    return log
