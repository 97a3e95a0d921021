"""A grouped product, as in MegaBlocks (arXiv 2211.15841): each run of rows has its own matrix."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from specjax.ops.pallas.tiles import Ref, as_rows, dot, launch, tile_size

_OUTPUTS, _INPUTS = 128, 64  # In a tile.


def _multiply(tile: int, x: Ref, matrices: Ref, sizes: Ref, y: Ref) -> None:
    """A program takes one tile of one group's rows. There are enough for any sizes."""
    (rows, inputs), outputs, groups = x.shape, y.shape[1], sizes.shape[0]
    each = jnp.arange(pl.next_power_of_2(groups))
    size = triton.load(sizes.at[each], mask=each < groups, other=0)
    tiles = (size + tile - 1) // tile
    is_before = jnp.cumsum(tiles) <= pl.program_id(1)
    group, first = is_before.astype(jnp.int32).sum(), jnp.where(is_before, size, 0).sum()
    own = (pl.program_id(1) - jnp.where(is_before, tiles, 0).sum()) * tile + jnp.arange(tile)
    is_row = own < jnp.where(each == group, size, 0).sum()
    row = jnp.where(is_row, first + own, rows)[:, None]
    column = pl.program_id(0) * _OUTPUTS + jnp.arange(_OUTPUTS)

    def add(step: jax.Array, total: jax.Array) -> jax.Array:
        inner = (step * _INPUTS + jnp.arange(_INPUTS))[None]
        left = triton.load(x.at[row, inner], mask=is_row[:, None] & (inner < inputs), other=0)
        place = matrices.at[(group * outputs + column)[:, None], inner]
        right = triton.load(place, mask=(column < outputs)[:, None] & (inner < inputs), other=0)
        return total + dot(left, right.T)

    steps = jnp.minimum(groups - group, 1) * pl.cdiv(inputs, _INPUTS)  # None past the last group.
    total = jax.lax.fori_loop(0, steps, add, jnp.zeros((tile, _OUTPUTS), jnp.float32))
    written = is_row[:, None] & (column < outputs)[None]
    triton.store(y.at[row, column[None]], total.astype(y.dtype), mask=written)


def multiply(x: jax.Array, matrices: jax.Array, sizes: jax.Array, interpret: bool) -> jax.Array:
    """[M,O] from `x` [M,I] and `matrices` [groups,O,I]. Rows past all `sizes` are undefined."""
    groups, outputs, _ = matrices.shape
    tile = tile_size(2 * len(x) // groups, 64)
    grid = (pl.cdiv(outputs, _OUTPUTS), len(x) // tile + min(groups, len(x)))
    result = jax.ShapeDtypeStruct((len(x), outputs), x.dtype)
    run = launch(functools.partial(_multiply, tile), grid, result, interpret)
    return run(x, as_rows(matrices), sizes)
