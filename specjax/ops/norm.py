"""Normalisation."""

import jax
import jax.numpy as jnp
from flax import nnx

from specjax.ops.matrices import unit_rms
from specjax.ops.weights import Source


class Norm(nnx.Module):
    def __init__(self, source: Source, name: str, width: int, epsilon: float) -> None:
        self.gain = source.variable(f"{name}.weight", width)
        self.epsilon, self.offset = epsilon, source.gain_offset

    @property
    def multiplier(self) -> jax.Array:
        return self.gain[...] + self.offset if self.offset else self.gain[...]

    def __call__(self, x: jax.Array) -> jax.Array:
        return unit_rms(x, self.epsilon) * self.multiplier.astype(x.dtype)


class LayerNorm(nnx.Module):
    """The final norm of some families whose layers we do not run."""

    def __init__(self, source: Source, name: str, width: int, epsilon: float) -> None:
        self.scaled = Norm(source, name, width, epsilon)
        self.bias = source.variable(f"{name}.bias", width)

    def __call__(self, x: jax.Array) -> jax.Array:
        centered = x - x.mean(-1, keepdims=True, dtype=jnp.float32).astype(x.dtype)
        return self.scaled(centered) + self.bias[...].astype(x.dtype)
