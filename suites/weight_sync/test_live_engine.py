"""A trainer sends into a live engine, through verl's adapter, sender and worker extension."""

import pytest

from vhil import (
    Mismatch,
    assert_differs,
    assert_matches,
    assert_ran_as,
    assert_same_tensors,
    deferred_imports,
    prompts,
)

from .conditions import CONDITIONS, condition

with deferred_imports():
    from . import workloads

PROMPTS = prompts(4)
needs, devices, nightly = pytest.mark.needs, pytest.mark.devices, pytest.mark.nightly


@pytest.fixture
def check_round_trip(start_engine, trainer, models, reference):
    """A to B to A. Each time, every rank must hold what an engine started on those weights does."""

    def check(role, transport=None, **options):
        old, new = models.get(role), models.get(role, seed=1)
        fresh = start_engine(new, **{**options, "mode": "eager", "stock": False})
        new_weights = fresh.weights()
        fresh.close()
        engine = start_engine(old, **options)
        old_weights = engine.weights()
        replicas = engine.spec.data_parallel
        # Each replica has a prompt long enough to stay in its prefix cache.
        batch = [*PROMPTS, *prompts(replicas, length=140)]
        ranks = [index % replicas for index in range(len(batch))]
        engine.generate(batch, tokens=2, ranks=ranks)

        for model, weights, left in [(new, new_weights, old), (old, old_weights, new)]:
            engine.wait_until_idle()
            sync = trainer(model).sync_to(engine, transport)
            assert_same_tensors(engine.weights(), weights, "after a sync")
            engine.activity()
            output = engine.generate(batch, tokens=12, ranks=ranks)
            # Short enough for a piecewise graph.
            output += engine.generate(prompts(1, length=5), tokens=2)
            assert_matches(output, reference(model))
            assert_differs(output, reference(left))
        return engine, sync

    return check


def test_verl_chooses_a_transport_that_works(start_engine, trainer, models, reference, target):
    engine = start_engine(models.dense(), load_format="dummy")  # As verl starts its engines.
    new = models.dense(seed=1)

    sync = trainer(new).sync_to(engine)

    assert sync.transport in {"shared_memory", *target.capabilities}, (
        f"verl chose {sync.transport}, which this machine does not support"
    )
    assert_matches(engine.generate(PROMPTS), reference(new))


@pytest.mark.parametrize("role", ["dense", "tied", "tied_qwen2", "moe", "shared_experts"])
def test_engine_takes_new_weights_over_many_buckets(check_round_trip, role):
    _, sync = check_round_trip(role)

    assert sync.buckets > 1, "everything went in one bucket"


def test_engine_takes_new_weights_in_one_bucket(start_engine, trainer, models):
    new = models.moe(seed=1)
    megabytes = sum(file.stat().st_size for file in new.path.glob("*.safetensors")) >> 20
    engine = start_engine(models.moe())
    trainer(new).sync_to(engine)
    over_many = engine.weights()
    trainer(models.moe()).sync_to(engine)

    sync = trainer(new).sync_to(engine, bucket_mb=2 * megabytes + 2)

    assert sync.buckets == 1
    assert_same_tensors(engine.weights(), over_many, "one bucket against many")


@needs("device_ipc")  # Elsewhere, verl's own choice is shared memory.
@pytest.mark.parametrize("transport", ["device_ipc", "shared_memory"])
def test_engine_takes_new_weights_by_each_transport(check_round_trip, transport):
    _, sync = check_round_trip("moe", transport)

    assert sync.transport == transport


@devices(2)
@pytest.mark.parametrize(
    ("role", "parallelism"),
    [
        ("shared_experts", "tensor_parallel"),
        ("shared_experts", "data_parallel"),
        pytest.param("dense", "tensor_parallel", marks=nightly),
        pytest.param("tied", "tensor_parallel", marks=nightly),
        pytest.param("moe", "tensor_parallel", marks=nightly),
        pytest.param("moe", "data_parallel", marks=nightly),
    ],
)
def test_every_rank_takes_new_weights(check_round_trip, role, parallelism):
    engine, _ = check_round_trip(role, **{parallelism: 2})

    assert all(rank.steps for rank in engine.activity()), "a rank served nothing"


@pytest.mark.parametrize(
    "mode",
    [
        pytest.param("compile", marks=needs("compile")),
        pytest.param("full", marks=needs("graphs")),
        pytest.param("full_and_piecewise", marks=needs("graphs")),
    ],
)
def test_compiled_engine_serves_new_weights(check_round_trip, record, mode):
    engine, _ = check_round_trip("moe", mode=mode)

    assert_ran_as(mode, engine.startup, engine.activity(), record)


@needs("graphs")
@pytest.mark.parametrize(
    ("role", "model_runner"),
    [
        pytest.param("tied", "v2", marks=needs("v2_runner")),
        pytest.param("mla", None, marks=[needs("mla"), nightly], id="mla"),
    ],
)
def test_other_graphs_serve_new_weights(check_round_trip, record, role, model_runner):
    """The V2 runner captures graphs in its own way, and MLA's read weights made after loading."""
    engine, _ = check_round_trip(role, mode="full_and_piecewise", model_runner=model_runner)

    assert_ran_as("full_and_piecewise", engine.startup, engine.activity(), record)


