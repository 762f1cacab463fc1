"""Compares the arguments that were asked for with the configuration that a worker has."""

import os
import pickle
import sys
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import Any

from vhil.core.attach import hook, member, missing
from vhil.core.engine_spec import Settled
from vhil.process.hooks import after_import
from vhil.process.startup import hand_down

_FOLDER_VARIABLE = "VHIL_SETTLED_FOLDER"
# What holds a setting, and its name there.
_Place = tuple[Any, str]


def settled(worker: Any, asked: dict[str, Any]) -> Settled:
    """If anything was changed, the worker is of no further use."""
    config = worker.vllm_config
    compilation = config.compilation_config
    compiles = bool(member(compilation, "mode")) and not config.model_config.enforce_eager
    graph_mode = getattr(member(compilation, "cudagraph_mode"), "name", "NONE")
    lost, unseen = [], []
    for name, value in asked.items():
        found = [list(_lost(place, name, value)) for place in _places(config, name)]
        if not found:
            unseen.append(name)
        elif all(found) and not (name == "block_size" and _is_block_size(worker, value)):
            lost += found[0]
    changed = {name: _shown(_get(place)) for name, place, _ in lost}
    by_platform = {name for name, place, value in lost if _overruled(config, place, value)}
    return Settled(changed, by_platform, unseen, compiles, graph_mode)


def _is_block_size(worker: Any, asked: int) -> bool:
    """A hybrid model's configuration ends up with the shortest block of any of its KV groups."""
    cache = getattr(getattr(worker, "model_runner", None), "kv_cache_config", None)
    sizes = {group.kv_cache_spec.block_size for group in getattr(cache, "kv_cache_groups", ())}
    return len(sizes) > 1 and max(sizes) % asked == 0


def _places(config: Any, name: str) -> list[_Place]:
    """Most arguments keep their name in one section. Others lose a prefix on the way there."""
    sections = {"": config} | {
        title.removesuffix("_config"): section
        for title, section in vars(config).items()
        if title.endswith("_config") and hasattr(section, "__dict__")
    }
    if same := [(section, name) for section in sections.values() if name in vars(section)]:
        return same
    prefix, _, rest = name.partition("_")
    if prefix == "enable" and hasattr(config, f"{rest}_config"):
        return [(config, f"{rest}_config")]
    return [
        (section, rest)
        for title, section in sections.items()
        if title and rest in vars(section) and (title[:7] == prefix[:7] or rest.startswith(title))
    ]


def _lost(place: _Place, name: str, asked: Any) -> Iterator[tuple[str, _Place, Any]]:
    actual = _get(place)
    if isinstance(asked, dict) and actual is not None:
        present = actual if isinstance(actual, dict) else getattr(actual, "__dict__", {})
        for key in filter(present.__contains__, asked):
            yield from _lost((actual, key), f"{name}.{key}", asked[key])
    elif not _agrees(asked, actual):
        yield name, place, asked


def _agrees(asked: Any, actual: Any) -> bool:
    """vLLM parses what it is given, so a value of another type is taken for the same one."""
    if asked in (None, "auto", -1):  # Each leaves the choice to vLLM.
        return True
    if isinstance(asked, bool) or actual is None or actual is False:
        return bool(asked) == bool(actual)
    if isinstance(asked, str) and type(actual).__name__ == "dtype":
        return getattr(sys.modules["torch"], asked, None) is actual
    if isinstance(asked, str) and isinstance(actual, str | Enum):
        # A name may be made more exact, as `fp8` is by `fp8_e4m3`.
        exact = isinstance(actual, Enum)
        names = [actual.name, str(actual.value)] if isinstance(actual, Enum) else [actual]
        return any(n.lower() == asked.lower() or (not exact and asked in n) for n in names)
    if isinstance(asked, int | float) and isinstance(actual, int | float):
        return asked == actual
    if isinstance(asked, list | tuple) and isinstance(actual, list | tuple):
        return all(any(_agrees(item, other) for other in actual) for item in asked)
    return True


def _overruled(config: Any, place: _Place, asked: Any) -> bool:
    """Puts the value back, and sees whether the platform changes it again."""
    holder, name = place
    actual = _get(place)
    fields = holder if isinstance(holder, dict) else holder.__dict__
    fields[name] = asked
    try:
        hook("vllm.platforms:current_platform").check_and_update_config(config)
        return not _agrees(asked, _get(place))
    except Exception:  # A value that vLLM has not parsed may trip it, which shows nothing.
        return False
    finally:
        fields[name] = actual


def _get(place: _Place) -> Any:
    holder, name = place
    return holder[name] if isinstance(holder, dict) else getattr(holder, name)


def _shown(value: Any) -> str:
    """Text is left out, since it may be a token."""
    if isinstance(value, Enum):
        return value.name
    plain = value in (None, []) or isinstance(value, int | float) or type(value).__name__ == "dtype"
    return str(value) if plain else "another value"


def note_settled(asked: dict[str, Any]) -> None:
    """For a server's workers, which have no extension of vhil's."""
    folder = Path("settled").absolute()
    folder.mkdir()
    (folder / "asked").write_bytes(pickle.dumps(asked))
    os.environ[_FOLDER_VARIABLE] = str(folder)
    watch_workers()


def watch_workers() -> None:
    hand_down(watch_workers)
    folder = Path(os.environ[_FOLDER_VARIABLE])

    @after_import("vllm.v1.worker.worker_base")
    def patch(module: Any) -> None:
        wrapper = member(module, "WorkerWrapperBase")
        initialize = member(wrapper, "init_device")

        def init_device(self: Any) -> Any:
            worker = self.worker
            warm_up = member(worker, "compile_or_warm_up_model")

            # The graph mode is settled only once the attention backend has had its say.
            def warm_up_and_note(*args: Any, **kwargs: Any) -> Any:
                result = warm_up(*args, **kwargs)
                found = settled(worker, pickle.loads((folder / "asked").read_bytes()))
                (folder / f"rank-{os.getpid()}").write_bytes(pickle.dumps(found))
                return result

            worker.compile_or_warm_up_model = warm_up_and_note
            return initialize(self)

        wrapper.init_device = init_device


def noted_settled() -> list[Settled]:
    notes = sorted(Path(os.environ[_FOLDER_VARIABLE]).glob("rank-*"))
    if not notes:
        raise missing("worker whose configuration vhil can read")
    return [pickle.loads(note.read_bytes()) for note in notes]
