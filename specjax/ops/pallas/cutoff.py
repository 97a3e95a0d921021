"""Where top-k or top-p cuts a row, found four bits at a time: eight passes, and no sort."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from specjax.ops.pallas.tiles import Ref, launch, load
from specjax.ops.sampling import ranks

_BITS = 4


def _search(width: int, by_mass: bool, values: Ref, needs: Ref, floors: Ref) -> None:
    row, size = pl.program_id(0), min(8192, pl.next_power_of_2(width))

    def refine(done: jax.Array, floor: jax.Array) -> jax.Array:
        step = jnp.int32(1) << 32 - _BITS * (done + 1)
        trials = [floor + digit * step for digit in range(1, 2**_BITS)]

        def add(tile: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            column = tile * size + jnp.arange(size)
            x = load(values, row * width + column, column < width)
            weight, rank = x if by_mass else (column < width).astype(jnp.float32), ranks(x)
            pairs = zip(sums, trials, strict=True)
            return [total + jnp.where(rank >= trial, weight, 0).sum() for total, trial in pairs]

        sums = jax.lax.fori_loop(0, pl.cdiv(width, size), add, [jnp.float32(0)] * len(trials))
        return floor + step * sum((total >= needs[row]).astype(jnp.int32) for total in sums)

    floors[row] = jax.lax.fori_loop(0, 32 // _BITS, refine, jnp.int32(-(2**31)))


def leading(values: jax.Array, need: jax.Array, by_mass: bool, interpret: bool) -> jax.Array:
    """As `sampling.leading`, on one device."""
    *rows, width = values.shape
    needs = jnp.broadcast_to(need, (*rows, 1)).astype(jnp.float32).reshape(-1)
    result = jax.ShapeDtypeStruct(needs.shape, jnp.int32)
    run = launch(functools.partial(_search, width, by_mass), needs.shape, result, interpret, 8)
    return ranks(values) >= run(values.reshape(-1), needs).reshape(*rows, 1)
