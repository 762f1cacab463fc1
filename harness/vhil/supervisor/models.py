"""The models that tests ask for by role, made once and cached."""

import hashlib
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Concatenate, ParamSpec

from filelock import FileLock
from typing_extensions import TypeVarTuple, Unpack

from vhil.child.families import FAMILIES
from vhil.core.deferred import call, call_of, deferred_imports
from vhil.core.errors import UsageError
from vhil.core.locations import PACKAGE, cache_dir, cache_error
from vhil.core.packages import installed_version
from vhil.core.reading import open_input, read_within
from vhil.core.spelling import suggest
from vhil.profiles.schema import Models as Roles
from vhil.profiles.schema import ModelSource
from vhil.supervisor.children import Supervisor
from vhil.supervisor.workloads import workload_call

with deferred_imports():
    from vhil.child import tiny_models, user_models

P = ParamSpec("P")
Arguments = TypeVarTuple("Arguments")

_MAKERS = ("families.py", "tiny_models.py", "tiny_tokenizer.py", "user_models.py")
_MOST_CONFIG_MEGABYTES = 16


@dataclass(frozen=True)
class Model:
    role: str
    path: Path


def read_config(folder: Path) -> dict[str, Any]:
    """With the language model's own keys on top, where the model has other parts too."""
    path = folder / "config.json"
    try:
        with open_input(path) as stream:
            config = json.loads(read_within(stream, str(path), _MOST_CONFIG_MEGABYTES, seconds=5))
        own = {"architectures": {**config}.get("architectures")}
        return {**config, **(config.get("text_config") or {}), **own}
    except (FileNotFoundError, NotADirectoryError):
        problem = f"the model folder {folder} has no config.json"
    except OSError as error:
        problem = f"cannot read {path}: {error.strerror}"
    except (ValueError, TypeError, RecursionError):
        problem = f"{path} is not a JSON object"
    raise UsageError(f"{problem}. Check the profile.")


class Models:
    """Two seeds of one role have the same architecture, and no tensor in common."""

    def __init__(self, supervisor: Supervisor, run_seed: int, test_folder: Path = Path()) -> None:
        self._supervisor = supervisor
        self._run_seed = run_seed
        self._test_folder = test_folder

    def dense(self, seed: int = 0) -> Model:
        return self.get("dense", seed)

    def moe(self, seed: int = 0) -> Model:
        return self.get("moe", seed)

    def get(self, role: str, seed: int = 0) -> Model:
        if role not in (roles := {*FAMILIES, *Roles.model_fields}):
            raise UsageError(f"no model has the role {role!r}. {suggest(role, roles)}")
        source: ModelSource | None = getattr(self._supervisor.target.profile.models, role, None)
        drawn, dtype = 1000 * self._run_seed + seed, self._supervisor.target.dtype
        if source is None:
            path = self._made(role, tiny_models.make_tiny_model, role, drawn, dtype)
        elif source.layers:
            original = self._fetch(source)
            path = self._made(role, user_models.cut, original, source.layers, drawn, dtype)
        elif seed:
            path = self._made(role, user_models.perturb, self._fetch(source), drawn)
        else:
            path = self._fetch(source)
        config = read_config(path)
        origin = f"{source.hub or source.path}" if source else "tiny"
        cut = ", cut and with random weights" if source and source.layers else ""
        name = (
            f"{role}, seed {drawn}: {origin} ({config.get('model_type')}, "
            f"{config.get('num_hidden_layers', config.get('n_layer', '?'))} layers{cut})"
        )
        if name not in (named := self._supervisor.trial.record.models):
            named.append(name)
        return Model(role, path)

    def make(
        self,
        workload: Callable[Concatenate[Path, P], object] | str,
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Model:
        """`workload(folder, *args)` fills a folder, which is kept until its file changes."""
        maker = workload_call(workload, self._test_folder, (), {})
        source = maker.source.read_bytes() if isinstance(maker.source, Path) else maker.source
        recipe = repr((source, maker.name, args, kwargs, _makers_fingerprint()))
        folder = _cached(maker.name, recipe)

        def fill(draft: Path) -> None:
            work = workload_call(workload, self._test_folder, (draft, *args), kwargs)
            self._supervisor.run_on_host(work)

        _fill_once(folder, fill)
        return Model("", folder)

    def _fetch(self, source: ModelSource) -> Path:
        if source.path is None:
            download = call(user_models.download, str(source.hub), not source.layers)
            return self._supervisor.run_on_host(download)
        folder = Path(source.path)
        read_config(folder)
        if not source.layers and not any(folder.glob("*.safetensors")):
            raise UsageError(f"the model folder {folder} has no *.safetensors. Check the profile.")
        return folder

    def _made(
        self, role: str, maker: Callable[[Unpack[Arguments], Path], None], *args: Unpack[Arguments]
    ) -> Path:
        name = call_of(maker, (), {}).name
        recipe = repr((name, [_identity(arg) for arg in args], _makers_fingerprint()))
        folder = _cached(role, recipe)
        _fill_once(
            folder, lambda draft: self._supervisor.run_on_host(call_of(maker, (*args, draft), {}))
        )
        return folder


def _cached(name: str, recipe: str) -> Path:
    return cache_dir() / "models" / f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"


def _fill_once(folder: Path, fill: Callable[[Path], object]) -> None:
    """The folder appears whole or not at all, whoever else is making it or was killed doing so."""
    try:
        if folder.exists():
            return
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                draft = folder.with_suffix(".draft")
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir()  # Here, where a failure is plainly the cache's.
                fill(draft)
                draft.rename(folder)
    except OSError as error:
        raise cache_error(error, folder.parent, "VHIL_CACHE_DIR") from None


def _identity(argument: Any) -> object:
    if not isinstance(argument, Path):
        return argument
    return [
        (str(file), file.stat().st_mtime_ns) for file in sorted(argument.glob("*")) if file.exists()
    ]


@cache
def _makers_fingerprint() -> str:
    source = b"".join((PACKAGE / "child" / name).read_bytes() for name in _MAKERS)
    return f"{hashlib.sha256(source).hexdigest()} {installed_version('transformers')}"
