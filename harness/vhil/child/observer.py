"""Watches one of vLLM's workers from the inside, without changing what it computes."""

import os
from collections.abc import Callable
from typing import Any

import torch

from vhil.child.context import current
from vhil.child.digests import digest
from vhil.child.model_outline import decoder_layers
from vhil.child.model_runner import drafter_of, model_of, runner_of
from vhil.child.replays import count_replays
from vhil.core.attach import around, hook, member
from vhil.core.engine_spec import Activity, Startup


class Observer:
    def __init__(self, worker: Any) -> None:
        self.worker = worker
        self.activity = Activity()
        self.capture_bytes = self.kv_cache_bytes = 0
        self.memory_budget: int | None = None
        self._counting_replays = False
        if hasattr(worker, "compile_or_warm_up_model"):
            around(worker, "compile_or_warm_up_model", self._warm_up)
        if hasattr(worker, "initialize_from_config"):
            around(worker, "initialize_from_config", self._make_cache)
            around(worker, "load_model", self._load)

    def attach(self) -> Startup:
        """Called once the engine is up: compiled code then never sees the hooks on its layers."""
        around(self.worker, "execute_model", self._step)
        around(self.worker, "execute_dummy_batch", self._dummy_batch)
        if has_drafter := drafter_of(self.worker) is not None:
            around(self.worker, "sample_tokens", self._sample)
        self._start_counting_replays()
        for layer in decoder_layers(model_of(self.worker))[0]:
            layer.register_forward_pre_hook(self._count_eager_layer)
        compilation = self.worker.vllm_config.compilation_config
        graph_mode = member(compilation, "cudagraph_mode")
        return Startup(
            pid=os.getpid(),
            graphs_traced=torch._dynamo.utils.counters["stats"]["unique_graphs"],
            graph_mode=getattr(graph_mode, "name", "NONE"),
            capture_bytes=self.capture_bytes,
            breakable_graphs=_uses_breakable_graphs(compilation),
            model_runner=runner_of(self.worker),
            share_of_experts=_share_of_experts(model_of(self.worker)),
            has_drafter=has_drafter,
            kv_cache_bytes=self.kv_cache_bytes,
            memory_budget=self.memory_budget,
        )

    def _start_counting_replays(self) -> None:
        if not self._counting_replays:
            self._counting_replays = True
            count_replays(self._count_replay)

    def _warm_up(self, warm_up: Callable[[], Any]) -> Any:
        # Before the capture, since a breakable graph keeps each piece's bound `replay`.
        self._start_counting_replays()
        if hasattr(self.worker.model_runner, "capture_model"):
            around(self.worker.model_runner, "capture_model", self._capture)
        return warm_up()

    def _load(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        cache, device = self.worker.cache_config, current().worker
        if not cache.kv_cache_memory_bytes:
            share = int(cache.gpu_memory_utilization * device.memory_total())
            self.memory_budget = device.memory_in_use() + share
        return load(*args, **kwargs)

    def _make_cache(self, make: Callable[[Any], Any], kv_cache_config: Any) -> Any:
        tensors = member(kv_cache_config, "kv_cache_tensors")
        self.kv_cache_bytes = sum(tensor.size for tensor in tensors)
        return make(kv_cache_config)

    def _capture(self, capture: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before = current().worker.memory_in_use()
        result = capture(*args, **kwargs)
        self.capture_bytes += current().worker.memory_in_use() - before
        return result

    def _step(self, execute: Callable[..., Any], scheduled: Any, *args: Any, **kwargs: Any) -> Any:
        if tokens := scheduled.total_num_scheduled_tokens:
            self.activity.steps += 1
            self.activity.batch_sizes.add(tokens)
        return self._pass(execute, scheduled, *args, **kwargs)

    def _sample(self, sample: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = sample(*args, **kwargs)
        if hasattr(output, "get_output"):  # Under async scheduling, the tokens come later.
            around(output, "get_output", self._sample)
        elif output is not None:
            self.activity.accepted_drafts += sum(len(ids[1:]) for ids in output.sampled_token_ids)
        return output

    def _dummy_batch(self, execute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Counted only if a model ran: a layer or a replay, or anything at all if compiled."""
        activity = self.activity
        replays, layers = activity.replays, activity.eager_layers
        result = self._pass(execute, *args, **kwargs)
        activity.dummy_replays += activity.replays - replays
        if activity.eager_layers > layers or not self.worker.model_config.enforce_eager:
            activity.dummy_batches += 1
        return result

    def _pass(self, execute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Tells the kinds of graph apart by how many ran, which holds for any runner or vendor."""
        before = self.activity.replays
        result = execute(*args, **kwargs)
        replays = self.activity.replays - before
        self.activity.full_graph_passes += replays == 1
        self.activity.piecewise_passes += replays > 1
        return result

    def _count_replay(self) -> None:
        self.activity.replays += 1

    def _count_eager_layer(self, layer: Any, inputs: Any) -> None:
        if not torch.compiler.is_compiling():
            self.activity.eager_layers += 1


def _uses_breakable_graphs(compilation: Any) -> bool:
    settled = getattr(compilation, "use_breakable_cudagraph", None)
    asked = getattr(hook("vllm:envs"), "VLLM_USE_BREAKABLE_CUDAGRAPH", False)
    return bool(asked if settled is None else settled)


def _share_of_experts(model: Any) -> float:
    for layer in model.modules():
        if hasattr(layer, "w13_weight") and hasattr(layer, "global_num_experts"):
            return float(len(layer.w13_weight) / layer.global_num_experts)
    return 1.0


def attach(worker: Any) -> Startup:
    startup: Startup = worker.vhil_observer.attach()
    return startup


def activity(worker: Any, forget: bool) -> Activity:
    so_far: Activity = worker.vhil_observer.activity
    if forget:
        worker.vhil_observer.activity = Activity()
    return so_far


def weights(worker: Any) -> dict[str, str]:
    models = {"": model_of(worker), "drafter.": drafter_of(worker)}
    return {
        prefix + name: digest(tensor)
        for prefix, model in models.items()
        if model is not None
        for name, tensor in (*model.named_parameters(), *model.named_buffers())
    }


def memory(worker: Any) -> int:
    return current().worker.memory_in_use()


def own_memory(worker: Any) -> tuple[int, int]:
    return current().worker.memory_of_this_process()
