"""Chat and completion against `vllm serve`, streamed and not."""

import pytest

from vhil import assert_matches, deferred_imports, prompts

with deferred_imports():
    from . import workloads

pytestmark = [
    pytest.mark.parametrize("setup", ["warm", pytest.param("stock", marks=pytest.mark.nightly)]),
    pytest.mark.shares_engine("setup"),
]

TOKENS = 32
MESSAGE = "Hello there. 你好。"


@pytest.fixture
def model(models):
    return models.dense()


@pytest.fixture
def server(start_server, model, setup):
    return start_server(model, stock=setup == "stock")


def both_ways(server, prompt):
    whole, streamed = (
        server.ask(workloads.ask, prompt, TOKENS, stream) for stream in (False, True)
    )
    assert len(streamed["arrivals"]) > 1, "the streamed answer came in one piece"
    assert streamed["generation"].tokens == whole["generation"].tokens, "streamed tokens differ"
    assert streamed["text"] == whole["text"], (
        f"the streamed text {streamed['text']!r} is not {whole['text']!r}"
    )
    return whole, streamed


def test_completion(server, model, reference):
    [prompt] = prompts(1)

    whole, streamed = both_ways(server, prompt)

    assert whole["generation"].prompt == prompt, "the server changed the prompt"
    assert_matches([whole["generation"], streamed["generation"]], reference(model))


def test_chat(server, model, reference):
    whole, streamed = both_ways(server, MESSAGE)

    chat = whole["generation"]
    prompt, text = server.ask(workloads.tokenizer_view, str(model.path), MESSAGE, chat.tokens)
    assert chat.prompt == prompt, "the server's chat prompt is not the one that the template gives"
    # Bytes that end midway through a character may be held back.
    assert whole["text"].rstrip("\ufffd") == text.rstrip("\ufffd"), "the text is not its tokens'"
    assert_matches([chat, streamed["generation"]], reference(model))
    completion = server.ask(workloads.ask, prompt, TOKENS, False)["generation"]
    assert completion.tokens == chat.tokens, "a chat and a completion of the same prompt differ"


def test_speed_is_measured(server, record):
    tokens = 128
    server.ask(workloads.ask, prompts(1)[0], 4, True)

    answer = server.ask(workloads.ask, prompts(1, seed=1)[0], tokens, True)

    first, last = answer["arrivals"][0], answer["arrivals"][-1]
    assert len(answer["generation"].tokens) == tokens
    assert last > first, "the streamed answer came in one piece"
    record.measure("first_token", first, unit="s", kind="time")
    record.measure("throughput", (tokens - 1) / (last - first), unit="tokens/s", kind="rate")