@pytest.mark.parametrize(
    "name",
    [
        *map(condition, ["drafter", "ep2", "block_fp8", "mxfp8", "recurrent", "pp2"]),
        *(
            condition(name, nightly=True)
            for name in CONDITIONS
            if name.endswith(("-graphs", "dp2-ep", "-tied"))
        ),
    ],
)
def test_all_of_an_engine_takes_new_weights(check_round_trip, record, name):
    role, options, _ = CONDITIONS[name]

    engine, _ = check_round_trip(role, **options)

    assert_ran_as(engine.spec.mode, engine.startup, engine.activity(), record)
    if options.get("enable_expert_parallel"):
        assert all(rank.share_of_experts < 1 for rank in engine.startup), "a rank has every expert"


@pytest.mark.parametrize("name", [condition("balanced-experts")])
def test_experts_that_have_moved_take_new_weights(start_engine, trainer, models, reference, name):
    role, options, _ = CONDITIONS[name]
    old, new = models.get(role), models.get(role, seed=1)
    engine = start_engine(old, **options)
    at_start = engine.on_ranks(workloads.expert_placement)
    assert_matches(engine.generate(PROMPTS, 24), reference(old), label="the balancing engine")
    assert engine.on_ranks(workloads.expert_placement) != at_start, "no expert has moved"

    trainer(new).sync_to(engine)

    synced, outputs = engine.weights(), engine.generate(PROMPTS, 24)
    try:
        assert_matches(outputs, reference(new), label="the synced engine")
    except Mismatch as mismatch:
        engine.close()
        # Naming that one fault lets a profile list it, and so excuse no other.
        if synced == start_engine(new, **options).weights():
            raise Mismatch("the sync put each expert where it was before it moved") from mismatch
        raise


def test_cached_prefix_does_not_outlive_a_sync(start_engine, trainer, models, reference, record):
    old, new = models.dense(), models.dense(seed=1)
    engine = start_engine(old)
    long_prompt = prompts(1, length=400)
    engine.generate(long_prompt)
    [before] = engine.generate(long_prompt)
    assert before.cached_tokens > 0, "the prefix cache was not hit before the sync"
    assert_matches([before], reference(old), label="a cache hit before the sync")

    trainer(new).sync_to(engine)

    assert_matches(engine.generate(long_prompt), reference(new), label="a prompt cached earlier")
    [after] = engine.generate(long_prompt)
    record.evidence(cached_before=before.cached_tokens, cached_after=after.cached_tokens)
    assert after.cached_tokens > 0, "the prefix cache was not hit after the sync"
    assert_matches([after], reference(new), label="a cache hit after the sync")


def test_buffers_are_synced_and_the_post_load_step_runs_last(start_engine, trainer, models, record):
    engine = start_engine(models.dense())
    engine.on_ranks(workloads.watch_loading)

    trainer(models.dense(seed=1)).sync_to(engine, extra={"watched_buffer": [1.0, 2.0]})

    [(steps, buffer)] = engine.on_ranks(workloads.loading_seen)
    record.evidence(loads=steps.count("load"))
    assert buffer == [1.0, 2.0], f"a buffer sent as [1.0, 2.0] holds {buffer}"
    assert steps.count("load") > 1, "the weights came in one bucket"
    assert steps[-1:] == ["post-load"] * steps.count("post-load"), (
        f"the post-load step must run once, after the last bucket, and the order was {steps}"
    )


@pytest.mark.cpu  # Where there are graphs, syncing under them shows this directly.
def test_sync_leaves_tensors_where_a_graph_would_read_them(start_engine, trainer, models):
    engine = start_engine(models.get("shared_experts"))
    before = engine.on_ranks(workloads.tensor_addresses)

    trainer(models.get("shared_experts", seed=1)).sync_to(engine)

    assert_same_tensors(
        engine.on_ranks(workloads.tensor_addresses), before, "addresses after a sync"
    )


@needs("exclusive")
def test_repeated_syncs_leak_no_memory(start_engine, trainer, models, record):
    engine = start_engine(models.moe())
    sender = trainer(models.moe(seed=1))
    largest = max(file.stat().st_size for file in models.moe().path.glob("*.safetensors"))
    bucket_mb = min(max(largest >> 20, 32), 2048)
    usage = []
    for _ in range(6):
        sync = sender.sync_to(engine, bucket_mb=bucket_mb)
        usage += engine.memory()

    # Pools fill in the first two. A leaked bucket, or copy of the weights, a sync is 4 times this.
    growth = (usage[-1] - usage[1]) / 2**20
    record.measure("memory_growth", growth, unit="MB", kind="memory", limit=bucket_mb)
    assert growth < bucket_mb, f"memory grew by {growth:.0f} MB over four syncs"
    assert not sync.left_behind, f"the sync left shared memory behind: {sync.left_behind}"


def test_jobs_on_one_host_keep_apart(start_engine, trainer, models):
    old, new = models.dense(), models.dense(seed=1)
    ours, theirs = start_engine(old), start_engine(new)
    addresses = [
        *ours.on_ranks(workloads.socket_address),
        *theirs.on_ranks(workloads.socket_address),
    ]
    assert addresses[0] != addresses[1], f"two jobs share the socket {addresses[0]}"
    ours.on_ranks(workloads.leave_stale_socket)

    trainer(new).sync_to(ours)

    assert_same_tensors(ours.weights(), theirs.weights(), "after a sync over a stale socket")


@nightly
def test_stock_engine_takes_new_weights(check_round_trip):
    check_round_trip("moe", stock=True)
