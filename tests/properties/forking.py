"""Runs `vhil` commands, a JSON line each, in forks of one interpreter. Only imports are saved."""

import functools
import json
import os
import subprocess
import sys
import traceback

import pytest
import xdist.dsession  # noqa: F401

import vhil.cli.gate
import vhil.cli.run
import vhil.plugin.activation  # noqa: F401
from vhil.cli.main import main
from vhil.run import opening

_Popen = subprocess.Popen


def _end_with(function):
    status = 70
    try:
        status = int(function())
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def _popen(command, **options):
    if not any(str(word).startswith("--vhil-settings=") for word in command):
        return _Popen(command, **options)

    def in_place_of_exec():
        os.closerange(3, 1024)
        os.environ.clear()
        os.environ.update(options["env"])
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
        subprocess.Popen = _Popen
        _end_with(lambda: pytest.main(command[3:]))

    return _Popen(command, preexec_fn=in_place_of_exec, **options)


def _command(request):
    os.chdir(request["folder"])
    os.environ["STANDIN_STATE"] = request["folder"]
    output = os.open("output.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.argv = ["vhil", *request["arguments"]]
    return main(request["arguments"])


if __name__ == "__main__":
    subprocess.Popen = _popen
    opening.stack_packages = functools.cache(opening.stack_packages)
    opening.stack_packages(None)
    for line in sys.stdin:
        if not (pid := os.fork()):
            _end_with(functools.partial(_command, json.loads(line)))
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
