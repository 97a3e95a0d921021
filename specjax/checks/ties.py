"""The target's logits from one forward pass, which tell a rounding tie from a fault."""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from specjax.ops.mesh import replicate
from specjax.ops.pieces import bucket
from specjax.target.decoder import Decoder
from specjax.target.loading import Target

_ROWS = 16  # Of logits at a time.


@jax.jit
def _hidden(decoder: Decoder, tokens: jax.Array, length: jax.Array) -> jax.Array:
    return decoder.read(tokens[None], length[None], (decoder.config.layers,))[:, :, 0]


@jax.jit
def _logits(decoder: Decoder, hidden: jax.Array, first: jax.Array, count: jax.Array) -> jax.Array:
    rows = jnp.take(hidden, first + jnp.arange(_ROWS), axis=1, mode="clip")
    return replicate(decoder.mesh, decoder.head(rows, count[None])[0])


def answer_logits(
    target: Target, prompt: Sequence[int], answer: Sequence[int]
) -> Iterator[tuple[jax.Array, np.ndarray, int]]:
    """Piece by piece: logits [T,V], the answer's tokens [T] that they score, and how many count."""
    text = np.array([*prompt, *answer[:-1]], np.int32)
    padded = np.pad(text, (0, bucket(len(text), 64) - len(text)))
    hidden = _hidden(target.decoder, padded, np.int32(len(text)))
    for done in range(0, len(answer), _ROWS):
        tokens = np.array(answer[done : done + _ROWS], np.int32)
        first, count = np.int32(len(prompt) - 1 + done), np.int32(len(tokens))
        yield _logits(target.decoder, hidden, first, count), np.resize(tokens, _ROWS), len(tokens)


def next_logits(target: Target, tokens: Sequence[int]) -> np.ndarray:
    """The logits [V] after `tokens`, in the target's precision, from one pass over all of them."""
    return np.asarray(next(answer_logits(target, tokens, [0]))[0])[0]


def tie_margin(logits: jax.Array | np.ndarray) -> jax.Array:
    """How far rounding can move one of `logits` [...,V]: a few steps of bf16, or 256 of float32."""
    scale = jnp.maximum(jnp.abs(logits.astype(jnp.float32)).max(-1), 8)
    return scale * (2**-15 if logits.dtype == jnp.float32 else 2**-6)


def first_difference(
    target: Target, prompt: Sequence[int], one: Sequence[int], other: Sequence[int]
) -> tuple[int, float, bool]:
    """Where two greedy answers part, how far the worse token lies below the target's best logit,
    and whether rounding explains that. An answer that merely stops early is never a tie.
    """
    place = next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), None)
    if place is None:
        return min(len(one), len(other)), 0.0, False
    logits = next_logits(target, [*prompt, *one[:place]])
    margin = float(logits.max()) - float(logits[[one[place], other[place]]].min())
    return place, margin, margin <= float(tie_margin(logits))
