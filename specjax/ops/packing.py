"""Matrices laid out as kernels/linear.h describes."""

import math

import jax.numpy as jnp
import numpy as np

from specjax.ops.native import Kernels

_PLANES = 8
_TYPES = {1: np.dtype(np.int8), 2: np.dtype(jnp.bfloat16), 4: np.dtype(np.float32)}
# From [half, panel, vector, lane, block, plane, input] to the order in memory, by a weight's bytes.
_ORDERS = {1: (5, 1, 4, 2, 3, 6, 0), 2: (5, 1, 4, 2, 6, 3, 0), 4: (5, 1, 4, 2, 6, 0, 3)}


def _axes(outputs: int, inputs: int, kernels: Kernels) -> tuple[int, ...]:
    panels, blocks = math.ceil(outputs / (2 * kernels.panel)), math.ceil(inputs / (2 * _PLANES))
    return 2, panels, kernels.panel // kernels.lanes, kernels.lanes, blocks, _PLANES, 2


def pack(matrix: np.ndarray, kernels: Kernels) -> np.ndarray:
    """From [outputs, inputs] to words [plane, panel, block, word]. Rounds nothing."""
    if matrix.ndim > 2:  # One for each expert.
        return np.stack([pack(one, kernels) for one in matrix])
    matrix = matrix if matrix.dtype in _TYPES.values() else matrix.astype(np.float32)
    bits, half = matrix.view(f"u{matrix.itemsize}"), math.ceil(len(matrix) / 2)
    axes = _, panels, _, _, blocks, _, _ = _axes(len(bits), bits.shape[1], kernels)
    halves = np.zeros((2, panels * kernels.panel, blocks * 2 * _PLANES), bits.dtype)
    for padded, rows in zip(halves, (bits[:half], bits[half:]), strict=True):
        padded[: len(rows), : bits.shape[1]] = rows
    source = halves.reshape(axes).transpose(_ORDERS[matrix.itemsize])
    ordered = np.empty(source.shape, bits.dtype)
    for last in range(source.shape[-1]):  # NumPy is slow to copy along a short last axis.
        ordered[..., last] = source[..., last]
    return ordered.reshape(_PLANES, panels, blocks, -1).view(np.uint32)


def unpack(words: np.ndarray, outputs: int, inputs: int, kernels: Kernels) -> np.ndarray:
    """The matrix that `pack` was given."""
    size, axes = words.shape[-1] // kernels.panel, _axes(outputs, inputs, kernels)
    ordered = words.view(_TYPES[size]).reshape([axes[axis] for axis in _ORDERS[size]])
    halves = ordered.transpose(np.argsort(_ORDERS[size])).reshape(2, axes[1] * kernels.panel, -1)
    return np.concatenate(halves[:, : math.ceil(outputs / 2), :inputs])[:outputs]
