from dataclasses import replace

import numpy as np
import pytest

from vhil import Mismatch, assert_differs, assert_matches
from vhil.checks.record import Record
from vhil.core.generation import Expectation, Generation, prompts

NOISE = 0.01
LIMIT = 12 * NOISE
POSITIONS = 8
TRUE = np.tile([-1.0, -2.0, -3.0], (POSITIONS, 1))
IDS = np.tile([7, 8, 9], (POSITIONS, 1))


class Reference:
    dtype = "bfloat16"

    def __init__(self, tie_shift=0.0, best=-1.0, noise=NOISE):
        self.record = Record()
        self.expectation = Expectation(
            TRUE,
            np.broadcast_to(best, POSITIONS),
            np.full(TRUE.shape, noise),
            np.broadcast_to(tie_shift, POSITIONS),
        )

    def expect(self, generations):
        return [self.expectation] * len(generations)


def output(error=0.0, at=(5, 1)):
    logprobs = TRUE.copy()
    logprobs[at] += error
    return Generation([41, 42, 43], [7] * POSITIONS, IDS, logprobs, POSITIONS)


def test_a_pass_records_its_error_and_limit():
    reference = Reference()

    assert_matches([output(0.9 * LIMIT)], reference)

    measured = reference.record.measurements["logprob_error"]
    assert (measured.value, measured.limit) == pytest.approx((0.9 * LIMIT, LIMIT))


def test_a_mismatch_shows_the_prompt_the_position_both_values_and_the_limit():
    reference = Reference()

    with pytest.raises(Mismatch) as caught:
        assert_matches([output(), output(0.5)], reference)

    first_line, rest = str(caught.value).split("\n", 1)
    assert "position 5: token 8 has -1.500000, expected -2.000000 (limit 0.12)" in first_line
    assert "[41, 42, 43]" in rest
    assert reference.record.curve.errors[5] == 0.5


def test_the_limit_follows_the_measured_noise():
    with pytest.raises(Mismatch):
        assert_matches([output(0.9 * LIMIT)], Reference(noise=NOISE / 2))


@pytest.mark.parametrize(
    ("generations", "complaint"),
    [
        ([], "no output"),
        ([output(np.nan)], "not finite at position 5"),
        ([output(-np.inf)], "not finite"),
        ([replace(output(), asked=POSITIONS + 1)], "8 tokens where 9"),
        ([Generation.from_logprobs([1], [], [], asked=0)], "gave 0 tokens"),
        ([replace(output(), logprobs=TRUE[:3])], "gave 3 tokens"),
    ],
)
@pytest.mark.parametrize("check", [assert_matches, assert_differs])
def test_broken_output_fails_either_way(check, generations, complaint):
    with pytest.raises(Mismatch, match=complaint):
        check(generations, Reference(tie_shift=9.0))


def test_a_near_tie_excuses_its_own_position_alone():
    reference = Reference(tie_shift=np.eye(POSITIONS)[5] * 3)

    assert_matches([output(2.8)], reference)

    assert reference.record.facts == {"positions": 8, "positions_judged": 7}
    with pytest.raises(Mismatch, match="position 6"):
        assert_matches([output(2.8, at=(6, 0))], reference)


def test_too_few_positions_to_judge_is_a_failure():
    with pytest.raises(AssertionError, match="all but 1 of 8"):
        assert_matches([output()], Reference(tie_shift=1 - np.eye(POSITIONS)[0]))


def test_right_numbers_for_the_wrong_token_fail():
    with pytest.raises(Mismatch, match="did not pick the likeliest token"):
        assert_matches([output()], Reference(best=-0.5))


def test_a_baseline_can_fail_what_the_reference_passes():
    with pytest.raises(Mismatch, match="differs from its baseline at position 5"):
        assert_matches([output(0.9 * LIMIT)], Reference(), baseline=[output(-0.9 * LIMIT)])


def test_a_baseline_stops_counting_where_its_tokens_part():
    parted = replace(output(5.0), tokens=[7, 7, 8, 7, 7, 7, 7, 7])
    reference = Reference()

    assert_matches([output()], reference, baseline=[parted])

    assert reference.record.measurements["baseline_error"].value == 0


def test_differing_needs_a_difference():
    assert_differs([output(1.0)], Reference())
    with pytest.raises(Mismatch, match="still matches"):
        assert_differs([output(LIMIT / 2)], Reference())


def test_the_sampled_token_comes_first():
    got = Generation.from_logprobs([1], [5], [{3: -1.0, 5: -2.0}], asked=1)

    assert (got.top_ids.tolist(), got.logprobs.tolist()) == ([[5, 3]], [[-2.0, -1.0]])


def test_prompts_differ_and_repeat():
    assert prompts(3) == prompts(3) != prompts(3, seed=1)
    assert [len(prompt) for prompt in prompts(3, length=5)] == [5, 6, 7]
