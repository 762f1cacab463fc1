"""A real Ray cluster on 127.0.0.1, whose nodes each have their own environment."""

import contextlib
import json
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil


class LoopbackCluster:
    def __init__(self):
        # Short, since Ray's sockets go in it.
        self.root = Path(tempfile.mkdtemp(prefix="vr", dir="/tmp"))
        self.access = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self.address = None
        self._nodes = {}

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for name in reversed(list(self._nodes)):
            self.kill(name)
        shutil.rmtree(self.root, ignore_errors=True)

    def add(self, name, environment, **options):
        """The first is the head."""
        home = self.root / name
        (home / "tmp").mkdir(parents=True)
        (home / "site").mkdir()
        options = {"num_cpus": 0, "num_gpus": 0, "temp_dir": str(home), **options}
        options |= {"node_name": name} | ({"gcs_address": self.address} if self.address else {})
        own = {
            "NODE_NAME": name,
            "TMPDIR": str(home / "tmp"),
            "VHIL_LEASE_DIR": str(home / "leases"),
            "PYTHONPATH": f"{home / 'site'}:{environment['PYTHONPATH']}",
        }
        with (home / "output").open("wb") as output:
            node = self._nodes[name] = subprocess.Popen(
                [sys.executable, Path(__file__).with_name("ray_node.py"), json.dumps(options)],
                env=environment | own | self.access,
                cwd=home,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                text=True,
            )
        self.address = node.stdout.readline().strip()
        assert self.address, (home / "output").read_text()

    def kill(self, name):
        with self._nodes.pop(name) as node:
            top = psutil.Process(node.pid)
            for process in [top, *top.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()

    def task_folders(self):
        return list(self.root.glob("*/tmp/vhil-task-*"))
