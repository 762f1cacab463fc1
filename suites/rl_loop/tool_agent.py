"""verl's tool loop with a scripted first turn, since a random model calls no tools."""

from typing import Any

from verl.experimental.agent_loop.tool_agent_loop import ToolAgentLoop

CALL = '<tool_call>\n{"name": "ticket", "arguments": {"queue": "a"}}\n</tool_call>'


class ScriptedCallLoop(ToolAgentLoop):
    def __init__(self, *args: Any, server_manager: Any, tokenizer: Any, **kwargs: Any) -> None:
        call = [*tokenizer.encode(CALL, add_special_tokens=False), tokenizer.eos_token_id]
        server = _ScriptedFirstTurn(server_manager, call)
        super().__init__(*args, server_manager=server, tokenizer=tokenizer, **kwargs)


class _ScriptedFirstTurn:
    """Has the engine score the call. A grammar would renormalize the log-probabilities."""

    def __init__(self, server: Any, call: list[int]) -> None:
        self._server = server
        self._call = call
        self._called = False

    async def generate(
        self, *, prompt_ids: list[int], sampling_params: dict[str, Any], **request: Any
    ) -> Any:
        if self._called:
            return await self._server.generate(
                prompt_ids=prompt_ids, sampling_params=sampling_params, **request
            )
        self._called = True
        output = await self._server.generate(
            prompt_ids=prompt_ids + self._call,
            sampling_params={**sampling_params, "max_tokens": 1, "prompt_logprobs": 0},
            **request,
        )
        del output.extra_fields["prompt_ids"]
        # Row i scores token i + 1, and the last row is padding.
        rows = output.extra_fields.pop("prompt_logprobs")[len(prompt_ids) - 1 : -1]
        output.token_ids = list(self._call)
        output.log_probs = [row[0] for row in rows]
        return output
