"""Packs a user's own suites for nodes that do not have them, and unpacks them there."""

import os
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from vhil.core.errors import UsageError
from vhil.core.locations import ROOT, SUITES
from vhil.fleet.messages import SuiteBundle
from vhil.run.config_files import pythonpath_in

_MOST_BYTES = 32 << 20
_MOST_FILES = 5000
# A folder with one of these is an environment or a run's results.
_NO_PART_OF_A_SUITE = {"pyvenv.cfg", "conda-meta", "results.jsonl"}


def pack(
    paths: Sequence[str], pytest_arguments: Sequence[str], config_file: Path | None = None
) -> SuiteBundle:
    """`paths` are absolute, and may end in a test's name."""
    sent, folders = [], set(_pythonpath(config_file) if config_file else ())
    for argument in paths:
        name, separator, test = argument.partition("::")
        path = Path(name)
        if path.is_relative_to(SUITES):
            path = path.relative_to(ROOT)
        else:
            folders.add(path if path.is_dir() else path.parent)
        sent.append(f"{path}{separator}{test}")
    files: dict[str, bytes] = {}
    room = _MOST_BYTES
    for folder in sorted(folders):
        try:
            for file in (file for file in _files_of(folder, config_file) if str(file) not in files):
                room -= file.stat().st_size
                if room < 0 or len(files) == _MOST_FILES:
                    raise UsageError(
                        f"{folder} is too large to send to the nodes: the limit is "
                        f"{_MOST_BYTES >> 20} MB in {_MOST_FILES:,} files, passed at {file}. "
                        "Give the suite, and each entry of its `pythonpath`, a folder of its own, "
                        "and keep large data on the nodes."
                    )
                files[str(file)] = file.read_bytes()
        except OSError as error:
            raise UsageError(
                f"cannot send {error.filename} to the nodes: {error.strerror}. "
                "Make it readable, or move it out of the suite's folder."
            ) from None
    config = str(config_file) if config_file else None
    return SuiteBundle(sent, list(pytest_arguments), files, str(Path.cwd()), config)


def _pythonpath(config_file: Path) -> Iterator[Path]:
    for entry in pythonpath_in(config_file):
        folder = Path(os.path.normpath(config_file.parent / entry))
        if Path(entry).is_absolute() or folder.is_file():
            raise UsageError(
                f"{config_file}: cannot send the `pythonpath` entry {entry} to the nodes. Name a "
                "folder relative to that file, install the code on the nodes, or run without --ray."
            )
        if folder.is_dir():
            yield folder


def _read_above(folder: Path, config_file: Path | None) -> list[Path]:
    """What pytest may read in the folders above a suite."""
    if config_file is None:
        return [parent / "conftest.py" for parent in folder.parents if parent not in SUITES.parents]
    inside = [parent for parent in folder.parents if parent.is_relative_to(config_file.parent)]
    # These decide a module's name, and may lie above the configuration file.
    packages = takewhile(Path.is_file, (each / "__init__.py" for each in (folder, *folder.parents)))
    modules = [parent / name for parent in inside for name in ("conftest.py", "__init__.py")]
    return [config_file, *modules, *packages]


def _files_of(folder: Path, config_file: Path | None) -> Iterator[Path]:
    yield from filter(Path.is_file, _read_above(folder, config_file))
    seen: set[Path] = set()
    for here, below, names in os.walk(folder, onerror=_raise, followlinks=True):
        real = Path(here).resolve()
        if real in seen or (seen and _NO_PART_OF_A_SUITE & {*below, *names}):
            below.clear()
            continue
        seen.add(real)
        below[:] = sorted(name for name in below if name[0] != "." and name != "__pycache__")
        yield from filter(Path.is_file, (Path(here, name) for name in names if name[0] != "."))


def _raise(error: OSError) -> None:
    raise error


def unpack(bundle: SuiteBundle, top: Path) -> tuple[Path, list[str]]:
    """Returns the folder to run pytest in, and its paths.

    The driver's layout is rebuilt under `top`, so that each test has the id that it has there.
    """

    def mirrored(path: str) -> Path:
        return top / path.lstrip("/")

    for name, content in bundle.files.items():
        mirrored(name).parent.mkdir(parents=True, exist_ok=True)
        mirrored(name).write_bytes(content)
    working_folder = mirrored(bundle.working_folder)
    working_folder.mkdir(parents=True, exist_ok=True)
    # Joined as text, since a test's parameters may hold what a path would lose.
    return working_folder, [f"{top}{p}" if p[0] == "/" else f"{ROOT}/{p}" for p in bundle.paths]
