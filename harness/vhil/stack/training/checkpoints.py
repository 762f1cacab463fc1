"""Compares the trainer's checkpoints on the host, with transformers alone."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from vhil.stack.training.records import Update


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
    tokens, mask = batch["input_ids"], batch["attention_mask"]
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for _ in range(response_tokens):
            logits = old(tokens, attention_mask=mask, logits_to_keep=1).logits[:, -1]
            sampled = torch.multinomial(logits.softmax(-1), 1, generator=generator)
            tokens = torch.cat([tokens, sampled], dim=1)
            mask = torch.cat([mask, torch.ones_like(sampled)], dim=1)
        old_scores, new_scores = (
            model(tokens, attention_mask=mask)
            .logits[:, -response_tokens - 1 : -1]
            .log_softmax(-1)
            .gather(-1, tokens[:, -response_tokens:, None])
            for model in (old, new)
        )
    log_ratio = new_scores - old_scores
    return float((log_ratio.exp() - log_ratio - 1).mean())
