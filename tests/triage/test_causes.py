"""Failing logs, written here in the shapes that real ones take."""

import pytest

from triage.logs import (
    ANSWERED,
    ENGINE_DEAD,
    SERVER_UP,
    STEPS,
    TIMEOUT,
    WAITING,
    WAKING_FAILS,
    engine_error,
    main_traceback,
    prefixed,
    ray_failure,
    request,
    traceback,
)
from vhil.triage import triage_text

KINDS = {
    "device-memory-fault": [
        "torch.AcceleratorError: CUDA error: an illegal memory access was encountered",
        "RuntimeError: CUDA error: device-side assert triggered",
    ],
    "operator-failure": [
        "RuntimeError: call aclnnSwiGlu failed, detail:EZ1001: dtype is not supported",
        "RuntimeError: The current operator cat does not support this format.",
        "RuntimeError: CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling `cublasGemmEx(h)`",
        "RuntimeError: ACL stream synchronize failed, error code:507035",
        "triton.runtime.errors.OutOfResources: out of resource: shared memory",
    ],
    "device-oom": [
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
        "ValueError: No available memory for the cache blocks.",
        "ValueError: Free memory on device (3.1/79.2 GiB) on startup is less than desired",
    ],
    "host-oom": [
        "ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory.",
        "OSError: [Errno 12] Cannot allocate memory",
        "MemoryError",
        "RuntimeError: can't start new thread",
    ],
    "api-drift": [
        "TypeError: Worker.sleep() got an unexpected keyword argument 'level'",
        "ModuleNotFoundError: No module named 'vllm.lora.models'",
        "ImportError: /site/ops.so: undefined symbol: _ZN3c105Error",
    ],
    "missing-dependency": [
        "ModuleNotFoundError: No module named 'flash_attn'",
        "ImportError: libatb.so: cannot open shared object file: No such file or directory",
    ],
    "driver-mismatch": [
        "RuntimeError: The NVIDIA driver on your system is too old (found version 11080).",
        "RuntimeError: CUDA error: no kernel image is available for execution on the device",
    ],
    "collective-timeout": [
        "torch.distributed.DistStoreError: Timed out after 601 seconds. 3/4 clients joined.",
        "TimeoutError: RPC call to sample_tokens timed out.",
    ],
    "hardware-fault": [
        "RuntimeError: CUDA error: uncorrectable ECC error encountered",
        "RuntimeError: ACL stream synchronize failed, error code:507010",
    ],
    "port-in-use": ["zmq.error.ZMQError: Address already in use (addr='tcp://127.0.0.1:5557')"],
    "shm-or-disk-full": ["OSError: [Errno 122] Disk quota exceeded: 'ckpt/model.pt'"],
    "model-unavailable": ["RuntimeError: Cannot find any model weights with `/models/x`"],
    "bad-config": [
        "ValueError: Total number of attention heads (14) must be divisible by 4.",
        "AssertionError: Expandable segments are not compatible with memory pool.",
        "RuntimeError: Tensors allocated with expandable_segments:True cannot be shared",
        "RuntimeError: Can't swap an already initialized allocator",
    ],
    "python-error": [
        "AttributeError: 'NoneType' object has no attribute 'shape'",
        "RuntimeError: self.storage_offset() must be divisible by 4 to view Byte as Float",
        "AssertionError",
        "widgets.Overheated: nobody has seen this one before",
        "struct.error: unpack requires a buffer of 4 bytes",
    ],
    "killed": [
        "RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.",
        "RuntimeError: Engine process (pid 7) died.",
    ],
}


@pytest.mark.parametrize("wrap", [engine_error, ray_failure, main_traceback])
@pytest.mark.parametrize(("kind", "error"), [(k, e) for k in KINDS for e in KINDS[k]])
def test_each_kind_is_found_under_each_wrapper(wrap, kind, error):
    harmless = traceback("ImportError: cannot import name 'fast_path'")
    log = harmless + SERVER_UP + wrap(error)

    triage = triage_text(log)

    assert (triage.failed, triage.kind, triage.message) == (True, kind, error)
    assert log.split("\n")[triage.line_number - 1] == triage.line
    assert triage.advice


