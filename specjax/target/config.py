"""Reads a Hugging Face config.json. A key that changes the mathematics is honoured or refused."""

import functools

from specjax.io.documents import Json, validated
from specjax.io.errors import UserError, require
from specjax.target.architecture import Architecture, AttentionSpec, plain_architecture
from specjax.target.conventions import read_conventions
from specjax.target.families import FAMILIES, Family
from specjax.target.keys import Keys, LayerType, Rope, text_part
from specjax.target.shape import DecoderConfig

__all__ = ["DecoderConfig", "parse_config", "parse_model"]


def _family(document: Json) -> Family:
    name, classes = str(document.get("model_type")), document.get("architectures") or []
    classes = list(map(str, classes if isinstance(classes, list) else [classes]))
    family = FAMILIES.get(name.removesuffix("_text"))
    endings = ("ForCausalLM", "ForConditionalGeneration")
    known = {(own + end).lower() for own in family.classes for end in endings} if family else set()
    if family is None or not {own.lower() for own in classes} <= known:
        raise UserError(
            f"the architecture {', '.join(classes) or name} (model_type {name}) is not one that "
            "our decoder runs, which are the causal language models of these types: "
            f"{', '.join(FAMILIES)}"
        )
    return family


def _windows(keys: Keys) -> tuple[int, ...]:
    if not keys.use_sliding_window:
        return (0,) * keys.num_hidden_layers
    if keys.layer_types:
        sliding = [kind == "sliding_attention" for kind in keys.every(1, "sliding_attention")]
    else:
        sliding = [index >= keys.max_window_layers for index in range(keys.num_hidden_layers)]
    window = keys.sliding_window or 0
    return tuple(window if slides else 0 for slides in sliding)


def _experts(keys: Keys) -> Json:
    if not keys.experts or keys.top_k_experts:  # Gemma's experts are no part of a plain decoder.
        return {}
    require(keys.num_experts_per_tok <= keys.experts, "num_experts_per_tok exceeds num_experts")
    step = keys.decoder_sparse_step
    layers = range(step - 1, keys.num_hidden_layers, step)
    return {
        "sparse_layers": [index for index in layers if index not in (keys.mlp_only_layers or ())],
        "experts": keys.experts,
        "active_experts": keys.num_experts_per_tok,
        "expert_width": keys.moe_intermediate_size,
        "normalized_routing": keys.norm_topk_prob,
    }


def _shape(keys: Keys, family: Family, rope: Rope) -> DecoderConfig:
    rotary, context = rope.rotary(), keys.max_position_embeddings
    if rotary.kind == "yarn":  # Qwen's instructions add the scaling, and leave the context be.
        context = max(context, int(rotary.original_context * rotary.factor))
    return DecoderConfig(
        vocabulary=keys.vocab_size,
        width=keys.hidden_size,
        mlp_width=keys.intermediate_size,
        heads=keys.num_attention_heads,
        kv_heads=keys.num_key_value_heads or keys.num_attention_heads,
        head_dim=keys.head_dim or keys.hidden_size // keys.num_attention_heads,
        windows=_windows(keys),
        context=context,
        epsilon=keys.rms_norm_eps,
        rotary=rotary,
        head_norms=family.head_norms,
        qkv_bias=keys.attention_bias or family.qkv_bias,
        output_bias=keys.attention_bias,
        mlp_bias=keys.mlp_bias,
        tied_head=keys.tie_word_embeddings,
        **_experts(keys),
    )


def _stated(document: Json, family: Family) -> Json:
    """A null means something only where a family has a default that it could undo."""
    stated = {k: v for k, v in document.items() if v is not None or k in family.defaults}
    return family.defaults | stated | family.fixed


def parse_model(document: Json, where: str) -> tuple[DecoderConfig, Architecture]:
    """A model's sizes, and its table of layers."""
    document = text_part(document)
    try:
        family = _family(document)
        keys = validated(Keys, _stated(document, family), where, strict=False)

        @functools.cache
        def rope(layer_type: LayerType) -> Rope:
            own = validated(
                Rope, keys.rope(layer_type), f"{where}, in its RoPE settings", strict=False
            )
            own.name_unknown_keys(where)
            return own

        config = _shape(keys, family, rope("full_attention"))
        layers = tuple(family.layers(keys, config, rope))
        for mixer in (layer.mixer for layer in layers if isinstance(layer.mixer, AttentionSpec)):
            require(
                mixer.heads % mixer.kv_heads == 0,
                "num_key_value_heads does not divide num_attention_heads",
            )
            require(mixer.head_dim > 0 and mixer.head_dim % 2 == 0, "head_dim must be even")
    except UserError as error:
        message = str(error)
        raise UserError(message if message.startswith(where) else f"{where}: {message}.") from None
    conventions = read_conventions(document, config.width, where)
    vocabulary = keys.vocab_size_per_layer_input if layers[0].own_embedding else 0
    return config, Architecture(layers, conventions, vocabulary, family.mtp_layout)


def parse_config(document: Json, where: str) -> DecoderConfig:
    """The shape of plain layers, such as a drafter's."""
    config, architecture = parse_model(document, where)
    require(
        architecture == plain_architecture(config),
        f"{where}: layers of model_type {document.get('model_type')} are not Llama's or Qwen3's.",
    )
    return config
