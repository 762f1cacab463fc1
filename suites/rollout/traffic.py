"""Plays requests and events against an `AsyncLLM`, and notes all that comes back.

A failure's script holds this file, so it imports nothing of vhil's.
"""

import asyncio
import contextlib
import copy
import re
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from .leaks import holders_of
from .trace import AdapterCall, Mark, Member, Output, Piece, Produced, Request, Row, Step, Trace

_MOST_STEPS = 5000
_MOST_FRUITLESS_STEPS = 300
_SLOW_READER_STEPS = 3


class Traffic:
    """In `lockstep` the engine steps only when told to, so a scenario plays the same each time."""

    def __init__(self, llm: Any, models: list[str], adapters: list[str], lockstep: bool) -> None:
        self.trace = Trace()
        self._llm = llm
        self._models = models
        self._adapters = adapters
        self._lockstep = lockstep
        self._weights = self._steps = self._progress = 0
        self._asleep: int | None = None
        self._paused = self._pausing = False
        self._readers: dict[str, asyncio.Task[None]] = {}
        self._internal_ids: set[str] = set()
        self._catch_up = asyncio.Event()

    async def start(self, seed: int) -> None:
        await self._llm.get_supported_tasks()
        await self._ask_cores("probe_start", self._lockstep, seed)
        await self._llm.reset_prefix_cache()
        if loggers := self._llm.logger_manager:
            loggers.record = partial(self._note_statistics, partial(type(loggers).record, loggers))

    async def add(
        self,
        name: str,
        prompt: list[int],
        sampling: dict[str, Any],
        adapter: int | None = None,
        salt: str | None = None,
        priority: int = 0,
        rank: int | None = None,
        slow: bool = False,
        follows: str = "",
    ) -> None:
        """A `slow` reader lets outputs pile up. This is the next turn of what it `follows`."""
        if earlier := self.trace.requests.get(follows):
            turn = earlier.prompt + earlier.tokens(0) + prompt
            prompt = turn if len(turn) < self._llm.model_config.max_model_len - 32 else prompt
        request = Request(name, prompt, sampling, adapter, salt, priority, slow)
        self.trace.requests[name] = request
        self.trace.timeline.append(Mark("added", name))
        add_request, added = self._llm.add_request, asyncio.Event()

        async def add_and_tell(*args: Any, **kwargs: Any) -> Any:
            queue = await add_request(*args, **kwargs)
            added.set()
            return queue

        self._llm.add_request = add_and_tell
        self._readers[name] = asyncio.create_task(self._read(request, rank))
        self._readers[name].add_done_callback(lambda _: added.set())
        await added.wait()
        del self._llm.add_request

    async def step(self, count: int = _MOST_STEPS) -> None:
        """Or fewer, if the engine runs out of work."""
        until = self._steps + count
        while self._steps < until and await self._hear("probe_step") and not self._is_stuck:
            pass

    async def abort(self, name: str, disconnect: bool = False) -> None:
        if name not in self._readers:
            return
        if disconnect:
            self._readers[name].cancel()
            await asyncio.wait([self._readers[name]])
        else:
            await self._llm.abort(name)
        await self._mark("disconnected" if disconnect else "aborted", name)

    async def pause(self, mode: str, clear_cache: bool = True) -> None:
        await self._stop(mode, self._llm.pause_generation(mode=mode, clear_cache=clear_cache))
        if clear_cache:
            await self._mark("cache cleared")

    async def sync(self, mode: str) -> None:
        """Pauses, and loads the next weights."""
        await self.pause(mode)
        self._weights = (self._weights + 1) % len(self._models)
        await self._load()
        await self._mark("synced")

    async def sleep(self, level: int, mode: str) -> None:
        await self._stop(mode, self._llm.sleep(level=level, mode=mode))
        self._asleep = level
        await self._mark("cache cleared" if level else "paused")

    async def resume(self) -> None:
        await self._mark("resumed")
        level, self._asleep = self._asleep, None
        if level == 2:
            await self._llm.wake_up(["weights"])
            await self._load()
            await self._llm.wake_up(["kv_cache"])
        elif level is not None:
            await self._llm.wake_up()
        elif self._paused:
            await self._llm.resume_generation()
        self._paused = False

    async def reset_cache(self, running: bool = False) -> None:
        """Without `running`, vLLM declines while any block is in use."""
        if self._asleep is None and await self._llm.reset_prefix_cache(running):
            await self._mark("cache cleared")

    async def set_adapter(self, index: int, loaded: bool) -> None:
        """A request that needs one that is not loaded has the worker load it again."""
        llm, lora = self._llm, self._lora(index)
        before = await llm.list_loras()
        result = await (llm.add_lora(lora) if loaded else llm.remove_lora(lora.lora_int_id))
        call = AdapterCall(loaded, lora.lora_int_id, {*before}, result, {*await llm.list_loras()})
        self.trace.adapter_calls.append(call)

    async def overlook(self, fault: str) -> None:
        """Has the rules pass over one effect of a known fault."""
        self.trace.overlooked.add(fault)

    async def finish(self) -> Trace:
        """Lets every request end, and leaves the engine as it was."""
        await self.resume()
        await self.step()
        await self.step(2)  # A stop string ends a request in the core a step later.
        self._catch_up.set()
        await self._settle()
        for reader in self._readers.values():
            reader.cancel()
        for core in await self._ask_cores("probe_leftovers"):
            self.trace.leftovers |= {what: count for what, count in core.items() if count}
        for name in ("request_states", "parent_requests", "external_req_ids"):
            left = getattr(self._llm.output_processor, name, {})
            if count := sum(
                f"{_member(key)[0]} in {name}" not in self.trace.overlooked for key in left
            ):
                self.trace.leftovers[f"{name} in the output processor"] = count
            left.clear()
        for part in (self._llm.output_processor, self._llm.engine_core):
            self.trace.leftovers |= holders_of(self._internal_ids, part)
        if self._weights:
            self._weights = 0
            await self._load()
        return self.trace

    async def _stop(self, mode: str, stopping: Awaitable[None]) -> None:
        if self._asleep is not None:
            await self.resume()
        await self._mark("pausing")
        if mode == "abort":
            await self._mark("all aborted")
        task = asyncio.ensure_future(stopping)
        while not task.done():
            if self._is_stuck:
                raise RuntimeError("the engine never pauses: it has requests, and makes no token")
            # No step may come before the core has heard, or the pause would fall by chance.
            if not await self._hear("probe_step" if self._pausing else "probe_report"):
                await asyncio.wait([task], timeout=0.005)
        task.result()
        self._paused = True
        await self._mark("paused")

    @property
    def _is_stuck(self) -> bool:
        return self._steps > self._progress + _MOST_FRUITLESS_STEPS or self._steps > _MOST_STEPS

    async def _load(self) -> None:
        path = self._models[self._weights]
        await self._llm.collective_rpc("reload_weights", kwargs={"weights_path": path})

    def _lora(self, index: int) -> Any:
        from vllm.lora.request import LoRARequest

        return LoRARequest(f"lora{index}", index + 1, self._adapters[index])

    async def _read(self, request: Request, rank: int | None) -> None:
        prompt: dict[str, Any] = {"prompt_token_ids": list(request.prompt)}
        prompt |= {"cache_salt": request.salt} if request.salt else {}
        options: dict[str, Any] = {"priority": request.priority, "data_parallel_rank": rank}
        if request.adapter is not None:
            options["lora_request"] = self._lora(request.adapter)
        cumulative = request.sampling.get("output_kind", "CUMULATIVE") == "CUMULATIVE"
        try:
            settings = _sampling_params(request.sampling)
            outputs = self._llm.generate(prompt, settings, request.name, **options)
            async with contextlib.aclosing(outputs):
                async for output in outputs:
                    request.outputs.append(_copy(output, output.finished or not cumulative))
                    if request.slow:
                        await self._catch_up.wait()
            request.ended = True
        except Exception as error:
            request.error = repr(error.__cause__ or error)

    def _note_statistics(self, record: Callable[..., None], **stats: Any) -> None:
        scheduler, iteration = stats["scheduler_stats"], stats["iteration_stats"]
        if iteration:
            iteration = {n: v for n, v in vars(iteration).items() if isinstance(v, int | list)}
            iteration["finished_requests"] = [
                {**asdict(each), "finish_reason": str(each.finish_reason)}
                for each in iteration["finished_requests"]
            ]
        noted = {"scheduler": scheduler and asdict(scheduler), "iteration": iteration}
        self.trace.statistics.append(noted)
        record(**stats)

    async def _mark(self, what: str, request: str = "") -> None:
        await self._hear("probe_report")
        self.trace.timeline.append(Mark(what, request))

    async def _hear(self, question: str) -> bool:
        """Returns whether the engine has more to do."""
        steps, reports = self._steps, await self._ask_cores(question)
        for event in (event for report in reports for event in report["events"]):
            if "slots" in event:
                self._steps += 1
                self._internal_ids.update(event["tables"])
                for key in ("slots", "refused", "reused"):
                    event[key] = [(_member(name), *rest) for name, *rest in event[key]]
                event["tables"] = {_member(name): each for name, each in event["tables"].items()}
                for key in ("preempted", "preempted_untold", "waiting", "running"):
                    event[key] = [*map(_member, event[key])]
                self.trace.timeline.append(Step(**event))
            else:
                self._progress = self._steps
                produced = _member(event["request"]), event["new"], event["drafts"]
                self.trace.timeline.append(Produced(*produced, self._weights))
        self._pausing = all(report["pausing"] for report in reports)
        await self._settle()
        if self._steps // _SLOW_READER_STEPS > steps // _SLOW_READER_STEPS:
            self._catch_up.set()
            self._catch_up.clear()
            await self._settle()
        return any(report["busy"] for report in reports)

    async def _ask_cores(self, method: str, *args: Any) -> list[Any]:
        client = self._llm.engine_core
        calls = (client._call_utility_async(method, *args, engine=e) for e in client.core_engines)
        answers = asyncio.gather(*calls)
        while not answers.done():
            await asyncio.wait([answers], timeout=0.2)
            if self._llm.errored:
                causes = [request.error for request in self.trace.requests.values()]
                raise RuntimeError(f"the engine died: {max(causes, default='')}")
        return list(answers.result())

    async def _settle(self) -> None:
        """A step's outputs arrive before its report, and need only the event loop's turns."""
        while not self._llm.engine_core.outputs_queue.empty() and not self._llm.errored:
            await asyncio.sleep(0)
        for _ in range(12):
            await asyncio.sleep(0)


