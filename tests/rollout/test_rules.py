"""The rules on made-up outputs, with no engine."""

from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from suites.rollout.adapters import check_adapter_call
from suites.rollout.answers import Answer, Violation
from suites.rollout.configs import config
from suites.rollout.distribution import Scores, processed_scores
from suites.rollout.invariance import assert_same_bits
from suites.rollout.logprobs import check_tokens_listed, check_values
from suites.rollout.sequential_tests import SequentialTests
from suites.rollout.stopping import check_stopping
from suites.rollout.trace import AdapterCall, Output, Piece, Produced, Request, Trace
from suites.rollout.vocabulary import EOS, PAD, PIECES, SECOND_EOS

SIZE = len(PIECES)
SPECIALS_SHOWN = {"skip_special_tokens": False}
UNSPACED = SPECIALS_SHOWN | {"spaces_between_special_tokens": False}


def logits(seed=0):
    return np.random.default_rng(seed).normal(0, 2, SIZE)


def kept_one_by_one(values, min_p, top_k, top_p):
    order = sorted(range(SIZE), key=lambda token: -values[token])
    weights = np.exp(values - values.max())
    order = [token for token in order if weights[token] >= min_p][:top_k]
    ahead = np.cumsum([0, *weights[order]]) / weights[order].sum()
    return {token for token, mass in zip(order, ahead, strict=False) if mass < top_p}


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 1000),
    limit=st.sampled_from([1e-9, 0.01, 0.2]),
    min_p=st.sampled_from([0, 0.02, 0.5]),
    top_k=st.sampled_from([1, 5, 40, SIZE]),
    top_p=st.sampled_from([0.1, 0.8, 0.99]),
)
def test_any_logits_within_the_limit_keep_the_sure_tokens_and_only_possible_ones(
    seed, limit, min_p, top_k, top_p
):
    sampling = {"min_p": min_p, "top_k": top_k, "top_p": top_p}
    scores = processed_scores(sampling, [0], [], Scores.of(logits(seed), limit))
    rounded = logits(seed) + np.random.default_rng(seed + 1).uniform(-limit, limit, SIZE)

    kept = kept_one_by_one(rounded, min_p, top_k, top_p)

    assert set(np.flatnonzero(scores.surely)) <= kept <= set(np.flatnonzero(scores.maybe))
    assert scores.is_certain or limit > 1e-9


@pytest.mark.parametrize(
    ("entry", "message"),
    [((0.001, 1), "expected"), ((0, 3), "has rank 3"), ((float("nan"), 1), "has nan")],
)
def test_a_wrong_value_or_rank_is_named(entry, message):
    scores = Scores.of(logits(), 1e-4)
    token = int(scores.values.argmax())
    right = scores.logprobs()[token]
    check_values({token: (right, 1, None)}, scores, False, True, "r0")

    with pytest.raises(Violation, match=message):
        check_values({token: (right + entry[0], entry[1], None)}, scores, False, True, "r0")


@pytest.mark.parametrize("ranks", [{7: 9, 1: 1}, {7: 9, 1: 1, 2: 2, 3: 3}, {1: 1, 2: 2}])
def test_a_position_lists_its_token_and_just_the_likeliest(ranks):
    check_tokens_listed({7: (0, 9, None), 1: (0, 1, None), 2: (0, 2, None)}, 7, 2, "r0")

    with pytest.raises(Violation):
        check_tokens_listed({token: (0, rank, None) for token, rank in ranks.items()}, 7, 2, "r0")


def answer(tokens, text, reason, **sampling):
    tokens = [token if isinstance(token, int) else ord(token) for token in tokens]
    request = Request("r0", [1], {"max_tokens": 4, **sampling}, None, None, 0, False)
    return Answer(request, 0, tokens, text, last=Piece(0, tokens, text, None, None, *reason))


