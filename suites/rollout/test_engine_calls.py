"""What generated traffic leaves out: verl's sync, long contexts, exact bits and new settings."""

import pytest

from vhil import Generation, assert_matches, deferred_imports, prompts

from .configs import config
from .generator import generate
from .invariance import alone_and_together, assert_same_bits
from .sampling_fields import NO_RULE_BECAUSE, RULE_FOR

with deferred_imports():
    from . import workloads

GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 20, "detokenize": False}


def as_generation(completion, start=0, end=None):
    """Its tokens from `start` to `end`, with those before them as a part of the prompt."""
    tokens = completion.tokens[start:end]
    prompt = completion.prompt + completion.tokens[:start]
    return Generation.from_logprobs(prompt, tokens, completion.logprobs[start:end], len(tokens))


def test_requests_in_flight_carry_on_with_verls_new_weights(
    start_engine, trainer, models, reference
):
    old, new = models.dense(), models.dense(seed=1)
    engine = start_engine(old)
    kept, aborted = (engine.send(prompt, max_tokens=600, **GREEDY) for prompt in prompts(2))
    engine.result(kept, tokens=4)

    engine.pause("keep")
    [before] = engine.result(kept, tokens=0)
    trainer(new).sync_to(engine)
    engine.abort(aborted)
    engine.resume()

    made = len(before.tokens)
    assert before.finish_reason is None, "the request had ended before the pause"
    [after] = engine.result(kept, tokens=made + 12)
    assert engine.result(aborted)[0].finish_reason == "abort"
    assert_matches([as_generation(after, 0, made)], reference(old), label="a paused request")
    assert_matches([as_generation(after, made, made + 12)], reference(new), label="a resumed one")


def test_prompt_longer_than_a_step(start_engine, models, reference):
    model = models.dense()
    engine = start_engine(model)
    length = min(1500, engine.spec.arguments({})["max_model_len"] - 8)

    [[answer]] = engine.sample(prompts(1, length=length), max_tokens=8, **GREEDY)

    assert answer.finish_reason == "length"
    assert_matches([as_generation(answer)], reference(model))


def test_every_sampling_field_has_a_rule_or_a_reason(start_engine, models, record):
    fields = start_engine(models.dense()).on_engine(workloads.sampling_fields)

    tested = {name for names in RULE_FOR.values() for name in names}
    untested = [n for n in fields if n not in {*tested, *NO_RULE_BECAUSE} and not n.startswith("_")]
    record.evidence(untested=untested, no_rule=NO_RULE_BECAUSE)
    assert tested & set(fields), "this vLLM's SamplingParams has none of the fields that are tested"
    if untested:
        pytest.skip(f"untested, being new in this vLLM's SamplingParams: {', '.join(untested)}")


@pytest.mark.needs("batch_invariant")
def test_batch_invariant_mode_gives_the_same_bits(new_player, record, seed):
    invariant = config("dense raw_logprobs chunked small_cache prefix_caching")
    player = new_player(invariant, variables={"VLLM_BATCH_INVARIANT": "1"})
    compared = 0

    for scenario in generate(player.config, 6, seed):
        together, *alone = map(player.play, map(player.avoiding, alone_and_together(scenario)))
        compared += assert_same_bits(together, alone, player.config)

    record.evidence(positions_compared=compared)
    assert compared, "no position was compared"
