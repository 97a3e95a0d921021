"""Losses over blocks of drafts. Arrays are [B,A,K,...]: sequences, anchors, drafts.

All arithmetic is float32 whatever the logits are: as a drafter nears its teacher, the gradient
q − p is a small difference that bf16 would round away.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from specjax.drafters.kinds import kind_of
from specjax.drafters.learned import Forecast
from specjax.drafters.recipes import resolve
from specjax.drafters.settings import Recipe

SMOOTHING = 0.5  # D-PACE's ρ.


class Lesson(NamedTuple):
    """What the target made of the drafted positions, over the drafter's vocabulary."""

    labels: jax.Array  # [B,A,K]: the column of the answer's token, or −1 if the head lacks it.
    logits: jax.Array  # [B,A,K,W]


class Terms(NamedTuple):
    loss: jax.Array  # [B,A,K]
    chance: jax.Array  # [B,A,K]: the drafter's probability of being right, as D-PACE reckons it.


Loss = Callable[[jax.Array, Lesson], Terms]


def _log_softmax(logits: jax.Array) -> jax.Array:
    return jax.nn.log_softmax(logits.astype(jnp.float32))


def cross_entropy(logits: jax.Array, lesson: Lesson) -> Terms:
    """A token outside a pruned head has no loss and no probability."""
    picked = jnp.take_along_axis(_log_softmax(logits), lesson.labels[..., None], axis=-1)[..., 0]
    known = lesson.labels >= 0
    return Terms(jnp.where(known, -picked, 0), jnp.where(known, jnp.exp(picked), 0))


def soft_labels(logits: jax.Array, lesson: Lesson) -> Terms:
    """KL(p ‖ q). `chance` is exp Σ p log q."""
    log_q, log_p = _log_softmax(logits), _log_softmax(lesson.logits)
    p = jnp.exp(log_p)
    return Terms((p * (log_p - log_q)).sum(-1), jnp.exp((p * log_q).sum(-1)))


def overlap(logits: jax.Array, lesson: Lesson) -> jax.Array:
    """α = Σ min(p, q) = 1 − ‖p − q‖₁ / 2: how often a sampled draft is accepted."""
    return (
        1
        - jnp.abs(jnp.exp(_log_softmax(logits)) - jnp.exp(_log_softmax(lesson.logits))).sum(-1) / 2
    )


def with_l1(base: Loss) -> Loss:
    """0.1 · base + 0.9 · ‖p − q‖₁, from DSpark (arXiv 2607.05147)."""

    def mixed(logits: jax.Array, lesson: Lesson) -> Terms:
        terms = base(logits, lesson)
        return terms._replace(loss=0.1 * terms.loss + 1.8 * (1 - overlap(logits, lesson)))

    return mixed


def lk(logits: jax.Array, lesson: Lesson) -> Terms:
    """λ KL + (1 − λ)(1 − α) with λ = exp(−3α) held constant, from arXiv 2602.23881."""
    alpha = overlap(logits, lesson)
    share = jnp.exp(-3 * jax.lax.stop_gradient(alpha))
    return Terms(share * soft_labels(logits, lesson).loss + (1 - share) * (1 - alpha), alpha)


def log_overlap(logits: jax.Array, lesson: Lesson) -> Terms:
    """−log α, from the same paper. It is summed in logarithms, since α starts out tiny."""
    log_alpha = jax.nn.logsumexp(jnp.minimum(_log_softmax(logits), _log_softmax(lesson.logits)), -1)
    return Terms(-log_alpha, jnp.exp(log_alpha))


LOSSES: dict[str, Loss] = {
    "ce": cross_entropy,
    "kl": soft_labels,
    "ce_l1": with_l1(cross_entropy),
    "kl_l1": with_l1(soft_labels),
    "lk": lk,
    "overlap": log_overlap,
}


def decay(drafts: int) -> float:
    """DFlash's γ: 4, 5 and 7 for blocks of 8, 10 and 16, and proportional beyond them."""
    block = drafts + 1
    return block / 2 if block <= 10 else 5 + (block - 10) / 3 if block <= 16 else 7 * block / 16


def exponential_weights(terms: Terms, mask: jax.Array, gamma: float | None = None) -> jax.Array:
    """w_k = exp(−(k − 1)/γ), from DFlash (arXiv 2602.06036)."""
    drafts = mask.shape[-1]
    return mask * jnp.exp(-jnp.arange(drafts) / (gamma or decay(drafts)))


def geometric_weights(terms: Terms, mask: jax.Array) -> jax.Array:
    """w_k = 0.8^(k − 1), from EAGLE-3's code."""
    return mask * 0.8 ** jnp.arange(mask.shape[-1])


def dpace_weights(terms: Terms, mask: jax.Array, rho: float = SMOOTHING) -> jax.Array:
    """w_k = Σ_{m≥k} Π_{i≤m} (ρ + (1 − ρ) q_i), from D-PACE (arXiv 2605.18810).

    This is draft k's share in the expected accepted length, smoothed so that it never vanishes.
    """
    survival = jnp.cumprod(jnp.where(mask, rho + (1 - rho) * terms.chance, 1), axis=-1) * mask
    return mask * jax.lax.cumsum(survival, mask.ndim - 1, reverse=True)


WEIGHTINGS: dict[str, Callable[[Terms, jax.Array], jax.Array]] = {
    "exponential": exponential_weights,
    "geometric": geometric_weights,
    "dpace": dpace_weights,
    # With −log α, this has the gradient of −Σ_m Π_{k≤m} α_k: DFly's loss (arXiv 2607.25852).
    "end_to_end": functools.partial(dpace_weights, rho=0),
}


def objective(
    recipe: Recipe, forecast: Forecast, lesson: Lesson, mask: jax.Array, progress: jax.Array | float
) -> tuple[jax.Array, jax.Array]:
    """Each block's weighted loss [B,A] and weight [B,A]. Training's `progress` runs from 0 to 1."""
    loss = resolve("loss", recipe.loss, LOSSES)
    if kind_of(recipe).skips_pruned_tokens:
        mask &= lesson.labels >= 0
    terms = loss(forecast.logits, lesson)
    weights = jax.lax.stop_gradient(resolve("weighting", recipe.weighting, WEIGHTINGS)(terms, mask))
    total = terms.loss
    if recipe.curriculum:  # Domino's: the backbone learns first, lest the head do all the work.
        total = progress * total + (1 - progress) * loss(forecast.base_logits, lesson).loss
    if forecast.confidence is not None:
        alpha = jax.lax.stop_gradient(overlap(forecast.logits, lesson)) * (lesson.labels >= 0)
        total += optax.sigmoid_binary_cross_entropy(forecast.confidence, alpha)
    return (weights * total).sum(-1), weights.sum(-1)


def divisor(recipe: Recipe, weights: jax.Array, sequences: jax.Array) -> jax.Array:
    """The sum of the weights or, as D-PACE has it for cross-entropy, the number of sequences."""
    return (
        sequences
        if (recipe.loss, recipe.weighting) == ("ce", "dpace")
        else jnp.maximum(weights, 1e-9)
    )
