"""What the CUDA stack needs of the host, beyond the driver."""

import ctypes
import errno
import os
import shutil
from pathlib import Path

from vhil.devices.protocol import Check

_PIDFD_GETFD = 438  # The same on every architecture.
_PTRACE_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")


def can_take_descriptors() -> bool:
    """Sharing an expandable segment takes `pidfd_getfd` on a sibling, which containers deny."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.syscall(_PIDFD_GETFD, -1, -1, 0)
    allowed = ctypes.get_errno() == errno.EBADF
    scope = int(_PTRACE_SCOPE.read_text()) if _PTRACE_SCOPE.exists() else 0
    return allowed and (scope == 0 or (scope < 3 and os.geteuid() == 0))


def find_compiler() -> str | None:
    home = os.environ.get("CUDA_HOME") or "/usr/local/cuda"
    return shutil.which("nvcc") or shutil.which("nvcc", path=Path(home, "bin"))


def check_compiler() -> Check:
    if found := find_compiler():
        return Check("nvcc", "ok", found)
    return Check(
        "nvcc",
        "warn",
        "not found, and vLLM builds FlashInfer's and DeepGEMM's kernels with it as it starts.",
        "Install the CUDA toolkit or flashinfer-jit-cache, or set CUDA_HOME.",
    )
