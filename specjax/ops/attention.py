"""Grouped-query attention: of new tokens over a KV cache, and of training's blocks."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from specjax.ops.heads import HIDDEN, Angles, Heads
from specjax.ops.matrices import EXACT
from specjax.ops.norm import Norm
from specjax.ops.pieces import piecewise
from specjax.ops.span import Span
from specjax.ops.state import KVCache
from specjax.ops.weights import Source


class Attention(nnx.Module):
    """Everything between the fused query-key-value projection and the output projection."""

    def __init__(
        self,
        source: Source,
        kv_heads: int,
        dim: int,
        norm_epsilon: float | None,  # If given, queries and keys are normalised head by head.
        window: int = 0,
        has_keys: bool = True,
    ) -> None:
        self.kv_heads, self.dim, self.window = kv_heads, dim, window
        self.backend, self.mesh, self.epsilon = source.backend, source.mesh, norm_epsilon or 0.0
        self.query_norm = Norm(source, "q_norm", dim, norm_epsilon) if norm_epsilon else None
        self.key_norm = (
            Norm(source, "k_norm", dim, norm_epsilon) if norm_epsilon and has_keys else None
        )

    @property
    def heads(self) -> Heads:
        query_gain = self.query_norm.multiplier if self.query_norm else None
        key_gain = self.key_norm.multiplier if self.key_norm else None
        return Heads(
            self.kv_heads, self.dim, self.window, query_gain, key_gain, self.epsilon, self.mesh
        )

    def new_cache(self, batch: int, capacity: int, dtype: DTypeLike) -> KVCache:
        return KVCache.new((batch, self.kv_heads, capacity, self.dim), dtype, self.mesh)

    def split(self, qkv: jax.Array, angles: Angles) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Queries [...,G,H/G,E] and keys [...,G,E], normed and rotated, and values [...,G,E]."""
        return self.heads.split(qkv, angles)

    def __call__(
        self,
        qkv: jax.Array,  # [B,T,(H+2G)·E]. With H = 0 the call only writes to the cache.
        cache: KVCache,
        span: Span,
        angles: Angles,
        heads: Heads | None = None,  # In place of its own.
    ) -> tuple[jax.Array, KVCache]:
        """Returns the mixed values [B,T,H·E] and the cache with the new tokens written."""
        mixed, written = self.backend.attend(
            heads or self.heads, qkv, (cache.keys, cache.values), span, angles, cache.table
        )
        return mixed, KVCache(*written, cache.table)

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
