"""Reads a Hugging Face config.json. A key that changes the mathematics is honoured or refused."""

import dataclasses
import math
from typing import Any

from specjax.io import limits
from specjax.io.documents import Json, understanding
from specjax.io.errors import UserError, require
from specjax.ops.rotary import Rotary
from specjax.target.fp8 import scale_block

# What transformers assumes for each family where the file is silent.
_COMMON: Json = {"rms_norm_eps": 1e-6, "rope_theta": 10000.0, "hidden_act": "silu"}
_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_MISTRAL = {"max_position_embeddings": 131072, "sliding_window": 4096, "num_key_value_heads": 8}
_FAMILIES: dict[str, Json] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "qwen2": _QWEN,
    "qwen3": {**_QWEN, "head_dim": 128},
    "qwen3_moe": {
        **_QWEN,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "decoder_sparse_step": 1,
    },
}


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    vocabulary: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int, ...]  # One for each layer; 0 is full attention.
    context: int
    epsilon: float
    rotary: Rotary
    head_norms: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    tied_head: bool = False
    sparse_layers: tuple[int, ...] = ()  # These have a mixture of experts for an MLP.
    experts: int = 0
    active_experts: int = 0  # For each token.
    expert_width: int = 0
    normalized_routing: bool = False  # The active experts' shares add up to 1.

    def __post_init__(self) -> None:
        object.__setattr__(self, "sparse_layers", tuple(self.sparse_layers))  # JSON gives a list.

    @property
    def layers(self) -> int:
        return len(self.windows)


def _positive(keys: Json, name: str, kind: Any = int) -> Any:
    value: Any = keys.get(name)
    noun = "whole number" if kind is int else "number"
    valid = type(value) in (int, float) and 0 < value < 2**63 and kind(value) == value
    require(valid, f"{name} is {value!r}, but must be a positive {noun}")
    return kind(value)


def _rotary(keys: Json) -> Rotary:
    # transformers 4 wrote rope_theta and rope_scaling; 5 writes both into rope_parameters.
    given = keys.get("rope_scaling") or keys.get("rope_parameters") or {}
    nested = [name for name, value in given.items() if isinstance(value, dict)]
    require(not nested, f"rope_parameters for each layer type ({nested}) are not supported")
    rope = keys | (keys.get("rope_parameters") or {}) | given
    rope = {name: value for name, value in rope.items() if value is not None}
    require(rope.get("partial_rotary_factor", 1) == 1, "partial_rotary_factor is not supported")
    base = _positive(rope, "rope_theta", float)
    kind = given.get("rope_type", given.get("type", "default"))
    if kind == "default":
        return Rotary(base)
    require(
        kind in ("linear", "llama3", "yarn"),
        f"rope_type {kind!r} is not supported, only default, linear, llama3 and yarn",
    )
    rope.setdefault("original_max_position_embeddings", rope["max_position_embeddings"])
    original = _positive(rope, "original_max_position_embeddings")
    rotary = Rotary(base, kind, _positive(rope, "factor", float), original)
    if kind == "llama3":
        slow, fast = (_positive(rope, f"{end}_freq_factor", float) for end in ("low", "high"))
        return dataclasses.replace(rotary, slow_turns=slow, fast_turns=fast)
    if kind == "yarn":
        growth = 0.1 * math.log(max(rotary.factor, 1))
        amplitude = 1 + growth
        if rope.get("mscale") and rope.get("mscale_all_dim"):
            amplitude = (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
        return dataclasses.replace(
            rotary,
            slow_turns=rope.get("beta_slow") or 1,
            fast_turns=rope.get("beta_fast") or 32,
            whole_bands=rope.get("truncate", True),
            amplitude=rope.get("attention_factor", amplitude),
        )
    return rotary


def _windows(keys: Json, family: str) -> tuple[int, ...]:
    layers, window = _positive(keys, "num_hidden_layers"), keys.get("sliding_window") or 0
    require(layers <= limits.LAYERS, f"num_hidden_layers is over {limits.LAYERS}")
    if family == "qwen3_moe":
        return (window if keys.get("use_sliding_window") else 0,) * layers
    if family not in ("mistral", "ministral") and (
        family == "llama" or not keys.get("use_sliding_window")
    ):
        window = 0
    kinds = keys.get("layer_types") or [
        "sliding_attention" if index >= keys.get("max_window_layers", 0) else "full_attention"
        for index in range(layers)
    ]
    require(
        len(kinds) == layers and set(kinds) <= {"full_attention", "sliding_attention"},
        f"layer_types must list full_attention or sliding_attention for each of {layers} layers",
    )
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)


def _experts(keys: Json, family: str) -> Json:
    count = keys.get("num_local_experts", keys.get("num_experts"))  # transformers 5's name first.
    if family != "qwen3_moe" or count == 0:
        return {}
    count, active = (
        _positive({"num_experts": count}, "num_experts"),
        _positive(keys, "num_experts_per_tok"),
    )
    require(active <= count, "num_experts_per_tok exceeds num_experts")
    step, dense = _positive(keys, "decoder_sparse_step"), keys.get("mlp_only_layers") or ()
    layers = range(step - 1, keys["num_hidden_layers"], step)
    return {
        "sparse_layers": tuple(index for index in layers if index not in dense),
        "experts": count,
        "active_experts": active,
        "expert_width": _positive(keys, "moe_intermediate_size"),
        "normalized_routing": bool(keys.get("norm_topk_prob")),
    }


def _parse(document: Json) -> DecoderConfig:
    family = str(document.get("model_type"))
    architectures = document.get("architectures") or []
    causal = f"{family.replace('_', '')}forcausallm"
    require(
        family in _FAMILIES and all(a.lower() == causal for a in architectures),
        f"the architecture {', '.join(architectures) or family} (model_type {family}) is not "
        f"supported. Choose a causal language model of these types: {', '.join(_FAMILIES)}",
    )
    keys: Json = _COMMON | _FAMILIES[family] | document
    scale_block(keys)  # Refuses other quantisations than FP8.
    require(keys["hidden_act"] in ("silu", "swish"), f"hidden_act {keys['hidden_act']} is not silu")
    width, heads = _positive(keys, "hidden_size"), _positive(keys, "num_attention_heads")
    kv_heads = keys.get("num_key_value_heads") or heads
    require(heads % kv_heads == 0, "num_key_value_heads does not divide num_attention_heads")
    rotary, context = _rotary(keys), _positive(keys, "max_position_embeddings")
    # Qwen's instructions add the scaling and leave the context as it was.
    if rotary.kind == "yarn":
        context = max(context, int(rotary.original_context * rotary.factor))
    attention_bias = family not in ("mistral", "ministral", "qwen2") and bool(
        keys.get("attention_bias")
    )
    return DecoderConfig(
        vocabulary=_positive(keys, "vocab_size"),
        width=width,
        mlp_width=_positive(keys, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=keys.get("head_dim") or width // heads,
        windows=_windows(keys, family),
        context=context,
        epsilon=_positive(keys, "rms_norm_eps", float),
        rotary=rotary,
        head_norms=family.startswith("qwen3"),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and bool(keys.get("mlp_bias")),
        tied_head=bool(keys.get("tie_word_embeddings")),
        **_experts(keys, family),
    )


def parse_config(document: Json, where: str) -> DecoderConfig:
    with understanding(where):
        try:
            return _parse(document)
        except UserError as error:
            raise UserError(f"{where}: {error}.") from None
