"""From logits to the distribution that is sampled. Settings are arrays, so each row has its own."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax.settings import GREEDY_BELOW, Sampling

_USUAL_TOP_K = 64  # Up to here, one partial sort serves every row's top-k.
_TINY = np.finfo(np.float32).tiny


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


def ranks(x: jax.Array) -> jax.Array:
    """Integers in the order of the float32 `x`."""
    bits = jax.lax.bitcast_convert_type(x, jnp.int32)
    return jnp.where(bits < 0, -(bits & (2**31 - 1)), bits)


def leading(values: jax.Array, need: jax.Array, by_mass: bool) -> jax.Array:
    """Marks each row's fewest largest `values` whose number, or sum, is its `need`, and their ties.

    The cut is found bit by bit, which takes the place of a sort.
    """

    def by_bits() -> jax.Array:
        rank, weight = ranks(values), values if by_mass else 1

        def try_bit(index: jax.Array, floor: jax.Array) -> jax.Array:
            raised = floor + (jnp.int32(1) << 31 - index)
            holds = jnp.where(rank >= raised, weight, 0).sum(-1, keepdims=True) >= need
            return jnp.where(holds, raised, floor)

        # A probability's two highest bits are clear.
        first, lowest = (2, 0) if by_mass else (0, -(2**31))
        return rank >= jax.lax.fori_loop(first, 32, try_bit, jnp.full_like(rank[..., :1], lowest))

    def by_partial_sort() -> jax.Array:
        best = jax.lax.top_k(values, min(_USUAL_TOP_K, values.shape[-1]))[0]
        among = jnp.arange(best.shape[-1]) < need
        return values >= jnp.where(among, best, jnp.inf).min(-1, keepdims=True)

    if by_mass:
        return by_bits()
    return jax.lax.cond(need.max() > _USUAL_TOP_K, by_bits, by_partial_sort)


Leading = Callable[[jax.Array, jax.Array, bool], jax.Array]


def _top_k(logits: jax.Array, top_k: jax.Array, find: Leading) -> jax.Array:
    """The logits, with −inf below each row's k-th largest."""
    top_k = jnp.where(top_k < logits.shape[-1], top_k, 0)

    def masked() -> jax.Array:
        return jnp.where(find(logits, top_k, False) | (top_k == 0), logits, -jnp.inf)

    return jax.lax.cond(top_k.max() > 0, masked, lambda: logits)


def _top_p(probabilities: jax.Array, top_p: jax.Array, find: Leading) -> jax.Array:
    """The fewest of the likeliest tokens that hold `top_p`, renormalised."""

    def truncated() -> jax.Array:
        kept = jnp.where(find(probabilities, top_p, True), probabilities, 0)
        return jnp.where(top_p < 1, kept / kept.sum(-1, keepdims=True), probabilities)

    return jax.lax.cond((top_p < 1).any(), truncated, lambda: probabilities)


def distribution(logits: jax.Array, sampler: Sampler, find: Leading = leading) -> jax.Array:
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
    kept = _top_k(kept, jnp.where(greedy, 0, top_k), find)
    scaled = (kept - kept.max(-1, keepdims=True)) * (1 / jnp.where(greedy, 1, temperature))
    scaled = jnp.where(kept == -jnp.inf, -jnp.inf, scaled)  # 1 / temperature may round to 0.
    scaled = jnp.where(scaled < jnp.log(min_p), -jnp.inf, scaled)
    return _top_p(jax.nn.softmax(scaled), jnp.where(greedy, 1, top_p), find)


def draw(keys: jax.Array, weights: jax.Array) -> jax.Array:
    """Indices [B,...] in proportion to `weights` [B,...,V], each row from its own key.

    This is `jax.random.categorical`'s Gumbel-max rule, with one logarithm in place of three.
    """
    uniform = jax.vmap(lambda key: jax.random.uniform(key, weights.shape[1:], minval=_TINY))(keys)
    return argmax(weights / -jnp.log(uniform))


def gumbel_at(keys: jax.Array, ids: jax.Array) -> jax.Array:
    """The noise that `draw` would add to the logarithms of these `ids` [B,N] of weights [B,V].

    JAX makes a draw's i-th random word from the two words of the key folded with i.
    """
    words = jax.random.key_data(jax.vmap(jax.vmap(jax.random.fold_in, (None, 0)))(keys, ids))
    uniform = ((words[..., 0] ^ words[..., 1]) >> 9) * 2.0**-23
    return -jnp.log(-jnp.log(jnp.maximum(uniform, _TINY)))


def uniforms(keys: jax.Array, count: int) -> jax.Array:
    """[B,count] draws from [0, 1), each row from its own key."""
    return jax.vmap(lambda key: jax.random.uniform(key, (count,)))(keys)


def fold(keys: jax.Array, data: jax.Array | int) -> jax.Array:
    """Derives keys [B] from keys [B] and a number, or a number for each row."""
    return jax.vmap(jax.random.fold_in)(keys, jnp.broadcast_to(data, keys.shape))
