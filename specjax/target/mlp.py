"""The gated MLP: SwiGLU, or GeGLU."""

import jax
import jax.numpy as jnp
from flax import nnx

from specjax.ops.linear import Linear
from specjax.ops.norm import Norm
from specjax.ops.weights import Source
from specjax.target.architecture import MlpSpec


class Mlp(nnx.Module):
    def __init__(self, source: Source, spec: MlpSpec, width: int) -> None:
        self.activation = spec.activation
        halves = {"gate_proj": spec.width, "up_proj": spec.width}
        self.gate_up = Linear(source, halves, width, spec.bias)
        self.down = Linear(source, {"down_proj": width}, spec.width, spec.bias)

    def __call__(
        self,
        x: jax.Array,  # [B,T,D]
        count: jax.Array | None = None,  # [B]: each row's live tokens.
        norm: Norm | None = None,
        residual: jax.Array | None = None,
    ) -> jax.Array:
        inner = self.gate_up(x, count, norm=norm, gated=self.activation == "silu")
        if self.activation == "gelu":
            gate, up = jnp.split(inner, 2, axis=-1)
            inner = jax.nn.gelu(gate) * up
        return self.down(inner, count, residual=residual)
