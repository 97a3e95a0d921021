"""What a layer asks of the sublayer that mixes its tokens."""

import dataclasses
from typing import Any

import jax
from flax import nnx
from jax.typing import DTypeLike

from specjax.ops.heads import Angles
from specjax.ops.linear import Linear
from specjax.ops.norm import Norm
from specjax.ops.span import Span
from specjax.ops.state import LayerState


@dataclasses.dataclass
class ForwardPass:
    """What the layers of one forward pass share."""

    span: Span
    angles: dict[object, Angles] = dataclasses.field(default_factory=dict)  # By kind of head.
    # By layer: its keys and values before attention, and its keys' gain, for layers that borrow.
    lent: dict[int, tuple[jax.Array, jax.Array | None]] = dataclasses.field(default_factory=dict)


class Mixer(nnx.Module):
    """Built from (a layer's source, its spec, the width, epsilon, the layer's index)."""

    output: Linear  # From what `__call__` gives to the residual stream.

    def new_state(self, batch: int, capacity: int, dtype: DTypeLike) -> LayerState:
        raise NotImplementedError

    def __call__(
        self, x: jax.Array, norm: Norm, state: Any, forward: ForwardPass
    ) -> tuple[jax.Array, LayerState]:
        """Of `x` [B,T,D], which it normalises first."""
        raise NotImplementedError
