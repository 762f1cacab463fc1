"""Capture and replay, with no engine."""

import importlib.util

import pytest

from vhil import deferred_imports

with deferred_imports():
    from . import workloads

# The same kernels run both ways, but the order of an atomic sum may differ.
STEPS_ALLOWED = 4


@pytest.mark.premerge
@pytest.mark.needs("graphs")
def test_replay_matches_eager(on_device, record, seed):
    if importlib.util.find_spec("transformers") is None:
        pytest.skip("needs transformers, for its MoE block")

    distances, step, replays = on_device(workloads.replay_moe_block, seed)

    limit = STEPS_ALLOWED * step
    record.evidence(replays=replays)
    assert replays == len(distances), f"{replays} of {len(distances)} replays were counted"
    for turn, distance in enumerate(distances, start=1):
        record.measure("replay_error", distance, limit=limit)
        assert distance <= limit, f"replay {turn} is {distance:.3g} from eager (limit {limit:.3g})"
