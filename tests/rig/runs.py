"""Runs vhil as a user would, on small suites and a stand-in device, with no stack."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from textwrap import dedent

import psutil

from vhil.results.folder import read_target

HERE = Path(__file__).parent
PATIENCE = 240
VHIL = (sys.executable, "-m", "vhil")
PYTEST = (sys.executable, "-m", "pytest", "-p", "vhil.plugin", "-p", "xdist.plugin")
# All that the warm parent and the fork probe ask of torch.
_TORCH = """
__version__ = "2.0.0"
class ones:
    def __init__(self, *args, **kwargs): ...
    def sum(self): return self
    def item(self): return 8
"""
_PREAMBLE = "import os, signal, pytest\nfrom standin_device import flag\n"


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.05)
    return value


def register_plugin(site, name, reference):
    info = site / f"vhil_{name}-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: vhil-{name}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[vhil.devices]\n{name} = {reference}\n")


@dataclass
class Run:
    process: subprocess.Popen
    output: Path
    folder: Path

    @property
    def code(self):
        return self.process.wait(PATIENCE)

    @property
    def text(self):
        return self.output.read_text(errors="replace")

    @cached_property
    def stored(self):
        self.process.wait(PATIENCE)
        return read_target(self.folder / "standin")

    @property
    def outcomes(self):
        """By the test's name, less `test_`."""
        named = {_name(result): result.outcome.value for result in self.stored.results}
        assert len(named) == len(self.stored.results), "a test has two results"
        return named

    def __getitem__(self, name):
        [result] = [result for result in self.stored.results if _name(result) == name]
        return result

    def ended(self, code):
        assert self.code == code, self.text
        assert "INTERNALERROR" not in self.text
        return self


def _name(result):
    return result.nodeid.rpartition("::")[2].removeprefix("test_")


class Rig:
    def __init__(self, root):
        self.root, self.site, self.state = root, root / "site", root / "state"
        self.state.mkdir()
        register_plugin(self.site, "standin", "standin_device:Plugin")
        shutil.copy(HERE / "standin_device.py", self.site)
        self.torch = self.site / "torch.py"
        self.torch.write_text(_TORCH)
        (self.site / "vllm.py").touch()  # Or each run would check the real one's files for edits.
        self.profile()
        foreign = ("PYTEST_", "VHIL_", "GITHUB_", "PYTHONDONTWRITEBYTECODE")
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith(foreign)} | {
            "PYTHONPATH": str(self.site),
            "OPENBLAS_NUM_THREADS": "1",  # Its threads spin as numpy is imported.
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTEST_DEBUG_TEMPROOT": str(root),
            "STANDIN_STATE": str(self.state),
            "VHIL_LEASE_DIR": str(root / "leases"),
            "VHIL_CACHE_DIR": str(root / "cache"),
        }
        self._runs = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for run in self._runs:
            run.process.kill()
            run.process.wait()

    def profile(self, text="", name="standin"):
        head = 'device = "standin"\ndtype = "float32"\n'
        (self.root / f"{name}.toml").write_text(head + dedent(text))

    def suite(self, source, path="mine/test_it.py"):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(_PREAMBLE + dedent(source))
        shutil.copy(HERE / "workloads.py", file.parent)

    def use_the_real_stack(self):
        self.torch.unlink()
        (self.site / "vllm.py").unlink()

    def flag(self, name):
        return self.state / name

    def start(self, *command, terminal=None):
        """`{out}` in the command stands for a new report folder."""
        folder = self.root / f"run{len(self._runs)}"
        words = [str(word).replace("{out}", str(folder)) for word in command]
        with folder.with_suffix(".txt").open("wb") as output:
            process = subprocess.Popen(
                words,
                cwd=self.root,
                env=self.environment,
                stdin=terminal or subprocess.DEVNULL,
                stdout=terminal or output,
                stderr=terminal or output,
            )
        self._runs.append(Run(process, folder.with_suffix(".txt"), folder))
        return self._runs[-1]

    def run(self, *arguments):
        own = ("run", "--target", "standin.toml", "--report-dir", "{out}")
        return self.start(*VHIL, *own, *(arguments or ["mine"]))

    def pytest(self, *arguments):
        own = ("--vhil-target=standin.toml", "--vhil-report-dir={out}")
        return self.start(*PYTEST, *own, *arguments)

    def processes(self):
        """Every live process that descends from one of this rig's runs."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("STANDIN_STATE") == str(self.state):
                    found.append(process)
        return found

    def litter(self):
        """What the `litter` workload has made and is still there."""
        lists = [json.loads(file.read_text()) for file in self.state.glob("*.litter")]
        assert lists, "the workload never ran"
        return [path for paths in lists for path in paths if os.path.lexists(path)]

    def assert_comes_clean(self):
        until(lambda: not self.processes())
        assert self.litter() == []
