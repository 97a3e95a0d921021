"""From logits to the distribution that is sampled. Settings are arrays, so each row has its own."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax.settings import GREEDY_BELOW, Sampling

_USUAL_TOP_K = 64  # Up to here, one partial sort serves every row's top-k.


class Sampler(NamedTuple):
    """Each is [B], or [] for all rows."""

    temperature: Any  # 0 is greedy.
    top_k: Any  # 0 is all.
    top_p: Any
    min_p: Any

    @classmethod
    def of(cls, sampling: Sampling) -> "Sampler":
        top_k = min(sampling.top_k, np.iinfo(np.int32).max)
        temperature = min(sampling.temperature, float(np.finfo(np.float32).max))
        top_p, min_p = np.float32(sampling.top_p), np.float32(sampling.min_p)
        return cls(np.float32(temperature), np.int32(top_k), top_p, min_p)


def argmax(x: jax.Array) -> jax.Array:
    """The first maximum of the last axis. On a CPU two plain reductions beat `jnp.argmax`."""
    size = x.shape[-1]
    return jnp.where(x == x.max(-1, keepdims=True), jnp.arange(size), size - 1).min(-1)


def _largest(holds: Callable[[jax.Array], jax.Array], like: jax.Array, bits: Any) -> jax.Array:
    """The largest number of so many `bits` for which `holds`, found bit by bit.

    That takes the place of a sort, since floats can be ordered by their bits.
    """

    def try_bit(index: jax.Array, found: jax.Array) -> jax.Array:
        raised = found | (jnp.uint32(1) << (bits - 1 - index).astype(jnp.uint32))
        return jnp.where(holds(raised), raised, found)

    zero = jnp.zeros((*like.shape[:-1], 1), jnp.uint32)
    return jax.lax.fori_loop(0, bits, try_bit, zero)


def _top_k(logits: jax.Array, top_k: jax.Array) -> jax.Array:
    """The logits, with −inf below each row's k-th largest."""
    width = logits.shape[-1]
    top_k = jnp.where(top_k < width, top_k, 0)

    def by_partial_sort() -> jax.Array:
        best = jax.lax.top_k(logits, min(_USUAL_TOP_K, width))[0]
        among = jnp.arange(best.shape[-1]) < top_k
        return logits >= jnp.where(among, best, jnp.inf).min(-1, keepdims=True)

    def by_counting() -> jax.Array:
        bits = (logits + 0.0).view(jnp.uint32)
        ranks = jnp.where(logits < 0, ~bits, bits | jnp.uint32(1 << 31))  # Ordered as the logits.
        return ranks >= _largest(
            lambda floor: (ranks >= floor).sum(-1, keepdims=True) >= top_k, logits, jnp.int32(32)
        )

    def masked(kept: Callable[[], jax.Array]) -> Callable[[], jax.Array]:
        return lambda: jnp.where(kept() | (top_k == 0), logits, -jnp.inf)

    way = (top_k.max() > 0).astype(jnp.int32) + (top_k.max() > _USUAL_TOP_K)
    return jax.lax.switch(way, [lambda: logits, masked(by_partial_sort), masked(by_counting)])


def _top_p(probabilities: jax.Array, top_p: jax.Array) -> jax.Array:
    """The fewest of the likeliest tokens that hold `top_p`, renormalised."""

    def above(floor: jax.Array) -> jax.Array:
        return jnp.where(probabilities >= floor.view(jnp.float32), probabilities, 0)

    def truncated() -> jax.Array:
        floor = _largest(
            lambda floor: above(floor).sum(-1, keepdims=True) >= top_p, probabilities, jnp.int32(30)
        )
        kept = above(floor)
        return jnp.where(top_p < 1, kept / kept.sum(-1, keepdims=True), probabilities)

    return jax.lax.cond((top_p < 1).any(), truncated, lambda: probabilities)


def distribution(logits: jax.Array, sampler: Sampler) -> jax.Array:
    """Float32 probabilities [B,...,V] after temperature, top-k, min-p and top-p, in vLLM's order.

    Ties are kept together. A row's result does not depend on the other rows' settings.
    """
    logits = logits.astype(jnp.float32)
    temperature, top_k, top_p, min_p = (
        jnp.expand_dims(setting, range(jnp.ndim(setting), logits.ndim)) for setting in sampler
    )
    greedy = temperature < GREEDY_BELOW

    def first_maximum() -> jax.Array:
        is_best = jnp.arange(logits.shape[-1]) == argmax(logits)[..., None]
        return jnp.where(greedy & ~is_best, -jnp.inf, logits)

    kept = jax.lax.cond(greedy.any(), first_maximum, lambda: logits)
    kept = _top_k(kept, jnp.where(greedy, 0, top_k))
    scaled = (kept - kept.max(-1, keepdims=True)) * (1 / jnp.where(greedy, 1, temperature))
    scaled = jnp.where(kept == -jnp.inf, -jnp.inf, scaled)  # 1 / temperature may round to 0.
    scaled = jnp.where(scaled < jnp.log(min_p), -jnp.inf, scaled)
    return _top_p(jax.nn.softmax(scaled), jnp.where(greedy, 1, top_p))


def draw(keys: jax.Array, weights: jax.Array) -> jax.Array:
    """Indices [B,...] in proportion to `weights` [B,...,V], each row from its own key."""
    return jax.vmap(jax.random.categorical)(keys, jnp.log(weights))


def uniforms(keys: jax.Array, count: int) -> jax.Array:
    """[B,count] draws from [0, 1), each row from its own key."""
    return jax.vmap(lambda key: jax.random.uniform(key, (count,)))(keys)


def fold(keys: jax.Array, data: jax.Array | int) -> jax.Array:
    """Derives keys [B] from keys [B] and a number, or a number for each row."""
    return jax.vmap(jax.random.fold_in)(keys, jnp.broadcast_to(data, keys.shape))
