"""Builds logs for triage's tests."""

SERVER_UP = (
    "INFO 03-01 09:59:00 [loader.py:1] Model loading took 1.0 GiB\n"
    "INFO:     Application startup complete.\n"
)
ANSWERED = 'INFO:     127.0.0.1:5000 - "POST /v1/completions HTTP/1.1" 200 OK\n'
STEPS = "".join(f"(TaskRunner pid=2) step:{step} - actor/entropy:0.2\n" for step in (1, 2, 3))
WAITING = (
    "(EngineCore pid=5) INFO 03-01 10:00:00 [shm.py:1] No available shared memory broadcast "
    "block found in 60 seconds.\n"
)
WAKING_FAILS = (
    "ERROR 03-01 10:00:00 [core.py:1] Invocation of wake_up method failed\n"
    "ERROR 03-01 10:00:00 [core.py:1] RuntimeError: NPU out of memory.\n"
)
TIMEOUT = (
    "[rank0]:[E301 10:10:00.1 ProcessGroupNCCL.cpp:6] [Rank 0] Watchdog caught collective "
    "operation timeout: WorkNCCL(SeqNum=9, OpType=BROADCAST) ran for 600001 milliseconds\n"
)


def prefixed(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def request(what, status=200):
    return f'INFO:     127.0.0.1:5000 - "{what} HTTP/1.1" {status}\n'


def frame(path, function):
    return f'  File "{path}", line 7, in {function}\n    work()\n'


def traceback(error, path="/site-packages/vllm/worker.py", function="run"):
    return f"Traceback (most recent call last):\n{frame(path, function)}{error}\n"


def main_traceback(error):
    inner = frame("/site-packages/vllm/llm.py", "run")
    return traceback(inner + error, "/job/run.py", "<module>")


ENGINE_DEAD = prefixed(
    "(APIServer pid=1) ERROR 03-01 10:01:00 [async_llm.py:5] ",
    traceback("vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue."),
)


def engine_error(error, process="EngineCore", clock="10:00:00"):
    prefix = f"({process} pid=5) ERROR 03-01 {clock} [core.py:9] "
    return prefixed(prefix, "WorkerProc hit an exception.\n" + traceback(error)) + ENGINE_DEAD


def ray_failure(error):
    wrapper = "ray.exceptions.RayTaskError(ImportError): ray::TaskRunner.run() (pid=2, ip=::1)\n"
    remote = wrapper + frame("/verl/trainer/ray_trainer.py", "fit")
    return "Error executing job with overrides: []\n" + traceback(remote + remote + error)
