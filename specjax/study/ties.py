"""Tells a rounding tie from a fault, where two greedy answers part."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from specjax.decode.engine import bucket
from specjax.ops.attention import chain
from specjax.target.decoder import Decoder
from specjax.target.loading import Target


@jax.jit
def _next_logits(decoder: Decoder, tokens: jax.Array, length: jax.Array) -> jax.Array:
    span = chain(jnp.zeros(1, jnp.int32), length[None], len(tokens))
    hidden = decoder(tokens[None], span, decoder.new_caches(1, len(tokens))).hidden
    return decoder.head(hidden[:, length - 1][:, None])[0, 0].astype(jnp.float32)


def next_logits(target: Target, tokens: Sequence[int]) -> np.ndarray:
    """The logits [V] after `tokens`, from one pass over all of them."""
    padded = np.pad(np.array(tokens, np.int32), (0, bucket(len(tokens), 64) - len(tokens)))
    return np.asarray(_next_logits(target.decoder, padded, np.int32(len(tokens))))


def margin_at_first_difference(
    target: Target, prompt: Sequence[int], one: Sequence[int], other: Sequence[int]
) -> float:
    """How far the worse of the two tokens lies below the target's best logit."""
    place = next(i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    logits = next_logits(target, [*prompt, *one[:place]])
    return float(logits.max() - logits[[one[place], other[place]]].min())
