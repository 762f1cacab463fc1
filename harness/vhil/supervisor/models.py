"""The models that tests ask for by role, made once and cached."""

import hashlib
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Concatenate, ParamSpec

from filelock import FileLock
from typing_extensions import TypeVarTuple, Unpack

from vhil.child.families import FAMILIES, NO_FLOAT32, SHRUNK, UNQUANTIZED, is_block_fp8
from vhil.child.shrinking import layer_count
from vhil.core.deferred import call, call_of, deferred_imports
from vhil.core.errors import UsageError
from vhil.core.locations import PACKAGE, cache_dir, cache_error
from vhil.core.packages import installed_version
from vhil.core.spelling import suggest
from vhil.profiles.schema import Models as Roles
from vhil.profiles.schema import ModelSource
from vhil.supervisor.children import Supervisor
from vhil.supervisor.model_folder import read_config, require_files
from vhil.supervisor.workloads import workload_call

with deferred_imports():
    from vhil.child import shrunk_models, tiny_models, user_models

P = ParamSpec("P")
Arguments = TypeVarTuple("Arguments")

_MAKERS = (
    *("drafter_model.py", "families.py", "quantizing.py", "shrinking.py", "shrunk_models.py"),
    *("tiny_models.py", "tiny_tokenizer.py", "user_models.py"),
)


@dataclass(frozen=True)
class Model:
    role: str
    path: Path
    dtype: str | None = None
    """What its engine and its reference use, where that cannot be the target's."""

    @property
    def unquantized(self) -> "Model":
        """The same values as a trainer holds them."""
        exact = self.path / UNQUANTIZED
        return replace(self, path=exact) if exact.is_dir() else self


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
        if role not in (roles := {*FAMILIES, *SHRUNK, *Roles.model_fields}):
            raise UsageError(f"no model has the role {role!r}. {suggest(role, roles)}")
        if source := getattr(self._supervisor.target.profile.models, role, None):
            return self._from_profile(role, source, 1000 * self._run_seed + seed, bool(seed))
        drawn, own = 1000 * self._run_seed + seed, self._narrow_dtype(role in NO_FLOAT32)
        dtype = own or self._supervisor.target.dtype
        if role in SHRUNK:
            path = self._made(role, shrunk_models.make_shrunk, *SHRUNK[role], drawn, dtype)
        else:
            path = self._made(role, tiny_models.make_tiny_model, role, drawn, dtype)
        self._note(path, f"{role}, seed {drawn}: tiny")
        return Model(role, path, own)

    def shrunk(self, model_type: str, seed: int = 0, **settings: Any) -> Model:
        """transformers' default configuration with `settings` laid over it, made tiny."""
        drawn = 1000 * self._run_seed + seed
        dtype = settings.pop("dtype", self._supervisor.target.dtype)
        name = re.sub(r"\W", "_", model_type)[:40]
        path = self._made(name, shrunk_models.make_shrunk, model_type, settings, drawn, dtype)
        self._note(path, f"seed {drawn}: shrunk")
        return Model("", path)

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

    def _from_profile(self, role: str, source: ModelSource, seed: int, perturbed: bool) -> Model:
        target, path, own, remark = self._supervisor.target, self._fetch(source), None, ""
        if source.is_random:
            config = read_config(path)
            in_fp8 = is_block_fp8(config) and "block_fp8" in target.capabilities
            own, remark = self._narrow_dtype(in_fp8), ", cut and with random weights"
            if config.get("quantization_config"):
                remark += ", in FP8" if in_fp8 else ", without its quantization"
            recipe = path, source.layers, seed, own or target.dtype, in_fp8
            path = self._made(role, user_models.cut, *recipe)
        elif perturbed:
            path = self._made(role, user_models.perturb, path, seed)
        self._note(path, f"{role}, seed {seed}: {source.hub or source.path}", remark)
        return Model(role, path, own)

    def _narrow_dtype(self, is_needed: bool) -> str | None:
        return "bfloat16" if is_needed and self._supervisor.target.dtype == "float32" else None

    def _note(self, path: Path, origin: str, remark: str = "") -> None:
        config = read_config(path)
        name = f"{origin} ({config.get('model_type')}, {layer_count(config) or '?'} layers{remark})"
        if name not in (named := self._supervisor.trial.record.models):
            named.append(name)

    def _fetch(self, source: ModelSource) -> Path:
        if source.path is None:
            download = call(user_models.download, str(source.hub), not source.is_random)
            folder = self._supervisor.run_on_host(download)
        else:
            folder = Path(source.path)
        require_files(folder, source, self._supervisor.target.profile.engine)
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
