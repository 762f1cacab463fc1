"""Compares an engine's recorded modules with the reference's, each on the engine's own input."""

import inspect
import itertools
import re
from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path
from typing import Any

import torch
import transformers

from vhil.child.forced_pass import ForcedPass
from vhil.child.model_outline import CheckpointNames, kind_of, outline, pair
from vhil.child.module_errors import Errors, Reading
from vhil.child.module_recorder import FIRST, LOGITS, Point, Recorded
from vhil.child.near_ties import NearTies
from vhil.child.reference import load
from vhil.core.attach import missing
from vhil.core.module_comparison import ModuleComparison, ModuleError, Phase, Recording

# A layer's output is the next one's input, and that the input of its first module.
_MOST_POINTS_OF_ONE_VALUE = 3
_UNDONE = 10


def compare(model: str, recording: Recording) -> ModuleComparison:
    ranks = [torch.load(file, weights_only=False) for file in recording.files]
    if LOGITS not in ranks[0].values:
        raise missing("call of the model's compute_logits")
    with torch.inference_mode():
        names = CheckpointNames(load(model, "float32"), Path(model))
        each = [_Rank(model, recording, ranks, rank, names) for rank in range(len(ranks))]
    if not any(name.startswith("layers.") for name, _ in each[0].exact.values):
        raise missing("module in this model that runs once a step, on that step's tokens")
    order = {point: index for index, point in enumerate(each[0].exact.values)}
    errors = [found for rank in each for found in rank.errors()]
    errors.sort(key=lambda found: (order.get(found[0], len(order)), found[1].phase == "decode"))
    return ModuleComparison([error for _, error in errors], each[0].unmatched(), each[0].unjudged)