def _sampling_params(sampling: dict[str, Any]) -> Any:
    from vllm import sampling_params as module

    converters: dict[str, Callable[[Any], Any]] = {
        "output_kind": lambda name: module.RequestOutputKind[name],
        "structured_outputs": lambda fields: module.StructuredOutputsParams(**fields),
        "repetition_detection": lambda fields: module.RepetitionDetectionParams(**fields),
    }
    fields = {name: converters.get(name, copy.copy)(value) for name, value in sampling.items()}
    return module.SamplingParams(**fields)


def _copy(output: Any, with_prompt_logprobs: bool) -> Output:
    """At once, since vLLM goes on changing the lists that it has handed out."""
    pieces = [
        Piece(
            *(each.index, list(each.token_ids), each.text, _rows(each.logprobs)),
            *(each.cumulative_logprob, each.finish_reason, each.stop_reason),
        )
        for each in output.outputs
    ]
    prompt_logprobs = _rows(output.prompt_logprobs) if with_prompt_logprobs else None
    prompt, cached = list(output.prompt_token_ids), output.num_cached_tokens
    return Output(output.request_id, output.finished, prompt, prompt_logprobs, cached, pieces)


def _rows(logprobs: Any) -> list[Row] | None:
    if logprobs is None:
        return None
    rows = ((row or {}).items() for row in logprobs)
    return [{token: (e.logprob, e.rank, e.decoded_token) for token, e in row} for row in rows]


def _member(internal_id: str) -> Member:
    index, name = re.findall(r"^(?:(\d+)_)?([^-]+)", internal_id)[0]
    return name, int(index or 0)
