"""Requests through the `openai` client."""

import secrets
import time
from typing import Any

import openai

from vhil import Generation

_TOP_LOGPROBS = 10
_WEATHER_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}
# A random model calls no tools. This leaves it the city, and the parser its real work.
_CALL_PATTERN = (
    r'<tool_call>\{"name": "get_weather", "arguments": \{"city": "[a-z]{3,8}"\}\}</tool_call>'
)


def ask(
    client: Any,
    model: str,
    prompt: str | list[int],
    tokens: int,
    stream: bool,
    rank: int | None = None,
    ignore_eos: bool = True,
) -> dict[str, Any]:
    """A chat if `prompt` is text, and a completion if it is token ids."""
    chat = isinstance(prompt, str)
    request = _request(model, stream, rank, max_tokens=tokens)
    request["extra_body"] |= {
        "ignore_eos": ignore_eos,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    }
    began = time.monotonic()
    if chat:
        request |= {"logprobs": True, "top_logprobs": _TOP_LOGPROBS}
        reply = client.chat.completions.create(messages=_messages(prompt), **request)
    else:
        reply = client.completions.create(prompt=prompt, logprobs=_TOP_LOGPROBS, **request)
    prompt_ids: list[int] = []
    text, token_ids, rows, arrivals = "", [], [], []
    for part in reply if stream else [reply]:
        [choice] = part.choices
        text += (
            ((choice.delta if stream else choice.message).content or "") if chat else choice.text
        )
        for holder in (part, choice):
            prompt_ids = getattr(holder, "prompt_token_ids", None) or prompt_ids
        if new_ids := getattr(choice, "token_ids", None):
            token_ids += new_ids
            arrivals.append(time.monotonic() - began)
        if choice.logprobs and chat:
            rows += [{t.token: t.logprob for t in c.top_logprobs} for c in choice.logprobs.content]
        elif choice.logprobs:
            rows += choice.logprobs.top_logprobs
    asked = tokens if ignore_eos or choice.finish_reason != "stop" else len(token_ids)
    by_id = [{int(name.rpartition(":")[2]): value for name, value in row.items()} for row in rows]
    generation = Generation.from_logprobs(prompt_ids, token_ids, by_id, asked, rank=rank)
    return {"text": text, "generation": generation, "arrivals": arrivals}


def call_tool(client: Any, model: str, rank: int, stream: bool) -> dict[str, Any]:
    request = _request(model, stream, rank, max_tokens=128)
    request["extra_body"]["structured_outputs"] = {"regex": _CALL_PATTERN}
    name, arguments, content, finish_reason = "", "", "", None
    try:
        reply = client.chat.completions.create(
            messages=_messages("What is the weather?"),
            tools=[_WEATHER_TOOL],
            tool_choice="auto",
            **request,
        )
        for part in reply if stream else [reply]:
            [choice] = part.choices
            message = choice.delta if stream else choice.message
            content += message.content or ""
            finish_reason = choice.finish_reason
            for call in message.tool_calls or []:
                name += call.function.name or ""
                arguments += call.function.arguments or ""
    except openai.InternalServerError as error:
        raise RuntimeError(f"the server answered {error.status_code} to a tool call") from error
    return {"name": name, "arguments": arguments, "content": content, "finish": finish_reason}


def tokenizer_view(client: Any, model: str, folder: str, text: str, tokens: list[int]) -> Any:
    """What transformers makes of the chat message `text`, and of the answer `tokens`."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    chat = tokenizer.apply_chat_template(
        _messages(text), add_generation_prompt=True, tokenize=False
    )
    prompt = tokenizer.encode(chat, add_special_tokens=False)
    return prompt, tokenizer.decode(tokens, skip_special_tokens=True)


def _messages(text: object) -> list[dict[str, Any]]:
    return [{"role": "user", "content": text}]


def _request(model: str, stream: bool, rank: int | None, max_tokens: int) -> dict[str, Any]:
    return {
        "model": model,
        "stream": stream,
        "temperature": 0,
        "max_tokens": max_tokens,
        "extra_headers": {} if rank is None else {"X-data-parallel-rank": str(rank)},
        # A cache hit rounds differently, and equal requests are compared to the bit.
        "extra_body": {"cache_salt": secrets.token_hex(8), "repetition_penalty": 1.0},
    }
