"""Takes hold of a model's routing through `torch.topk`, whatever its architecture."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# A margin under this many root-mean-square rounding errors could go either way.
_TIE_MULTIPLE = 6

Choose = Callable[[Any, int], Any]


class _Choosing(TorchFunctionMode):
    def __init__(self, choose: Choose) -> None:
        super().__init__()
        self._choose = choose

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in (torch.topk, torch.Tensor.topk):
            scores, k = args[0], args[1] if len(args) > 1 else kwargs["k"]
            if k < scores.shape[-1]:
                chosen = self._choose(scores, k)
                return torch.return_types.topk((scores.gather(-1, chosen), chosen))
        return function(*args, **kwargs)


class NearTies:
    """Three passes over one input, in this order: `recording`, `holding`, `flipping`."""

    def __init__(self) -> None:
        # For each choice, the ids and scores of the chosen and of the runner-up.
        self._choices: list[tuple[Any, Any]] = []
        self._tie_widths: list[float] = []
        self._tied: list[Any] = []

    @property
    def found(self) -> bool:
        return any(tied.any() for tied in self._tied)

    @property
    def choices(self) -> int:
        return len(self._choices)

    def positions(self, choices: slice, count: int) -> Any:
        """Which of `count` positions have a near-tie in any of those choices."""
        tied = torch.zeros(count, dtype=torch.bool)
        for each in self._tied[choices]:
            if each.numel() % count == 0:
                tied |= each.reshape(count, -1).any(dim=1)
        return tied

    @property
    def has_routing(self) -> bool:
        return bool(self._choices)

    def recording(self) -> Any:
        def choose(scores: Any, k: int) -> Any:
            best, ids = scores.topk(k + 1)
            self._choices.append((ids, best.double()))
            return ids[..., :k]

        return _Choosing(choose)

    def holding(self) -> Any:
        """The same choices in another dtype, which shows how far rounding moves each margin."""
        choices = iter(self._choices)

        def choose(scores: Any, k: int) -> Any:
            ids, best = next(choices)
            moved = (_margin(scores.gather(-1, ids).double()) - _margin(best)).nan_to_num()
            self._tie_widths.append(_TIE_MULTIPLE * float(moved.square().mean().sqrt()))
            self._tied.append(_margin(best) <= self._tie_widths[-1])
            return ids[..., :k]

        return _Choosing(choose)

    def flipping(self) -> Any:
        """Each near-tie goes to the runner-up, as do those that earlier flips bring near."""
        choices = iter(zip(self._choices, self._tie_widths, strict=True))

        def choose(scores: Any, k: int) -> Any:
            (ids, best), width = next(choices)
            drift = (scores.gather(-1, ids) - best).nan_to_num().abs().amax(dim=-1)
            tied = _margin(best) <= width + 2 * drift
            chosen = ids[..., :k].clone()
            chosen[..., -1] = torch.where(tied, ids[..., k], ids[..., k - 1])
            return chosen

        return _Choosing(choose)


def _margin(best: Any) -> Any:
    return best[..., -2] - best[..., -1]
