"""DFlash2's block-local convolutions, as the speculators library describes them.

A sublayer's normalised input v and its output each pass through

    conv(v)_k = (κ₀ + δ_{k,0}) ⊙ v_k + (κ₁ + δ_{k,1}) ⊙ v_{k−1},   v_{−1} = 0,

so that a slot hears from the one before it without attention. κ is per channel. δ is shared by
groups of 16 channels, and is a linear map of that input. We store κ less its start, (1, 0).
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

from specjax.ops.linear import Linear
from specjax.ops.weights import Source
from specjax.target.layers import Layer

Map = Callable[[jax.Array], jax.Array]


def convolution_group(width: int) -> int:
    """How many channels share δ."""
    return math.gcd(width, 16)


class _Pair(nnx.Module):
    def __init__(self, source: Source, width: int) -> None:
        self.group = convolution_group(width)
        self.static = source.variable("static_taps", 4, width)
        self.dynamic = Linear(source, {"dynamic_taps": 4 * width // self.group}, width)

    def __call__(self, x: jax.Array) -> tuple[jax.Array, Map]:
        """The convolved input [...,slots,D], and the convolution of the output."""
        dynamic = jnp.repeat(self.dynamic(x).reshape(*x.shape[:-1], 4, -1), self.group, axis=-1)
        taps = jnp.unstack(dynamic + self.static[...].astype(x.dtype), axis=-2)

        def convolve(v: jax.Array, own: jax.Array, earlier: jax.Array) -> jax.Array:
            before = jnp.roll(v, 1, axis=-2).at[..., 0, :].set(0)
            return (1 + own) * v + earlier * before

        return convolve(x, *taps[:2]), lambda y: convolve(y, *taps[2:])


class Convolutions(nnx.Module):
    """Runs a layer with its two sublayers wrapped."""

    def __init__(self, source: Source, width: int) -> None:
        self.attention = _Pair(source.scope("attention_conv"), width)
        self.mlp = _Pair(source.scope("mlp_conv"), width)

    def __call__(self, layer: Layer, x: jax.Array, attend: Map) -> jax.Array:
        """`attend` takes the slots' queries, keys and values to their mixed values."""
        inputs, convolve = self.attention(layer.attention_norm(x))
        x += convolve(layer.output(attend(layer.qkv(inputs))))
        inputs, convolve = self.mlp(layer.mlp_norm(x))
        return x + convolve(layer.down(layer.gate_up(inputs, gated=True)))
