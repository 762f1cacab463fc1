"""The variables that every child starts from."""

import os
from pathlib import Path

from vhil.core.locations import cache_dir, require_writable
from vhil.process.debugger import debugger_environment
from vhil.profiles.choose import Target

_PRIVATE = {
    "VLLM_NO_USAGE_STATS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
# These caches are keyed by less than the stack's whole source, so they could hide a change in it.
_NO_GRAPH_CACHES = {
    "VLLM_DISABLE_COMPILE_CACHE": "1",
    "TORCHINDUCTOR_FX_GRAPH_CACHE": "0",
    "TORCHINDUCTOR_AUTOGRAD_CACHE": "0",
}
_QUIET = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TOKENIZERS_PARALLELISM": "false"}
# Inherited from a surrounding job, these would join a child to it.
_NOT_INHERITED = {
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT"),
    *("VLLM_PORT", "VLLM_API_KEY", "VERL_RAY_JOB_ID", "VERL_REPLICA_RANK"),
}
_NOT_INHERITED_PREFIXES = ("PYTEST_", "RAY_")
_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT")
# These default to a folder in HOME, which a container often mounts read-only.
_CACHES_IN_HOME = {"TRITON_CACHE_DIR": "triton", "FLASHINFER_WORKSPACE_BASE": "flashinfer"}


def require_caches(target: Target) -> None:
    """The stack would fail far from the cause, and be blamed for it."""
    environment = base_environment(target)
    for name in (*_CACHES, *_CACHES_IN_HOME):
        if value := environment.get(name):
            ours = Path(value).parent == cache_dir()
            # A relative path is in the child's own scratch folder.
            if Path(value).is_absolute():
                require_writable(Path(value), "VHIL_CACHE_DIR" if ours else name)


def base_environment(target: Target) -> dict[str, str]:
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in _NOT_INHERITED and not name.startswith(_NOT_INHERITED_PREFIXES)
    }
    # The profile's folders come first, as they do when the run's packages are listed.
    search_path = [source.get("PYTHONPATH") for source in (target.profile.environment, inherited)]
    home = target.profile.environment.get("HOME") or inherited.get("HOME", "")
    moved = {} if os.access(home, os.W_OK) else _CACHES_IN_HOME
    return {
        **{name: str(cache_dir() / folder) for name, folder in moved.items()},
        # Built kernels are keyed by their generated code, so they are safe to keep.
        "TORCHINDUCTOR_CACHE_DIR": str(cache_dir() / "kernels"),
        "VLLM_CACHE_ROOT": str(cache_dir() / "vllm"),
        **debugger_environment(),
        **inherited,
        **_PRIVATE,
        **_NO_GRAPH_CACHES,
        **_QUIET,
        **target.plugin.import_environment(),
        **target.profile.environment,
        "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
    }