@pytest.mark.parametrize(
    ("right", "tokens", "text", "reason", "sampling"),
    [
        (True, "wxyz", "wxyz", ("length", None), {}),
        (False, "wxy", "wxy", ("length", None), {}),
        (False, "wxy", "wxy", ("abort", None), {}),
        (True, ["w", EOS], "w", ("stop", None), {}),
        (True, ["w", SECOND_EOS], "w", ("stop", SECOND_EOS), {}),
        (False, ["w", EOS, "x", "y"], "wxy", ("length", None), {}),
        (True, ["w", EOS, "x", "y"], "wxy", ("length", None), {"ignore_eos": True}),
        (True, "wxy", "w", ("stop", "xy"), {"stop": ["xy"]}),
        (False, "wxy", "wx", ("stop", "xy"), {"stop": ["xy"]}),
        (True, "xwyz", "xwyz", ("length", None), {"stop": ["x"], "min_tokens": 1}),
        (True, ["w", 0xC3, 0xA9, 0xC3], "wé", ("length", None), {}),
        (False, ["w", 0xC3, 0xA9, "x"], "w\ufffd\ufffdx", ("length", None), {}),
        (True, ["w", PAD, PAD, "x"], "w <pad> <pad>x", ("length", None), SPECIALS_SHOWN),
        (True, ["w", PAD, PAD, "x"], "w <pad><pad>x", ("length", None), UNSPACED),
        (False, ["w", PAD, PAD, "x"], "w <pad> <pad>x", ("length", None), UNSPACED),
    ],
)
def test_where_an_answer_stops_and_what_its_text_is(right, tokens, text, reason, sampling):
    try:
        check_stopping(answer(tokens, text, reason, **sampling), most_tokens=100)
    except Violation:
        assert not right
    else:
        assert right


@pytest.mark.parametrize(
    ("right", "adds", "before", "result", "after"),
    [
        (True, True, {2}, True, {1, 2}),
        (True, True, {2, 3, 4}, True, {1, 3, 4}),
        (False, True, {2}, False, {1, 2}),
        (False, True, {2}, True, {1}),
        (False, True, {2, 3, 4}, True, {1, 2, 3, 4}),
        (True, False, {1, 2}, True, {2}),
        (True, False, {2}, False, {2}),
        (False, False, {1, 2}, True, {1, 2}),
    ],
)
def test_adding_or_removing_an_adapter(right, adds, before, result, after):
    with nullcontext() if right else pytest.raises(Violation, match="adapters"):
        check_adapter_call(
            AdapterCall(adds, 1, before, result, after), config("dense raw_logits lora")
        )


def sample(tests, scenarios, power, seed=0):
    generator = np.random.default_rng(seed)
    for _ in range(scenarios):
        tests.next_scenario()
        for _ in range(50):
            scores = Scores.of(generator.normal(0, 2, SIZE), 1e-4)
            token = int((power * scores.values + generator.gumbel(size=SIZE)).argmax())
            tests.sampled(token, scores, scores, draft=int(scores.values.argmax()))
        tests.check()


def test_a_right_sampler_passes_and_a_wrong_one_is_not_hidden_by_its_record():
    tests = SequentialTests()
    sample(tests, 40, power=1)

    with pytest.raises(Violation, match="too sharp"):
        sample(tests, 12, power=1.25, seed=1)


def test_one_draw_that_rounding_turned_is_forgiven_and_several_are_not():
    tests, scores = SequentialTests(), Scores.of(logits(), 5e-5)
    tests.next_scenario()
    tests.repeated_token(False, scores)
    tests.check()
    assert tests.suspicious
    for _ in range(2):
        tests.repeated_token(False, scores)

    with pytest.raises(Violation, match="repeatability"):
        tests.check()


def test_batch_invariance_allows_no_last_bit():
    def trace(logprob):
        piece = Piece(0, [5], "", [{5: (logprob, 1, None)}], logprob, "length", None)
        output = Output("r0", True, [1], None, 0, [piece])
        request = Request("r0", [1], {}, None, None, 0, False, [output], ended=True)
        return Trace({"r0": request}, [Produced(("r0", 0), 1, [], 0)])

    engine = config("dense raw_logprobs")
    assert assert_same_bits(trace(-1.0), [trace(-1.0)], engine) == 1

    with pytest.raises(Violation, match="batch invariance"):
        assert_same_bits(trace(-1.0), [trace(float(np.nextafter(-1, 0)))], engine)
