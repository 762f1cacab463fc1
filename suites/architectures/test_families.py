"""Each family and each variant of RoPE, module by module."""

import pytest

from vhil import assert_modules_match, deferred_imports

from .families import FAMILIES, ROPES
from .recording import CONTEXT, EAGER, PROMPT, TOKENS, record_text, record_with_image
from .registry import lacks_a_reference

with deferred_imports():
    from . import workloads

ALL = FAMILIES | ROPES


def cases(families):
    return [
        pytest.param(name, marks=[pytest.mark.needs(need) for need in family.needs])
        for name, family in families.items()
    ]


@pytest.fixture
def model_of(models):
    def make(name, seed=0):
        if lacks_a_reference(ALL[name].model_type):
            pytest.skip(f"needs transformers 5, in a release that has {ALL[name].model_type}")
        model = models.shrunk(ALL[name].model_type, seed, **ALL[name].settings)
        if ALL[name].sees_images:
            return models.make(workloads.with_qwen_processor, model.path)
        return model

    return make


@pytest.fixture
def engine_of(start_engine, model_of, target):
    def start(name, **options):
        family = ALL[name]
        dtype = family.settings.get("dtype", target.dtype)
        if family.sees_images:
            options["limit_mm_per_prompt"] = {"image": 1, "video": 0}
        options |= {"dtype": dtype, "max_model_len": CONTEXT, **EAGER, **family.engine}
        return start_engine(model_of(name), **options)

    return start


@pytest.fixture
def record_on(seed):
    return lambda engine, name: (record_with_image if ALL[name].sees_images else record_text)(
        engine, seed
    )


@pytest.mark.parametrize("role", ["dense", "moe"])
def test_role_agrees(start_engine, models, reference, seed, role):
    model = models.get(role).unquantized

    recording = record_text(start_engine(model, **EAGER), seed)

    assert_modules_match(recording, reference(model))


@pytest.mark.devices(2)
def test_shards_agree(start_engine, models, reference, seed):
    model = models.moe().unquantized

    recording = record_text(start_engine(model, tensor_parallel=2, **EAGER), seed)

    assert_modules_match(recording, reference(model))


@pytest.mark.shares_engine("family")
@pytest.mark.parametrize("family", cases(FAMILIES))
def test_family_agrees(engine_of, model_of, record_on, reference, target, family):
    # With verl's extension where there is one, so that the next test can take this engine.
    engine = engine_of(family, verl="verl" in target.capabilities)

    assert_modules_match(record_on(engine, family), reference(model_of(family)))


@pytest.mark.shares_engine("family")
@pytest.mark.parametrize("family", cases(FAMILIES))
def test_family_takes_a_sync(engine_of, model_of, record_on, trainer, reference, family):
    engine, new = engine_of(family), model_of(family, seed=1)

    trainer(new).sync_to(engine)

    assert_modules_match(record_on(engine, family), reference(new), label="the synced engine")


@pytest.mark.parametrize("rope", cases(ROPES))
def test_rope_agrees(engine_of, model_of, record_on, reference, rope):
    engine, positions = engine_of(rope), PROMPT + TOKENS - 1

    # First, since a kernel that reads past its table fails in a new way each time.
    for length in engine.on_ranks(workloads.rope_table_lengths)[0]:
        assert length >= positions, f"RoPE's table has {length} of the {positions} positions in use"
    assert_modules_match(record_on(engine, rope), reference(model_of(rope)))
