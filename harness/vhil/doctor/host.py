"""Shared memory, disk, host memory and the lease folder."""

import os
import re
import shutil
import stat
import tempfile
from pathlib import Path

import psutil

from vhil.core.device_plugin import Check
from vhil.core.locations import cache_dir, lease_dir

SHARED_MEMORY = Path("/dev/shm")
CGROUP = Path("/sys/fs/cgroup")
OWN_CGROUP = Path("/proc/self/cgroup")
MOUNTS = Path("/proc/self/mountinfo")
CONTAINER_MARKERS = (Path("/.dockerenv"), Path("/run/.containerenv"))

_MB = 2**20
_GB = 2**30


def host_checks(accelerator: bool) -> list[Check]:
    return [shared_memory(), disk(), host_memory(), lease_folder(shared=accelerator)]


def _amount(name: str, free: int, where: str, least: int, ample: int, advice: str) -> Check:
    detail = f"{_size(free)} free{where}"
    if free >= ample:
        return Check(name, "ok", detail)
    detail += f"; tests may need {_size(ample)}"
    return Check(name, "fail" if free < least else "warn", detail, advice)


def _size(count: int) -> str:
    return f"{count / _GB:.1f} GB" if count >= _GB else f"{count // _MB} MB"


def shared_memory() -> Check:
    advice = (
        "Remove what dead jobs left there, or start the container with a larger one, "
        "such as `--shm-size 8g`."
    )
    try:
        free = shutil.disk_usage(SHARED_MEMORY).free
    except OSError as error:
        return Check("/dev/shm", "fail", error.strerror or str(error), "Mount a tmpfs there.")
    return _amount("/dev/shm", free, "", 16 * _MB, _GB, advice)


def disk() -> Check:
    """The fullest of the places that every run writes to."""
    places = {"VHIL_CACHE_DIR": cache_dir(), "TMPDIR": Path(os.environ.get("TMPDIR") or "/tmp")}
    free = {name: shutil.disk_usage(_nearest_existing(path)).free for name, path in places.items()}
    fullest = min(free, key=free.__getitem__)
    advice = f"Free some space, or point {fullest} at a larger disk."
    return _amount("disk", free[fullest], f" for {places[fullest]}", 100 * _MB, 5 * _GB, advice)


def _nearest_existing(path: Path) -> Path:
    return next(filter(os.path.exists, (path, *path.absolute().parents)))


def host_memory() -> Check:
    free, where = psutil.virtual_memory().available, ""
    allowed = _cgroup_headroom()
    if allowed is not None and allowed < free:
        free, where = allowed, " under this job's memory limit"
    advice = "End other jobs, raise the memory limit, or run fewer tests at once."
    return _amount("host memory", free, where, 256 * _MB, 4 * _GB, advice)


def _cgroup_headroom() -> int | None:
    """The least room under any limit that applies, with the page cache counted as free."""
    own = re.search(r"^0::/(.*)", _read(OWN_CGROUP), re.MULTILINE)
    group = Path(own[1] if own else "")
    candidates = [(CGROUP / path, "memory.max", "anon") for path in (group, *group.parents)]
    candidates.append((CGROUP / "memory", "memory.limit_in_bytes", "total_rss"))
    rooms = []
    for folder, limit_file, used_name in candidates:
        limit = _read(folder / limit_file).strip()
        used = re.search(rf"^{used_name} (\d+)", _read(folder / "memory.stat"), re.MULTILINE)
        if limit.isdecimal():
            rooms.append(max(0, int(limit) - (int(used[1]) if used else 0)))
    return min(rooms, default=None)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def lease_folder(shared: bool) -> Check:
    """`shared` is whether other containers could be using the same devices."""
    name, folder = "lease folder", lease_dir()
    try:
        # The folder is left for the leases to make, with the permissions that they need.
        tempfile.TemporaryFile(dir=_nearest_existing(folder)).close()
    except OSError as error:
        return Check(
            name,
            "fail",
            f"cannot write in {folder}: {error.strerror}",
            "Make it a folder that all users can write in (mode 0777), or set VHIL_LEASE_DIR.",
        )
    if shared and _in_container() and _is_private(folder):
        return Check(
            name,
            "warn",
            f"{folder} looks private to this container, so jobs in others will not see its leases",
            "Mount one folder of the host into every container, and point VHIL_LEASE_DIR at it.",
        )
    if shared and folder.is_dir() and folder.stat().st_mode & stat.S_ISVTX:
        detail = f"{folder} has the sticky bit, so other users cannot lease there"
        return Check(name, "warn", detail, "Give it mode 0777.")
    return Check(name, "ok", str(folder))


def _in_container() -> bool:
    return (
        any(map(os.path.exists, CONTAINER_MARKERS))
        or any(name in os.environ for name in ("KUBERNETES_SERVICE_HOST", "container"))
        or _mount_of(Path("/"))[2] == "overlay"
    )


def _is_private(folder: Path) -> bool:
    point, source, kind = _mount_of(folder.resolve())
    # A folder of the host's own tmpfs, such as /run/lock/vhil, has a source below that one's root.
    fresh_tmpfs = kind == "tmpfs" and source == "/"
    return point == Path("/") or fresh_tmpfs or "kubernetes.io~empty-dir" in source


def _mount_of(path: Path) -> tuple[Path, str, str]:
    """The mount point, the folder that is mounted there, and the file system's type."""
    found = (Path("/"), "/", "")
    for mount in re.finditer(r"^\S+ \S+ \S+ (\S+) (\S+) .*? - (\S+)", _read(MOUNTS), re.MULTILINE):
        point = Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), mount[2]))
        if path.is_relative_to(point) and point.is_relative_to(found[0]):
            found = (point, mount[1], mount[3])
    return found
