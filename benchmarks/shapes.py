"""Targets by their shapes alone."""

from specjax.ops.rotary import Rotary
from specjax.target.config import DecoderConfig


def _qwen3(
    vocabulary: int, width: int, mlp: int, heads: int, dim: int, layers: int
) -> DecoderConfig:
    sizes = (vocabulary, width, mlp, heads, heads // 4, dim, (0,) * layers)
    return DecoderConfig(*sizes, 40960, 1e-6, Rotary(1e6), head_norms=True)


SHAPES = {
    "qwen3_4b": _qwen3(151936, 2560, 9728, 32, 128, 36),
    "qwen3_8b": _qwen3(151936, 4096, 12288, 32, 128, 36),
    "tiny": _qwen3(512, 64, 96, 4, 16, 3),
}
