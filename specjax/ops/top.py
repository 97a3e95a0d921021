"""The best few tokens of each row of logits: one CPU kernel, or the same in XLA."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from specjax.ops.native import Kernels
from specjax.ops.sampling import argmax


class Top(NamedTuple):
    logits: jax.Array  # [B,T,N]: the largest first, and of equals the earliest.
    columns: jax.Array  # [B,T,N]
    total: jax.Array  # [B,T]: log Σ exp over all the columns.


def _call(kernels: Kernels, logits: jax.Array, count: jax.Array, keep: int, totals: bool) -> Top:
    rows = logits.shape[:2]
    shapes = (
        ((*rows, keep), jnp.float32),
        ((*rows, keep), jnp.int32),
        (rows if totals else (0,), jnp.float32),
    )
    results = [jax.ShapeDtypeStruct(*shape) for shape in shapes]
    return Top(*jax.ffi.ffi_call(kernels.target("Top"), results)(logits, count))


def top(logits: jax.Array, count: jax.Array, keep: int, kernels: Kernels | None = None) -> Top:
    """Of float32 `logits` [B,T,W]. Results after a row's first `count` [B] are not needed."""
    keep = min(keep, logits.shape[-1])
    if kernels:
        return _call(kernels, logits, count, keep, totals=True)
    # If its results are sliced, XLA on a CPU no longer sees a top-k, and sorts the whole row.
    best, columns = jax.lax.optimization_barrier(jax.lax.top_k(logits, keep))
    return Top(best, columns, jax.nn.logsumexp(logits, -1))


def best(logits: jax.Array, count: jax.Array, kernels: Kernels | None = None) -> jax.Array:
    """[B,T]: the first column of `top`."""
    return (
        _call(kernels, logits, count, 1, totals=False).columns[..., 0]
        if kernels
        else argmax(logits)
    )
