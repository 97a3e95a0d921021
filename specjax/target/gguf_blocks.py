"""llama.cpp's quantised types, from their blocks of bytes [N,bytes] to codes and scales."""

from collections.abc import Callable

import gguf
import numpy as np

from specjax.ops.quantized import Q8_0, Coding, Format, Quantized


def _halves(data: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(data).view("<f2").astype(np.float32)


def _fields(data: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Of each `run` of bytes, all their lowest fields of so many `bits`, then the next fields."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return (data.reshape(len(data), -1, 1, run) >> shifts & 2**bits - 1).reshape(len(data), -1)


def _factors(data: np.ndarray) -> np.ndarray:
    """[N,8,2]: sixteen numbers of six bits, from twelve bytes."""
    early, rest = data[:, :8].reshape(-1, 2, 4), _fields(data[:, 8:], 4, 4).reshape(-1, 2, 4)
    return np.concatenate([early & 63, rest | early >> 6 << 4], -1).swapaxes(1, 2).view(np.int8)


def _q8_0(blocks: np.ndarray) -> Quantized:
    return Quantized(Q8_0, blocks[:, 2:] ^ 128, _halves(blocks[:, :2]))


def _q4_0(blocks: np.ndarray) -> Quantized:
    return Quantized(Q8_0._replace(bits=4), _fields(blocks[:, 2:], 4, 16), _halves(blocks[:, :2]))


def _q5_0(blocks: np.ndarray) -> Quantized:
    codes = _fields(blocks[:, 6:], 4, 16) | _fields(blocks[:, 2:6], 1, 1) << 4
    return Quantized(Q8_0, codes + (128 - 16), _halves(blocks[:, :2]))


def _q4_k(blocks: np.ndarray) -> Quantized:
    codes, shared = _fields(blocks[:, -128:], 4, 32), _halves(blocks[:, None, :4])
    return Quantized(Format(Coding.TWO_LEVEL, 4, 32), codes, shared, _factors(blocks[:, 4:16]))


def _q5_k(blocks: np.ndarray) -> Quantized:
    low, *scales = _q4_k(blocks).arrays
    codes = low | _fields(blocks[:, 16:48], 1, 32) << 4
    return Quantized(Format(Coding.TWO_LEVEL, 8, 32), codes, *scales)


def _q6_k(blocks: np.ndarray) -> Quantized:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    shared = _halves(blocks[:, 208:])[..., None] * np.array([1, 32], np.float32)
    factors = blocks[:, 192:208, None].view(np.int8).repeat(2, -1)
    return Quantized(Format(Coding.TWO_LEVEL, 8, 16), codes, shared, factors)


# These stay quantised. Codes of five or six bits take eight in memory.
KEPT: dict[str, Callable[[np.ndarray], Quantized]] = {
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q5_0": _q5_0,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
}


def decode(data: np.ndarray, kind: str) -> Quantized:
    """A matrix from the bytes [outputs, n] of one of `KEPT`."""
    _, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = KEPT[kind](data.reshape(-1, size))
    return Quantized(
        blocks.format, *(x.reshape(len(data), -1, *x.shape[2:]) for x in blocks.arrays)
    )
