"""A layer's experts, run on the tokens that chose them.

Tokens are sorted by the experts that they chose, and a loop takes one tile of one expert's tokens
at a time. Work therefore follows the choices and no token is dropped. On a mesh each device along
the model axis holds some of the experts, and their results are summed.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec

from specjax.ops.mesh import DATA, MODEL
from specjax.ops.weights import Source
from specjax.target.architecture import ExpertsSpec
from specjax.target.mlp import Mlp

_LARGEST_TILE = 512


def _stacked(source: Source, count: int) -> Source:
    """A source that gives each tensor of all the experts at once, along a new first axis."""

    def read(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if source.abstract:
            return source.read(name, (count, *shape))
        leaf = name.removeprefix(source.prefix)
        return np.stack([source.tensor(f"{index}.{leaf}", *shape) for index in range(count)])

    return dataclasses.replace(source, read=read)


def _mix(
    stack: Mlp,
    x: jax.Array,  # [N,D]
    chosen: jax.Array,  # [N,A]: experts. Those that we do not hold are left out.
    shares: jax.Array,  # [N,A]
) -> jax.Array:
    experts, active = len(jax.tree.leaves(stack)[0]), chosen.shape[1]
    tile = min(_LARGEST_TILE, max(8, 1 << (chosen.size // experts).bit_length()))
    chosen = jnp.where((chosen >= 0) & (chosen < experts), chosen, experts).reshape(-1)
    order = jnp.argsort(chosen)
    edges = jnp.searchsorted(chosen[order], jnp.arange(experts + 1))

    def take_tile(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        start, total = carry
        expert = chosen[order[start]]
        count = jnp.minimum(tile, edges[expert + 1] - start)
        pairs = order.take(start + jnp.arange(tile), mode="clip")
        tokens = jnp.where(jnp.arange(tile) < count, pairs // active, len(x))
        mlp = jax.tree.map(lambda weights: weights[expert], stack)
        weighed = (
            mlp(x.take(tokens, 0, mode="clip")[None], count[None])[0] * shares.reshape(-1, 1)[pairs]
        )
        return start + count, total.at[tokens].add(weighed, mode="drop")

    empty = (jnp.int32(0), jnp.zeros(x.shape, jnp.float32))
    return jax.lax.while_loop(lambda carry: carry[0] < edges[-1], take_tile, empty)[1]


class Experts(nnx.Module):
    def __init__(self, source: Source, spec: ExpertsSpec, width: int) -> None:
        self.experts, self.mesh = spec.experts, source.mesh
        self.stack = Mlp(_stacked(source, spec.experts), spec.each, width)
        for linear in (self.stack.gate_up, self.stack.down):
            linear.weight.mesh = None  # They run on one device's share.

    def __call__(
        self,
        x: jax.Array,  # [B,T,D], normalised.
        chosen: jax.Array,  # [B,T,A]
        shares: jax.Array,  # [B,T,A]
        count: jax.Array | None = None,  # Tokens after a row's first `count` go to no expert.
    ) -> jax.Array:
        if count is not None:
            chosen = jnp.where(jnp.arange(x.shape[1])[:, None] < count[:, None, None], chosen, -1)
        flat = [array.reshape(-1, array.shape[-1]) for array in (x, chosen, shares)]
        mix = _mix if self.mesh is None else self._mix_on_mesh
        return mix(self.stack, *flat).reshape(x.shape).astype(x.dtype)

    def _mix_on_mesh(self, stack: Mlp, *flat: jax.Array) -> jax.Array:
        assert self.mesh
        held = self.experts // self.mesh.size(MODEL)
        rows = self.mesh.sharding(flat[0].shape, [DATA]).spec
        specs = (PartitionSpec(MODEL), rows, rows, rows)

        @functools.partial(
            jax.shard_map, mesh=self.mesh.devices, in_specs=specs, out_specs=rows, check_vma=False
        )
        def share(stack: Mlp, x: jax.Array, chosen: jax.Array, shares: jax.Array) -> jax.Array:
            local = chosen - held * jax.lax.axis_index(MODEL)
            return jax.lax.psum(_mix(stack, x, local, shares), MODEL)

        return share(stack, *flat)