HANDLING = "\nDuring handling of the above exception, another exception occurred:\n\n"
DIRECT = "\nThe above exception was the direct cause of the following exception:\n\n"
WORKER_DIED = (
    "(raylet) A worker died or was killed while executing a task. It may be the OOM killer.\n"
    + ray_failure("ray.exceptions.ActorDiedError: The actor died unexpectedly.")
)
INSPECTION = prefixed(
    "ERROR 03-01 10:00:00 [registry.py:4] ",
    "Error in inspecting model architecture 'Tiny'\n"
    + traceback("subprocess.CalledProcessError: Command 'x' returned non-zero exit status 1.")
    + DIRECT
    + traceback("RuntimeError: Error raised in subprocess:")
    + traceback("ValueError: a wheel is off"),
)
INVALID = "pydantic_core.ValidationError: 1 validation error for ModelConfig\n  Value error, "
NCCL = "n1:7:9 [0] net.cc:1 NCCL WARN "
CANN = "[FUNC:Check][FILE:op.cpp][LINE:9]"

CASES = {
    "status requests follow a failure": (
        SERVER_UP
        + traceback("RuntimeError: CUDA out of memory.")
        + "".join(map(request, ["GET /version", "POST /tokenize", "POST /sleep?level=1"])),
        "device-oom",
        "out of memory",
    ),
    "streams are opened on an engine that never woke": (
        SERVER_UP + WAKING_FAILS + ANSWERED * 9,
        "device-oom",
        "out of memory",
    ),
    "streams are opened after a crash": (
        SERVER_UP + "Fatal Python error: Segmentation fault\n" + ANSWERED * 9,
        "killed",
        "Segmentation",
    ),
    "streams are opened after a timeout": (
        SERVER_UP + TIMEOUT + ANSWERED * 9,
        "collective-timeout",
        "Watchdog",
    ),
    "a server waits until it is stopped": (
        SERVER_UP + WAITING * 3 + request("GET /health") + "INFO:     Shutting down\n",
        "collective-timeout",
        "No available",
    ),
    "a trainer's engine waits until the log ends": (
        STEPS + WAITING,
        "collective-timeout",
        "No available",
    ),
    "a wait gives way to a death": (
        SERVER_UP + WAITING + "ERROR: Worker proc VllmWorker-1 died unexpectedly.\n",
        "killed",
        "VllmWorker-1",
    ),
    "the devices never come": (
        "INFO 03-01 10:00:00 [ray.py:1] Waiting for creating a placement group for 70 seconds\n",
        "bad-config",
        "placement group",
    ),
    "a request fails as one did before": (
        SERVER_UP
        + (
            ANSWERED
            + prefixed("ERROR: ", traceback("KeyError: 1"))
            + request("POST /v1/completions", 500)
        )
        * 2,
        "python-error",
        "KeyError",
    ),
    "a second launch fails as the first did": (
        ("INFO: vLLM API server version 1\n" + traceback("KeyError: 1")) * 2,
        "python-error",
        "KeyError",
    ),
    "a thread cannot be made": (
        STEPS + "(W pid=3) OpenBLAS blas_thread_init: pthread_create failed for 9\n" + WORKER_DIED,
        "host-oom",
        "pthread_create",
    ),
    "a warning explains a wrapper": (
        NCCL + "Cuda failure 2 'out of memory'\n" + engine_error("RuntimeError: cancelled"),
        "device-oom",
        "Cuda failure",
    ),
    "a warning explains a timeout": (
        NCCL + "NET/IB: Got completion from peer 192.0.2.1 with status=5\n" + TIMEOUT,
        "collective-timeout",
        "Got completion",
    ),
    "an unknown warning explains its library's error": (
        NCCL + "the ring is square\n" + engine_error("RuntimeError: NCCL error: internal error"),
        "collective-timeout",
        "is square",
    ),
    "so does one of HCCL's": (
        "[WARNING] HCCL(9,python3):2025-03-01-10:00:00.1 [link.cc:1] link to rank 3 failed\n"
        + engine_error("RuntimeError: HCCL function error: HcclAllreduce, error code is 4"),
        "collective-timeout",
        "rank 3",
    ),
    "but not another library's error": (
        NCCL + "the ring is square\n" + engine_error("RuntimeError: CUDA error: invalid argument"),
        "operator-failure",
        "invalid argument",
    ),
    "a compiler speaks below a banner": (
        main_traceback(
            "triton.compiler.errors.MLIRCompilationError:\n///---[ERROR][Triton][BEG]---\n"
            '[Lower] encounters error:\nloc("k.mlir":1:1): error: Failed to run the pipeline\n'
            'loc("k.mlir":4:2): error: a stride of 0 is not supported'
        ),
        "operator-failure",
        "stride of 0",
    ),
    "a compiler's dump parts its reason from the exception": (
        "LLVM ERROR: no such rounding\n"
        + "#loc = loc(unknown)\n" * 2
        + "".join(f"  %{n} = arith.constant\n" for n in range(350))
        + engine_error("RuntimeError: PassManager::run failed"),
        "operator-failure",
        "rounding",
    ),
    "the reason is under a headline about tiling": (
        engine_error(
            "RuntimeError: call aclnnRope failed, error code is 561002\n"
            "[PID: 5] 10:00:00.1 Execution_Error(EZ1008): Failed to execute tiling function.\n"
            f"        the last axis must be 64 or 128.{CANN}\n        Tiling failed.{CANN}"
        ),
        "operator-failure",
        "last axis",
    ),
    "the reason is under a headline that points elsewhere": (
        engine_error(
            "RuntimeError: The Inner error is reported as above.\n"
            f"        rtMalloc execute failed, reason=[driver error:out of memory]{CANN}"
        ),
        "device-oom",
        "rtMalloc",
    ),
    "an excerpt begins inside CANN's reasons": (
        prefixed("ERROR: ", f"no device type{CANN}\nrtSetDevice failed, reason=[device id error]"),
        "bad-config",
        "device id",
    ),
    "an unknown wrapper quotes a traceback": (
        main_traceback("RuntimeError: The helper gave up. It said:\n")
        + traceback("ModuleNotFoundError: No module named 'einops'"),
        "missing-dependency",
        "einops",
    ),
    "an actor fails to import": (
        ray_failure("RuntimeError: The actor with name W failed to import on the worker.\n")
        + traceback("ImportError: cannot import name 'Rope'"),
        "api-drift",
        "Rope",
    ),
    "cleanup fails while the cause is handled": (
        traceback("ValueError: bad shape") + HANDLING + main_traceback("OSError: closed"),
        "python-error",
        "bad shape",
    ),
    "a lookup miss is explained": (
        traceback("KeyError: 'tiny'") + HANDLING + main_traceback("ValueError: no such family"),
        "python-error",
        "no such family",
    ),
    "a network error is explained": (
        traceback("socket.gaierror: [Errno -3] Temporary failure in name resolution")
        + DIRECT
        + main_traceback("OSError: We couldn't connect to 'https://hub.invalid' to load it"),
        "model-unavailable",
        "couldn't connect",
    ),
    "the reason is in the next line": (
        main_traceback(INVALID + "dtype int3 is unknown [type=value_error]"),
        "bad-config",
        "dtype int3",
    ),
    "a subprocess's traceback is quoted": (
        INSPECTION + main_traceback(INVALID + "Model architectures failed to be inspected."),
        "python-error",
        "a wheel is off",
    ),
    "the compiler speaks first": (
        "/tmp/k/main.c:5:10: fatal error: Python.h: No such file or directory\n"
        + engine_error("CalledProcessError: Command '['gcc']' returned non-zero exit status 1."),
        "missing-dependency",
        "Python.h",
    ),
    "a waiter is printed before the culprit": (
        TIMEOUT + prefixed("[rank1]: ", main_traceback("IndexError: list index out of range")),
        "python-error",
        "IndexError",
    ),
    "a waiter hides behind an operator's error": (
        engine_error(
            "RuntimeError: The Inner error is reported as above.\n"
            "EI0002: [PID: 5] The wait execution of the Notify register times out.",
            "Worker_TP0",
        )
        + engine_error("KeyError: 'req-7'", "Worker_TP1"),
        "python-error",
        "req-7",
    ),
    "a port fails long before the timeout": (
        "[ERROR] HCCL(9,python3):2025-03-01-10:00:00.1 listen on port[16666] fail. Check "
        "whether the port is been using by other process.\n" + TIMEOUT,
        "port-in-use",
        "16666",
    ),
    "clocks outrank file order": (
        engine_error("ValueError: second", "Worker_TP0", "10:00:30")
        + engine_error("TypeError: first", "Worker_TP1", "10:00:05"),
        "python-error",
        "first",
    ),
    "the reason is on a warning line": (
        "n1:7:9 [0] shm.cc:1 NCCL WARN Error while creating shared memory segment /dev/shm/n\n"
        + engine_error("RuntimeError: NCCL error: unhandled system error"),
        "shm-or-disk-full",
        "/dev/shm",
    ),
    "an inner code follows the exception": (
        engine_error(
            "RuntimeError: call aclnnCat failed, error code is 361001\n"
            "[ERROR] 2025-03-01-10:00:00 (PID:5, Device:0, RankID:-1) ERR00100 PTA call acl api "
            "failed\n[PID: 5] 10:00:00.1 Memory_Allocation_Failure(EL0004): Failed to allocate it."
        ),
        "device-oom",
        "EL0004",
    ),
    "storage space means streams": (
        engine_error(
            "RuntimeError: NPU function error: CaptureBegin, error code is 207005\n"
            "        Check the remaining storage space in the hardware environment.\n"
            "EE9999: [PID: 5] [SqCqManage]Alloc sq cq fail, stream_id=1984"
        ),
        "operator-failure",
        "Alloc sq cq",
    ),
    "a device fault leads to an unrelated exception": (
        "[rank2]:[E301 10:00:00.1 x.cpp:1] watchdog: an illegal memory access was encountered\n"
        + ANSWERED * 2
        + engine_error("IndexError: pop from empty list"),
        "device-memory-fault",
        "illegal memory",
    ),
    "an abort explains a dead worker": (
        STEPS
        + "(WorkerDict pid=3) LLVM ERROR: Failed to lower a loop\n"
        + "(WorkerDict pid=3) Fatal Python error: Aborted\n"
        + WORKER_DIED,
        "operator-failure",
        "LLVM ERROR",
    ),
    "an unknown native exception": (
        "terminate called after throwing an instance of 'X'\n  what():  gasket blown\nAborted\n",
        "python-error",
        "gasket",
    ),
    "a crash outranks its aftermath": (
        "Fatal Python error: Segmentation fault\n" + main_traceback("ValueError: no reply"),
        "killed",
        "Segmentation",
    ),
    "a reward function's traceback is no cause": (
        STEPS
        + prefixed("(Task pid=2) ", traceback("TypeError: no", "/s/math_verify/grader.py"))
        + WORKER_DIED,
        "killed",
        "A worker died",
    ),
    "the engine vanishes": (
        SERVER_UP
        + "ERROR 03-01 10:00:00 [c.py:1] Engine core proc EngineCore_DP0 died unexpectedly.\n"
        + ENGINE_DEAD,
        "killed",
        "died unexpectedly",
    ),
    "figures lag behind a death": (
        "ERROR 03-01 10:00:00 [e.py:1] Worker proc VllmWorker-1 died unexpectedly.\n"
        "INFO 03-01 10:00:05 [l.py:1] Avg generation throughput: 75.4 tokens/s\n",
        "killed",
        "VllmWorker-1",
    ),
    "a dead engine's server answers on": (
        SERVER_UP + engine_error("KeyError: 'x'") + ANSWERED * 50,
        "python-error",
        "KeyError",
    ),
    "buffered output follows the failure": (
        ray_failure("ValueError: nan loss") + STEPS * 10,
        "python-error",
        "nan loss",
    ),
    "the last validation fails": (
        STEPS + "Training Progress: 100%|##| 3/3\n" + ray_failure("KeyError: 'reward'"),
        "python-error",
        "reward",
    ),
    "a later job shares the log": (
        SERVER_UP
        + "INFO:     Shutting down\n"
        + traceback("KeyError: 'w'", function="load_weights"),
        "python-error",
        "KeyError",
    ),
    "a script says it is done whatever happened": (
        STEPS + "run.sh: line 9: 41 Killed     python3 -m train\nTraining completed\n",
        "killed",
        "41 Killed",
    ),
    "the scheduler ends a training run": (
        STEPS + "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 10:00 DUE TO TIME LIMIT ***\n",
        "killed",
        "TIME LIMIT",
    ),
    "the scheduler explains a kill": (
        "run.sh: line 9: 41 Killed  python3\nslurmstepd: error: Detected 1 oom_kill event in 7\n",
        "host-oom",
        "oom_kill",
    ),
    "a parser rejects a flag": ("vllm serve: error: no such mode\n", "python-error", "such mode"),
    "an unknown complaint ends the log": (
        "INFO 03-01 10:00:00 [a.py:1] starting\nERROR 03-01 10:00:01 [a.py:2] the frob is stuck\n",
        "python-error",
        "frob",
    ),
    "pytest reports a failure": (
        "tests/test_a.py:3: in test_a\n    assert f() == 2\nE   assert 1 == 2\n"
        "========== 1 failed, 2 passed in 1.00s ==========\n",
        "python-error",
        "assert 1 == 2",
    ),
    "newlines were lost": (
        engine_error("KeyError: 'lost'").replace("\n", " "),
        "python-error",
        "KeyError: 'lost'",
    ),
    "source text names an error": (
        main_traceback("ValueError: late").replace("work()", "fail('CUDA out of memory')"),
        "python-error",
        "late",
    ),
    "a card leaves the bus": (
        "[9.1] NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.\n",
        "hardware-fault",
        "79",
    ),
    "an Xid that software can raise": (
        "[9.1] NVRM: Xid (PCI:0000:3b:00): 43, pid=5, name=python\n",
        "device-memory-fault",
        "43",
    ),
}


@pytest.mark.parametrize(("log", "kind", "words"), CASES.values(), ids=CASES)
def test_the_first_cause(log, kind, words):
    triage = triage_text(log)

    assert triage.kind == kind
    assert words in triage.line
