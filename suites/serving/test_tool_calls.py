"""One tool-call request leaves the other data-parallel ranks idle, as in vllm#26897."""

import json
import re

import pytest

from vhil import assert_matches, deferred_imports, prompts

with deferred_imports():
    from . import workloads


@pytest.mark.devices(2)
@pytest.mark.shares_engine("setup")
@pytest.mark.parametrize("setup", ["warm", pytest.param("stock", marks=pytest.mark.nightly)])
def test_tool_call_beside_an_idle_rank(start_server, models, reference, target, record, setup):
    model = models.moe()
    server = start_server(
        model,
        stock=setup == "stock",
        data_parallel=2,
        mode="full_and_piecewise" if "graphs" in target.capabilities else "eager",
        enable_expert_parallel="expert_parallel" in target.capabilities,
        enable_auto_tool_choice=True,
        tool_call_parser="hermes",
    )

    for rank, stream in [(0, False), (1, True)]:
        call = server.ask(workloads.call_tool, rank, stream)

        record.evidence(**{f"call_on_rank_{rank}": call})
        # The choice of tool is `auto`, so nothing but the parser can have made a call of the text.
        assert call["name"] == "get_weather", f"the parser found no call: {call}"
        assert re.fullmatch("[a-z]{3,8}", json.loads(call["arguments"])["city"]), call
        assert (call["finish"], call["content"].strip()) == ("tool_calls", ""), call

    afterwards = [
        server.ask(workloads.ask, prompt, 32, False, rank)["generation"]
        for rank, prompt in enumerate(prompts(2))
    ]
    assert_matches(afterwards, reference(model), label="the server, after the tool calls,")
