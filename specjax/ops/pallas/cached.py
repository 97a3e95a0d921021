"""Attention of a chain or a tree over a dense or a paged KV cache. It costs what is filled.

One kernel norms and rotates the queries and the new keys, attends, and writes the cache in place.
No program reads what another writes: each makes the new keys for itself. With few rows, programs
split a row's cached keys among them.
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


class _Layout(NamedTuple):
    kv_heads: int
    page_size: int


class _Sizes(NamedTuple):
    tokens: int
    kv_heads: int
    group: int
    page_size: int
    window: int
    epsilon: float
    tile: int  # Queries that a program serves.
    tiles: int
    splits: int

    @property
    def new_tile(self) -> int:
        return tile_size(self.tokens, KEYS)


class _Given(NamedTuple):
    qkv: Ref  # [B·T·(H+2G),E]
    table: Ref  # [B,pages] or None
    start: Ref  # [B]
    count: Ref  # [B]
    positions: Ref  # [B·T]
    mask: Ref  # [B·T,T] or None
    cos: Ref  # [B·T,E/2]
    sin: Ref
    query_gain: Ref  # [E] or None
    key_gain: Ref


def _turned(
    given: _Given, s: _Sizes, gain: Ref, token: jax.Array, head: jax.Array, live: jax.Array
) -> jax.Array:
    """One head of each token [n,E], normed and rotated. It is rounded wherever XLA rounds it."""
    dtype, dim = given.qkv.dtype, given.qkv.shape[1]
    row, own = token * (s.group + 2) * s.kv_heads + head, jnp.arange(dim)

    def read(ref: Ref, rows: jax.Array, columns: jax.Array) -> jax.Array:
        place = ref.at[rows[:, None], columns[None]]
        return triton.load(place, mask=live[:, None], other=0).astype(jnp.float32)

    def normed(columns: jax.Array) -> jax.Array:
        x = read(given.qkv, row, columns)
        if gain is None:
            return x
        x *= jax.lax.rsqrt((x * x).sum(1) / dim + s.epsilon)[:, None]
        return (x.astype(dtype) * gain[columns].astype(dtype)[None]).astype(jnp.float32)

    cos, sin = (read(ref, token, own % (dim // 2)) for ref in (given.cos, given.sin))
    sign = jnp.where(own < dim // 2, -1.0, 1.0)[None]
    return (normed(own) * cos + normed(own ^ dim // 2) * sin * sign).astype(dtype)


def _cache_rows(
    table: Ref, s: _Sizes | _Layout, b: jax.Array, g: jax.Array, slots: jax.Array, live: jax.Array
) -> jax.Array:
    if table is None:
        return (b * s.kv_heads + g) * s.page_size + slots
    page = triton.load(table.at[b, slots // s.page_size], mask=live, other=0)
    return (page * s.kv_heads + g) * s.page_size + slots % s.page_size


def _new_pair(
    given: _Given, s: _Sizes, b: jax.Array, g: jax.Array, new: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The keys and values of a row's tokens numbered `new`."""
    live, token, head = new < given.count[b], b * s.tokens + new, s.group * s.kv_heads + g
    values = load(given.qkv, (token * (s.group + 2) + 1) * s.kv_heads + head, live)
    return _turned(given, s, given.key_gain, token, head, live), values


