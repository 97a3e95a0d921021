"""Grouped-query attention of new tokens over a cache: one CPU kernel, or the same in XLA."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from specjax.ops import native
from specjax.ops.linear import EXACT
from specjax.ops.norm import Norm
from specjax.ops.rotary import rotate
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
    positions: jax.Array  # [B,T]
    mask: jax.Array  # [B,T,T]: which new tokens each new token sees.


def chain(start: jax.Array, count: jax.Array, tokens: int, causal: bool = True) -> Span:
    """The span of up to `tokens` consecutive tokens."""
    mask = jnp.tri(tokens, dtype=bool) if causal else jnp.ones((tokens, tokens), bool)
    positions = start[:, None] + jnp.arange(tokens)
    return Span(start, count, positions, jnp.broadcast_to(mask, (len(start), tokens, tokens)))


class Attention(nnx.Module):
    """Everything between the fused query-key-value projection and the output projection."""

    def __init__(
        self, source: Source, kv_heads: int, dim: int, norm_epsilon: float | None, window: int = 0
    ) -> None:
        self.kv_heads, self.dim, self.window = kv_heads, dim, window
        self.kernels = source.kernels
        self.query_norm, self.key_norm = (
            None if norm_epsilon is None else Norm(source, name, dim, norm_epsilon)
            for name in ("q_norm", "k_norm")
        )

    def new_cache(self, batch: int, slots: int, dtype: DTypeLike) -> Cache:
        return Cache(*(jnp.zeros((batch, self.kv_heads, slots, self.dim), dtype) for _ in "kv"))

    def split(
        self, qkv: jax.Array, angles: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Queries [...,G,H/G,E] and keys [...,G,E], normed and rotated, and values [...,G,E]."""
        *lead, width = qkv.shape
        heads = qkv.reshape(*lead, width // self.dim, self.dim)
        count = heads.shape[-2] - 2 * self.kv_heads
        queries, keys, values = jnp.split(heads, [count, count + self.kv_heads], axis=-2)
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
                self.kernels.attention, results, input_output_aliases={0: 0, 1: 1}
            )
            keys, values, mixed = call(
                *cache,
                qkv,
                *(span.start, span.count, span.positions, span.mask),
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
        scores = jnp.einsum(
            "btghe,bgse->bghts", queries, cache.keys, precision=EXACT,
            preferred_element_type=jnp.float32,
        )  # fmt: skip
        scores = jnp.where(self._visible(span, slots)[:, None, None], scores, HIDDEN)
        weights = jax.nn.softmax(scores * self.dim**-0.5).astype(qkv.dtype)
        mixed = jnp.einsum("bghts,bgse->btghe", weights, cache.values, precision=EXACT)
        return mixed.reshape(mixed_shape), cache

    def _visible(self, span: Span, slots: int) -> jax.Array:
        """[B,T,S]: which slots each new token attends to."""
        slot = jnp.arange(slots)
        index = (slot - span.start[:, None])[:, None]  # [B,1,S]: among the new tokens.
        cached, written = index < 0, index < span.count[:, None, None]
        index = jnp.clip(index, 0, span.mask.shape[-1] - 1)
        visible = cached | (written & jnp.take_along_axis(span.mask, index, axis=-1))
        if self.window:
            position = jnp.take_along_axis(span.positions[:, None], index, axis=-1)
            visible &= span.positions[..., None] - jnp.where(cached, slot, position) < self.window
        return visible
