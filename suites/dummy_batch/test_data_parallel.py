"""Idle data-parallel ranks run dummy batches, to keep the busy ones' collectives whole."""

import time
from dataclasses import replace

import pytest

from vhil import assert_matches, assert_ran_as, deferred_imports, prompts

with deferred_imports():
    from . import workloads

pytestmark = pytest.mark.shares_engine("setup")
needs, nightly = pytest.mark.needs, pytest.mark.nightly
TWO, MOST = pytest.mark.devices(2), pytest.mark.devices(4, up_to=8)
TOKENS = 24
MAX_LENGTH = 640
EXPERT_GRAPHS = {"mode": "full", "enable_expert_parallel": True}
DEFAULT_GRAPHS = {**EXPERT_GRAPHS, "mode": "full_and_piecewise"}
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
ON_ASCEND = {**EXPERT_GRAPHS, "quantization": "ascend"}
EP_GRAPHS = [TWO, nightly, needs("graphs", "expert_parallel")]
# Each is a model's role, the engine's options and the marks.
SETUPS = {
    "dp2": ("moe", {}, [TWO]),
    "dp2-shared-experts": ("shared_experts", {}, [TWO, nightly]),
    "dp2-stock": ("moe", {"stock": True}, [TWO, nightly]),
    "dp2-graphs": ("moe", {"mode": "full"}, [TWO, needs("graphs")]),
    "dp2-ep-graphs": ("moe", EXPERT_GRAPHS, [TWO, needs("graphs", "expert_parallel")]),
    "dp2-ep-full_and_piecewise": ("moe", DEFAULT_GRAPHS, [TWO, needs("graphs", "expert_parallel")]),
    "dp2-ep-v2-runner": (
        "qwen2_moe",
        {**DEFAULT_GRAPHS, "model_runner": "v2"},
        [TWO, needs("graphs", "expert_parallel", "v2_runner")],
    ),
    "dp2-ep-graphs-mla": ("mla", EXPERT_GRAPHS, [TWO, needs("graphs", "expert_parallel", "mla")]),
    "dp2-ep-graphs-sparse": (
        "sparse_attention",
        EXPERT_GRAPHS,
        [TWO, needs("graphs", "expert_parallel", "sparse_attention")],
    ),
    "dp2-drafter": ("mtp", MTP, [TWO, nightly]),
    "dp2-ep-drafter-graphs": ("mtp", MTP | DEFAULT_GRAPHS, EP_GRAPHS),
    "dp2-recurrent": ("recurrent", {}, [TWO, nightly, needs("bfloat16")]),
    "dp2-ep-recurrent-graphs": ("recurrent", EXPERT_GRAPHS, [*EP_GRAPHS, needs("bfloat16")]),
    "dp2-block_fp8": ("block_fp8", {}, [TWO, nightly, needs("block_fp8")]),
    "dp2-ep-block_fp8-graphs": ("block_fp8", EXPERT_GRAPHS, [*EP_GRAPHS, needs("block_fp8")]),
    "dp2-ep-w8a8-graphs": ("w8a8", ON_ASCEND, [TWO, needs("graphs", "expert_parallel", "w8a8")]),
    "dp2-ep-mxfp8-graphs": ("mxfp8", ON_ASCEND, [*EP_GRAPHS, needs("mxfp8")]),
    "dp2-ep-wide": ("wide_moe", {**EXPERT_GRAPHS, "max_num_seqs": 256}, EP_GRAPHS),
    "most": ("moe", {}, [MOST]),
    "most-ep-graphs": ("moe", EXPERT_GRAPHS, [MOST, needs("graphs", "expert_parallel")]),
    "most-ep-graphs-sparse": (
        "sparse_attention",
        EXPERT_GRAPHS,
        [MOST, nightly, needs("graphs", "expert_parallel", "sparse_attention")],
    ),
}


def setups(*left_out, premerge=()):
    chosen = [
        pytest.param(
            name, marks=[each for each in marks if each != nightly or name not in premerge]
        )
        for name, (_, _, marks) in SETUPS.items()
        if name not in left_out
    ]
    return pytest.mark.parametrize("setup", chosen)


