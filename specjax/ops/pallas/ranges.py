"""Flash attention (arXiv 2307.08691) in which each query sees one range of keys, with gradients.

That serves packed sequences, sliding windows and the contexts of training's blocks. A tile of
queries visits only the keys in its ranges, so neighbouring queries should have like ranges.
A program's lane is a row of the batch and a key-value head.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from specjax.ops.heads import Attended
from specjax.ops.pallas.tiles import KEYS, Ref, Softmax, as_rows, dot, launch, load, store

_QUERIES = 64  # In a tile. They are numbered by place, and then by head within the group.


class _Sizes(NamedTuple):
    places: int  # N
    length: int  # T
    kv_heads: int
    group: int


class _Given(NamedTuple):
    queries: Ref  # [B·N·H,E]
    keys: Ref  # [B·T·G,E]
    values: Ref
    first: Ref  # [B·N]
    end: Ref


class _Back(NamedTuple):
    """For each query."""

    pull: Ref  # [B·N·H,E]: the gradient of its mixed values.
    total: Ref  # [B·N·H]
    offset: Ref  # [B·N·H]: pull · mixed, less the gradient of its total.


class _Queries(NamedTuple):
    rows: jax.Array
    live: jax.Array
    values: jax.Array
    first: jax.Array
    end: jax.Array

    @classmethod
    def read(cls, given: _Given, s: _Sizes, lane: jax.Array, tile: jax.Array) -> "_Queries":
        b, g = lane // s.kv_heads, lane % s.kv_heads
        reader = tile * _QUERIES + jnp.arange(_QUERIES)
        live, place = reader < s.places * s.group, b * s.places + reader // s.group
        rows = (place * s.kv_heads + g) * s.group + reader % s.group
        ranges = (load(ref, place, live) for ref in (given.first, given.end))
        return cls(rows, live, load(given.queries, rows, live), *ranges)

    def key_tiles(self, s: _Sizes) -> tuple[jax.Array, jax.Array]:
        first = jnp.where(self.first < self.end, self.first, s.length).min()
        return first // KEYS, (self.end.max() + KEYS - 1) // KEYS

    def see(self, keys: "_Keys") -> jax.Array:
        return (self.first[:, None] <= keys.slots[None]) & (keys.slots[None] < self.end[:, None])


class _Keys(NamedTuple):
    slots: jax.Array
    rows: jax.Array
    keys: jax.Array
    values: jax.Array

    @classmethod
    def read(cls, given: _Given, s: _Sizes, lane: jax.Array, tile: jax.Array) -> "_Keys":
        b, g = lane // s.kv_heads, lane % s.kv_heads
        slots = tile * KEYS + jnp.arange(KEYS)
        rows = (b * s.length + slots) * s.kv_heads + g
        pair = (load(ref, rows, slots < s.length) for ref in (given.keys, given.values))
        return cls(slots, rows, *pair)


def _forward(s: _Sizes, given: _Given, mixed: Ref, totals: Ref) -> None:
    lane = pl.program_id(1)
    queries = _Queries.read(given, s, lane, pl.program_id(0))

    def add(tile: jax.Array, softmax: Softmax) -> Softmax:
        keys = _Keys.read(given, s, lane, tile)
        return softmax.add(queries.values, keys.keys, keys.values, queries.see(keys))

    softmax = jax.lax.fori_loop(*queries.key_tiles(s), add, Softmax.over_nothing(queries.values))
    for ref, result in zip((mixed, totals), softmax.result(), strict=True):
        store(ref, queries.rows, queries.live, result)


def _pulled(queries: _Queries, keys: _Keys, back: _Back) -> tuple[jax.Array, jax.Array]:
    """The weights [Q,K], and the gradient of the queries' products with the keys."""
    scale = keys.keys.shape[1] ** -0.5
    scores = dot(queries.values, keys.keys.T) * scale
    weights = jnp.where(queries.see(keys), jnp.exp(scores - back.total[:, None]), 0)
    return weights, weights * (dot(back.pull, keys.values.T) - back.offset[:, None]) * scale


