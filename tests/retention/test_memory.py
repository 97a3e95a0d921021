"""Bytes of KV cache a token, against transformers' own layers."""

import json
import warnings

import pytest

from retention.memory import token_bytes
from specjax.io.errors import UserError, UserNotice

SHAPE = {"num_hidden_layers": 6, "num_attention_heads": 8, "hidden_size": 80}
GROUPED = SHAPE | {"num_key_value_heads": 2}
LAYER = 2 * 2 * 10  # The numbers in a layer of GROUPED.
LATENT = SHAPE | {"kv_lora_rank": 24, "qk_rope_head_dim": 8}
GEMMA4 = GROUPED | {"model_type": "gemma4_text", "head_dim": 10, "global_head_dim": 30}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 3}


@pytest.fixture
def size(tmp_path):
    def of(config, bits=8):
        (tmp_path / "config.json").write_text(json.dumps(config))
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserNotice)
            return token_bytes(str(tmp_path), bits)

    return of


@pytest.mark.parametrize(
    ("config", "numbers"),
    [
        ({"n_layer": 12, "n_head": 12, "n_embd": 768}, 12 * 2 * 768),
        (LATENT, 6 * 32),
        (LATENT | {"linear_attn_config": {"full_attn_layers": [1, 6]}}, 2 * 32),
        (GROUPED | {"text_config": {"layer_types": ["conv", "full_attention"] * 3}}, 3 * LAYER),
        (GROUPED | {"hybrid_override_pattern": "ME*-M*"}, 2 * LAYER),
        (GROUPED | {"layers_block_type": ["mamba", "moe", "mlp", "attention"]}, LAYER),
        (GROUPED | {"attn_type_list": [0, 0, 1, 0, 0, 0]}, LAYER),
        (GROUPED | {"full_attn_idxs": [0, 5]}, 2 * LAYER),
        (GROUPED | {"attn_layer_indices": [3]}, LAYER),
        (GROUPED | {"block_types": ["recurrent", "recurrent", "attention"]}, 2 * LAYER),
        (GROUPED | {"num_kv_shared_layers": 2}, 4 * LAYER),
        (GROUPED | {"v_head_dim": 5}, 6 * 2 * 15),
        (GROUPED | {"model_type": "gemma3_text"}, 6 * 2 * 2 * 256),
        (GEMMA4, 3 * LAYER + 3 * 2 * 2 * 30),
        (GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}, 3 * (LAYER + 60)),
        (SHAPE | {"multi_query": True, "num_kv_heads": 8}, 6 * 2 * 10),
        (SHAPE | {"multi_query": True, "num_kv_heads": 2, "new_decoder_architecture": True}, 240),
    ],
)
def test_each_way_of_writing_a_config(size, config, numbers):
    assert size(config, bits=16) == 2 * size(config) == 2 * numbers


@pytest.mark.parametrize(
    ("config", "outcome", "message"),
    [
        (GROUPED | {"model_type": "novel"}, UserNotice, "do not know, novel.*240 bytes a token"),
        (LATENT | {"index_head_dim": 16}, UserNotice, "sets index_head_dim"),
        (GROUPED | {"layer_types": ["compressed_sparse_attention"]}, UserError, "has compressed"),
        (GROUPED | {"hybrid_override_pattern": "M*"}, UserError, "in an unknown way"),
        (GROUPED | {"hybrid_override_pattern": "MMMMMM"}, UserError, "no attention layers"),
        (GROUPED | {"model_type": "qwen3_next"}, UserError, "which of its layers attend"),
        ({"num_hidden_layers": 2}, UserError, "gives no num_attention_heads"),
    ],
)
def test_what_is_not_known_is_named(size, config, outcome, message):
    with pytest.raises(outcome, match=f"{message}.*--block_bytes"):
        size(config)


def projected(model):
    """The widths of the projections whose outputs are cached."""
    cached = ("k_proj", "v_proj", "kv_a_proj_with_mqa")
    return sum(
        child.out_features
        for module in model.modules()
        if not any(word in type(module).__name__ for word in ("Delta", "Lightning"))
        for name, child in module.named_children()
        if name in cached
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "architecture", ["gemma3n_text", "gemma4_text", "jamba", "kimi_linear", "minimax", "nemotron_h"]
)
def test_agrees_with_the_layers_that_transformers_builds(size, architecture):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(architecture)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    assert size(json.loads(config.to_json_string())) == projected(model)
