"""A live vLLM engine, hosted in a child."""

import asyncio
import dataclasses
import itertools
import os
import pickle
import tempfile
import threading
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from vhil.child.context import confirm_devices, current
from vhil.child.loopback import confine_stores
from vhil.child.sampling import SampledRequest
from vhil.child.shortcuts import take_shortcuts
from vhil.core.attach import hook, missing
from vhil.core.engine_spec import EngineSpec, PauseMode
from vhil.core.errors import UsageError
from vhil.core.generation import Completion, Generation
from vhil.core.messages import Call, Returned
from vhil.core.module_comparison import Image
from vhil.process.serve import perform

R = TypeVar("R")

_TOP_LOGPROBS = 20


class LiveEngine:
    def __init__(self, spec: EngineSpec) -> None:
        confirm_devices()
        confine_stores()
        if not spec.stock:
            take_shortcuts(eager=spec.mode == "eager")
        if spec.verl:
            # verl names its sockets by job, and this folder's name is the child's alone.
            os.environ["VERL_RAY_JOB_ID"] = Path.cwd().name
        if spec.prepare:
            perform(spec.prepare)
        self._spec = spec
        self._requests: dict[str, SampledRequest] = {}
        self._request_ids = itertools.count()
        self._loop = asyncio.new_event_loop()
        # Built before the loop's thread exists, since vLLM may fork here.
        self._llm = _start(spec, self._loop)
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def generate(
        self, requests: Sequence[tuple[list[int], int, int | None]], together: bool
    ) -> list[Generation]:
        """Each request is (prompt, tokens, rank). `together` puts them in the same first step."""

        async def generate_all() -> list[Generation]:
            if together:
                await self._llm.pause_generation(mode="keep", clear_cache=False)
            tasks = [asyncio.ensure_future(self._generate(*request)) for request in requests]
            if together:
                while self.unfinished() < len(tasks) and not any(t.done() for t in tasks):
                    await asyncio.sleep(0.002)
                await self._llm.resume_generation()
            return list(await asyncio.gather(*tasks))

        generations: list[Generation] = self._run(generate_all)
        return generations

    def generate_alone(self, prompt: list[int], tokens: int, image: Image | None) -> Generation:
        generation: Generation = self._run(self._generate, prompt, tokens, None, image)
        return generation

    def on_ranks(self, call: Call[R]) -> list[Returned[R]]:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "call").write_bytes(pickle.dumps(call))
            self._run(self._llm.collective_rpc, "vhil_call", args=(folder,))
            replies = [pickle.loads(path.read_bytes()) for path in Path(folder).glob("reply-*")]
        if len(replies) != self._spec.ranks:
            raise RuntimeError(f"{len(replies)} of {self._spec.ranks} ranks answered a call to all")
        results = [result for _, result in sorted(replies, key=lambda reply: reply[0])]
        if error := next((result for result in results if isinstance(result, Exception)), None):
            raise error
        return results

    def on_engine(self, call: Call[Awaitable[Any]]) -> Any:
        return self._run(perform, call, self._llm)

    def send(self, prompt: list[int], sampling: dict[str, Any], rank: int | None) -> str:
        name = str(next(self._request_ids))
        self._requests[name] = self._run(
            SampledRequest.send, self._llm, name, prompt, sampling, rank
        )
        return name

    def result(self, request: str, tokens: int | None) -> list[Completion]:
        if request not in self._requests:
            raise UsageError(f"this engine has no request {request!r}. Pass what `send` returned.")
        completions: list[Completion] = self._run(self._requests[request].result, tokens)
        return completions

    def abort(self, request: str) -> None:
        self._run(self._llm.abort, request)

    def pause(self, mode: PauseMode, clear_cache: bool) -> None:
        self._run(self._llm.pause_generation, mode=mode, clear_cache=clear_cache)

    def resume(self) -> None:
        self._run(self._llm.resume_generation)

    def reset_prefix_cache(self) -> None:
        self._run(self._llm.reset_prefix_cache)

    def sleep(self, level: int) -> None:
        self._run(self._llm.sleep, level=level)

    def wake_up(self, tags: list[str] | None) -> None:
        self._run(self._llm.wake_up, tags=tags)

    def submit(self, request: tuple[list[int], int, int | None]) -> None:
        self._submitted = asyncio.run_coroutine_threadsafe(self._generate(*request), self._loop)

    def collect(self) -> Generation:
        return self._submitted.result()

    def serve_trainer(self) -> None:
        from vhil.child.verl_server import serve_trainer

        serve_trainer(self._llm, self._run, launched=self._spec.verl_config is not None)

    def _run(self, function: Callable[..., Awaitable[Any]], *args: Any, **kwargs: Any) -> Any:
        async def call() -> Any:
            return await function(*args, **kwargs)

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result()

    def unfinished(self) -> int:
        return int(self._llm.output_processor.get_num_unfinished_requests())

    async def _generate(
        self, prompt: list[int], tokens: int, rank: int | None, image: Image | None = None
    ) -> Generation:
        sampling = hook("vllm:SamplingParams")(
            temperature=0,
            max_tokens=tokens,
            ignore_eos=True,
            logprobs=_TOP_LOGPROBS,
            detokenize=False,
        )
        request: dict[str, Any] = {"prompt_token_ids": prompt}
        if image is not None:
            request["multi_modal_data"] = {"image": hook("PIL.Image:fromarray")(image)}
            # A random model may say the image's own token, which the reference could not read.
            sampling.logit_bias = {self._llm.model_config.hf_config.image_token_id: -100.0}
        request_id = str(next(self._request_ids))
        async for output in self._llm.generate(
            request, sampling, request_id, data_parallel_rank=rank
        ):
            last = output
        if image is not None:  # Its one token has become many.
            prompt = list(last.prompt_token_ids)
        completion = last.outputs[0]
        sampled = list(completion.token_ids)
        rows = [{t: entry.logprob for t, entry in row.items()} for row in completion.logprobs or []]
        return Generation.from_logprobs(
            prompt,
            sampled,
            rows,
            asked=min(tokens, self._llm.model_config.max_model_len - len(prompt)),
            cached_tokens=last.num_cached_tokens or 0,
            rank=rank,
        )


def _start(spec: EngineSpec, loop: asyncio.AbstractEventLoop) -> Any:
    extension = "verl_server.VerlExtension" if spec.verl else "extension.Extension"
    arguments = {
        "worker_extension_cls": f"vhil.child.{extension}",
        "disable_log_stats": True,
        **spec.arguments(current().worker.engine_arguments()),
    }
    engine_args = hook("vllm.engine.arg_utils:AsyncEngineArgs")
    if unknown := arguments.keys() - {field.name for field in dataclasses.fields(engine_args)}:
        raise missing(f"engine argument {', '.join(sorted(unknown))}")
    if spec.verl_config is not None:
        from vhil.child.verl_launch import launch_engine

        return loop.run_until_complete(launch_engine(spec, arguments))
    return hook("vllm.v1.engine.async_llm:AsyncLLM").from_engine_args(engine_args(**arguments))
