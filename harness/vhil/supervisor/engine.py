"""The supervisor's handle on a live engine."""

import contextlib
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar, overload

from vhil.child import preload
from vhil.core.attach import missing
from vhil.core.deferred import call, call_of, deferred_imports
from vhil.core.engine_spec import Activity, EngineSpec, PauseMode, Startup
from vhil.core.errors import UsageError
from vhil.core.generation import Completion, Generation, Prompt
from vhil.core.module_comparison import Image, Recording
from vhil.core.secrets import remember
from vhil.process.child import Child
from vhil.process.failures import ChildFailure, ChildRaised
from vhil.supervisor.children import Supervisor
from vhil.supervisor.fit import (
    blaming_the_profile,
    default_context,
    require_fit,
    require_kept,
    require_unquantized,
)
from vhil.supervisor.host_memory import measure_host_memory
from vhil.supervisor.models import Model
from vhil.supervisor.workloads import workload_call

with deferred_imports():
    from vhil.child import module_recorder, observer
    from vhil.child.engine import LiveEngine
    from vhil.child.settled import settled

P = ParamSpec("P")
R = TypeVar("R")

_OWN_OPTIONS = (
    *("tensor_parallel", "data_parallel", "mode", "model_runner", "dtype", "kv_cache_mb"),
    *("verl", "verl_config", "reloads", "stock", "prepare", "variables"),
)
_QUIET_SECONDS = 0.25


def specify(
    supervisor: Supervisor, model: Model, options: dict[str, Any], test_folder: Path = Path()
) -> EngineSpec:
    """Any other options than vhil's own are vLLM's own engine arguments."""
    remember(options)
    for name in ("tensor_parallel", "data_parallel"):
        if f"{name}_size" in options:
            options[name] = options.pop(f"{name}_size")
    own = {name: options.pop(name) for name in _OWN_OPTIONS if name in options}
    if own.get("verl_config") is not None:
        own["verl"] = True
    if own.get("prepare") is not None:
        own["prepare"] = workload_call(own["prepare"], test_folder, (), {})
    profile = supervisor.target.profile
    from_profile = profile.engine.keys() - options.keys()
    if getattr(profile.models, model.role, None):
        from_profile.add("model")
    spec = EngineSpec(
        model=str(model.path),
        dtype=model.dtype or supervisor.target.dtype,
        kv_cache_mb=supervisor.limits.kv_cache_mb,
        overrides=profile.engine | options,
        from_profile=frozenset(from_profile),
    )
    spec = replace(spec, **own)
    require_fit(supervisor, spec)
    if supervisor.trial.blocking and supervisor.target.plugin.blocking_needs_eager:
        spec = replace(spec, mode="eager")
    spec = replace(spec, stock=spec.stock or supervisor.cold, context=default_context(spec))
    supervisor.trial.specs.append(spec)
    supervisor.trial.last_engine = None
    return spec


def record_runner(supervisor: Supervisor, spec: EngineSpec, runner: str | None) -> None:
    """A vLLM that has only the one runner ignores a request for the other."""
    supervisor.trial.record.evidence(model_runner=runner)
    if spec.model_runner not in (None, runner):
        raise missing(f"{spec.model_runner} model runner")


