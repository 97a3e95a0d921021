"""From logits to the distribution that is sampled."""

import jax
import jax.numpy as jnp

from specjax.settings import Sampling


def argmax(x: jax.Array) -> jax.Array:
    """The first maximum of the last axis. On a CPU two plain reductions beat `jnp.argmax`."""
    size = x.shape[-1]
    return jnp.where(x == x.max(-1, keepdims=True), jnp.arange(size), size - 1).min(-1)


def _nucleus_floor(probabilities: jax.Array, mass: float) -> jax.Array:
    """The largest floor [...,1] such that the tokens at or above it hold `mass`.

    Non-negative floats are ordered like their bits, so it is found bit by bit, without a sort.
    """

    def try_bit(index: jax.Array, floor: jax.Array) -> jax.Array:
        raised = floor | (1 << (29 - index))
        kept = jnp.where(probabilities >= raised.view(jnp.float32), probabilities, 0)
        return jnp.where(kept.sum(-1, keepdims=True) >= mass, raised, floor)

    zero = jnp.zeros((*probabilities.shape[:-1], 1), jnp.int32)
    return jax.lax.fori_loop(0, 30, try_bit, zero).view(jnp.float32)


def distribution(logits: jax.Array, sampling: Sampling) -> jax.Array:
    """Float32 probabilities after temperature, then top-k, then top-p. Ties are kept together."""
    logits = logits.astype(jnp.float32)
    if sampling.greedy:
        return jax.nn.one_hot(argmax(logits), logits.shape[-1])
    if 0 < sampling.top_k < logits.shape[-1]:
        floor = jax.lax.top_k(logits, sampling.top_k)[0].min(-1, keepdims=True)
        logits = jnp.where(logits >= floor, logits, -jnp.inf)
    probabilities = jax.nn.softmax((logits - logits.max(-1, keepdims=True)) / sampling.temperature)
    if sampling.top_p < 1:
        kept = probabilities >= _nucleus_floor(probabilities, sampling.top_p)
        probabilities = jnp.where(kept, probabilities, 0)
        probabilities /= probabilities.sum(-1, keepdims=True)
    return probabilities


def draw(keys: jax.Array, weights: jax.Array) -> jax.Array:
    """Indices [B,...] in proportion to `weights` [B,...,V], each row from its own key."""
    return jax.vmap(jax.random.categorical)(keys, jnp.log(weights))


def fold(keys: jax.Array, data: jax.Array | int) -> jax.Array:
    """Derives keys [B] from keys [B] and a number, or a number for each row."""
    return jax.vmap(jax.random.fold_in)(keys, jnp.broadcast_to(data, keys.shape))
