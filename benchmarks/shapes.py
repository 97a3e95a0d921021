"""Targets by their shapes alone."""

import dataclasses

from specjax.ops.rotary import Rotary
from specjax.target.config import DecoderConfig


def _qwen3(
    vocabulary: int, width: int, mlp: int, heads: int, dim: int, layers: int
) -> DecoderConfig:
    sizes = (vocabulary, width, mlp, heads, heads // 4, dim, (0,) * layers)
    return DecoderConfig(*sizes, 40960, 1e-6, Rotary(1e6), head_norms=True)


def _with_experts(dense: DecoderConfig, experts: int, active: int, width: int) -> DecoderConfig:
    return dataclasses.replace(
        dense,
        sparse_layers=tuple(range(dense.layers)),
        experts=experts,
        active_experts=active,
        expert_width=width,
        normalized_routing=True,
    )


SHAPES = {
    "qwen3_4b": _qwen3(151936, 2560, 9728, 32, 128, 36),
    "qwen3_8b": _qwen3(151936, 4096, 12288, 32, 128, 36),
    "qwen3_30b_a3b": _with_experts(
        dataclasses.replace(_qwen3(151936, 2048, 6144, 32, 128, 48), kv_heads=4), 128, 8, 768
    ),
    "small": _qwen3(9000, 256, 512, 8, 128, 2),
    "small_experts": _with_experts(_qwen3(9000, 256, 512, 8, 128, 2), 16, 2, 192),
    "tiny": _qwen3(512, 64, 96, 4, 16, 3),
}
