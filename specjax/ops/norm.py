"""RMS normalisation."""

import jax
from flax import nnx

from specjax.ops.matrices import unit_rms
from specjax.ops.weights import Source


class Norm(nnx.Module):
    def __init__(self, source: Source, name: str, width: int, epsilon: float) -> None:
        self.gain = source.variable(f"{name}.weight", width)
        self.epsilon = epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        return unit_rms(x, self.epsilon) * self.gain[...].astype(x.dtype)
