"""Runs that went well, whatever they printed."""

import pytest

from triage.logs import (
    ANSWERED,
    ENGINE_DEAD,
    SERVER_UP,
    STEPS,
    WAITING,
    WAKING_FAILS,
    main_traceback,
    prefixed,
    traceback,
)
from vhil.triage import Triage, triage_text

SERVING = SERVER_UP + ANSWERED
FINISHED = STEPS + "(TaskRunner pid=2) Training Progress: 100%|###| 3/3\n"
GENERATED = "Processed prompts: 100%|###| 4/4\n"
TOO_LONG = (
    prefixed("ERROR 03-01 10:00:00 [chat.py:1] ", traceback("ValueError: the prompt is too long"))
    + 'INFO:     127.0.0.1:5000 - "POST /v1/completions HTTP/1.1" 400 Bad Request\n'
)
ACTOR_ERROR = prefixed("(TaskRunner pid=2) ", traceback("ValueError: cannot parse answer 12"))
WOKE = "INFO 03-01 10:00:09 [executor.py:1] It took 1.5 seconds to wake up.\n"


def caught(error, function="check"):
    logged = "ERROR:root:skipping a sample\n" + traceback(error, "/job/env.py", function)
    return prefixed("(Agent pid=4) ", logged)


# Each is a harmless log, and the part without which the same noise would be a failure.
CASES = {
    "an import fails at start": (traceback("ImportError: no kernels") + SERVING, SERVING),
    "a library prints from its top level": (
        traceback("OSError: no ops", "/site-packages/torchao/__init__.py", "<module>") + SERVING,
        SERVING,
    ),
    "a traceback is only a warning": (
        prefixed("WARNING 03-01 10:00:00 [a.py:1] ", traceback("KeyError: 1")),
        "WARNING",
    ),
    "an operator falls back": (
        traceback("RuntimeError: aclnnX not in libopapi.so") + "WARNING: falling back to torch\n",
        "falling back",
    ),
    "a request is refused": (SERVING + TOO_LONG, ANSWERED),
    "the server is told to stop": (SERVING + "INFO:     Shutting down\n" + ENGINE_DEAD, "Shutting"),
    "the server is interrupted": (SERVING + main_traceback("KeyboardInterrupt"), SERVING),
    "the server's allocation ends": (
        SERVING + "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 10:00 ***\n",
        SERVING,
    ),
    "the engine's monitor complains at exit": (
        GENERATED + "ERROR 03-01 10:00:00 [c.py:1] Engine core proc 0 died unexpectedly.\n",
        GENERATED,
    ),
    "a thread loses its pipe at exit": (GENERATED + traceback("EOFError"), GENERATED),
    "a benchmark kills its server": (
        SERVING + "=== Serving Benchmark Result ===\nrun.sh: line 9: 41 Killed  vllm serve\n",
        "Benchmark",
    ),
    "a destructor fails": (
        "Exception ignored in: <function Engine.__del__>\n" + traceback("TypeError: no"),
        "Exception ignored",
    ),
    "a worker dies after the last step": (
        FINISHED + "(raylet) A worker died or was killed while executing a task.\n",
        "100%",
    ),
    "the device's runtime complains at exit": (
        FINISHED + "EE1001: [PID: 5] The argument is invalid. The context is null.\n",
        "100%",
    ),
    "a model writes a traceback": (
        prefixed("(TaskRunner pid=2) ", main_traceback("NameError: name 'x' is not defined"))
        + STEPS,
        STEPS,
    ),
    "a model writes of a crash": ("(TaskRunner pid=2) Segmentation fault\n" + FINISHED, FINISHED),
    "a model's last words name an error": (GENERATED + "TypeError: is what you get\n", GENERATED),
    "a prompt quotes a log": (
        "INFO 03-01 10:00:00 [log.py:1] prompt: 'ERROR 03-01 10:00:00 CUDA out of memory'\n",
        "INFO 03-01 10:00:00 [log.py:1] prompt: '",
    ),
    "an error that every step prints": (ACTOR_ERROR + STEPS + ACTOR_ERROR, STEPS),
    "one handler catches all sorts": (
        caught("KeyError: 1") + STEPS + caught("TimeoutError"),
        STEPS,
    ),
    "Ray prints a repeated error without its frames": (
        caught("ValueError: no action in the reply: up")
        + STEPS
        + "(Agent pid=6) ValueError: no action in the reply: down\n",
        STEPS,
    ),
    "a reward function first fails at the end": (
        STEPS + caught("KeyError: 1", "compute_score"),
        "compute_score",
    ),
    "a slow request is answered": (SERVER_UP + WAITING * 2 + ANSWERED, ANSWERED),
    "a second try wakes the engine": (SERVER_UP + WAKING_FAILS + WOKE + ANSWERED, WOKE),
    "CANN logs an error of its own": (
        STEPS + "[ERROR] GE(9,python3):2025-03-01-10:00:00.1 [graph.cc:1]9 no session to end\n",
        STEPS,
    ),
    "memory runs out and the run goes on": (
        traceback("torch.OutOfMemoryError: CUDA out of memory.") + STEPS,
        STEPS,
    ),
    "a busy port is passed over": ("Port 80 is already in use, trying port 81\n", "trying port"),
}


@pytest.mark.parametrize(("log", "excuse"), CASES.values(), ids=CASES)
def test_noise_is_not_a_failure_while_its_excuse_stands(log, excuse):
    assert triage_text(log) == Triage()
    assert triage_text(log.replace(excuse, "")).failed


@pytest.mark.parametrize(
    "log",
    [
        "",
        "WARNING 03-01 10:00:00 [a.py:1] Failed to import from vllm._C with ImportError('x')\n",
        "(raylet) [2025-03-01 10:00:00,1 E 1 1] monitor.cc:1: /tmp/ray is over 95% full\n",
        "INFO 03-01 10:00:00 [shm.py:1] No available shared memory broadcast block found\n",
        WAITING * 9,
        "n1:7:9 [0] net.cc:1 NCCL WARN Call to ibv_reg_mr failed\n",
        "[EVENT] HCCL(9,python3):2025-03-01-10:00:00.1 [op.cc:1] timeout is 1800 s\n",
        "[ERROR] RUNTIME(9,python3):2025-03-01-10:00:00.1 [api.cc:1]9 GetDevice:ctx is NULL!\n",
        "n1:7:9 [0] NCCL INFO NET/Plugin: libnccl-net.so: cannot open shared object file\n",
        "+ python3 -m train data.truncation=error\n{'truncation': 'error'}\n",
        "========== 3 passed, 1 xfailed in 1.00s ==========\n",
    ],
)
def test_everyday_alarms_are_not_failures(log):
    assert not triage_text(log).failed
