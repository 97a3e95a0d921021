"""Where a KV cache keeps each position.

A dense cache [B,G,S,E] has a row for each row of the batch. A paged one [P,G,size,E] is a pool,
with a table [B,S/size] that lists each row's pages, so rows can share a prefix (arXiv 2309.06180).
A dense cache is the case of one long page for each row, and its table is None.
"""

import jax
import jax.numpy as jnp

Table = jax.Array | None
KeysValues = tuple[jax.Array, jax.Array]  # [B,G,S,E] each, or pools of pages.


def _places(cache: jax.Array, table: Table, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    if table is None:
        return jnp.arange(len(positions))[:, None], positions
    page, offset = jnp.divmod(positions, cache.shape[2])
    return jnp.take_along_axis(table, page, axis=1, mode="clip"), offset


def read(cache: jax.Array, table: Table, positions: jax.Array) -> jax.Array:
    """[B,T,G,E]: what is at `positions` [B,T]."""
    page, offset = _places(cache, table, positions)
    return cache[page, :, offset]


def write(
    cache: jax.Array, table: Table, start: jax.Array, count: jax.Array, values: jax.Array
) -> jax.Array:
    """With the first `count` [B] of `values` [B,T,G,E] from position `start` [B] on."""
    new = jnp.arange(values.shape[1])
    page, offset = _places(cache, table, start[:, None] + new)
    offset = jnp.where(new < count[:, None], offset, cache.shape[2])
    return cache.at[page, :, offset].set(values, mode="drop")


def capacity(cache: jax.Array, table: Table) -> int:
    """Of a row."""
    return cache.shape[2] * (1 if table is None else table.shape[1])


def stretch(cache: jax.Array, table: Table, first: jax.Array | int, size: int) -> jax.Array:
    """[B,G,size,E]: each row's positions from `first` on. Both are whole pages."""
    if table is None:
        return jax.lax.dynamic_slice_in_dim(cache, first, size, axis=2)
    page = cache.shape[2]
    return dense(cache, jax.lax.dynamic_slice_in_dim(table, first // page, size // page, axis=1))


def dense(cache: jax.Array, table: Table) -> jax.Array:
    """[B,G,S,E]: each row's pages in order."""
    if table is None:
        return cache
    _, heads, _, dim = cache.shape
    return cache[table].swapaxes(1, 2).reshape(len(table), heads, -1, dim)
