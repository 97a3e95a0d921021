"""Rotary position embeddings, with linear, Llama 3 and YaRN (arXiv 2309.00071) scaling."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Rotary:
    """Every scaling divides the slow frequencies by `factor`; they differ in which are slow."""

    base: float
    kind: str = "default"
    factor: float = 1.0
    original_context: int = 0
    # A frequency that turns fewer times than this over the original context is scaled fully...
    slow_turns: float = 1.0
    fast_turns: float = 32.0  # ...and one that turns more often than this is kept.
    whole_bands: bool = True  # Whether YaRN rounds those two limits outwards to whole bands.
    amplitude: float = 1.0

    def frequencies(self, head_dim: int) -> np.ndarray:
        bands = np.arange(head_dim // 2)
        plain = self.base ** (-2 * bands / head_dim)
        if self.kind == "llama3":
            turns = plain * self.original_context / (2 * math.pi)
            scaled = (self.fast_turns - turns) / (self.fast_turns - self.slow_turns)
        elif self.kind == "yarn":
            low, high = (
                head_dim / 2 * math.log(self.original_context / (2 * math.pi * turns), self.base)
                for turns in (self.fast_turns, self.slow_turns)
            )
            if self.whole_bands:
                low, high = math.floor(low), math.ceil(high)
            low, high = max(low, 0), min(high, head_dim - 1)
            scaled = (bands - low) / (high - low or 1e-3)
        else:
            scaled = np.ones_like(plain)
        scaled = np.clip(scaled, 0, 1)
        return (plain * (1 - scaled + scaled / self.factor)).astype(np.float32)

    def __call__(self, positions: jax.Array, head_dim: int) -> tuple[jax.Array, jax.Array]:
        """Cosines and sines [..., E/2], in float32: bf16 cannot tell position 256 from 257."""
        angles = positions[..., None].astype(jnp.float32) * self.frequencies(head_dim)
        return jnp.cos(angles) * self.amplitude, jnp.sin(angles) * self.amplitude


def rotate(heads: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Turns heads [..., H, E] by angles [..., E/2], pairing channel i with i + E/2."""
    a, b = jnp.split(heads, 2, axis=-1)
    cos, sin = cos[..., None, :], sin[..., None, :]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(heads.dtype)