class Ranks:
    def __init__(self, engine, expected, record):
        self.engine, self.expected, self.record = engine, expected, record
        self.count = engine.spec.data_parallel
        self.outputs, self.accepted = [], 0

    def serve(self, batch, ranks, tokens=TOKENS):
        """Every rank that is given no request must run a dummy batch for each step."""
        self.engine.activity()
        if self.engine.spec.mode == "full_and_piecewise":
            # Only a prompt this short takes a piecewise graph, and has the idle ranks take one.
            self.outputs += self.engine.generate(prompts(1, length=5), 2, ranks[:1])
        outputs = self.engine.generate(batch, tokens, ranks)
        self.outputs += outputs
        activity = self.engine.activity()
        # A draft that is accepted saves a step.
        steps = max(len(output.tokens) for output in outputs)
        steps -= max(did.accepted_drafts for did in activity)
        counts = self.record.facts.get("dummy_batches", [])
        self.record.evidence(dummy_batches=[*counts, [did.dummy_batches for did in activity]])
        for rank, did in enumerate(activity):
            if rank in ranks:
                assert did.steps, f"rank {rank} served none of its requests"
                continue
            assert not did.steps, f"rank {rank} served a request that was pinned elsewhere"
            assert did.dummy_batches >= steps - 1, (
                f"idle rank {rank} ran {did.dummy_batches} dummy batches in {steps} steps"
            )
        # A few tokens may by chance hold no draft that is accepted, so that is judged at the end.
        startup = [replace(rank, has_drafter=False) for rank in self.engine.startup]
        assert_ran_as(self.engine.spec.mode, startup, activity, self.record)
        self.accepted += sum(did.accepted_drafts for did in activity)
        return outputs

    def assert_all_match(self):
        assert_matches(self.outputs, self.expected)
        if self.engine.startup[0].has_drafter:
            self.record.evidence(accepted_drafts=self.accepted)
            assert self.accepted, "the engine has a drafter, and accepted none of its drafts"


@pytest.fixture
def ranks(start_engine, models, reference, record, device_count, setup):
    role, options, _ = SETUPS[setup]
    model = models.get(role)
    # Experts and their widths divide evenly only among a power of two.
    replicas = 1 << (device_count.bit_length() - 1)
    engine = start_engine(model, data_parallel=replicas, max_model_len=MAX_LENGTH, **options)
    if options.get("enable_expert_parallel"):
        shares = [rank.share_of_experts for rank in engine.startup]
        record.evidence(share_of_experts=shares)
        assert max(shares) < 1, "expert parallelism is off: a rank holds every expert"
    return Ranks(engine, reference(model), record)


@setups()
def test_each_rank_busy_in_turn(ranks):
    for rank in range(ranks.count):
        ranks.serve(prompts(1, seed=rank), [rank], tokens=2 * TOKENS)

    ranks.assert_all_match()


@setups("dp2-stock")
def test_uneven_loads(ranks):
    last = ranks.count - 1
    ranks.serve(prompts(3), [0] * 3)
    # The lighter rank finishes first, and goes over to dummy batches midway.
    ranks.serve(prompts(6, seed=1), [0] * 5 + [last], tokens=[TOKENS] * 5 + [4])
    ranks.serve([*prompts(1, length=300), *prompts(2, seed=2)], [last, 0, last])

    ranks.assert_all_match()


@setups("dp2-stock", premerge=("dp2-drafter", "dp2-block_fp8"))
def test_request_reaches_the_length_limit(ranks):
    longest = prompts(1, length=MAX_LENGTH - 8)

    cut, _ = ranks.serve([*longest, *prompts(1)], [0, ranks.count - 1], tokens=2 * TOKENS)
    ranks.serve(prompts(1, length=MAX_LENGTH - 8, seed=1), [ranks.count - 1])

    assert len(cut.tokens) == 8
    ranks.assert_all_match()


@setups("dp2-stock")
def test_idle_and_resume(ranks):
    for wave in range(3):
        ranks.engine.wait_until_idle()
        ranks.serve(prompts(1, seed=wave), [(wave + 1) % ranks.count])

    ranks.assert_all_match()


@setups("dp2-stock")
def test_idle_after_a_prefill(ranks):
    """A request of one token ends in its prefill, whose metadata fits no graph (vllm#26897)."""
    for rank in range(ranks.count):
        ranks.outputs += ranks.engine.generate(prompts(1, length=600, seed=rank), 1, [rank])
        ranks.serve(prompts(1, seed=rank), [(rank + 1) % ranks.count])

    ranks.assert_all_match()


@pytest.mark.parametrize(
    "setup",
    [
        pytest.param(name, marks=[*SETUPS[name][2], nightly])
        for name in SETUPS
        if "recurrent" in name
    ],
)
def test_pause_keeps_a_request(ranks, target):
    """Until all ranks have agreed to pause, each runs dummy batches beside its own requests."""
    waiting = ranks.engine.submit(prompts(1)[0], 8 * TOKENS, rank=0)
    deadline = time.monotonic() + target.profile.limits.call_seconds
    while ranks.engine.activity()[0].batch_sizes != {1}:
        assert time.monotonic() < deadline, "the request never began to decode"

    ranks.engine.pause("keep", clear_cache=False)
    ranks.engine.resume()

    assert ranks.engine.activity()[0].dummy_batches, "no dummy batch ran beside the request"
    assert_matches([waiting()], ranks.expected, label="a paused request")


@pytest.mark.cpu  # Where there are graphs, uneven loads are padded for real.
@pytest.mark.parametrize("setup", [pytest.param("dp2", marks=TWO)])
def test_ranks_pad_only_when_all_have_graphs(ranks):
    for graph_modes, expected in [([1, 1], [5, 5]), ([1, 0], [5, 1]), ([0, 0], [5, 1])]:
        settled = ranks.engine.on_ranks(workloads.agree_on_padding, [5, 1], graph_modes)

        assert settled == [expected] * 2, f"with graph modes {graph_modes}, counts are {settled}"
