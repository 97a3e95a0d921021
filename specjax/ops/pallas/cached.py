"""Attention of a chain or a tree over a dense or a paged KV cache. It costs what is filled.

One kernel norms and rotates the new keys, and writes them and the values in place. A second does
the same for the queries, and attends. With few rows, programs share each row's keys among them.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from specjax.ops.heads import Angles, Attended, Heads
from specjax.ops.pages import KeysValues, Table
from specjax.ops.pallas.tiles import KEYS, Ref, Softmax, as_rows, launch, load, store, tile_size
from specjax.ops.span import Span

_PROGRAMS = 128  # About as many as a card runs at once.


class _Sizes(NamedTuple):
    tokens: int
    kv_heads: int
    group: int
    page_size: int
    window: int
    epsilon: float
    tile: int  # Tokens that a program writes, or queries that it serves.
    splits: int = 1


class _Given(NamedTuple):
    qkv: Ref  # [B·T·(H+2G),E]
    table: Ref  # [B,pages] or None
    start: Ref  # [B]
    count: Ref  # [B]
    positions: Ref  # [B·T]
    mask: Ref  # [B·T,T] or None
    cos: Ref  # [B·T,E/2]
    sin: Ref
    gain: Ref  # [E] or None


def _turned(given: _Given, s: _Sizes, token: jax.Array, head: jax.Array, live: jax.Array) -> Ref:
    """One head of each token [n,E], normed and rotated. It is rounded wherever XLA rounds it."""
    dtype, dim = given.qkv.dtype, given.qkv.shape[1]
    row, own = token * (s.group + 2) * s.kv_heads + head, jnp.arange(dim)

    def read(ref: Ref, rows: jax.Array, columns: jax.Array) -> jax.Array:
        place = ref.at[rows[:, None], columns[None]]
        return triton.load(place, mask=live[:, None], other=0).astype(jnp.float32)

    def normed(columns: jax.Array) -> jax.Array:
        x = read(given.qkv, row, columns)
        if given.gain is None:
            return x
        x *= jax.lax.rsqrt((x * x).sum(1) / dim + s.epsilon)[:, None]
        return (x.astype(dtype) * given.gain[columns].astype(dtype)[None]).astype(jnp.float32)

    cos, sin = (read(ref, token, own % (dim // 2)) for ref in (given.cos, given.sin))
    sign = jnp.where(own < dim // 2, -1.0, 1.0)[None]
    return (normed(own) * cos + normed(own ^ dim // 2) * sin * sign).astype(dtype)


def _cache_rows(
    given: _Given, s: _Sizes, b: jax.Array, g: jax.Array, slots: jax.Array, live: jax.Array
) -> jax.Array:
    if given.table is None:
        return (b * s.kv_heads + g) * s.page_size + slots
    page = triton.load(given.table.at[b, slots // s.page_size], mask=live, other=0)
    return (page * s.kv_heads + g) * s.page_size + slots % s.page_size


def _write(s: _Sizes, _keys: Ref, _values: Ref, given: _Given, keys: Ref, values: Ref) -> None:
    b, g = pl.program_id(0) // s.kv_heads, pl.program_id(0) % s.kv_heads
    new = pl.program_id(1) * s.tile + jnp.arange(s.tile)
    live, token, head = new < given.count[b], b * s.tokens + new, s.group * s.kv_heads + g
    rows = _cache_rows(given, s, b, g, given.start[b] + new, live)
    store(keys, rows, live, _turned(given, s, token, head, live))
    own = token * (s.group + 2) * s.kv_heads + head + s.kv_heads
    store(values, rows, live, load(given.qkv, own, live))


def _attend(s: _Sizes, keys: Ref, values: Ref, given: _Given, mixed: Ref, totals: Ref) -> None:
    b, g = pl.program_id(0) // s.kv_heads, pl.program_id(0) % s.kv_heads
    start, count = given.start[b], given.count[b]
    reader = pl.program_id(1) * s.tile + jnp.arange(s.tile)
    new, head = reader // s.group, g * s.group + reader % s.group
    live, token = new < count, b * s.tokens + new
    queries = _turned(given, s, token, head, live)
    oldest = load(given.positions, token, live) - s.window + 1 if s.window else 0 * new
    seen = jnp.where(live, new + 1 if given.mask is None else count, 0).max()
    first = jnp.maximum(jnp.where(live, jnp.minimum(oldest, start), start).min(), 0)
    end = jnp.minimum(seen, 1) * (start + seen)

    def add(has_new: bool, tile: jax.Array, softmax: Softmax) -> Softmax:
        slots = tile * KEYS + jnp.arange(KEYS)
        filled, index, position = slots < end, slots - start, slots
        visible = live[:, None] & filled[None]
        if has_new:
            is_new = filled & (index >= 0)
            allowed = index[None] <= new[:, None]
            if given.mask is not None:
                place = given.mask.at[token[:, None], index[None]]
                allowed = triton.load(place, mask=visible & is_new[None], other=0) != 0
            visible &= allowed | (index < 0)[None]
            position = jnp.where(is_new, load(given.positions, b * s.tokens + index, is_new), slots)
        if s.window:
            visible &= position[None] >= oldest[:, None]
        rows = _cache_rows(given, s, b, g, slots, filled)
        return softmax.add(queries, load(keys, rows, filled), load(values, rows, filled), visible)

    lowest, highest = first // KEYS, (end + KEYS - 1) // KEYS
    share = (jnp.maximum(highest - lowest, 0) + s.splits - 1) // s.splits
    begin = lowest + pl.program_id(2) * share
    stop = jnp.maximum(jnp.minimum(begin + share, highest), begin)
    middle = jnp.minimum(jnp.maximum(start // KEYS, begin), stop)
    softmax = Softmax.over_nothing(queries)
    softmax = jax.lax.fori_loop(begin, middle, functools.partial(add, False), softmax)
    softmax = jax.lax.fori_loop(middle, stop, functools.partial(add, True), softmax)
    row = (token * s.kv_heads * s.group + head) * s.splits + pl.program_id(2)
    for ref, result in zip((mixed, totals), softmax.result(), strict=True):
        store(ref, row, new < s.tokens, result)


def attend(
    heads: Heads,
    qkv: jax.Array,
    cache: KeysValues,
    span: Span,
    angles: Angles,
    table: Table,
    interpret: bool,
) -> tuple[jax.Array, KeysValues]:
    """As `Backend.attend`, on one device. The heads' width is a power of two."""
    (batch, tokens, width), dim, shape = qkv.shape, heads.dim, cache[0].shape
    group, lanes = width // dim // heads.kv_heads - 2, batch * heads.kv_heads
    sizes = _Sizes(tokens, heads.kv_heads, group, shape[2], heads.window, heads.epsilon, 16)
    mask = None if span.mask is None else as_rows(span.mask.astype(jnp.int8))
    given = _Given(
        qkv.reshape(-1, dim),
        *(table, span.start, span.count, span.positions.reshape(-1), mask),
        *(as_rows(jnp.broadcast_to(own, (batch, tokens, dim // 2))) for own in angles),
        heads.key_gain,
    )
    pools = [as_rows(own) for own in cache]
    keys, values = launch(
        functools.partial(_write, sizes),
        (lanes, pl.cdiv(tokens, sizes.tile)),
        [jax.ShapeDtypeStruct(own.shape, own.dtype) for own in pools],
        interpret,
        input_output_aliases={0: 0, 1: 1},
    )(*pools, given)
    cache = (keys.reshape(shape), values.reshape(shape))
    if group == 0:
        return qkv[..., :0], cache

    tile = tile_size(tokens * group, 64)
    tiles = pl.cdiv(tokens * group, tile)
    splits = min(16, max(1, _PROGRAMS // (lanes * tiles)))
    rows = batch * tokens * heads.kv_heads * group * splits
    mixed, totals = launch(
        functools.partial(_attend, sizes._replace(tile=tile, splits=splits)),
        (lanes, tiles, splits),
        [
            jax.ShapeDtypeStruct((rows, dim), qkv.dtype if splits == 1 else jnp.float32),
            jax.ShapeDtypeStruct((rows,), jnp.float32),
        ],
        interpret,
    )(keys, values, given._replace(gain=heads.query_gain))
    if splits > 1:
        mixed = Attended(mixed.reshape(-1, splits, dim), totals.reshape(-1, splits)).merged().mixed
    return mixed.reshape(batch, tokens, -1).astype(qkv.dtype), cache
