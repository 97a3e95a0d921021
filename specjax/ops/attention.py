"""Grouped-query attention: of new tokens over a KV cache, and of training's blocks."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from specjax.ops.heads import Angles, Heads, attended
from specjax.ops.norm import Norm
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
        context: tuple[jax.Array, jax.Array],  # Each row's [B,T,G,E]...
        first: jax.Array,  # ...of which a block sees those from this one [B,A]...
        end: jax.Array,  # ...to just before this [B,A]...
        places: jax.Array,  # ...that are in the window of the query at this index [B,A,s].
    ) -> jax.Array:
        """Training's attention [B,A,s,H·E]. A block never meets another block's keys."""
        batch, blocks, slots = queries.shape[:3]
        first = jnp.maximum(first[..., None], places - self.window + 1 if self.window else 0)
        ranges = (jnp.broadcast_to(x, (batch, blocks, slots)) for x in (first, end[..., None]))
        old = self.backend.attend_ranges(
            jax.lax.collapse(queries, 1, 3), *context, *(x.reshape(batch, -1) for x in ranges)
        )
        keys, values = (jax.lax.collapse(x, 0, 2).swapaxes(1, 2) for x in own)
        new = attended(jax.lax.collapse(queries, 0, 2), keys, values, mask[None])
        new = jax.tree.map(lambda x, like: x.reshape(like.shape), new, old)
        return old.and_also(new).mixed.astype(queries.dtype).reshape(batch, blocks, slots, -1)
