"""Launches `vllm serve` as a user would, and holds a client of it."""

import json
import multiprocessing
import os
import runpy
import socket
import sys
import time
from typing import Any, TypeVar

import openai

from vhil.child.context import confirm_devices, current
from vhil.child.loopback import LOOPBACK, confine_stores
from vhil.child.model_runner import note_runner, noted_runner
from vhil.child.settled import note_settled, noted_settled
from vhil.core.engine_spec import EngineSpec, ServerStartup
from vhil.core.messages import Call
from vhil.process.linux import describe_exit
from vhil.process.serve import perform

R = TypeVar("R")

_MODEL_NAME = "under-test"
_CLI = "vllm.entrypoints.cli.main"


class LiveServer:
    def __init__(self, spec: EngineSpec) -> None:
        confine_stores()
        if spec.prepare:
            perform(spec.prepare)
        note_runner()
        note_settled(spec.asked)
        port, began = _free_port(), time.monotonic()
        self._process = multiprocessing.get_context("fork").Process(
            target=_serve, args=(spec, port)
        )
        self._process.start()
        # After the fork, since this may start the vendor's runtime.
        confirm_devices()
        self._client = openai.OpenAI(
            base_url=f"http://{LOOPBACK}:{port}/v1",
            api_key="none",
            max_retries=0,
            # A runner's proxy settings must not carry loopback traffic elsewhere.
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )
        while not self._answers():
            if (code := self._process.exitcode) is not None:
                raise RuntimeError(f"vllm serve {describe_exit(code)} as it started")
            time.sleep(0.2)
        assert self._process.pid
        seconds = time.monotonic() - began
        self._startup = ServerStartup(self._process.pid, seconds, noted_runner(), noted_settled())

    def startup(self) -> ServerStartup:
        return self._startup

    def ask(self, call: Call[R]) -> R:
        return perform(call, self._client, _MODEL_NAME)

    def _answers(self) -> bool:
        try:
            self._client.models.list(timeout=5)
        except openai.APIConnectionError:
            return False
        return True


def _serve(spec: EngineSpec, port: int) -> None:
    # Where forking is unsafe, this child is a new interpreter, with nothing to save.
    warm = not spec.stock and "vllm" in sys.modules
    # Any further API server would be spawned, and import everything again.
    arguments = {"api_server_count": 1} if warm else {}
    arguments |= spec.arguments(current().worker.engine_arguments())
    options = {**arguments, "host": LOOPBACK, "port": port, "served_model_name": _MODEL_NAME}
    command = ["serve", str(options.pop("model"))]
    command += [flag for name, value in options.items() for flag in _flags(name, value)]
    print("vllm", *command, flush=True)
    if not warm:
        os.execv(sys.executable, [sys.executable, "-m", _CLI, *command])
    from vhil.child.shortcuts import take_shortcuts

    take_shortcuts(eager=spec.mode == "eager")
    sys.argv[1:] = command
    runpy.run_module(_CLI, run_name="__main__")


def _flags(name: str, value: Any) -> list[str]:
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    return [f"--{flag}", json.dumps(value) if isinstance(value, dict) else str(value)]


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])
