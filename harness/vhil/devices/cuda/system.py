"""What the CUDA stack needs of the host, beyond the driver."""

import ctypes
import errno
import importlib.util
import os
import shutil
from pathlib import Path

from vhil.core.device_plugin import Check

_PIDFD_GETFD = 438  # The same on every architecture.
_PTRACE_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")
_USUAL_TOOLKIT = "/usr/local/cuda"
_SAMPLER = "VLLM_USE_FLASHINFER_SAMPLER"


def can_take_descriptors() -> bool:
    """Sharing an expandable segment takes `pidfd_getfd` on a sibling, which containers deny."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.syscall(_PIDFD_GETFD, -1, -1, 0)
    allowed = ctypes.get_errno() == errno.EBADF
    scope = int(_PTRACE_SCOPE.read_text()) if _PTRACE_SCOPE.exists() else 0
    return allowed and (scope == 0 or (scope < 3 and os.geteuid() == 0))


def find_compiler() -> str | None:
    """Where FlashInfer looks. A toolkit that is named is the only one tried."""
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return shutil.which("nvcc", path=Path(home, "bin"))
    return shutil.which("nvcc") or shutil.which("nvcc", path=Path(_USUAL_TOOLKIT, "bin"))


def check_compiler() -> Check:
    if found := find_compiler():
        return Check("nvcc", "ok", found)
    return Check(
        "nvcc",
        "warn",
        "not found, so an engine that has to build a FlashInfer or DeepGEMM kernel cannot start",
        "Install the CUDA toolkit or flashinfer-jit-cache, or set CUDA_HOME.",
    )


def sampler_environment() -> dict[str, str]:
    """vLLM samples as it starts, and has no fallback for a FlashInfer kernel that cannot build."""
    return {_SAMPLER: "0"} if _SAMPLER not in os.environ and _sampler_lacks() else {}


def check_sampler() -> Check:
    if _SAMPLER in os.environ:
        return Check("sampler", "ok", f"{_SAMPLER}={os.environ[_SAMPLER]} is inherited")
    if not (lacking := _sampler_lacks()):
        return Check("sampler", "ok", "left to vLLM")
    return Check(
        "sampler",
        "warn",
        f"FlashInfer's cannot be built without {' and '.join(lacking)}, so it goes untested: "
        f"engines get {_SAMPLER}=0, unless the profile sets that",
        "Install flashinfer-jit-cache, or put what is missing on PATH.",
    )


def _sampler_lacks() -> list[str]:
    """The build tools that are missing. Prebuilt kernels need none."""
    if importlib.util.find_spec("flashinfer_jit_cache"):
        return []
    tools = {"nvcc": find_compiler(), "ninja": shutil.which("ninja")}
    return [name for name, path in tools.items() if not path]
