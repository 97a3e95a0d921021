"""Trees of drafts. Node 0 is the anchor and node k + 1 is draft k; parents precede children."""

import jax
import jax.numpy as jnp


def ancestry(parents: jax.Array) -> jax.Array:
    """From `parents` [B,K], whether node j is node i or above it, as [B,i,j]."""
    nodes = jnp.arange(parents.shape[1] + 1)
    up = jnp.pad(parents, ((0, 0), (1, 0)))
    lines = (nodes == nodes[:, None]) | (nodes == up[..., None])
    for _ in range(parents.shape[1].bit_length()):  # Each pass doubles the generations covered.
        lines |= jnp.take_along_axis(lines, up[..., None], axis=1)
        up = jnp.take_along_axis(up, up, axis=1)
    return lines


def path_to(lines: jax.Array, node: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The nodes [B,K+1] from the anchor to `node` [B], then zeros, and the depth [B] of `node`."""
    line = lines[jnp.arange(len(lines)), node]
    nodes, depth = jnp.arange(line.shape[1]), lines.sum(-1) - 1
    return ((line[:, None] & (depth[:, None] == nodes[:, None])) * nodes).sum(-1), line.sum(-1) - 1


def take(x: jax.Array, nodes: jax.Array) -> jax.Array:
    """From `x` [B,N,...], each row's `nodes` [B,...]."""
    return jax.vmap(lambda row, chosen: row[chosen])(x, nodes)
