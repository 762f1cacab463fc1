"""vLLM's own way of taking weights, which needs no extension in its workers."""

import pytest

from vhil import assert_differs, assert_matches, deferred_imports, prompts

with deferred_imports():
    from . import transports

pytestmark = pytest.mark.needs("verl")


@pytest.mark.parametrize(
    "role", ["qwen2_moe", pytest.param("tied_qwen2", marks=pytest.mark.nightly)]
)
@pytest.mark.parametrize("backend", ["files", pytest.param("ipc", marks=pytest.mark.cuda)])
def test_engine_takes_weights_natively(start_engine, models, reference, backend, role):
    old, new = models.get(role), models.get(role, seed=1)
    engine = start_engine(
        old,
        reloads=True,
        prepare=transports.offer_files,
        # As for handles that come by HTTP. Nothing listens here.
        variables={"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"},
        weight_transfer_config={"backend": backend},
    )

    engine.on_engine(transports.transfer_natively, new.path, backend)

    answers = engine.generate(prompts(2), 4)
    assert_matches(answers, reference(new))
    assert_differs(answers, reference(old))
