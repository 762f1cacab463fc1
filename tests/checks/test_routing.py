import math
from dataclasses import replace

import numpy as np
import pytest

from vhil import Mismatch
from vhil.checks.record import Record
from vhil.checks.routing import Routed, assert_routed
from vhil.core.device_worker import Routing

PLAIN = Routing(8, 2)
GROUPED = Routing(32, 4, "sigmoid", groups=4, top_groups=2, scale=2.5)


def route_row(routing, logits, bias, masked_to=-math.inf, counted=2):
    """The definition again, a row at a time and with no code in common."""
    raised = [math.exp(logit) for logit in logits]
    scores = [r / (1 + r) if routing.scoring == "sigmoid" else r / sum(raised) for r in raised]
    choice = [score + (0 if bias is None else bias[e]) for e, score in enumerate(scores)]
    if routing.groups:
        width = routing.experts // routing.groups
        worth = [sum(sorted(choice[g * width :][:width])[-counted:]) for g in range(routing.groups)]
        best = sorted(range(routing.groups), key=lambda g: -worth[g])[: routing.top_groups]
        choice = [value if e // width in best else masked_to for e, value in enumerate(choice)]
    ids = sorted(range(routing.experts), key=lambda e: -choice[e])[: routing.top_k]
    total = sum(scores[e] for e in ids) if routing.renormalize else 1
    return [scores[e] / total * routing.scale for e in ids], ids


def routed(routing, logits=None, bias_centre=None, **mistakes):
    generator = np.random.default_rng(0)
    logits = generator.normal(size=(200, routing.experts)) if logits is None else logits
    bias = None if bias_centre is None else generator.normal(bias_centre, 0.25, routing.experts)
    weights, ids = zip(*(route_row(routing, row, bias, **mistakes) for row in logits), strict=True)
    return Routed("drawn", logits, bias, np.array(weights), np.array(ids))


def judge(routing, call, dtype="bfloat16"):
    record = Record()
    assert_routed(routing, dtype, [call], record)
    return record.measurements["weight_error"]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    ("routing", "bias_centre"), [(PLAIN, None), (GROUPED, 0), (GROUPED, -2)], ids=str
)
def test_the_definition_passes(routing, bias_centre, dtype):
    error = judge(routing, routed(routing, bias_centre=bias_centre), dtype)

    assert error.value < 1e-12 < error.limit < 0.2


@pytest.mark.parametrize(
    ("dtype", "bits", "wrong_by"),
    [("float32", 24, 1e-5), ("float16", 11, 4e-3), ("bfloat16", 8, 0.03)],
)
def test_a_lone_weight_may_come_from_a_reciprocal(dtype, bits, wrong_by):
    def rounded(values):
        fraction, exponent = np.frexp(values)
        return np.ldexp(np.round(np.ldexp(fraction, bits)), exponent - bits)

    top_1 = Routing(16, 1)
    call = routed(replace(top_1, renormalize=False))
    scores = rounded(call.weights)
    weights = rounded(scores * rounded(1 / scores))

    assert judge(top_1, replace(call, weights=weights), dtype).value > 0
    with pytest.raises(Mismatch, match="wrong weights"):
        judge(top_1, replace(call, weights=weights * (1 + wrong_by)), dtype)


def test_any_side_of_a_tie_passes():
    level = routed(GROUPED, np.zeros((1, 32)))

    assert judge(GROUPED, replace(level, ids=np.array([[31, 30, 17, 16]]))).value == 0
    with pytest.raises(Mismatch, match="outside the best groups"):
        judge(GROUPED, replace(level, ids=np.array([[31, 30, 17, 0]])))


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (routed(GROUPED, bias_centre=-2, masked_to=0), "outside the best groups"),
        (routed(GROUPED, bias_centre=0, counted=1), "outside the best groups"),
        (routed(replace(GROUPED, top_groups=1), bias_centre=0), "passed over"),
        (routed(replace(GROUPED, scale=1), bias_centre=0), "wrong weights"),
        (routed(replace(GROUPED, renormalize=False), bias_centre=0), "wrong weights"),
        (routed(replace(GROUPED, top_k=3), bias_centre=0), r"not \(200, 4\)"),
    ],
)
def test_each_mistake_is_named(call, complaint):
    with pytest.raises(Mismatch, match=complaint):
        judge(GROUPED, call)


def test_a_nan_weight_in_a_good_row_fails():
    call = routed(PLAIN)
    call.weights[9, 1] = np.nan

    with pytest.raises(Mismatch, match="row 9 has the wrong weights"):
        judge(PLAIN, call)


@pytest.mark.parametrize(
    ("ids", "complaint"), [([0, 0], "twice"), ([1, 8], "out of range"), ([-2, 1], "out of range")]
)
def test_a_nan_row_still_needs_sound_ids(ids, complaint):
    call = routed(PLAIN)
    call.logits[3], call.weights[3], call.ids[3] = np.nan, np.nan, [-1, -1]
    judge(PLAIN, call)
    call.ids[3] = ids

    with pytest.raises(Mismatch, match=complaint):
        judge(PLAIN, call)


def test_a_wrong_choice_does_not_hide_wrong_weights():
    call = routed(replace(GROUPED, top_groups=1, scale=1), bias_centre=0)

    with pytest.raises(Mismatch, match="wrong weights"):
        judge(GROUPED, call)
