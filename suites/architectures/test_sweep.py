"""Every text architecture that vLLM and transformers both have."""

import re

import pytest

from vhil import Mismatch, UsageError, assert_modules_match

from .recording import CONTEXT, EAGER, record_text
from .registry import lacks_a_reference, text_architectures
from .released import RELEASED

ARCHITECTURES = text_architectures()
# vLLM refuses it, or the device has no such kernel.
UNSUPPORTED = re.compile(
    r"^NotImplementedError: .*support|No valid attention backend|module 'triton' has no attribute"
)
# vLLM wants a key that only a released checkpoint's config.json has.
LACKS_A_KEY = re.compile(r"AttributeError: '\w+Config' object has no attribute")


@pytest.mark.nightly
@pytest.mark.needs("vllm")
def test_both_registries_can_be_read():
    assert "LlamaForCausalLM" in ARCHITECTURES, "vLLM or transformers has moved its list of models"


@pytest.mark.nightly
@pytest.mark.survey
@pytest.mark.skipif(lacks_a_reference("llama"), reason="needs transformers 5")
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_architecture_agrees(
    start_engine, models, reference, record, first_cause, target, seed, architecture
):
    def give_up(status, why):
        record.evidence(status=status)
        pytest.skip(f"{status}: {why}")

    settings = RELEASED.get(ARCHITECTURES[architecture], {})
    try:
        model = models.shrunk(ARCHITECTURES[architecture], **settings)
    except UsageError as error:
        if "could not be shrunk" not in str(error):
            raise
        give_up("could not be shrunk", str(error).partition(": ")[2])

    record.evidence(status="fails to run")
    try:
        engine = start_engine(
            model,
            dtype=settings.get("dtype", target.dtype),
            max_model_len=CONTEXT,
            skip_tokenizer_init=True,
            hf_overrides={"architectures": [architecture]},
            **EAGER,
        )
        recording = record_text(engine, seed)
    except pytest.skip.Exception as skip:
        give_up("unsupported on this device", skip.msg)
    except Exception as error:
        cause = first_cause(error)
        if UNSUPPORTED.search(cause):
            give_up("unsupported on this device", cause)
        if LACKS_A_KEY.search(cause):
            give_up("could not be shrunk", cause)
        raise

    record.evidence(status="could not be compared")
    try:
        assert_modules_match(recording, reference(model))
    except UsageError as error:
        give_up("could not be compared", error)
    except Mismatch:
        record.evidence(status="differs")
        raise
    record.evidence(status="agrees")
