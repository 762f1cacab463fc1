"""Runs verl's Ray actors as objects of this process, since a cluster is too slow for a gate."""

import asyncio
import contextlib
import copy
import inspect
import os
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import ray

from vhil.child.loopback import LOOPBACK
from vhil.core.attach import hook, member

# The node and the device of the actor that is running.
_place: ContextVar[tuple[int, str]] = ContextVar("place", default=(0, "0"))
_named: dict[str, "LocalActor"] = {}


class _Reference:
    def __init__(self, future: Future[Any]) -> None:
        self.future = future

    def __await__(self) -> Generator[Any, None, Any]:
        return asyncio.wrap_future(self.future).__await__()


class LocalActor:
    """Stands where Ray's handle does. It has a thread of its own, unless it is given a `loop`."""

    def __init__(
        self,
        instance: Any,
        loop: asyncio.AbstractEventLoop | None = None,
        place: tuple[int, str] = (0, "0"),
    ) -> None:
        self.instance = instance
        self._place = place
        self._loop = loop or asyncio.new_event_loop()
        if not loop:
            threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def __getattr__(self, name: str) -> Any:
        if name == "__ray_call__":
            return SimpleNamespace(remote=partial(self._call, lambda work: work(self.instance)))
        if name.startswith("__"):
            raise AttributeError(name)
        return SimpleNamespace(remote=partial(self._call, getattr(self.instance, name)))

    def __deepcopy__(self, memo: object) -> "LocalActor":
        return self

    def _call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> _Reference:
        # verl's servers change the arguments that they get, which Ray has copied.
        args, kwargs = copy.deepcopy((args, kwargs))

        async def call() -> Any:
            _place.set(self._place)
            result = method(*args, **kwargs)
            return await result if inspect.isawaitable(result) else result

        return _Reference(asyncio.run_coroutine_threadsafe(call(), self._loop))


@contextlib.contextmanager
def local_ray(job_id: str, device: str = "0") -> Iterator[None]:
    """An actor that is made in this block lives on the event loop that made it."""
    _place.set((0, device))
    context = SimpleNamespace(
        get_job_id=lambda: job_id,
        get_node_id=lambda: _node_id(_place.get()[0]),
        get_accelerator_ids=lambda: {_resource_name(): [_place.get()[1]]},
    )
    nodes = [{"NodeID": _node_id(0), "Alive": True, "Resources": {"CPU": 1}}]
    member(ray.actor.ActorClass, "_remote")
    with (
        mock.patch.dict(os.environ),
        mock.patch.dict(_named),
        mock.patch.object(ray.actor.ActorClass, "_remote", _create),
        mock.patch.object(ray.util, "get_node_ip_address", return_value=LOOPBACK),
        mock.patch.multiple(
            ray,
            get=_get,
            get_actor=_named.__getitem__,
            get_runtime_context=lambda: context,
            nodes=lambda: nodes,
        ),
    ):
        yield


def _create(actor_class: Any, args: Any = (), kwargs: Any = None, **options: Any) -> LocalActor:
    os.environ.update((options.get("runtime_env") or {}).get("env_vars", {}))
    args, kwargs = copy.deepcopy((args or (), kwargs or {}))
    instance = member(actor_class, "__ray_actor_class__")(*args, **kwargs)
    actor = LocalActor(instance, asyncio.get_running_loop())
    if name := options.get("name"):
        if name in _named:
            raise ValueError(f"two of verl's actors have the name {name}, which Ray refuses")
        _named[name] = actor
    return actor


def _get(references: Any, **options: Any) -> Any:
    if isinstance(references, list):
        return [*map(_get, references)]
    return references.future.result()


def _node_id(node: int) -> str:
    return f"{node + 1:056x}"


def _resource_name() -> str:
    return str(hook("verl.utils.device:get_resource_name")())
