"""The figures of docs/history.md, on fewer histories."""

import pytest

from results.series import creeps_found, false_alarms, steps_placed


@pytest.mark.parametrize(("kind", "size"), [("time", 1.3), ("memory", 1.1)])
def test_changes_are_found_and_noise_is_not(kind, size):
    assert steps_placed(kind, size) >= 0.95
    assert creeps_found(kind) >= 0.99
    assert false_alarms(kind) < 0.01
