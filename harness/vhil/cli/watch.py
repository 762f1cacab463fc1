"""`vhil run --watch`: runs again after each edit, on warm parents that outlive the runs."""

import contextlib
import os
import signal
import sys
import sysconfig
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vhil.core.errors import ExitCode, VhilError
from vhil.core.locations import PACKAGE
from vhil.core.packages import stack_packages
from vhil.core.records import Outcome, Result
from vhil.core.secrets import redact
from vhil.process.fresh_source import compile_files_changed_after
from vhil.process.shared_parents import SharedParents
from vhil.process.startup import hook_for
from vhil.profiles.choose import Target
from vhil.run.config_files import config_file_of
from vhil.run.signals import stopping_on_sigterm
from vhil.run.watching import OTHERS, TESTS, Edits


@dataclass
class Watch:
    """What one run hands to the next."""

    edits: Edits
    parents: SharedParents
    hooks: list[str]
    failed: list[str] = field(default_factory=list)
    is_outdated: bool = False

    def note_failures(self, results: Sequence[Result]) -> None:
        """One that a run did not reach keeps its place."""
        passed = {each.nodeid for each in results if each.outcome is Outcome.PASSED}
        failed = [each.nodeid for each in results if each.outcome is Outcome.FAILED]
        self.failed = [
            test for test in dict.fromkeys([*self.failed, *failed]) if test not in passed
        ]

    def stop_if_outdated(self) -> None:
        if not self.is_outdated and self.edits.are_there():
            self.is_outdated = True
            signal.raise_signal(signal.SIGINT)


def watch(targets: Sequence[Target], tests: Sequence[str], run: Callable[[Watch], int]) -> int:
    # pytest's own cache of test files has the same blind spot as Python's.
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    hooks = [hook_for(compile_files_changed_after, str(time.time() - 2))]
    with contextlib.closing(SharedParents()) as parents, stopping_on_sigterm():
        state = Watch(_edits(targets, tests), parents, hooks)
        while True:
            state.is_outdated = False
            try:
                code = run(state)
            except VhilError as error:
                code = error.exit_code
                print(f"vhil: {redact(str(error))}", file=sys.stderr)
            if code in (ExitCode.INTERRUPTED, ExitCode.TERMINATED) and not state.is_outdated:
                return code
            print("vhil: watching for edits. Ctrl-C ends it.", flush=True)
            edited = state.edits.wait()
            print(f"\nvhil: edited: {', '.join(sorted(edited))}", flush=True)
            if OTHERS in edited:  # This process itself may be stale.
                parents.close()
                os.execv(sys.executable, sys.orig_argv)
            parents.drop_holders_of(edited - {TESTS})


def _edits(targets: Sequence[Target], tests: Sequence[str]) -> Edits:
    packages = {
        name: Path(package.path)
        for target in targets
        for name, package in stack_packages(target.profile.environment.get("PYTHONPATH")).items()
        if package.path
    }
    paths = [Path(test.partition("::")[0]) for test in tests]
    folders = [path if path.is_dir() else path.parent for path in paths]
    conftests = [above / "conftest.py" for folder in folders for above in folder.parents]
    settings = [*map(config_file_of, tests), *(Path(target.argument) for target in targets)]
    own = [*folders, *conftests, *(file for file in settings if file and file.is_file())]
    installed = Path(sysconfig.get_path("purelib"))
    return Edits(packages, list(dict.fromkeys(own)), [installed, *PACKAGE.rglob("*.py")])
