"""The Hugging Face keys with which every released layout describes a drafter's layers."""

import dataclasses
import math

from specjax.io.documents import Json
from specjax.io.errors import require
from specjax.ops.rotary import Rotary
from specjax.target.config import parse_config
from specjax.target.keys import yarn_amplitude
from specjax.target.shape import DecoderConfig


def read_decoder(keys: Json, family: str) -> DecoderConfig:
    """`family` is llama or qwen3, as the drafter's class has it.

    Trainers copy model_type and its keys from the target's config, so it gives a drafter neither
    biases nor norms. Unlike a target's, a drafter's layer_types count without use_sliding_window.
    """
    head_dim = keys.get("head_dim", 128 if keys.get("model_type") == "qwen3" else None)
    own: Json = {"architectures": None, "model_type": family, "head_dim": head_dim}
    if "attention_factor" in (scaling := keys.get("rope_scaling") or {}):  # See `_scaling`.
        own["rope_scaling"] = {key: x for key, x in scaling.items() if key != "attn_factor"}
    kinds = (keys.get("layer_types") or [])[: keys.get("num_hidden_layers")]
    shape = parse_config(keys | own | {"layer_types": kinds}, "its layers")
    sliding = [kind == "sliding_attention" for kind in kinds]
    window = keys.get("sliding_window") or 0
    require(
        window > 0 or not any(sliding), "layer_types has sliding_attention but no sliding_window"
    )
    windows = tuple(window if slides else 0 for slides in sliding) or shape.windows
    return dataclasses.replace(shape, windows=windows, tied_head=False)


def _scaling(rotary: Rotary) -> Json | None:
    if rotary.kind == "default":
        return None
    own: dict[str, Json] = {
        "linear": {},
        "llama3": {"low_freq_factor": rotary.slow_turns, "high_freq_factor": rotary.fast_turns},
        "yarn": {
            "beta_slow": rotary.slow_turns,
            "beta_fast": rotary.fast_turns,
            "truncate": rotary.whole_bands,
            "attention_factor": rotary.amplitude,
        },
    }
    usual = yarn_amplitude(rotary.factor)
    if not math.isclose(rotary.amplitude, usual):  # SGLang reads only this, as a multiple.
        own["yarn"]["attn_factor"] = rotary.amplitude / usual
    original = {"original_max_position_embeddings": rotary.original_context}
    return {"rope_type": rotary.kind, "factor": rotary.factor, **original, **own[rotary.kind]}


def write_decoder(shape: DecoderConfig) -> Json:
    """RoPE is spelt as in transformers 4, which 5 reads too. 4 would ignore 5's spelling."""
    kinds = ["sliding_attention" if window else "full_attention" for window in shape.windows]
    return {
        "model_type": "qwen3" if shape.head_norms else "llama",
        "vocab_size": shape.vocabulary,
        "hidden_size": shape.width,
        "intermediate_size": shape.mlp_width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "hidden_act": "silu",
        "attention_bias": shape.qkv_bias,
        "rms_norm_eps": shape.epsilon,
        "max_position_embeddings": shape.context,
        "rope_theta": shape.rotary.base,
        "rope_scaling": _scaling(shape.rotary),
        "layer_types": kinds,
        "use_sliding_window": any(shape.windows),
        "sliding_window": max(shape.windows) or None,
        "tie_word_embeddings": False,
    }