def _of_queries(s: _Sizes, given: _Given, back: _Back, gradient: Ref) -> None:
    lane = pl.program_id(1)
    queries = _Queries.read(given, s, lane, pl.program_id(0))
    own = _Back(*(load(ref, queries.rows, queries.live) for ref in back))

    def add(tile: jax.Array, total: jax.Array) -> jax.Array:
        keys = _Keys.read(given, s, lane, tile)
        return total + dot(_pulled(queries, keys, own)[1], keys.keys)

    total = jax.lax.fori_loop(*queries.key_tiles(s), add, jnp.zeros(own.pull.shape, jnp.float32))
    store(gradient, queries.rows, queries.live, total)


def _of_keys(s: _Sizes, given: _Given, back: _Back, readers: Ref, *gradients: Ref) -> None:
    lane = pl.program_id(1)
    keys = _Keys.read(given, s, lane, pl.program_id(0))

    def add(tile: jax.Array, sums: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        queries = _Queries.read(given, s, lane, tile)
        own = _Back(*(load(ref, queries.rows, queries.live) for ref in back))
        weights, of_scores = _pulled(queries, keys, own)
        return sums[0] + dot(of_scores.T, queries.values), sums[1] + dot(weights.T, own.pull)

    b, zeros = lane // s.kv_heads, jnp.zeros(keys.keys.shape, jnp.float32)
    first, end = (readers[b, pl.program_id(0), side] for side in range(2))
    for ref, total in zip(
        gradients, jax.lax.fori_loop(first, end, add, (zeros, zeros)), strict=True
    ):
        store(ref, keys.rows, keys.slots < s.length, total)


def _readers(first: jax.Array, end: jax.Array, s: _Sizes) -> jax.Array:
    """[B,tiles of keys,2]: the tiles of queries between which lie all that see it."""
    edge = KEYS * jnp.arange(pl.cdiv(s.length, KEYS))[:, None]
    sees, place = (first[:, None] < edge + KEYS) & (end[:, None] > edge), jnp.arange(s.places)
    lowest = jnp.where(sees, place, s.places).min(-1) * s.group // _QUERIES
    highest = (jnp.where(sees, place + 1, 0).max(-1) * s.group + _QUERIES - 1) // _QUERIES
    return jnp.stack([lowest, highest], -1)


def _flattened(*arrays: jax.Array) -> tuple[_Sizes, _Given, tuple[int, int]]:
    queries, keys, values, first, end = arrays
    batch, places, kv_heads, group, _ = queries.shape
    given = _Given(
        as_rows(queries), as_rows(keys), as_rows(values), first.reshape(-1), end.reshape(-1)
    )
    grid = (pl.cdiv(places * group, _QUERIES), batch * kv_heads)
    return _Sizes(places, keys.shape[1], kv_heads, group), given, grid


def _like(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend(interpret: bool, *arrays: jax.Array) -> Attended:
    """Takes the arrays of `Backend.attend_ranges`, on one device."""
    sizes, given, grid = _flattened(*arrays)
    results = [_like(given.queries), jax.ShapeDtypeStruct(given.queries.shape[:1], jnp.float32)]
    mixed, totals = launch(functools.partial(_forward, sizes), grid, results, interpret)(given)
    return Attended(mixed.reshape(arrays[0].shape), totals.reshape(arrays[0].shape[:-1]))


def _with_residuals(interpret: bool, *arrays: jax.Array) -> tuple[Attended, tuple]:
    attended = attend(interpret, *arrays)
    return attended, (arrays, attended)


def _backward(interpret: bool, residuals: tuple, pulls: Attended) -> tuple:
    arrays, attended = residuals
    sizes, given, grid = _flattened(*arrays)
    offset = (pulls.mixed.astype(jnp.float32) * attended.mixed).sum(-1) - pulls.total
    back = _Back(as_rows(pulls.mixed), attended.total.reshape(-1), offset.reshape(-1))
    of_queries = launch(
        functools.partial(_of_queries, sizes), grid, _like(given.queries), interpret
    )(given, back)
    of_keys, of_values = launch(
        functools.partial(_of_keys, sizes),
        (pl.cdiv(sizes.length, KEYS), grid[1]),
        [_like(given.keys)] * 2,
        interpret,
        warps=8,
    )(given, back, _readers(arrays[3], arrays[4], sizes))
    gradients = zip((of_queries, of_keys, of_values), arrays, strict=False)
    return *(own.reshape(array.shape) for own, array in gradients), None, None


attend.defvjp(_with_residuals, _backward)
