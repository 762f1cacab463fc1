"""What verl's agent loops hand to the trainer, when the policy follows a script."""

import pytest

from vhil import deferred_imports

from .templates import TEMPLATES

with deferred_imports():
    from . import workloads

pytestmark = pytest.mark.needs("verl")

# The numbers of the batches. Each has other settings.
BATCHES = {"qwen": range(4), "llama": [9], "glm": [6]}
EVIDENCE = ("ended_by_abort", "parallel_calls", "bad_calls", "replies_cut", "prompts_cut")


def test_single_turn(on_device, chat_model, record, seed):
    seen = on_device(workloads.converse, chat_model("qwen"), "qwen", False, [1, 2, 4], seed)

    record.evidence(**seen)
    assert seen["ended_by_abort"]
    assert seen["ended_by_length"]


@pytest.mark.parametrize("template", TEMPLATES)
def test_with_tools(on_device, chat_model, record, seed, template):
    numbers = list(BATCHES.get(template, [0]))

    seen = on_device(workloads.converse, chat_model(template), template, True, numbers, seed)

    record.evidence(**seen)
    wanted = ["tool_turns", *(EVIDENCE if template == "qwen" else ())]
    assert not [what for what in wanted if not seen[what]]
