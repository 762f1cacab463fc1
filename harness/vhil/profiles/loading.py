"""Reads a profile and those that it extends."""

import os
import re
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from vhil.core.errors import UsageError
from vhil.core.locations import TARGETS, expanded
from vhil.core.spelling import suggest
from vhil.core.text import clip
from vhil.core.toml import read_toml
from vhil.profiles.schema import Profile

MOST_PROFILES = 16
# Linux starts no program that has a variable much longer.
MOST_ENVIRONMENT_BYTES = 100_000
_MOST_PROBLEMS = 20
_MAY_HOLD_SECRETS = ("environment", "engine")


def find_profile(name: str, beside: Path | None = None) -> Path:
    """`name` is a built-in target, or a path, relative to the profile `beside` if there is one."""
    built_in = {path.stem: path for path in TARGETS.glob("*.toml")}
    if name in built_in:
        return built_in[name]
    path = (beside.parent if beside else Path.cwd()) / expanded(name)
    if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        return path.resolve()
    where = f"{beside}: " if beside else ""
    raise UsageError(
        f"{where}{clip(name, 200)!r} is neither a built-in target nor a profile's path. "
        f"{suggest(name, built_in)}"
    )


def load_profile(path: Path) -> Profile:
    return Profile.model_validate(_merged_table(path, seen=()))


def required_folders(path: Path, profile: Profile) -> dict[str, Path]:
    """Where each folder in `[requires]` is. `profile` is what `path` holds."""
    folders: dict[str, Path] = {}
    for key in ("suites", "nightly_suites"):
        for name in (name for name in getattr(profile.requires, key) if "/" in name):
            source = _setting_requires(key, path)
            folder = source.parent / expanded(name)
            if not os.path.isdir(folder):  # noqa: PTH112 (a name may be too long)
                raise UsageError(
                    f"{source}: requires.{key} names {clip(name, 200)!r}, but "
                    f"{clip(str(folder), 500)} is not a folder. Restore it, or correct the entry: "
                    "it is relative to that profile."
                )
            if folders.setdefault(name, folder.resolve()) != folder.resolve():
                raise UsageError(
                    f"{path}: {name!r} stands for both {folders[name]} and {folder}. "
                    "Set requires.suites and requires.nightly_suites in the same profile."
                )
    return folders


def _setting_requires(key: str, path: Path) -> Path:
    """Of the profiles that `path` extends, and itself, the one whose `requires.KEY` stands."""
    while key not in (table := read_toml(path)).get("requires", {}):
        path = find_profile(table["extends"], path)
    return path


def _merged_table(path: Path, seen: tuple[Path, ...]) -> dict[str, Any]:
    if path in seen:
        circle = " -> ".join(str(step) for step in (*seen, path))
        raise UsageError(f"profiles extend each other in a circle: {circle}")
    if len(seen) == MOST_PROFILES:
        raise UsageError(
            f"{seen[0]}: `extends` chains more than the limit of {len(seen)} profiles."
        )
    table = read_toml(path)
    if isinstance(version := table.get("format_version"), int) and version > 1:
        raise UsageError(f"{path} is in format {version}, from a newer vhil. Upgrade vhil.")
    _anchor_model_paths(table, path.parent)
    if isinstance(base := table.get("extends"), str):
        table = _merge(_merged_table(find_profile(base, path), (*seen, path)), table)
    # Checked at each step, so that an error names the file that has it.
    try:
        # A profile that is only extended may leave these to the others.
        left_out = {"device": "any", "dtype": "float32"} if seen else {}
        environment = Profile.model_validate(left_out | table).environment
    except ValidationError as error:
        lines = [f"{path}: {clip(_explain(each), 500)}" for each in error.errors()[:_MOST_PROBLEMS]]
        if more := error.error_count() - len(lines):
            lines.append(f"{path}: and {more:,} more")
        raise UsageError("\n".join(lines)) from None
    if sum(len(f"{n}={v}".encode()) for n, v in environment.items()) > MOST_ENVIRONMENT_BYTES:
        limit = f"{MOST_ENVIRONMENT_BYTES:,} bytes"
        raise UsageError(f"{path}: environment is larger than the limit of {limit}.")
    return table


def _anchor_model_paths(table: dict[str, Any], folder: Path) -> None:
    models = table.get("models")
    for source in models.values() if isinstance(models, dict) else ():
        if isinstance(source, dict) and isinstance(source.get("path"), str):
            source["path"] = str(folder / expanded(source["path"]))


def _merge(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Tables merge key by key, listed entries add up, and anything else is replaced."""
    merged = {**base, **own}
    for key in base.keys() & own.keys():
        if isinstance(base[key], dict) and isinstance(own[key], dict):
            merged[key] = {**base[key], **own[key]}
        elif key in ("known", "quarantine", "accepted") and isinstance(own[key], list):
            merged[key] = own[key] + base[key]
    return merged


def _explain(problem: Mapping[str, Any]) -> str:
    location = problem["loc"]
    key = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in location)[1:]
    key = key.partition("=")[0]  # A whole NAME=value may have been written as the name.
    private = bool(location) and location[0] in _MAY_HOLD_SECRETS
    if problem["type"] == "extra_forbidden":
        return f"unknown key {key!r}. {suggest(location[-1], _section(location[:-1]).model_fields)}"
    if problem["type"] == "missing":
        inherit = ', or inherit it with extends = "cpu" or another' if len(location) == 1 else ""
        return f"the key {key!r} is missing. Add it{inherit}."
    if problem["type"] == "value_error":
        reason = str(problem["ctx"]["error"])
        return f"{key}: " + (re.sub(r"""=.*(['"])""", r"=...\1", reason) if private else reason)
    expected = "Input should be a table" if problem["type"] == "model_type" else problem["msg"]
    given = problem["input"]
    hidden = private or isinstance(given, dict | list)
    kind = "table" if isinstance(given, dict) else type(given).__name__
    return f"{key}: {expected}, not {f'this {kind}' if hidden else repr(given)}"


def _section(location: tuple[str | int, ...]) -> type[BaseModel]:
    section: Any = Profile
    for part in location:
        if isinstance(part, str):
            annotation = section.model_fields[part].annotation
            section = (typing.get_args(annotation) or (annotation,))[0]
    return typing.cast(type[BaseModel], section)
