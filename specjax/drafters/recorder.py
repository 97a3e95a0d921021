"""A drafter that only watches, so that writing a corpus yields its features for nothing."""

import jax
import jax.numpy as jnp

from specjax.drafters.interface import Commit, Drafter


class Recorder(Drafter):
    """Its state is every position's taps [B,S,F,D], as the bits of bf16."""

    def __init__(self, taps: tuple[int, ...], width: int) -> None:
        self.taps, self.width = taps, width

    def start(self, batch: int, slots: int) -> jax.Array:
        return jnp.zeros((batch, slots, len(self.taps), self.width), jnp.uint16)

    def observe(self, state: jax.Array, commit: Commit) -> jax.Array:
        new = jnp.arange(commit.taps.shape[1])
        where = jnp.where(new < commit.count[:, None], commit.start[:, None] + new, state.shape[1])
        bits = commit.taps.astype(jnp.bfloat16).view(jnp.uint16)
        return state.at[jnp.arange(len(state))[:, None], where].set(bits, mode="drop")
