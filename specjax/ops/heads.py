"""Attention heads as plain XLA: split, normalised, rotated and masked."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from specjax.ops.matrices import EXACT, unit_rms
from specjax.ops.mesh import DATA, MODEL, Mesh, constrain
from specjax.ops.rotary import rotate
from specjax.ops.span import Span
from specjax.ops.trees import take

HIDDEN = -1e30  # A masked score. It is finite, so that a row which sees nothing gives no NaN.
Angles = tuple[jax.Array, jax.Array]  # Cosines and sines [...,E/2].


class Attended(NamedTuple):
    """Attention over some of the keys."""

    mixed: jax.Array  # [...,E]
    total: jax.Array  # [...]: log Σ exp over their scores, in float32.

    def merged(self) -> "Attended":
        """Over all the keys, from parts that lie along the last axis of `total`."""
        total = jax.nn.logsumexp(self.total, -1)
        shares = jnp.exp(self.total - total[..., None])
        return Attended((self.mixed * shares[..., None]).sum(-2), total)

    def and_also(self, other: "Attended") -> "Attended":
        lead = (self.total - other.total)[..., None]
        mixed = self.mixed * jax.nn.sigmoid(lead) + other.mixed * jax.nn.sigmoid(-lead)
        return Attended(mixed, jnp.logaddexp(self.total, other.total))


def attended(queries: jax.Array, keys: jax.Array, values: jax.Array, sees: jax.Array) -> Attended:
    """Of `queries` [B,N,G,H/G,E] over those of `keys` [B,G,S,E] that each `sees` [B,N,S]."""
    scores = jnp.einsum(
        "bnghe,bgse->bgnhs", queries, keys, precision=EXACT, preferred_element_type=jnp.float32
    )
    scores = jnp.where(sees[:, None, :, None], scores * keys.shape[-1] ** -0.5, HIDDEN)
    peak = jax.lax.stop_gradient(scores.max(-1, keepdims=True))
    weights = jnp.exp(scores - peak)
    total = weights.sum(-1, keepdims=True)
    mixed = jnp.einsum("bgnhs,bgse->bgnhe", weights.astype(values.dtype), values, precision=EXACT)
    mixed, total = (mixed / total).astype(values.dtype), (peak + jnp.log(total))[..., 0]
    return Attended(mixed.swapaxes(1, 2), total.swapaxes(1, 2))


class Heads(NamedTuple):
    """All that attention knows of a layer."""

    kv_heads: int
    dim: int
    window: int  # 0 is full attention.
    query_gain: jax.Array | None  # [E]: if given, each head is normalised, with `epsilon`.
    key_gain: jax.Array | None
    epsilon: float
    mesh: Mesh | None

    def split(self, qkv: jax.Array, angles: Angles) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Queries [...,G,H/G,E] and keys [...,G,E], normed and rotated, and values [...,G,E]."""
        *lead, width = qkv.shape
        query_heads = width // self.dim - 2 * self.kv_heads

        def by_head(x: jax.Array, gain: jax.Array | None = None) -> jax.Array:
            x = x.reshape(*lead, x.shape[-1] // self.dim, self.dim)
            x = constrain(self.mesh, x, DATA, *[None] * (len(lead) - 1), MODEL)
            return x if gain is None else unit_rms(x, self.epsilon) * gain.astype(x.dtype)

        edges = [query_heads * self.dim, (query_heads + self.kv_heads) * self.dim]
        queries, keys, values = jnp.split(qkv, edges, axis=-1)
        queries = rotate(by_head(queries, self.query_gain), *angles)
        keys = rotate(by_head(keys, self.key_gain), *angles)
        grouped = (*lead, self.kv_heads, query_heads // self.kv_heads, self.dim)
        return queries.reshape(grouped), keys, by_head(values)

    def visible(self, span: Span, readers: jax.Array, place: jax.Array) -> jax.Array:
        """[B,n,S]: what the new tokens numbered `readers` [B,n] see of the cache's `place`s [S]."""
        index = (place - span.start[:, None])[:, None]  # [B,1,S]: among the new tokens.
        cached, written = index < 0, index < span.count[:, None, None]
        index = jnp.clip(index, 0, span.positions.shape[-1] - 1)
        if span.mask is None:
            allowed = index <= readers[..., None]
        else:
            allowed = jnp.take_along_axis(take(span.mask, readers), index, axis=-1)
        visible = cached | (written & allowed)
        if self.window:
            position = jnp.where(cached, place, take(span.positions, index))
            visible &= take(span.positions, readers)[..., None] - position < self.window
        return visible