def _write(s: _Sizes, given: _Given, b: jax.Array, g: jax.Array, cache: tuple[Ref, Ref]) -> None:
    """The programs of a head take its tiles of new tokens in turn."""
    first, programs = pl.program_id(1) * s.splits + pl.program_id(2), s.tiles * s.splits

    def write(turn: jax.Array, _: None) -> None:
        new = (first + turn * programs) * s.new_tile + jnp.arange(s.new_tile)
        live = new < given.count[b]
        rows = _cache_rows(given.table, s, b, g, given.start[b] + new, live)
        for ref, own in zip(cache, _new_pair(given, s, b, g, new), strict=True):
            store(ref, rows, live, own)

    tiles = (given.count[b] + s.new_tile - 1) // s.new_tile
    jax.lax.fori_loop(0, (tiles - first + programs - 1) // programs, write, None)


def _kernel(
    s: _Sizes, _keys: Ref, _values: Ref, given: _Given, keys: Ref, values: Ref, *results: Ref
) -> None:
    b, g = pl.program_id(0) // s.kv_heads, pl.program_id(0) % s.kv_heads
    _write(s, given, b, g, (keys, values))
    if s.group == 0:
        return
    start, count, split = given.start[b], given.count[b], pl.program_id(2)
    reader = pl.program_id(1) * s.tile + jnp.arange(s.tile)
    own, head = reader // s.group, g * s.group + reader % s.group
    live, token = own < count, b * s.tokens + own
    queries = _turned(given, s, given.query_gain, token, head, live)
    oldest = load(given.positions, token, live) - s.window + 1 if s.window else 0 * own

    def add_cached(tile: jax.Array, softmax: Softmax) -> Softmax:
        slots = tile * KEYS + jnp.arange(KEYS)
        rows, filled = _cache_rows(given.table, s, b, g, slots, slots < start), slots < start
        visible = live[:, None] & filled[None] & (slots[None] >= oldest[:, None])
        return softmax.add(queries, load(keys, rows, filled), load(values, rows, filled), visible)

    def add_new(tile: jax.Array, softmax: Softmax) -> Softmax:
        new = tile * s.new_tile + jnp.arange(s.new_tile)
        visible = live[:, None] & (new < count)[None]
        if given.mask is None:
            visible &= new[None] <= own[:, None]
        else:
            place = given.mask.at[token[:, None], new[None]]
            visible &= triton.load(place, mask=visible, other=0) != 0
        if s.window:
            positions = load(given.positions, b * s.tokens + new, new < count)
            visible &= positions[None] >= oldest[:, None]
        return softmax.add(queries, *_new_pair(given, s, b, g, new), visible)

    seen = jnp.where(live, own + 1 if given.mask is None else count, 0).max()
    lowest = jnp.maximum(jnp.where(live, jnp.minimum(oldest, start), start).min(), 0) // KEYS
    highest = jnp.minimum(seen, 1) * ((start + KEYS - 1) // KEYS)
    share = (jnp.maximum(highest - lowest, 0) + s.splits - 1) // s.splits
    begin, softmax = lowest + split * share, Softmax.over_nothing(queries)
    softmax = jax.lax.fori_loop(begin, jnp.minimum(begin + share, highest), add_cached, softmax)
    is_last = (split + 1) // s.splits  # 1 for the last split, which alone takes the new tokens.
    new_tiles = is_last * ((seen + s.new_tile - 1) // s.new_tile)
    softmax = jax.lax.fori_loop(0, new_tiles, add_new, softmax)
    row = (token * s.kv_heads * s.group + head) * s.splits + split
    for ref, result in zip(results, softmax.result(), strict=True):
        store(ref, row, own < s.tokens, result)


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
    tile = tile_size(tokens * group, 64)
    tiles = max(1, pl.cdiv(tokens * group, tile))
    splits = min(16, max(1, _PROGRAMS // (lanes * tiles)))
    sizes = _Sizes(
        tokens, heads.kv_heads, group, shape[2], heads.window, heads.epsilon, tile, tiles, splits
    )
    mask = None if span.mask is None else as_rows(span.mask.astype(jnp.int8))
    cos, sin = (as_rows(jnp.broadcast_to(own, (batch, tokens, dim // 2))) for own in angles)
    given = _Given(
        qkv.reshape(-1, dim),
        table,
        span.start,
        span.count,
        span.positions.reshape(-1),
        mask,
        cos,
        sin,
        heads.query_gain,
        heads.key_gain,
    )
    pools, rows = [as_rows(own) for own in cache], batch * tokens * heads.kv_heads * group * splits
    results = [jax.ShapeDtypeStruct(own.shape, own.dtype) for own in pools]
    if group:
        results += [
            jax.ShapeDtypeStruct((rows, dim), qkv.dtype if splits == 1 else jnp.float32),
            jax.ShapeDtypeStruct((rows,), jnp.float32),
        ]
    kernel, grid = functools.partial(_kernel, sizes), (lanes, tiles, splits)
    run = launch(kernel, grid, results, interpret, input_output_aliases={0: 0, 1: 1})
    keys, values, *attended = run(*pools, given)
    cache = (keys.reshape(shape), values.reshape(shape))
    if not attended:
        return qkv[..., :0], cache
    mixed, totals = attended
    if splits > 1:
        mixed = Attended(mixed.reshape(-1, splits, dim), totals.reshape(-1, splits)).merged().mixed
    return mixed.reshape(batch, tokens, -1).astype(qkv.dtype), cache


def _move(s: _Layout, _keys: Ref, _values: Ref, given: tuple, *cache: Ref) -> None:
    """A node never moves to a later slot, so in their order none overwrites one yet to move."""
    start, path, count, table = given
    b, g = pl.program_id(0) // s.kv_heads, pl.program_id(0) % s.kv_heads
    one = jnp.arange(1)

    def move(depth: jax.Array, _: None) -> None:
        source, goal = (
            _cache_rows(table, s, b, g, start[b] + own + one, one == 0)
            for own in (path[b, depth], depth)
        )
        for ref in cache:
            store(ref, goal, source != goal, load(ref, source, source != goal))

    jax.lax.fori_loop(0, count[b], move, None)


def compact(
    interpret: bool,
    cache: KeysValues,
    start: jax.Array,
    path: jax.Array,
    count: jax.Array,
    table: Table,
) -> KeysValues:
    """As `Backend.compact`, on one device and in place. For a scatter, XLA copies the cache."""
    shape, pools = cache[0].shape, [as_rows(own) for own in cache]
    results = [jax.ShapeDtypeStruct(own.shape, own.dtype) for own in pools]
    kernel, grid = functools.partial(_move, _Layout(*shape[1:3])), (len(start) * shape[1],)
    run = launch(kernel, grid, results, interpret, warps=1, input_output_aliases={0: 0, 1: 1})
    keys, values = run(*pools, (start, path, count, table))
    return keys.reshape(shape), values.reshape(shape)
