"""One request with any sampling settings, read as it goes."""

from typing import Any

from vhil.core.attach import hook
from vhil.core.errors import UsageError
from vhil.core.generation import Completion


class SampledRequest:
    def __init__(self, prompt: list[int], outputs: Any) -> None:
        self._prompt = prompt
        self._outputs = outputs
        self._finished = False
        self._answers: dict[int, Completion] = {}

    @classmethod
    async def send(
        cls, llm: Any, name: str, prompt: list[int], sampling: dict[str, Any], rank: int | None
    ) -> "SampledRequest":
        """Once this returns the engine has the request, so an abort or a pause cannot miss it."""
        try:
            settings = hook("vllm:SamplingParams")(**sampling)
            outputs = await llm.add_request(
                name, {"prompt_token_ids": prompt}, settings, data_parallel_rank=rank
            )
        except (TypeError, ValueError) as error:
            raise UsageError(f"vLLM refuses this request: {error}") from error
        return cls(prompt, outputs)

    async def result(self, tokens: int | None) -> list[Completion]:
        def has_enough() -> bool:
            longest = max((len(answer.tokens) for answer in self._answers.values()), default=0)
            return tokens is not None and longest >= tokens

        while not self._finished:
            if not (output := self._outputs.get_nowait()):
                if has_enough():
                    break
                output = await self._outputs.get()
            self._finished = output.finished
            for answer in output.outputs:
                self._answers[answer.index] = Completion(
                    prompt=self._prompt,
                    tokens=list(answer.token_ids),
                    text=answer.text,
                    logprobs=_rows(answer.logprobs),
                    prompt_logprobs=_rows(output.prompt_logprobs),
                    finish_reason=answer.finish_reason,
                    stop_reason=answer.stop_reason,
                    cached_tokens=output.num_cached_tokens or 0,
                )
        return [answer for _, answer in sorted(self._answers.items())]


def _rows(logprobs: Any) -> list[dict[int, float]]:
    return [{t: entry.logprob for t, entry in (row or {}).items()} for row in logprobs or []]
