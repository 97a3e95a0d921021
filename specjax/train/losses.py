"""Losses over blocks of drafts. Arrays are [B,A,K,...]: sequences, anchors, drafts.

All arithmetic is float32 whatever the logits are: as a drafter nears its teacher, the gradient
q − p is a small difference that bf16 would round away.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from specjax.settings import Weighting

SMOOTHING = 0.5  # D-PACE's ρ.


class Terms(NamedTuple):
    loss: jax.Array  # [B,A,K]
    chance: jax.Array  # [B,A,K]: the drafter's probability of being right, as D-PACE reckons it.


def cross_entropy(logits: jax.Array, labels: jax.Array) -> Terms:
    """A label of −1, for a token outside a pruned head, has no loss and no chance."""
    log_q = jax.nn.log_softmax(logits.astype(jnp.float32))
    picked = jnp.take_along_axis(log_q, labels[..., None], axis=-1)[..., 0]
    return Terms(jnp.where(labels < 0, 0, -picked), jnp.where(labels < 0, 0, jnp.exp(picked)))


def soft_labels(logits: jax.Array, teacher_logits: jax.Array) -> Terms:
    """KL(p ‖ q). The chance is exp Σ p log q."""
    log_q, log_p = (jax.nn.log_softmax(x.astype(jnp.float32)) for x in (logits, teacher_logits))
    p = jnp.exp(log_p)
    return Terms((p * (log_p - log_q)).sum(-1), jnp.exp((p * log_q).sum(-1)))


def decay(drafts: int) -> float:
    """DFlash's γ: 4, 5 and 7 for blocks of 8, 10 and 16, and proportional beyond them."""
    block = drafts + 1
    return block / 2 if block <= 10 else 5 + (block - 10) / 3 if block <= 16 else 7 * block / 16


def exponential_weights(terms: Terms, mask: jax.Array, gamma: float | None = None) -> jax.Array:
    """w_k = exp(−(k − 1)/γ), from DFlash (arXiv 2602.06036)."""
    drafts = mask.shape[-1]
    return mask * jnp.exp(-jnp.arange(drafts) / (gamma or decay(drafts)))


def dpace_weights(terms: Terms, mask: jax.Array, rho: float = SMOOTHING) -> jax.Array:
    """w_k = Σ_{m≥k} Π_{i≤m} (ρ + (1 − ρ) q_i), from D-PACE (arXiv 2605.18810).

    This is draft k's share in the expected accepted length, smoothed so that it never vanishes.
    """
    survival = jnp.cumprod(jnp.where(mask, rho + (1 - rho) * terms.chance, 1), axis=-1) * mask
    return jax.lax.stop_gradient(mask * jax.lax.cumsum(survival, mask.ndim - 1, reverse=True))


WEIGHTINGS: dict[Weighting, Callable[[Terms, jax.Array], jax.Array]] = {
    "exponential": exponential_weights,
    "dpace": dpace_weights,
}


def total(terms: Terms, weights: jax.Array, per_sequence: bool) -> jax.Array:
    """The weighted mean or, as D-PACE has it for cross-entropy, the mean sum of a sequence."""
    divisor = len(weights) if per_sequence else jnp.maximum(weights.sum(), 1e-9)
    return (weights * terms.loss).sum() / divisor
