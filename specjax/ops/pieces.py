"""Work in pieces of few sizes: to bound its temporaries, and the shapes that are compiled."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

MAX_VALUES = 2**25  # In one temporary, for one sequence: 128 MiB of float32.


def bucket(size: int, unit: int) -> int:
    """Rounds up to a multiple of `unit`, and to at most four sizes an octave: few to compile."""
    unit = max(unit, 1 << max(0, size.bit_length() - 3))
    return math.ceil(size / unit) * unit


def piecewise(function: Callable[[Any], Any], inputs: Any, values: int, most: int = 0) -> Any:
    """`function(inputs)`, for arrays [B,N,...] whose N items do not interact.

    An item needs `values` numbers of scratch, and a piece has `most`, or else MAX_VALUES. Gradients
    recompute that rather than keep it.
    """
    items = jax.tree.leaves(inputs)[0].shape[1]
    count = math.ceil(items / max(1, (most or MAX_VALUES) // values))
    if count <= 1:
        return function(inputs)
    size = math.ceil(items / count)

    def split(x: jax.Array) -> jax.Array:
        padding = [(0, 0), (0, count * size - items), *[(0, 0)] * (x.ndim - 2)]
        return jnp.pad(x, padding, "edge").reshape(len(x), count, size, *x.shape[2:]).swapaxes(0, 1)

    def join(x: jax.Array) -> jax.Array:
        return x.swapaxes(0, 1).reshape(x.shape[1], count * size, *x.shape[3:])[:, :items]

    return jax.tree.map(join, jax.lax.map(jax.checkpoint(function), jax.tree.map(split, inputs)))
