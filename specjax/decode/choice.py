"""The target's choice of one token, given all the text before it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from specjax.decode.controls import Controls
from specjax.decode.grammar import masked
from specjax.ops import sampling as sample
from specjax.ops.backend import XLA, Backend
from specjax.ops.penalties import penalized
from specjax.settings import GREEDY_BELOW, MAX_LOGPROBS


class Logprobs(NamedTuple):
    """For each position: the chosen token, then the likeliest. They are of the raw logits."""

    ids: jax.Array  # [B,S,1+N]
    values: jax.Array  # [B,S,1+N]

    @classmethod
    def none(cls, rows: int, capacity: int, vocabulary: int) -> "Logprobs":
        shape = (rows, capacity, 1 + min(MAX_LOGPROBS, vocabulary))
        return cls(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32))

    def record(
        self,
        rows: jax.Array,  # [R]: those that are out of range are left out.
        position: jax.Array,  # [R]
        logits: jax.Array,  # [R,V]
        token: jax.Array,  # [R]
        is_wanted: jax.Array,  # [R]
        backend: Backend,
    ) -> "Logprobs":
        logits, keep = logits.astype(jnp.float32), self.ids.shape[-1] - 1
        top = backend.top(logits[:, None], is_wanted.astype(jnp.int32), keep)
        own = jnp.take_along_axis(logits, token[:, None], axis=1)
        ids = jnp.hstack([token[:, None], top.columns[:, 0]])
        values = jnp.hstack([own, top.logits[:, 0]]) - top.total
        return Logprobs(
            self.ids.at[rows, position].set(ids, mode="drop"),
            self.values.at[rows, position].set(values, mode="drop"),
        )


def choose(
    logits: jax.Array,  # [B,V]
    controls: Controls,
    text: jax.Array,  # [B,S]
    length: jax.Array,  # [B]
    keys: jax.Array,  # [B]
    allowed: jax.Array | None,  # [B,V/8]: by a grammar.
    backend: Backend = XLA,
) -> jax.Array:
    """[B]: the token after the first `length` of `text`."""
    logits = logits.astype(jnp.float32)
    logits = penalized(logits, controls.penalizer, text, controls.prompt_length, length)
    logits = logits if allowed is None else masked(logits, allowed)
    return jax.lax.cond(
        (controls.sampler.temperature < GREEDY_BELOW).all(),
        lambda: sample.argmax(logits),
        lambda: sample.draw(keys, backend.distribution(logits, controls.sampler)),
    )
