import pytest

from vhil.core.records import ErrorCurve
from vhil.results.plots import curve_plot


def plot(errors, limits):
    return curve_plot(ErrorCurve(label="", errors=errors, limits=limits))


def test_positions_are_sorted_by_their_limit():
    drawn = plot([1e-4, 5.0, 0.5, None], [0.01, None, 0.01, 0.01])

    assert (len(drawn.within), len(drawn.over), len(drawn.not_finite)) == (2, 1, 1)
    assert drawn.over[0][1] < drawn.within[0][1]
    assert drawn.caption == "2 of 4 positions broke the limit, first position 2: 0.5 against 0.01"


def test_thinning_a_long_curve_keeps_a_lone_breach():
    errors = [1e-4] * 10_000
    errors[7777] = 0.5

    drawn = plot(errors, [0.01] * 10_000)

    assert len(drawn.over) == 1
    assert len(drawn.within) < 200


@pytest.mark.parametrize(
    ("errors", "limits"), [([0.0], [0.0]), ([None], []), ([1e-300, 1e300, -1.0], [float("inf")])]
)
def test_odd_numbers_stay_inside_the_plot(errors, limits):
    drawn = plot(errors, limits)

    points = drawn.within + drawn.over + drawn.not_finite
    assert len(points) == len(errors)
    assert all(0 < x < 720 and 0 < y < 196 for x, y in points)


def test_a_curve_by_module_names_the_first_that_is_over():
    modules = ["embed", "layers.0.attn", "layers.0.mlp", "layers.1.attn", "lm_head"]
    errors = [0.0, 0.001, 0.02, 0.03, 0.001]

    drawn = curve_plot(ErrorCurve(label="", errors=errors, limits=[0.01] * 5, modules=modules))

    assert drawn.caption == "2 of 5 modules broke the limit, first layers.0.mlp: 0.02 against 0.01"
    assert [label for _, label in drawn.x_ticks] == ["layer 0", "layer 1"]
