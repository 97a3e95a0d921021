"""The GGUF metadata with which llama.cpp describes a drafter, in both directions.

It has two architectures: eagle3, and dflash, which tensors of their own make a DSpark or a DFlash2.
Keys without a dot are not stored: `gguf_file.py` takes them from the tensors' shapes.
"""

import dataclasses
from typing import Literal

import numpy as np

from specjax.drafters.blueprint import BlockConfig, EagleConfig
from specjax.drafters.convolutions import convolution_group
from specjax.drafters.heads import HeadConfig
from specjax.io.documents import Json, read_json, validated
from specjax.io.errors import UserError, require
from specjax.ops.rotary import Rotary
from specjax.target.keys import text_part
from specjax.target.loading import Target
from specjax.target.shape import DecoderConfig

ARCHITECTURE = "general.architecture"
DRAFTERS = ("eagle3", "dflash")  # Every other architecture is that of a language model.
MASK_TOKEN = "tokenizer.ggml.mask_token_id"
# For us alone. llama.cpp has a RoPE scaling as `rope_factors`, and the drafts in its command.
_ROTARY, _DRAFTS = "specjax.rotary", "specjax.drafts"
_USUAL_DRAFTS = 3  # llama.cpp's.


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Keys:
    """Those under the architecture's name, with _ for each dot."""

    block_count: int
    context_length: int
    embedding_length: int
    feed_forward_length: int
    vocab_size: int
    target_layers: tuple[int, ...]  # Those whose input is read.
    attention_head_count: int
    attention_head_count_kv: int
    attention_key_length: int
    attention_layer_norm_rms_epsilon: float
    rope_freq_base: float
    # These follow from others, or change nothing for text.
    attention_value_length: int = 0
    rope_dimension_count: int = 0
    rope_dimension_sections: tuple[int, ...] = ()
    rope_scaling_attn_factor: float = 1.0
    target_hidden_size: int = 0
    # EAGLE-3.
    norm_before_fc: bool = False
    norm_before_residual: bool = False
    # DFlash.
    block_size: int = 16
    attention_causal: bool = False
    attention_sliding_window: int = 0
    attention_sliding_window_pattern: tuple[bool, ...] = ()
    # DSpark.
    sample_from_anchor: bool = True
    has_confidence_head: bool = True
    # DFlash2.
    conv_kernel_size: Literal[0, 2] = 0
    conv_group_size: int = 0
    selector_rank: int = 0
    selector_top_k: int = 0


def rope_factors(shape: DecoderConfig) -> np.ndarray | None:
    """What divides each frequency [E/2]. This one tensor holds every kind of scaling."""
    if shape.rotary.kind == "default":
        return None
    plain = Rotary(shape.rotary.base).frequencies(shape.head_dim)
    return plain / shape.rotary.frequencies(shape.head_dim)


def _has_image_positions(target: Target) -> bool:
    keys = text_part(read_json(target.folder / "config.json"))
    return "mrope_section" in (keys.get("rope_parameters") or keys.get("rope_scaling") or {})


def _document(architecture: str, network: BlockConfig | EagleConfig, size: int, own: Json) -> Json:
    shape = network.decoder
    keys = {
        "block_count": shape.layers,
        "context_length": shape.context,
        "embedding_length": shape.width,
        "feed_forward_length": shape.mlp_width,
        "vocab_size": shape.vocabulary,
        "target_layers": [tap + 1 for tap in network.taps],
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_dim,
        "attention.value_length": shape.head_dim,
        "attention.layer_norm_rms_epsilon": float(shape.epsilon),
        "rope.dimension_count": shape.head_dim,
        "rope.freq_base": float(shape.rotary.base),
        "rope.scaling.attn_factor": float(shape.rotary.amplitude),
    }
    return {
        ARCHITECTURE: architecture,
        **{f"{architecture}.{key}": value for key, value in (keys | own).items()},
        _ROTARY: dataclasses.asdict(shape.rotary),
        "draft_vocab_size": size,
    }


def write_eagle(network: EagleConfig, size: int, target: Target) -> Json:
    own = {
        "target_hidden_size": network.decoder.width,
        "norm_before_fc": network.joint_norm,
        "norm_before_residual": network.normed_residual,
    }
    return _document("eagle3", network, size, own) | {_DRAFTS: network.drafts}


