"""Logit bias and penalties, defined as in vLLM.

With b a token's bias and c its count in the answer, its logit x becomes

    y = x + b,   z = y / r if y > 0 else y · r,   z − frequency · c − presence · [c > 0],

where r is the repetition penalty for tokens of the prompt or the answer, and 1 for others.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax.settings import MAX_BIASES, Penalties


class Penalizer(NamedTuple):
    repetition: Any  # [B]
    presence: Any  # [B]
    frequency: Any  # [B]
    biased: Any  # [B,MAX_BIASES]: token ids...
    biases: Any  # [B,MAX_BIASES]: ...and what each gains, padded with zeros.

    @classmethod
    def of(cls, penalties: Penalties) -> "Penalizer":
        """Of one row, without its axis."""
        given = penalties.biases
        padding = [0] * (MAX_BIASES - len(given))
        return cls(
            np.float32(penalties.repetition_penalty),
            np.float32(penalties.presence_penalty),
            np.float32(penalties.frequency_penalty),
            np.array([*given, *padding], np.int32),
            np.array([*given.values(), *padding], np.float32),
        )


def penalized(
    logits: jax.Array,  # [B,V], in float32.
    penalizer: Penalizer,
    text: jax.Array,  # [B,S]: the prompt, and the answer so far.
    prompt_length: jax.Array,  # [B]
    length: jax.Array,  # [B]
) -> jax.Array:
    rows, position = jnp.arange(len(logits))[:, None], jnp.arange(text.shape[1])
    logits = logits.at[rows, penalizer.biased].add(penalizer.biases)
    repetition, presence, frequency = (x[:, None] for x in penalizer[:3])

    def counts(first: jax.Array | int) -> jax.Array:
        counted = (position >= first) & (position < length[:, None])
        return jnp.zeros_like(logits).at[rows, text].add(counted)

    def apply() -> jax.Array:
        damped = jnp.where(logits > 0, logits / repetition, logits * repetition)
        said = counts(prompt_length[:, None])
        return jnp.where(counts(0) > 0, damped, logits) - frequency * said - presence * (said > 0)

    is_needed = (repetition != 1) | (presence != 0) | (frequency != 0)
    return jax.lax.cond(is_needed.any(), apply, lambda: logits)