class Engine:
    def __init__(self, supervisor: Supervisor, spec: EngineSpec, test_folder: Path) -> None:
        __tracebackhide__ = True
        self.spec = spec
        self.weights_from = Path(spec.model)
        self._supervisor = supervisor
        self._test_folder = test_folder
        self._held_by: set[str] = set()
        """What would keep a new request from running alone, and to its end."""
        self._shared = supervisor.share(spec, self._launch)
        self._shared.reusable = False
        shared = bool(self._shared.last_user)
        if shared:
            self.wait_until_idle()
            self.forget_prefixes()
        else:
            self._start()
        self._shared.reusable = not spec.stock
        self.activity()
        supervisor.trial.record.evidence(
            engine="shared" if shared else "stock" if spec.stock else "new"
        )
        record_runner(supervisor, spec, self.startup[0].model_runner)
        supervisor.trial.last_engine = self
        supervisor.trial.measure_at_the_end.append(self._measure_memory)

    @property
    def child(self) -> Child:
        return self._shared.child

    @property
    def startup(self) -> list[Startup]:
        """One a rank."""
        return list(self._shared.startup)

    def is_free_to_record(self) -> bool:
        usable = self.spec.is_plain and self.child.alive and not self._held_by
        return usable and not self._call(LiveEngine.unfinished)

    def generate(
        self,
        prompts: Sequence[Prompt],
        tokens: int | Sequence[int] = 16,
        ranks: Sequence[int] | None = None,
    ) -> list[Generation]:
        """Greedy, as one batch. `ranks` pins each prompt to a data-parallel rank."""
        __tracebackhide__ = True
        lengths = [tokens] * len(prompts) if isinstance(tokens, int) else tokens
        pinned: Sequence[int | None] = [None] * len(prompts) if ranks is None else ranks
        requests = list(zip(map(list, prompts), lengths, pinned, strict=True))
        together = len(prompts) > 1 and self.spec.data_parallel == 1
        return self._call(LiveEngine.generate, requests, together)

    def record_modules(
        self, prompt: Prompt, tokens: int = 16, image: Image | None = None
    ) -> Recording:
        """One greedy request, with each module's input and output, for `assert_modules_match`."""
        __tracebackhide__ = True
        if not self.spec.is_plain:
            raise UsageError(
                "modules can be recorded only in an eager engine with no data or pipeline "
                "parallelism and no speculation. Start such an engine."
            )
        require_unquantized(self.spec)
        if tokens < 2:
            raise UsageError("record at least 2 tokens, since the first comes from the prefill.")
        self.forget_prefixes()
        self._observe(module_recorder.start)
        generation = self._call(LiveEngine.generate_alone, list(prompt), tokens, image)
        folder = Path(tempfile.mkdtemp(dir=self.child.scratch))
        files = self._observe(module_recorder.finish, folder)
        return Recording(generation, self.spec.dtype, files, image)

    def activity(self) -> list[Activity]:
        """What each rank has done since the last call."""
        return self._observe(observer.activity, True)

    def wait_until_idle(self) -> None:
        """Data-parallel ranks go on with dummy batches for a while after the last request."""
        deadline = time.monotonic() + self._supervisor.limits.call_seconds
        before = None
        while (
            self.spec.data_parallel > 1
            and (now := self._observe(observer.activity, False)) != before
        ):
            assert time.monotonic() < deadline, "the engine keeps running with no request left"
            before = now
            time.sleep(_QUIET_SECONDS)

    def forget_prefixes(self) -> None:
        self._call(LiveEngine.reset_prefix_cache)

    def weights(self) -> list[dict[str, str]]:
        """For each rank, a digest of every parameter and buffer, a drafter's too."""
        return self._observe(observer.weights)

    def memory(self) -> list[int]:
        """For each rank, the bytes in use on its device."""
        return self._observe(observer.memory)

    @overload
    def on_ranks(
        self, workload: Callable[Concatenate[Any, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[R]: ...

    @overload
    def on_ranks(self, workload: str, /, *args: Any, **kwargs: Any) -> list[Any]: ...

    def on_ranks(self, workload: Any, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls `workload(worker, *args)` in each of vLLM's workers."""
        __tracebackhide__ = True
        self.retire()
        asked = workload_call(workload, self._test_folder, args, kwargs)
        return [reply.value for reply in self._call(LiveEngine.on_ranks, asked)]

    def submit(
        self, prompt: Prompt, tokens: int, rank: int | None = None
    ) -> Callable[[], Generation]:
        """Sends one request without waiting. The function returned waits for its answer."""
        self.retire()
        self._call(LiveEngine.submit, (list(prompt), tokens, rank))
        return lambda: self._call(LiveEngine.collect)

    def sample(self, prompts: Sequence[Prompt], **sampling: Any) -> list[list[Completion]]:
        """For each prompt, its `n` answers. `sampling` has the fields of `SamplingParams`."""
        __tracebackhide__ = True
        requests = [self._call(LiveEngine.send, list(each), sampling, None) for each in prompts]
        return [self.result(request) for request in requests]

    def send(self, prompt: Prompt, rank: int | None = None, **sampling: Any) -> str:
        """As `sample`, without waiting. Returns the request's id."""
        __tracebackhide__ = True
        self.retire()
        return self._call(LiveEngine.send, list(prompt), sampling, rank)

    def result(self, request: str, tokens: int | None = None) -> list[Completion]:
        """Its answers so far, once it has ended or one of them has that many `tokens`."""
        __tracebackhide__ = True
        return self._call(LiveEngine.result, request, tokens)

    def abort(self, request: str) -> None:
        self._call(LiveEngine.abort, request)

    def pause(self, mode: PauseMode = "keep", clear_cache: bool = True) -> None:
        self._hold("pause")
        self._call(LiveEngine.pause, mode, clear_cache)

    def resume(self) -> None:
        self._call(LiveEngine.resume)
        self._held_by.discard("pause")

    def on_engine(
        self,
        workload: Callable[Concatenate[Any, P], Awaitable[R]] | str,
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        """Awaits `workload(llm, *args)` beside vLLM's `AsyncLLM`."""
        __tracebackhide__ = True
        self._hold("workload")
        asked = workload_call(workload, self._test_folder, args, kwargs)
        result: R = self._call(LiveEngine.on_engine, asked)
        return result

    def sleep(self, level: int) -> None:
        self._hold("weights", "kv_cache")
        self._call(LiveEngine.sleep, level)

    def wake(self, *tags: str) -> None:
        self._call(LiveEngine.wake_up, list(tags) or None)
        self._held_by -= set(tags or ("weights", "kv_cache"))

    def retire(self) -> None:
        """It has been changed, so no later test may have it."""
        self._shared.reusable = False

    def close(self) -> None:
        self._measure_memory()
        self.child.close()

    def _measure_memory(self) -> None:
        """Of the rank that takes most. An engine that the test has broken has none."""
        if not self.child.alive:
            return
        record = self._supervisor.trial.record
        measure_host_memory(self.child, record)
        sizes = {
            "kv_cache": [rank.kv_cache_bytes for rank in self.startup],
            "graph_memory": [max(rank.capture_bytes, 0) for rank in self.startup],
        }
        with contextlib.suppress(ChildFailure):
            now, peak = zip(*self._observe(observer.own_memory), strict=True)
            sizes |= {"device_memory": list(now), "device_memory_peak": list(peak)}
        for name, ranks in sizes.items():
            record.measure(name, round(max(ranks) / 2**20, 1), unit="MB", kind="memory")

    def _hold(self, *reasons: str) -> None:
        self.retire()
        self._held_by.update(reasons)

    def _launch(self) -> Child:
        modules = preload.VERL if self.spec.verl else preload.ENGINE
        return self._supervisor.start("engine", modules, self.spec.stock, self.spec.environment)

    def _start(self) -> None:
        __tracebackhide__ = True
        began = time.monotonic()
        timeout = self._supervisor.limits.start_seconds
        with blaming_the_profile(self._supervisor, self.spec, self.child):
            self.child.host(call(LiveEngine, self.spec), timeout)
        self._shared.startup = self._observe(observer.attach)
        self.child.depend_on(rank.pid for rank in self.startup)
        self._supervisor.trial.record.measure(
            "start", time.monotonic() - began, unit="s", kind="time"
        )
        self._supervisor.mark_started(self.child)
        require_kept(self._supervisor, self.spec, self._observe(settled, self.spec.asked))

    def _observe(
        self, function: Callable[Concatenate[Any, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[R]:
        replies = self._call(LiveEngine.on_ranks, call_of(function, args, kwargs))
        return [reply.value for reply in replies]

    def _call(
        self, method: Callable[Concatenate[Any, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R:
        __tracebackhide__ = True
        seconds = self._supervisor.limits.call_seconds
        try:
            return self.child.call_hosted(seconds, method, *args, **kwargs)
        except ChildRaised:
            self.retire()
            raise
