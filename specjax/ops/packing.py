"""Matrices laid out as kernels/product.h, floats.h and integers.h describe. Nothing is rounded."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from specjax.ops.native import Kernels
from specjax.ops.quantized import BLOCK, FP8, Coding, Format, Quantized, Stored, format_of

_FLOATS = {8: FP8, 16: np.dtype(ml_dtypes.bfloat16), 32: np.dtype(np.float32)}
# From [half, panel, pair, lane, block, plane, input] to the order in memory, by a weight's bits.
_ORDERS = {8: (5, 1, 4, 2, 3, 6, 0), 16: (5, 1, 4, 2, 6, 3, 0), 32: (5, 1, 4, 2, 6, 0, 3)}
_NIBBLE_ORDER = (5, 1, 4, 0, 6, 2, 3)  # From [nibble, panel, pair, lane, block, plane, word].
_SCALE_ORDER = (1, 4, 2, 5, 0, 3)  # From [half, panel, pair, lane, group, scale or offset].
_FACTOR_ORDER = (1, 4, 2, 3, 5, 0)


class Words(NamedTuple):
    """Both are uint32."""

    codes: np.ndarray  # [plane, panel, block, word]
    scales: np.ndarray  # [panel, group, word], which may be empty.


def _by_lane(x: np.ndarray, kernels: Kernels, unit: int = 1) -> np.ndarray:
    """From [outputs, n, ...] to [half, panel, pair, lane, n, ...], with n in whole `unit`s."""
    half, size = math.ceil(len(x) / 2), x.shape[1]
    panels, rest = math.ceil(half / kernels.panel), (size + -size % unit, *x.shape[2:])
    halves = np.zeros((2, panels * kernels.panel, *rest), x.dtype)
    for padded, rows in zip(halves, (x[:half], x[half:]), strict=True):
        padded[: len(rows), :size] = rows
    return halves.reshape(2, panels, -1, kernels.lanes, *rest)


def _by_output(x: np.ndarray, outputs: int) -> np.ndarray:
    """The inverse of `_by_lane`."""
    halves = x.reshape(2, -1, *x.shape[4:])
    return np.concatenate(halves[:, : math.ceil(outputs / 2)])[:outputs]


def _words(x: np.ndarray, order: tuple[int, ...], leading: int) -> np.ndarray:
    source = x.transpose(order)
    ordered = np.empty(source.shape, x.dtype)
    for last in range(source.shape[-1]):  # NumPy is slow to copy along a short last axis.
        ordered[..., last] = source[..., last]
    return ordered.reshape(*source.shape[:leading], -1).view(np.uint32)


def _from_words(words: np.ndarray, order: tuple[int, ...], axes: tuple[int, ...]) -> np.ndarray:
    return words.reshape([axes[axis] for axis in order]).transpose(np.argsort(order))


def _pack_codes(codes: np.ndarray, own: Format, kernels: Kernels) -> np.ndarray:
    if own.coding == Coding.FLOATS:
        bits = codes.astype(_FLOATS[own.bits], copy=False).view(f"u{own.bits // 8}")
        x = _by_lane(bits, kernels, 2 * kernels.planes)
        return _words(x.reshape(*x.shape[:4], -1, kernels.planes, 2), _ORDERS[own.bits], 3)
    low, high = _by_lane(codes, kernels, BLOCK).view(np.uint32)
    shifts = range(own.bits - 4, -1, -4)
    x = np.stack([low >> n & 0x0F0F0F0F | (high >> n & 0x0F0F0F0F) << 4 for n in shifts])
    return _words(
        x.reshape(*x.shape[:4], -1, kernels.planes, 8 // kernels.planes), _NIBBLE_ORDER, 3
    )


def _pack_scales(matrix: Quantized, kernels: Kernels) -> np.ndarray:
    if matrix.factors is None:
        return _words(_by_lane(matrix.scales[..., None], kernels), _SCALE_ORDER, 2)
    shared = _words(_by_lane(matrix.scales, kernels), _SCALE_ORDER, 2)
    factors = _words(_by_lane(matrix.factors, kernels), _FACTOR_ORDER, 2)
    return np.concatenate([shared, factors.reshape(*shared.shape[:2], -1)], axis=-1)


def pack(matrix: Stored, kernels: Kernels) -> Words:
    """Of [outputs, inputs], or of one such for each expert."""
    if len(matrix.shape) > 2:
        each = (pack(matrix[expert], kernels) for expert in range(matrix.shape[0]))
        return Words(*map(np.stack, zip(*each, strict=True)))
    if isinstance(matrix, Quantized):
        codes = _pack_codes(matrix.codes, matrix.format, kernels)
        return Words(codes, _pack_scales(matrix, kernels))
    return Words(_pack_codes(matrix, format_of(matrix), kernels), np.zeros(0, np.uint32))


def unpack(words: Words, own: Format, outputs: int, inputs: int, kernels: Kernels) -> Stored:
    """The matrix that `pack` was given."""
    planes, panels, blocks, _ = words.codes.shape
    lanes = (panels, kernels.panel // kernels.lanes, kernels.lanes)
    if own.coding == Coding.FLOATS:
        values = words.codes.view(_FLOATS[own.bits])
        x = _from_words(values, _ORDERS[own.bits], (2, *lanes, blocks, planes, 2))
    else:
        x = _from_words(words.codes, _NIBBLE_ORDER, (own.bits // 4, *lanes, blocks, planes, -1))
        nibbles = np.stack([x & 0x0F0F0F0F, x >> 4 & 0x0F0F0F0F], axis=1)
        x = np.ascontiguousarray(nibbles[0] << own.bits - 4 | nibbles[-1]).view(np.uint8)
    codes = _by_output(x.reshape(2, *lanes, -1), outputs)[:, :inputs]
    if not own.group:
        return codes

    def read(words: np.ndarray, dtype: type, order: tuple[int, ...], last: int) -> np.ndarray:
        values: np.ndarray = np.ascontiguousarray(words).view(dtype)
        return _by_output(_from_words(values, order, (2, *lanes, -1, last)), outputs)

    if own.coding != Coding.TWO_LEVEL:
        return Quantized(own, codes, read(words.scales, np.float32, _SCALE_ORDER, 1)[..., 0])
    shared, factors = np.split(words.scales, [4 * kernels.panel], axis=-1)
    scales = read(shared, np.float32, _SCALE_ORDER, 2)
    return Quantized(own, codes, scales, read(factors, np.int8, _FACTOR_ORDER, 2))
