"""The families that our decoder runs: each a row of defaults, and a function to its layers."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from specjax.io.documents import Json
from specjax.io.errors import require
from specjax.target.architecture import (
    AttentionSpec,
    DeltaNetSpec,
    ExpertsSpec,
    GroupedExpertsSpec,
    LatentAttentionSpec,
    LayerSpec,
    MlpAndExpertsSpec,
    MlpSpec,
    plain_architecture,
)
from specjax.target.keys import Keys, LayerType, Rope, yarn_amplitude
from specjax.target.shape import DecoderConfig

Ropes = Callable[[LayerType], Rope]
Layers = Callable[[Keys, DecoderConfig, Ropes], list[LayerSpec]]


def _attention(layer: LayerSpec, **changes: object) -> LayerSpec:
    return dataclasses.replace(layer, mixer=dataclasses.replace(layer.mixer, **changes))  # type: ignore[arg-type]


def _require_silu(keys: Keys) -> None:
    require(keys.hidden_act in ("silu", "swish"), f"hidden_act {keys.hidden_act} is not silu")


def _plain(keys: Keys, config: DecoderConfig, ropes: Ropes) -> list[LayerSpec]:
    rope = ropes("full_attention")
    _require_silu(keys)
    require(rope.partial_rotary_factor == 1, "partial_rotary_factor is not supported")
    return list(plain_architecture(config).layers)


def _ministral3(keys: Keys, config: DecoderConfig, ropes: Ropes) -> list[LayerSpec]:
    growth = ropes("full_attention").llama_4_scaling_beta
    require(not growth or bool(config.rotary.original_context), "llama_4_scaling_beta needs yarn")
    return [_attention(layer, query_growth=growth) for layer in _plain(keys, config, ropes)]


def _smollm3(keys: Keys, config: DecoderConfig, ropes: Ropes) -> list[LayerSpec]:
    """Every fourth layer has no positions, and only those may have a window."""
    positions = ropes("full_attention").positions(config.head_dim)
    layers = []
    for index, layer in enumerate(_plain(keys, config, ropes)):
        listed, usual = keys.no_rope_layers, (index + 1) % keys.no_rope_layer_interval > 0
        turns = listed[index] if listed else usual
        own = positions if turns else dataclasses.replace(positions, turning=0)
        window = config.windows[index] if keys.layer_types or not turns else 0
        layers.append(_attention(layer, positions=own, window=window))
    return layers


def _qwen_hybrid(interleaved: bool) -> Layers:
    """Gated DeltaNet, with gated attention in every fourth layer."""

    def layers(keys: Keys, config: DecoderConfig, ropes: Ropes) -> list[LayerSpec]:
        _require_silu(keys)
        require(
            keys.linear_num_value_heads % keys.linear_num_key_heads == 0,
            "linear_num_key_heads does not divide linear_num_value_heads",
        )
        recurrent = DeltaNetSpec(
            keys.linear_num_key_heads,
            keys.linear_num_value_heads,
            keys.linear_key_head_dim,
            keys.linear_value_head_dim,
            keys.linear_conv_kernel_dim,
            interleaved,
        )
        positions = ropes("full_attention").positions(config.head_dim)
        kinds, found = keys.every(keys.full_attention_interval, "linear_attention"), []
        for kind, layer in zip(kinds, plain_architecture(config).layers, strict=True):
            layer = _attention(layer, positions=positions, output_gate=True)
            mixer, feed_forward = layer.mixer, layer.feed_forward
            if isinstance(feed_forward, ExpertsSpec):
                shared = MlpSpec(keys.shared_expert_intermediate_size)
                feed_forward = dataclasses.replace(feed_forward, shared=shared)
            found.append(LayerSpec(mixer if kind == "full_attention" else recurrent, feed_forward))
        return found

    return layers


def _with_grouped_experts(keys: Keys, attention: AttentionSpec) -> list[LayerSpec]:
    _require_silu(keys)
    in_group, rest = divmod(keys.n_routed_experts, keys.n_group)
    require(
        in_group > 1
        and not rest
        and keys.topk_group <= keys.n_group
        and keys.num_experts_per_tok <= in_group * keys.topk_group,
        "n_group, topk_group and num_experts_per_tok do not fit n_routed_experts",
    )
    width = keys.moe_intermediate_size or keys.intermediate_size
    experts = GroupedExpertsSpec(
        keys.n_routed_experts,
        keys.num_experts_per_tok,
        MlpSpec(width),
        keys.norm_topk_prob,
        MlpSpec(width * keys.n_shared_experts) if keys.n_shared_experts else None,
        groups=keys.n_group,
        active_groups=keys.topk_group,
        scale=keys.routed_scaling_factor,
    )
    dense = MlpSpec(keys.intermediate_size)
    return [
        LayerSpec(attention, dense if index < keys.first_k_dense_replace else experts)
        for index in range(keys.num_hidden_layers)
    ]


def _deepseek(keys: Keys, config: DecoderConfig, ropes: Ropes) -> list[LayerSpec]:
    rope, head_dim = ropes("full_attention"), keys.qk_nope_head_dim + keys.qk_rope_head_dim
    require(not keys.attention_bias, "attention_bias is not supported in latent attention")
    require(keys.v_head_dim <= head_dim, "v_head_dim is wider than a key")
    attention = LatentAttentionSpec(
        config.heads,
        config.heads,
        head_dim,
        rope.positions(keys.qk_rope_head_dim),
        query_rank=keys.q_lora_rank or 0,
        kv_rank=keys.kv_lora_rank,
        value_dim=keys.v_head_dim,
        interleaved=keys.rope_interleave,
        sharpness=yarn_amplitude(config.rotary.factor, rope.mscale_all_dim) ** 2,
    )
    return _with_grouped_experts(keys, attention)


def _glm(keys: Keys, config: DecoderConfig, ropes: Ropes) -> list[LayerSpec]:
    attention = AttentionSpec(
        config.heads,
        config.kv_heads,
        config.head_dim,
        ropes("full_attention").positions(config.head_dim),
        head_norms=keys.use_qk_norm,
        qkv_bias=keys.attention_bias,
    )
    return _with_grouped_experts(keys, attention)


def _gemma_layer(keys: Keys, config: DecoderConfig, ropes: Ropes, kind: LayerType) -> LayerSpec:
    require(
        keys.hidden_activation == "gelu_pytorch_tanh",
        f"hidden_activation {keys.hidden_activation} is not gelu_pytorch_tanh",
    )
    attention = AttentionSpec(
        config.heads,
        config.kv_heads,
        config.head_dim,
        ropes(kind).positions(config.head_dim),
        window=(keys.sliding_window or 0) if kind == "sliding_attention" else 0,
        head_norms=True,
        qkv_bias=keys.attention_bias,
        output_bias=keys.attention_bias,
    )
    return LayerSpec(attention, MlpSpec(config.mlp_width, activation="gelu"), output_norms=True)


def _gemma3(keys: Keys, config: DecoderConfig, ropes: Ropes) -> list[LayerSpec]:
    kinds = keys.every(keys.sliding_window_pattern, "sliding_attention")
    scale = keys.query_pre_attn_scalar**-0.5
    return [_attention(_gemma_layer(keys, config, ropes, kind), scale=scale) for kind in kinds]


def _gemma4_heads(keys: Keys, config: DecoderConfig, index: int, is_full: bool) -> DecoderConfig:
    head_dim, kv_heads = None, None
    if keys.per_layer_config is not None:
        if own := keys.per_layer_config.get(index):
            head_dim, kv_heads = own.head_dim, own.num_key_value_heads
    elif is_full:
        head_dim = keys.global_head_dim
        kv_heads = keys.num_global_key_value_heads if keys.attention_k_eq_v else None
    return dataclasses.replace(
        config, head_dim=head_dim or config.head_dim, kv_heads=kv_heads or config.kv_heads
    )


def _gemma4_feed_forward(keys: Keys, borrows: bool) -> MlpSpec | MlpAndExpertsSpec:
    wide = 2 if borrows and keys.use_double_wide_mlp else 1
    mlp = MlpSpec(wide * keys.intermediate_size, activation="gelu")
    if not keys.enable_moe_block:
        return mlp
    active, width = keys.top_k_experts or 0, keys.moe_intermediate_size or 0
    require(
        0 < active <= keys.experts and width > 0,
        "enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size",
    )
    each = MlpSpec(width, activation="gelu")
    return MlpAndExpertsSpec(mlp, ExpertsSpec(keys.experts, active, each, normalized=True))


def _gemma4(keys: Keys, config: DecoderConfig, ropes: Ropes) -> list[LayerSpec]:
    """Its last layers may read the keys and values of the last one of their type that has any."""
    kinds: list[LayerType] = [*keys.every(6, "sliding_attention")[:-1], "full_attention"]
    owners = max(0, config.layers - keys.num_kv_shared_layers)
    lenders = {kind: index for index, kind in enumerate(kinds[:owners])}
    require(lenders.keys() == set(kinds), "num_kv_shared_layers leaves a layer type no keys")
    layers = []
    for index, kind in enumerate(kinds):
        is_full, borrows = kind == "full_attention", index >= owners
        layer = _attention(
            _gemma_layer(keys, _gemma4_heads(keys, config, index, is_full), ropes, kind),
            scale=1.0,
            value_norm=True,
            keys_as_values=keys.attention_k_eq_v and is_full,
            borrows_from=lenders[kind] if borrows else None,
        )
        layers.append(
            dataclasses.replace(
                layer,
                feed_forward=_gemma4_feed_forward(keys, borrows),
                own_embedding=keys.hidden_size_per_layer_input or 0,
                scaled=True,
            )
        )
    return layers


class Family(NamedTuple):
    classes: tuple[str, ...]  # transformers' names, before ForCausalLM or ForConditionalGeneration.
    layers: Layers
    defaults: Json  # What transformers assumes where the file is silent.
    fixed: Json  # What it assumes whatever the file says.
    head_norms: bool = False
    qkv_bias: bool = False  # Always.
    mtp_layout: str | None = None


_DENSE = {"num_experts": 0, "num_local_experts": 0}
_NO_WINDOW = {"use_sliding_window": False}
_MISTRAL = {"max_position_embeddings": 131072, "sliding_window": 4096, "num_key_value_heads": 8}
_MISTRAL_FIXED = {**_DENSE, "use_sliding_window": True, "attention_bias": False, "mlp_bias": False}
_MINISTRAL3 = {
    **_MISTRAL,
    "max_position_embeddings": 262144,
    "sliding_window": None,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
}
_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_QWEN_FIXED = {**_DENSE, "mlp_bias": False}
_QWEN_EXPERTS = {
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
_HYBRID = {
    "max_position_embeddings": 32768,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "num_key_value_heads": 4,
}
_HYBRID_EXPERTS = {
    **_HYBRID,
    "num_key_value_heads": 2,
    "intermediate_size": 5632,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "norm_topk_prob": True,
}
_SMOLLM3 = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}
_DEEPSEEK = {
    "max_position_embeddings": 4096,
    "moe_intermediate_size": 2048,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 3,
    "norm_topk_prob": True,
    "q_lora_rank": 1536,
}
_GLM = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
    "first_k_dense_replace": 1,
    "norm_topk_prob": True,
}
_GEMMA = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
_GEMMA3 = {**_GEMMA, "vocab_size": 262208, "sliding_window": 4096, "rope_theta": 1e6}
_GEMMA4 = {
    **_GEMMA,
    "vocab_size": 262144,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {
        "sliding_attention": {},
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 1e6,
        },
    },
}

# By `model_type`, less any "_text".
FAMILIES = {
    "llama": Family(("Llama",), _plain, {"max_position_embeddings": 2048}, _DENSE | _NO_WINDOW),
    "mistral": Family(("Mistral", "Mistral3"), _plain, _MISTRAL, _MISTRAL_FIXED),
    "ministral": Family(("Ministral", "Mistral"), _plain, _MISTRAL, _MISTRAL_FIXED),
    "ministral3": Family(
        ("Ministral3", "Mistral3"), _ministral3, _MINISTRAL3, _MISTRAL_FIXED | {"layer_types": None}
    ),
    "qwen2": Family(
        ("Qwen2",), _plain, _QWEN, _QWEN_FIXED | {"attention_bias": False}, qkv_bias=True
    ),
    "qwen3": Family(("Qwen3",), _plain, _QWEN | {"head_dim": 128}, _QWEN_FIXED, head_norms=True),
    "qwen3_moe": Family(
        ("Qwen3Moe",),
        _plain,
        _QWEN | _QWEN_EXPERTS,
        {"mlp_bias": False, "layer_types": None, "max_window_layers": 0},
        head_norms=True,
    ),
    "smollm3": Family(("SmolLM3",), _smollm3, _SMOLLM3, _DENSE),
    "qwen3_5": Family(
        ("Qwen3_5",),
        _qwen_hybrid(interleaved=False),
        _HYBRID,
        _QWEN_FIXED | _NO_WINDOW,
        head_norms=True,
        mtp_layout="qwen",
    ),
    "qwen3_5_moe": Family(
        ("Qwen3_5Moe",),
        _qwen_hybrid(interleaved=False),
        _HYBRID_EXPERTS,
        _NO_WINDOW | {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": None},
        head_norms=True,
        mtp_layout="qwen",
    ),
    "qwen3_next": Family(
        ("Qwen3Next",),
        _qwen_hybrid(interleaved=True),
        _HYBRID_EXPERTS | {"num_experts": 512, "num_experts_per_tok": 10},
        _NO_WINDOW,
        head_norms=True,
        mtp_layout="qwen",
    ),
    "deepseek_v3": Family(
        ("DeepseekV3",), _deepseek, _DEEPSEEK, _DENSE | _NO_WINDOW, mtp_layout="deepseek"
    ),
    "glm4_moe": Family(("Glm4Moe",), _glm, _GLM, _DENSE | _NO_WINDOW, mtp_layout="deepseek"),
    "gemma3": Family(("Gemma3",), _gemma3, _GEMMA3, _DENSE | _NO_WINDOW, head_norms=True),
    "gemma4": Family(("Gemma4",), _gemma4, _GEMMA4, _NO_WINDOW, head_norms=True),
    "gemma4_unified": Family(
        ("Gemma4Unified",),
        _gemma4,
        _GEMMA4 | {"sliding_window": 1024, "max_position_embeddings": 262144},
        _NO_WINDOW | {"hidden_size_per_layer_input": 0, "enable_moe_block": False},
        head_norms=True,
    ),
}
