"""What shrinking and cutting make of a configuration."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from suites.architectures.registry import text_architectures
from vhil.child.shrinking import layer_count, narrowed, with_layers, with_vocabulary

DECODER = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"] * 29,
    "mlp_only_layers": [0, 17],
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "rope_parameters": {"rope_type": "default", "mrope_section": [11, 11, 10]},
}
VISION = {"depth": 27, "hidden_size": 1152, "num_heads": 16, "out_hidden_size": 4096}
NESTED = {"text_config": DECODER, "vision_config": VISION, "image_token_id": 248056}


def test_a_nested_decoder_is_cut_and_keeps_its_last_kind_of_layer():
    cut = with_layers(NESTED, 2, keep_last=True)

    assert layer_count(cut) == 2
    assert cut["text_config"]["layer_types"] == ["linear_attention", "full_attention"]
    assert cut["text_config"]["mlp_only_layers"] == [0]
    assert cut["vision_config"] == VISION
    assert layer_count(NESTED) == 32


def test_a_list_as_long_as_the_model_is_deep_only_by_chance_is_left_whole():
    config = {"num_hidden_layers": 3, "eos_token_id": [1, 2, 3], "architectures": ["a", "b", "c"]}

    assert with_layers(config, 2) == config | {"num_hidden_layers": 2}


def test_an_encoder_still_fits_its_decoder():
    small = narrowed(NESTED)

    assert small["vision_config"]["out_hidden_size"] == small["text_config"]["hidden_size"] < 4096
    assert small["vision_config"]["depth"] == 2
    assert small["text_config"]["rope_parameters"] == DECODER["rope_parameters"]


def test_special_tokens_move_into_the_small_vocabulary():
    small = with_vocabulary(NESTED | {"eos_token_id": 9000}, 576, {"eos_token_id": 507}, 512)

    assert (small["image_token_id"], small["eos_token_id"]) == (512, 507)
    assert small["text_config"]["vocab_size"] == 576


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    kv_heads=st.sampled_from([1, 2, 8, 32]),
    group=st.integers(1, 16),
    size=st.sampled_from([64, 80, 96, 128, 256]),
    hidden=st.sampled_from([None, 2880]),
)
def test_heads_keep_their_size_and_their_grouping(kv_heads, group, size, hidden):
    heads = kv_heads * group
    config = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    config |= {"hidden_size": hidden, "head_dim": size} if hidden else {"hidden_size": heads * size}

    small = narrowed(config)

    few, fewer = small["num_attention_heads"], small["num_key_value_heads"]
    assert small.get("head_dim", small["hidden_size"] / few) == size
    assert few % fewer == 0
    assert few // fewer == min(group, 8) or few * size == 2048
    assert (fewer == 1) == (kv_heads == 1 and group > 1)
    assert small["hidden_size"] <= 2048


@pytest.mark.parametrize("factor", [1, 2, 4, 40])
def test_a_scaled_rope_keeps_its_factor_and_room_for_a_test(factor):
    rope = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": 8192}
    config = DECODER | {"max_position_embeddings": 8192 * factor, "rope_parameters": rope}

    small = narrowed(config)

    unscaled = small["rope_parameters"]["original_max_position_embeddings"]
    assert small["rope_parameters"]["factor"] == factor
    assert 640 <= small["max_position_embeddings"] == unscaled * factor
    assert unscaled < 250 or factor < 4


def test_grouped_routing_keeps_groups_to_choose_among():
    routing = {"n_routed_experts": 256, "n_group": 8, "topk_group": 4, "num_experts_per_tok": 8}

    small = narrowed(DECODER | routing | {"routed_scaling_factor": 2.5})

    in_a_group = small["n_routed_experts"] // small["n_group"]
    assert small["topk_group"] < small["n_group"]
    assert 1 < small["num_experts_per_tok"] < small["topk_group"] * in_a_group
    assert small["routed_scaling_factor"] == 2.5


def test_the_sweep_finds_what_both_libraries_have():
    found = text_architectures()

    assert len(found) >= 60
    assert (found["LlamaForCausalLM"], found["PhiMoEForCausalLM"]) == ("llama", "phimoe")
    assert "Qwen3VLForConditionalGeneration" not in found
