"""RMS normalisation."""

import jax
import jax.numpy as jnp
from flax import nnx

from specjax.ops.weights import Source


def unit_rms(x: jax.Array, epsilon: float) -> jax.Array:
    """Scales the last axis to a root mean square of 1. bf16 is too coarse for the mean."""
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + epsilon)).astype(x.dtype)


class Norm(nnx.Module):
    def __init__(self, source: Source, name: str, width: int, epsilon: float) -> None:
        self.gain = source.variable(f"{name}.weight", width)
        self.epsilon = epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        return unit_rms(x, self.epsilon) * self.gain[...].astype(x.dtype)
