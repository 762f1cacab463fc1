"""What the trainer should compute: transformers on the host, one sample at a time."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from .batches import Compared, Objective, Sample
from .definitions import loss_of


def scores(model: Path, samples: list[Sample], temperature: float, dtype: str) -> list[Any]:
    """Exact and then rounded: for each sample, its log-probabilities and entropies."""
    with torch.no_grad():
        passes = (_forward(model, samples, temperature, each)[1] for each in ("float64", dtype))
        return [[torch.stack(pair).double().numpy() for pair in each] for each in passes]


def compare_update(
    old: Path,
    new: Path,
    samples: list[Sample],
    objective: Objective,
    temperature: float,
    dtype: str,
    most_norm: float,
    stated: dict[str, float],
) -> list[Compared]:
    """The step was plain SGD at a rate of 1, so the weights moved by the clipped gradient."""
    (loss, exact), (_, rounded) = (
        _gradient(old, samples, objective, temperature, each) for each in ("float64", dtype)
    )
    before, after = (dict(_load(path, "float64").named_parameters()) for path in (old, new))
    norm = float(torch.cat([each.flatten() for each in exact.values()]).norm())
    # FSDP sums the squares of a whole layer in float32, so its norm has an error of its own.
    summed = float(torch.cat([each.flatten() for each in rounded.values()]).float().norm())
    clipping, compared = min(1, most_norm / stated["grad_norm"]), []
    for name, gradient in exact.items():
        moved = (before[name] - after[name]).detach()
        # A weight in float32 keeps only so much of a small change.
        lost = float(before[name].detach().norm()) * 2**-24 / clipping
        size = max(float(gradient.norm()), norm / 100)
        error = float((moved / clipping - gradient).norm()) / size
        noise = (float((rounded[name] - gradient).norm()) + lost) / size
        compared.append(Compared(f"the gradient of {name}", error, noise))
    noise = max(each.noise for each in compared)
    return [
        *compared,
        Compared("grad_norm", abs(stated["grad_norm"] / norm - 1), noise + abs(summed / norm - 1)),
        Compared("the loss", abs(stated["loss"] - loss) / max(abs(loss), 1), noise),
    ]


def _gradient(
    path: Path, samples: list[Sample], objective: Objective, temperature: float, dtype: str
) -> tuple[float, dict[str, Any]]:
    model, pairs = _forward(path, samples, temperature, dtype)
    loss = loss_of(objective, samples, *map(list, zip(*pairs, strict=True)))
    loss.backward()
    return float(loss.detach()), {name: p.grad.double() for name, p in model.named_parameters()}


def _forward(path: Path, samples: list[Sample], temperature: float, dtype: str) -> tuple[Any, Any]:
    model, pairs = _load(path, dtype), []
    for sample in samples:
        ids, response = torch.tensor(sample["prompts"] + sample["responses"]), sample["responses"]
        logits = model(ids[None], use_cache=False).logits[0, -len(response) - 1 : -1]
        logprobs = (logits / temperature).log_softmax(-1)
        entropy = -(logprobs.exp() * logprobs).sum(-1)
        pairs.append((logprobs[range(len(response)), response], entropy))
    return model, pairs


def _load(path: Path, dtype: str) -> Any:
    options = {"dtype": getattr(torch, dtype), "attn_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(path, **options)
