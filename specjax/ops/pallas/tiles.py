"""What the kernels share. Each sees whole arrays of rows, and loads the rows that it needs.

No kernel calls `jnp.where` on scalars: Pallas would give a constant there the condition's type.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from specjax.ops.heads import HIDDEN

Ref = Any
KEYS = 64  # In a tile.


def launch(
    kernel: Callable,
    grid: tuple[int, ...],
    results: Any,
    interpret: bool,
    warps: int = 4,
    **more: Any,
) -> Callable:
    settings = triton.CompilerParams(num_warps=warps, num_stages=2)
    return pl.pallas_call(
        kernel, results, grid=grid, compiler_params=settings, interpret=interpret, **more
    )


def tile_size(rows: int, most: int) -> int:
    """A power of two that tensor cores take."""
    return min(most, max(16, pl.next_power_of_2(rows)))


def as_rows(x: jax.Array) -> jax.Array:
    return x.reshape(-1, x.shape[-1])


def _place(ref: Ref, rows: jax.Array, live: jax.Array) -> tuple[Ref, jax.Array]:
    if len(ref.shape) == 1:
        return ref.at[rows], live
    return ref.at[rows[:, None], jnp.arange(ref.shape[1])[None]], live[:, None]


def load(ref: Ref, rows: jax.Array, live: jax.Array) -> jax.Array:
    """Zeros for those of the `rows` [n] that are not `live` [n]."""
    place, mask = _place(ref, rows, live)
    return triton.load(place, mask=mask, other=0)


def store(ref: Ref, rows: jax.Array, live: jax.Array, values: jax.Array) -> None:
    # Rows that are not live go out of range, or the interpreter would write back what it read.
    place, mask = _place(ref, jnp.where(live, rows, ref.shape[0]), live)
    triton.store(place, values.astype(ref.dtype), mask=mask)


def dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.dot(a.astype(b.dtype), b, preferred_element_type=jnp.float32)


class Softmax(NamedTuple):
    """Attention of Q queries over the keys so far (arXiv 2205.14135)."""

    peak: jax.Array  # [Q]
    total: jax.Array  # [Q]
    mixed: jax.Array  # [Q,E]

    @classmethod
    def over_nothing(cls, queries: jax.Array) -> "Softmax":
        zeros = jnp.zeros(len(queries), jnp.float32)
        return cls(zeros + HIDDEN, zeros, jnp.zeros(queries.shape, jnp.float32))

    def add(
        self, queries: jax.Array, keys: jax.Array, values: jax.Array, visible: jax.Array
    ) -> "Softmax":
        scores = jnp.where(visible, dot(queries, keys.T) * keys.shape[1] ** -0.5, HIDDEN)
        peak = jnp.maximum(self.peak, scores.max(1))
        weights = jnp.where(visible, jnp.exp(scores - peak[:, None]), 0)
        kept = jnp.exp(self.peak - peak)
        mixed = self.mixed * kept[:, None] + dot(weights, values)
        return Softmax(peak, self.total * kept + weights.sum(1), mixed)

    def result(self) -> tuple[jax.Array, jax.Array]:
        """The fields of `Attended`."""
        total = jnp.maximum(self.total, 1e-30)
        return self.mixed / total[:, None], self.peak + jnp.log(total)
