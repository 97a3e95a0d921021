"""Grouped-query attention of new tokens over a cache: one CPU kernel, or the same in XLA."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from specjax.ops import fused, native
from specjax.ops.linear import EXACT
from specjax.ops.mesh import DATA, MODEL, constrain
from specjax.ops.norm import Norm
from specjax.ops.pieces import piecewise
from specjax.ops.rotary import rotate
from specjax.ops.trees import take
from specjax.ops.weights import Source

HIDDEN = -1e30  # A masked score. It is finite, so that a row which sees nothing gives no NaN.


class Cache(NamedTuple):
    keys: jax.Array  # [B,G,S,E], rotated. Slot s holds position s.
    values: jax.Array  # [B,G,S,E]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Span:
    """Where the new tokens of one call stand. Each sees the cache before `start`."""

    start: jax.Array  # [B]: new token t is written to slot start + t...
    count: jax.Array  # [B]: ...if t < count. The others are padding, and free in the kernels.
    positions: jax.Array  # [B,T]: for a sliding window. A cached token's position is its slot.
    mask: jax.Array | None = None  # [B,T,T]: which new tokens each one sees. None is causal.
    # They are whole sequences, in order from position 0.
    whole: bool = dataclasses.field(default=False, metadata={"static": True})


def chain(start: jax.Array, count: jax.Array, tokens: int, causal: bool = True) -> Span:
    """The span of up to `tokens` consecutive tokens."""
    mask = None if causal else jnp.ones((len(start), tokens, tokens), bool)
    return Span(start, count, start[:, None] + jnp.arange(tokens), mask)


def tree(start: jax.Array, count: jax.Array, ancestry: jax.Array) -> Span:
    """The span of nodes that each see their `ancestry` [B,T,T], and stand at their depth."""
    return Span(start, count, start[:, None] + ancestry.sum(-1, dtype=jnp.int32) - 1, ancestry)


def compact(
    cache: Cache,
    start: jax.Array,
    path: jax.Array,
    depth: jax.Array,
    kernels: native.Kernels | None = None,
) -> Cache:
    """Moves a `path` [B,T] of the tree at `start` [B] into consecutive slots, to `depth` [B]."""
    if kernels:
        results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in cache]
        call = jax.ffi.ffi_call(
            kernels.target("Compact"), results, input_output_aliases={0: 0, 1: 1}
        )
        return Cache(*call(*cache, start, path, depth))
    rows, to = jnp.arange(len(start))[:, None], start[:, None] + jnp.arange(path.shape[1])
    return Cache(*(x.at[rows, :, to].set(x[rows, :, start[:, None] + path]) for x in cache))


class Attention(nnx.Module):
    """Everything between the fused query-key-value projection and the output projection."""

    def __init__(
        self, source: Source, kv_heads: int, dim: int, norm_epsilon: float | None, window: int = 0
    ) -> None:
        self.kv_heads, self.dim, self.window = kv_heads, dim, window
        self.kernels, self.mesh = source.kernels, source.mesh
        self.fused = (
            None if window or source.abstract else fused.choose(jnp.dtype(source.dtype), dim)
        )
        self.query_norm, self.key_norm = (
            None if norm_epsilon is None else Norm(source, name, dim, norm_epsilon)
            for name in ("q_norm", "k_norm")
        )

    def new_cache(self, batch: int, slots: int, dtype: DTypeLike) -> Cache:
        shape = (batch, self.kv_heads, slots, self.dim)
        return Cache(*(constrain(self.mesh, jnp.zeros(shape, dtype), DATA, MODEL) for _ in "kv"))

    def split(
        self, qkv: jax.Array, angles: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Queries [...,G,H/G,E] and keys [...,G,E], normed and rotated, and values [...,G,E]."""
        *lead, width = qkv.shape
        count = width // self.dim - 2 * self.kv_heads
        queries, keys, values = (
            constrain(
                self.mesh, x.reshape(*lead, x.shape[-1] // self.dim, self.dim),
                DATA, *[None] * (len(lead) - 1), MODEL,
            )
            for x in jnp.split(qkv, [count * self.dim, (count + self.kv_heads) * self.dim], axis=-1)
        )  # fmt: skip
        if self.query_norm is not None and self.key_norm is not None:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        grouped = (*lead, self.kv_heads, count // self.kv_heads, self.dim)
        return rotate(queries, *angles).reshape(grouped), rotate(keys, *angles), values

    def __call__(
        self,
        qkv: jax.Array,  # [B,T,(H+2G)·E]. With H = 0 the call only writes to the cache.
        cache: Cache,
        span: Span,
        angles: tuple[jax.Array, jax.Array],
    ) -> tuple[jax.Array, Cache]:
        """Returns the mixed values [B,T,H·E] and the cache with the new tokens written."""
        batch, tokens, width = qkv.shape
        slots = cache.keys.shape[2]
        mixed_shape = (batch, tokens, width - 2 * self.kv_heads * self.dim)
        if self.kernels and self.dim % self.kernels.lanes == slots % self.kernels.lanes == 0:
            results = [
                jax.ShapeDtypeStruct(s, qkv.dtype) for s in (*[cache.keys.shape] * 2, mixed_shape)
            ]
            norms = (self.query_norm, self.key_norm)
            call = jax.ffi.ffi_call(
                self.kernels.target("Attention"), results, input_output_aliases={0: 0, 1: 1}
            )
            causal = jnp.broadcast_to(jnp.tri(tokens, dtype=bool), (batch, tokens, tokens))
            keys, values, mixed = call(
                *cache,
                qkv,
                *(
                    span.start,
                    span.count,
                    span.positions,
                    causal if span.mask is None else span.mask,
                ),
                *angles,
                *(native.optional(None if norm is None else norm.gain[...]) for norm in norms),
                window=np.int64(self.window),
                epsilon=np.float32(0 if self.key_norm is None else self.key_norm.epsilon),
            )
            return mixed, Cache(keys, values)

        queries, keys, values = self.split(qkv, angles)
        new = jnp.arange(tokens)
        where = jnp.where(new < span.count[:, None], span.start[:, None] + new, slots)
        rows = jnp.arange(batch)[:, None]
        cache = Cache(
            cache.keys.at[rows, :, where].set(keys, mode="drop"),
            cache.values.at[rows, :, where].set(values, mode="drop"),
        )
        if not mixed_shape[-1]:
            return qkv[..., :0], cache
        if span.whole and self.fused:
            queries = queries.reshape(batch, tokens, -1, self.dim)
            mixed = fused.causal(queries, keys, values, self.fused, self.mesh)
            return mixed.reshape(mixed_shape), cache

        def attend(some: tuple[jax.Array, jax.Array]) -> jax.Array:
            scores = jnp.einsum(
                "btghe,bgse->bghts", some[0], cache.keys, precision=EXACT,
                preferred_element_type=jnp.float32,
            )  # fmt: skip
            scores = jnp.where(self._visible(span, some[1], slots)[:, None, None], scores, HIDDEN)
            weights = jax.nn.softmax(scores * self.dim**-0.5).astype(qkv.dtype)
            return jnp.einsum("bghts,bgse->btghe", weights, cache.values, precision=EXACT)

        numbered = (queries, jnp.broadcast_to(new, (batch, tokens)))
        mixed = piecewise(attend, numbered, mixed_shape[-1] // self.dim * slots)
        return mixed.reshape(mixed_shape), cache

    def _visible(self, span: Span, readers: jax.Array, slots: int) -> jax.Array:
        """[B,n,S]: which slots the new tokens numbered `readers` [B,n] attend to."""
        slot = jnp.arange(slots)
        index = (slot - span.start[:, None])[:, None]  # [B,1,S]: among the new tokens.
        cached, written = index < 0, index < span.count[:, None, None]
        index = jnp.clip(index, 0, span.positions.shape[-1] - 1)
        if span.mask is None:
            allowed = index <= readers[..., None]
        else:
            allowed = jnp.take_along_axis(take(span.mask, readers), index, axis=-1)
        visible = cached | (written & allowed)
        if self.window:
            position = jnp.where(cached, slot, take(span.positions, index))
            visible &= take(span.positions, readers)[..., None] - position < self.window
        return visible

    def over_blocks(
        self,
        queries: jax.Array,  # [B,A,s,G,H/G,E]
        own: tuple[jax.Array, jax.Array],  # Each block's keys and values [B,A,n,G,E]...
        mask: jax.Array,  # ...of which each query sees these [s,n].
        context: tuple[jax.Array, jax.Array],  # Each sequence's [B,T,G,E]...
        end: jax.Array,  # ...of which a block sees those before this position [B,A]...
        positions: jax.Array,  # ...that are in the window of the query at this one [B,A,s].
    ) -> jax.Array:
        """Training's attention [B,A,s,H·E]. A block never meets another block's keys."""
        place = jnp.arange(context[0].shape[1])

        def attend(blocks: tuple) -> jax.Array:
            queries, (keys, values), end, positions = blocks
            visible = place < end[..., None, None]
            if self.window:
                visible &= positions[..., None] - place < self.window
            old = jnp.einsum("basghe,btge->bgasht", queries, context[0], precision=EXACT)
            new = jnp.einsum("basghe,bange->bgashn", queries, keys, precision=EXACT)
            old = jnp.where(visible[:, None, :, :, None], old, HIDDEN)
            scores = jnp.concatenate([old, jnp.where(mask[:, None], new, HIDDEN)], axis=-1)
            weights = jax.nn.softmax(scores.astype(jnp.float32) * self.dim**-0.5)
            old, new = jnp.split(weights.astype(queries.dtype), [len(place)], axis=-1)
            mixed = jnp.einsum("bgasht,btge->basghe", old, context[1], precision=EXACT)
            return mixed + jnp.einsum("bgashn,bange->basghe", new, values, precision=EXACT)

        scores = math.prod(queries.shape[2:5]) * len(place)
        mixed = piecewise(attend, (queries, own, end, positions), scores)
        return mixed.reshape(*queries.shape[:3], -1)