class _Rank:
    def __init__(
        self,
        model: str,
        recording: Recording,
        ranks: list[Recorded],
        rank: int,
        names: CheckpointNames,
    ) -> None:
        self._exact_model, self._rounded_model = (
            load(model, "float32"),
            load(model, recording.dtype),
        )
        self._ranks, self._rank, self._names, self._dtype = ranks, rank, names, recording.dtype
        self._inputs = _inputs(model, self._exact_model, recording)
        ids = self._inputs["input_ids"][0]
        decode = torch.arange(len(ids)) >= len(recording.generation.prompt)
        image = ids == getattr(self._exact_model.config, "image_token_id", -1)
        image = image & ~decode & (recording.image is not None)
        self._groups: list[tuple[Phase, Any]] = [("prefill", ~decode & ~image), ("decode", decode)]
        self._image = image
        self._modules = outline(self._exact_model)
        kinds = {name: kind_of(module) for name, module in self._modules.items()}
        self._pairs = pair(kinds, ranks[rank].kinds)
        self._sharded: set[Point] = set()
        self._forced = self._engine_values()
        self.unjudged: list[str] = []
        self._tried: set[Point] = set()
        self._judge()
        while apart := self._drawn_differently():
            self._forced = {point: v for point, v in self._forced.items() if point not in apart}
            self._judge()

    def errors(self) -> Iterator[tuple[Point, ModuleError]]:
        for point, errors in self._errors.items():
            for phase, rows in [*self._groups, ("prefill", self._image)]:
                by_encoder = rows is self._image and point == FIRST and self.exact.encoder
                name = self._names.of(by_encoder or self.exact.culprits[point])
                readings = errors.readings(rows)
                if not readings and rows is not self._image:
                    self.unjudged.append(name)
                if not _is_over(readings) or self._brought(point, rows):
                    for each in readings:
                        yield point, ModuleError(name, phase, self._rank, *astuple(each))

    def unmatched(self) -> list[str]:
        return [
            self._names.of(self._modules[name])
            for name in self.exact.ran
            if not (name.startswith("layers.") and name.count(".") == 1)
            and not {(name, "input"), (name, "output")} <= self._errors.keys()
        ]

    def _engine_values(self) -> dict[Point, Any]:
        """As wide as the reference's, for which the ranks' shards may have to be joined."""
        positions = self._inputs["input_ids"].shape[1]
        shards = {
            point: [rank.values[self._theirs(point)][:positions] for rank in self._ranks]
            for point in itertools.product(self._pairs, ("input", "output"))
            if all(self._theirs(point) in rank.values for rank in self._ranks)
        }
        values = {point: each[self._rank] for point, each in shards.items()}
        if len(self._ranks) > 1:
            joined = {point: torch.cat(each, 1) for point, each in shards.items()}
            self._sharded = set(self._pass(joined, NearTies()).values) - {LOGITS}
            values |= {point: joined[point] for point in self._sharded}
        return values

    def _theirs(self, point: Point) -> Point:
        return self._pairs.get(point[0], point[0]), point[1]

    def _pass(self, forced: dict[Point, Any], ties: NearTies) -> ForcedPass:
        return ForcedPass(self._exact_model, forced, ties).run(self._inputs, ties.recording())

    def _judge(self) -> None:
        ties = NearTies()
        self.exact = self._pass(self._forced, ties)
        rounded = ForcedPass(self._rounded_model, self._forced, ties, jitter=True)
        rounded.run(self._inputs, ties.holding())
        self._errors: dict[Point, Errors] = {}
        for point, exact in self.exact.values.items():
            judged = ~ties.positions(self.exact.choices[point], len(exact))
            engine = self._forced.get(point)
            if point == LOGITS:
                engine, judged = self._logits(exact, judged)
            if engine is not None:
                values = [engine.float(), exact, rounded.values[point]]
                if point in self._sharded or point == LOGITS:
                    values = [each.chunk(len(self._ranks), 1)[self._rank] for each in values]
                self._errors[point] = Errors(values[0], values[1], values[2], judged, self._dtype)

    def _logits(self, exact: Any, judged: Any) -> tuple[Any, Any]:
        """Each rank computes a part of the vocabulary, and the first gathers them."""
        first, engine, seen = self._ranks[0], exact.clone(), torch.zeros_like(judged)
        for position, row in zip(first.logit_positions, first.values[LOGITS], strict=True):
            if position < len(exact):
                engine[position], seen[position] = row[: exact.shape[1]], True
        return engine, judged & seen

    def _drawn_differently(self) -> set[Point]:
        """Points that differ only because a module's edge lies elsewhere, as when one library
        scales inside a module and the other just after it. Later code undoes such a difference,
        which it never does for a fault."""
        points = list(self._errors)
        wrong = [
            point
            for point, errors in self._errors.items()
            if any(_is_over(errors.readings(rows)) for _, rows in self._groups)
        ]
        for first in wrong[:-1]:
            if _in_any_layer(first) in self._tried:
                continue
            self._tried.add(_in_any_layer(first))
            starts = [points.index(p) for p in wrong if _in_any_layer(p) == _in_any_layer(first)]
            for length in range(1, 1 + _MOST_POINTS_OF_ONE_VALUE):
                runs = [set(points[start : start + length]) - {FIRST, LOGITS} for start in starts]
                if self._is_undone(runs[0], wrong):
                    return set().union(*runs)
        return set()

    def _is_undone(self, apart: set[Point], wrong: list[Point]) -> bool:
        forced = {point: value for point, value in self._forced.items() if point not in apart}
        trial = self._pass(forced, NearTies()).values
        return any(
            self._distance(point, trial) * _UNDONE < self._distance(point, self.exact.values)
            for point in set(wrong) - apart
        )

    def _distance(self, point: Point, values: dict[Point, Any]) -> float:
        if point == LOGITS:
            engine, rows = self._logits(
                values[point], torch.ones(len(values[point]), dtype=torch.bool)
            )
            return float((engine - values[point])[rows].norm(dim=1).median())
        return float((self._forced[point] - values[point]).norm(dim=1).median())

    def _brought(self, point: Point, rows: Any) -> bool:
        """Whether this rank may have brought the error, which after an all-reduce they all have."""
        if not all(self._theirs(point) in rank.shares for rank in self._ranks):
            return True
        first, *others = (rank.values[self._theirs(point)] for rank in self._ranks)
        if not all(torch.allclose(first, other, 0, 0, equal_nan=True) for other in others):
            return True  # Then the all-reduce itself is wrong.
        shares = [rank.shares[self._theirs(point)][: len(rows)] for rank in self._ranks]
        behind = self._errors[point].ranks_behind(rows, shares)
        return self._rank in behind or not behind


def _is_over(readings: list[Reading]) -> bool:
    return any(reading.error > reading.limit for reading in readings)


def _in_any_layer(point: Point) -> Point:
    return re.sub(r"^layers\.\d+", "layers", point[0]), point[1]


def _inputs(folder: str, model: Any, recording: Recording) -> dict[str, Any]:
    generation = recording.generation
    ids = torch.tensor([generation.prompt + generation.tokens[:-1]])
    inputs = {"input_ids": ids}
    if getattr(model.config, "prefix_lm", False):  # Its prompt is attended to in both directions.
        inputs["token_type_ids"] = (torch.arange(ids.shape[1]) < len(generation.prompt))[
            None
        ].long()
    if recording.image is not None:
        processor = transformers.AutoImageProcessor.from_pretrained(folder)
        inputs |= processor(images=[recording.image], return_tensors="pt")
        is_image = ids == model.config.image_token_id
        is_image[:, len(generation.prompt) :] = False
        for name in ("mm_token_type_ids", "token_type_ids"):
            if name in inspect.signature(model.forward).parameters:
                inputs[name] = is_image.long()
    return inputs
