"""A drafter that only watches, so that writing a corpus yields its hidden states for nothing."""

import jax
import jax.numpy as jnp

from specjax.drafters.interface import Commit, Drafter


class Recorder(Drafter):
    """Its state is the hidden states [B,S,F,D], as the bits of bf16 or, if `exact`, float32."""

    def __init__(self, taps: tuple[int, ...], width: int, exact: bool = False) -> None:
        self.taps, self.width, self.exact = taps, width, exact

    def start(self, batch: int, capacity: int) -> jax.Array:
        dtype = jnp.float32 if self.exact else jnp.uint16
        return jnp.zeros((batch, capacity, len(self.taps), self.width), dtype)

    def observe(self, state: jax.Array, commit: Commit) -> jax.Array:
        new = jnp.arange(commit.hidden_states.shape[1])
        where = jnp.where(new < commit.count[:, None], commit.start[:, None] + new, state.shape[1])
        seen = commit.hidden_states.astype(jnp.float32 if self.exact else jnp.bfloat16)
        return state.at[jnp.arange(len(state))[:, None], where].set(
            seen.view(state.dtype), mode="drop"
        )
