"""Reads a profile and those that it extends."""

import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from vhil.errors import UsageError
from vhil.locations import TARGETS
from vhil.profiles.schema import Profile
from vhil.spelling import suggest
from vhil.toml import read_toml


def find_profile(name: str, beside: Path | None = None) -> Path:
    """`name` is a built-in target, or a path, relative to the profile `beside` if there is one."""
    built_in = {path.stem: path for path in TARGETS.glob("*.toml")}
    if name in built_in:
        return built_in[name]
    path = (beside.parent if beside else Path.cwd()) / Path(name).expanduser()
    if path.is_file():
        return path.resolve()
    where = f"{beside}: " if beside else ""
    raise UsageError(
        f"{where}{name!r} is neither a built-in target nor a profile's path. "
        f"{suggest(name, built_in)}"
    )


def load_profile(path: Path) -> Profile:
    return Profile.model_validate(_merged_table(path, seen=()))


def _merged_table(path: Path, seen: tuple[Path, ...]) -> dict[str, Any]:
    if path in seen:
        circle = " -> ".join(str(step) for step in (*seen, path))
        raise UsageError(f"profiles extend each other in a circle: {circle}")
    table = read_toml(path)
    if isinstance(version := table.get("format_version"), int) and version > 1:
        raise UsageError(f"{path} is in format {version}, from a newer vhil. Upgrade vhil.")
    _anchor_model_paths(table, path.parent)
    if isinstance(base := table.get("extends"), str):
        table = _merge(_merged_table(find_profile(base, path), (*seen, path)), table)
    # Checked at each step, so that an error names the file that has it.
    try:
        Profile.model_validate(table)
    except ValidationError as error:
        problems = (f"{path}: {_explain(problem)}" for problem in error.errors())
        raise UsageError("\n".join(problems)) from None
    return table


def _anchor_model_paths(table: dict[str, Any], folder: Path) -> None:
    models = table.get("models")
    for source in models.values() if isinstance(models, dict) else ():
        if isinstance(source, dict) and isinstance(source.get("path"), str):
            source["path"] = str(folder / Path(source["path"]).expanduser())


def _merge(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Tables merge key by key, known issues add up, and anything else is replaced."""
    merged = {**base, **own}
    for key in base.keys() & own.keys():
        if isinstance(base[key], dict) and isinstance(own[key], dict):
            merged[key] = {**base[key], **own[key]}
        elif key == "known" and isinstance(own[key], list):
            merged[key] = own[key] + base[key]
    return merged


def _explain(problem: Mapping[str, Any]) -> str:
    location = problem["loc"]
    key = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in location)[1:]
    if problem["type"] == "extra_forbidden":
        return f"unknown key {key!r}. {suggest(location[-1], _section(location[:-1]).model_fields)}"
    if problem["type"] == "missing":
        inherit = ', or inherit it with extends = "cpu" or another' if len(location) == 1 else ""
        return f"the key {key!r} is missing. Add it{inherit}."
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}"
    expected = "Input should be a table" if problem["type"] == "model_type" else problem["msg"]
    return f"{key}: {expected}, not {problem['input']!r}"


def _section(location: tuple[str | int, ...]) -> type[BaseModel]:
    section: Any = Profile
    for part in location:
        if isinstance(part, str):
            annotation = section.model_fields[part].annotation
            section = (typing.get_args(annotation) or (annotation,))[0]
    return typing.cast(type[BaseModel], section)
