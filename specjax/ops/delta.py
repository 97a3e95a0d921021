"""The gated delta rule (arXiv 2412.06464), over a chain or a tree of new tokens at once.

A head's state is a matrix S [keys, values]. A token decays it by a, and writes to it:

    u = β (v − a Sᵀk),   S ← a S + k uᵀ,   o = Sᵀq.

Let G_i be the product of a from the root to node i, and j run over i's strict ancestors. Then

    u_i = β_i (v_i − G_i S₀ᵀk_i − Σ_j (G_i/G_j) (k_i·k_j) u_j)

is one unit-triangular system, and S_i = G_i S₀ + Σ_j (G_i/G_j) k_j u_jᵀ + k_i u_iᵀ (TreeWY, arXiv
2608.20961). Outputs need no S_i, so only the last accepted node's is ever built: a draft costs two
vectors a head, not a copy of the state.
"""

import dataclasses
import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from specjax.ops.backend import Backend
from specjax.ops.matrices import EXACT
from specjax.ops.span import Kept, Span
from specjax.ops.state import LayerState
from specjax.ops.trees import take

_einsum = functools.partial(jnp.einsum, precision=EXACT)


class Writes(NamedTuple):
    """What the new tokens would do to the state."""

    keys: jax.Array  # [B,H,T,keys]
    updates: jax.Array  # [B,H,T,values]: u.
    log_decay: jax.Array  # [B,H,T]: log G.
    ancestry: jax.Array  # [B,T,T]
    windows: jax.Array  # [B,T,kernel,C]: the inputs that each token's convolution read.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RecurrentState(LayerState):
    matrix: jax.Array  # [B,H,keys,values], in float32.
    recent: jax.Array  # [B,C,kernel − 1]: the convolution's last inputs.
    pending: Writes | None = None  # Between a forward pass and its commit.

    rewinds = False

    def reset(self) -> Self:
        return type(self)(jnp.zeros_like(self.matrix), jnp.zeros_like(self.recent))

    def commit(self, kept: Kept, backend: Backend) -> Self:
        if self.pending is None:
            return self
        keys, updates, log_decay, ancestry, windows = self.pending
        last = jnp.maximum(kept.count - 1, 0)
        node = last if kept.path is None else take(kept.path, last)
        at_node = jnp.take_along_axis(log_decay, node[:, None, None], axis=2)  # [B,H,1]
        weights = jnp.exp(jnp.where(take(ancestry, node)[:, None], at_node - log_decay, -jnp.inf))
        written = _einsum("bhtk,bhtv->bhkv", keys * weights[..., None], updates)
        matrix = jnp.exp(at_node)[..., None] * self.matrix + written
        recent = take(windows, node)[:, 1:].swapaxes(1, 2)
        moved = kept.count > 0
        return type(self)(
            jnp.where(moved[:, None, None, None], matrix, self.matrix),
            jnp.where(moved[:, None, None], recent, self.recent),
        )


def ancestry_of(span: Span) -> jax.Array:
    """[B,T,T]: whether new token j is token i or above it."""
    batch, tokens = span.positions.shape
    causal = jnp.broadcast_to(jnp.tri(tokens, dtype=bool), (batch, tokens, tokens))
    return causal if span.mask is None else span.mask


def convolution_windows(x: jax.Array, recent: jax.Array, ancestry: jax.Array) -> jax.Array:
    """[B,T,kernel,C]: each token's nearest ancestors' inputs, and then its own from `x` [B,T,C]."""
    cached, nodes = recent.shape[-1], jnp.arange(x.shape[1])
    depth = ancestry.sum(-1) - 1
    wanted = depth[..., None] + jnp.arange(-cached, 1)  # [B,T,kernel]: below 0, they are cached.
    is_it = ancestry[:, :, None] & (depth[:, None, None] == wanted[..., None])
    index = cached + jnp.where(wanted < 0, wanted, (is_it * nodes).sum(-1))
    return take(jnp.concatenate([recent.swapaxes(1, 2), x], axis=1), index)


def delta_rule(
    matrix: jax.Array,  # [B,H,keys,values]: S₀.
    queries: jax.Array,  # [B,H,T,keys]
    keys: jax.Array,  # [B,H,T,keys]
    values: jax.Array,  # [B,H,T,values]
    log_a: jax.Array,  # [B,H,T]
    beta: jax.Array,  # [B,H,T]
    ancestry: jax.Array,  # [B,T,T]
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The outputs o and the updates u [B,H,T,values], and log G [B,H,T]. All are float32."""
    log_decay = _einsum("bij,bhj->bhi", ancestry.astype(log_a.dtype), log_a)
    between = log_decay[..., :, None] - log_decay[..., None, :]
    ratios = jnp.exp(jnp.where(ancestry[:, None], between, -jnp.inf))  # G_i/G_j
    decay, beta = jnp.exp(log_decay)[..., None], beta[..., None]
    updates = beta * (values - decay * _einsum("bhtk,bhkv->bhtv", keys, matrix))
    if keys.shape[2] > 1:
        coupling = beta * ratios * _einsum("bhik,bhjk->bhij", keys, keys)
        updates = jax.lax.linalg.triangular_solve(
            coupling, updates, left_side=True, lower=True, unit_diagonal=True
        )
    reads = ratios * _einsum("bhik,bhjk->bhij", queries, keys)
    outputs = decay * _einsum("bhtk,bhkv->bhtv", queries, matrix)
    return outputs + _einsum("bhij,bhjv->bhiv", reads, updates), updates, log_decay
