"""Compares the trainer's checkpoints on the host, with transformers alone."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from .records import Update


def compare(before: Path, after: Path, prompts: list[str], response_tokens: int) -> Update:
    old, new = (
        AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32) for path in (before, after)
    )
    unmoved = [
        name
        for name, parameter in new.named_parameters()
        if torch.equal(parameter, old.get_parameter(name))
    ]
    tokenizer = AutoTokenizer.from_pretrained(before, padding_side="left")
    batch = tokenizer(prompts, padding=True, return_tensors="pt")
    return Update(unmoved, _stale_gap(old, new, batch, response_tokens))


def _stale_gap(old: Any, new: Any, batch: Any, response_tokens: int) -> float:
    """Samples from `old`, and scores the samples under both, as a stale rollout would be."""
    torch.manual_seed(0)
    tokens = old.generate(
        **batch,
        do_sample=True,
        temperature=1.0,
        top_k=0,
        top_p=1.0,
        min_new_tokens=response_tokens,
        max_new_tokens=response_tokens,
    )
    responses = tokens[:, -response_tokens:]
    mask = torch.cat([batch["attention_mask"], torch.ones_like(responses)], dim=1)
    with torch.no_grad():
        old_scores, new_scores = (
            model(tokens, attention_mask=mask)
            .logits[:, -response_tokens - 1 : -1]
            .log_softmax(-1)
            .gather(-1, responses[..., None])
            for model in (old, new)
        )
    return float((new_scores - old_scores).mean(dim=1).abs().mean())