def write_block(network: BlockConfig, size: int, target: Target) -> Json:
    shape, head = network.decoder, network.head
    own: Json = {
        "block_size": network.slots,
        "attention.causal": all(shape.windows) and network.causal_windows,  # For every layer.
    }
    if any(shape.windows):
        own["attention.sliding_window"] = max(shape.windows)
        own["attention.sliding_window_pattern"] = list(map(bool, shape.windows))
    # The positions of a target that reads images may jump, which only M-RoPE allows there. That
    # ignores `rope_factors`.
    if _has_image_positions(target) and rope_factors(shape) is None:
        own["rope.dimension_sections"] = [shape.head_dim // 2, 0, 0, 0]
    if head.kind == "markov":
        own |= {"sample_from_anchor": network.shifted, "has_confidence_head": head.confidence}
    if head.kind == "selector":
        own |= {"conv_kernel_size": 2, "conv_group_size": convolution_group(shape.width)}
        own |= {"selector_rank": head.rank, "selector_top_k": head.candidates}
    rank = head.rank if head.kind == "markov" else 0
    return _document("dflash", network, size, own) | {
        MASK_TOKEN: network.mask_token,
        "markov_rank": rank,
    }


def _decoder(keys: _Keys, document: Json, where: str) -> DecoderConfig:
    is_block, stated = document[ARCHITECTURE] == "dflash", document.get(_ROTARY)
    rotary = validated(Rotary, stated, where) if stated else Rotary(keys.rope_freq_base)
    head_dim, layers = keys.attention_key_length, keys.block_count
    plain = {
        "attention.value_length": keys.attention_value_length in (0, head_dim),
        "rope.dimension_count": keys.rope_dimension_count in (0, head_dim),
        "rope.scaling.attn_factor": np.isclose(keys.rope_scaling_attn_factor, rotary.amplitude),
        "target_hidden_size": keys.target_hidden_size in (0, keys.embedding_length),
        "block_count": layers > 0 if is_block else layers == 1,
        "attention.head_count": min(keys.attention_head_count, keys.attention_head_count_kv) > 0,
    }
    for key, is_plain in plain.items():
        require(bool(is_plain), f"its {key} is not supported")
    # A causal layer of full attention is one whose window is the whole context.
    whole = keys.context_length if keys.attention_causal and is_block else 0
    sliding = keys.attention_sliding_window_pattern or (False,) * layers
    return DecoderConfig(
        vocabulary=keys.vocab_size,
        width=keys.embedding_length,
        mlp_width=keys.feed_forward_length,
        heads=keys.attention_head_count,
        kv_heads=keys.attention_head_count_kv,
        head_dim=head_dim,
        windows=tuple(keys.attention_sliding_window if slides else whole for slides in sliding),
        context=keys.context_length,
        epsilon=keys.attention_layer_norm_rms_epsilon,
        rotary=rotary,
        head_norms=is_block,
    )


def _head(keys: _Keys, markov_rank: int) -> HeadConfig:
    if markov_rank:
        has = keys.has_confidence_head
        return HeadConfig("markov", markov_rank, confidence=has, confidence_reads_token=has)
    if keys.selector_rank:
        return HeadConfig("selector", keys.selector_rank, candidates=keys.selector_top_k)
    return HeadConfig()


def read_network(document: Json, where: str) -> BlockConfig | EagleConfig:
    architecture = document[ARCHITECTURE]
    if architecture not in DRAFTERS:
        raise UserError(f"its architecture is {architecture}, and a drafter's is eagle3 or dflash")
    own = {
        key.removeprefix(f"{architecture}.").replace(".", "_"): key
        for key in document
        if key.startswith(f"{architecture}.")
    }
    unknown = ", ".join(key for name, key in own.items() if name not in _Keys.__annotations__)
    require(not unknown, f"these keys are not supported: {unknown}")
    values = {name: document[key] for name, key in own.items()}
    keys = validated(_Keys, {"vocab_size": document.get("token_count")} | values, where)
    shape, taps = _decoder(keys, document, where), tuple(layer - 1 for layer in keys.target_layers)
    if architecture == "eagle3":
        norms = {"joint_norm": keys.norm_before_fc, "normed_residual": keys.norm_before_residual}
        return EagleConfig(shape, taps, document.get(_DRAFTS, _USUAL_DRAFTS), **norms)
    head = _head(keys, document["markov_rank"])
    shifted = head.kind == "markov" and keys.sample_from_anchor
    drafts = keys.block_size if shifted else keys.block_size - 1
    require(drafts > 0, "its block_size leaves no room for a draft")
    group = convolution_group(shape.width) if keys.conv_kernel_size else 0
    require(keys.conv_group_size == group, "its conv_group_size is not supported")
    return BlockConfig(
        shape,
        taps,
        drafts,
        document[MASK_TOKEN],
        shifted=shifted,
        convolved=bool(keys.conv_kernel_size),
        head=head,
        causal_windows=keys.attention_causal or not any(shape.windows),
    )
