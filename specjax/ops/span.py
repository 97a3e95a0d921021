"""Where the new tokens of a forward pass stand, and which of them stay."""

import dataclasses

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Span:
    """The new tokens of one call. Each sees the KV cache before `start`."""

    start: jax.Array  # [B]: new token t is cached at start + t...
    count: jax.Array  # [B]: ...if t < count. The others are padding, and free in the kernels.
    positions: jax.Array  # [B,T]: in the text. A cached token's position is its index.
    mask: jax.Array | None = None  # [B,T,T]: which new tokens each one sees. None is causal.
    # A row is whole sequences, one after another. Positions begin again at 0 in each.
    whole: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def beginnings(self) -> jax.Array:
        """[B,T]: of whole sequences, the index at which each token's begins."""
        return jnp.arange(self.positions.shape[1]) - self.positions


def chain(start: jax.Array, count: jax.Array, tokens: int) -> Span:
    """The span of up to `tokens` consecutive tokens."""
    return Span(start, count, start[:, None] + jnp.arange(tokens))


def tree(start: jax.Array, count: jax.Array, ancestry: jax.Array) -> Span:
    """The span of nodes that each see their `ancestry` [B,T,T], and stand at their depth."""
    return Span(start, count, start[:, None] + ancestry.sum(-1, dtype=jnp.int32) - 1, ancestry)


@dataclasses.dataclass(frozen=True)
class Kept:
    """The tokens of a span that become part of the text."""

    start: jax.Array  # [B]: the span's.
    count: jax.Array  # [B]
    path: jax.Array | None = None  # [B,T]: in a tree, its nodes from the root. None for a chain.
