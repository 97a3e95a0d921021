"""A layer's experts, run on the tokens that chose them.

Tokens are sorted by the experts that they chose. A GPU then takes them in two grouped products, and
elsewhere a loop takes one tile of one expert's tokens at a time. Work therefore follows the choices
and no token is dropped. On a mesh each device along the model axis holds some of the experts, and
their results are summed.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec

from specjax.ops.matrices import Grouped
from specjax.ops.mesh import DATA, MODEL
from specjax.ops.quantized import Stored, joined
from specjax.ops.weights import Constant, Source
from specjax.target.architecture import ExpertsSpec
from specjax.target.mlp import Mlp

_LARGEST_TILE = 512


class _Stacked(Source):
    """Gives each tensor of all the experts at once, along a new first axis, and frozen."""

    def _variable(self, name: str, tensor: np.ndarray, kind: type[nnx.Variable]) -> nnx.Variable:
        return super()._variable(name, tensor, Constant)


def _stacked(source: Source, count: int) -> Source:
    def read(name: str, shape: tuple[int, ...]) -> Stored:
        if source.abstract:
            return source.read(name, (count, *shape))
        leaf = name.removeprefix(source.prefix)
        return joined([source.stored(f"{n}.{leaf}", *shape) for n in range(count)], np.stack)

    return _Stacked(**vars(dataclasses.replace(source, read=read)))


class _Tile(NamedTuple):
    """Some tokens of one expert. Past its end, their indices are out of range."""

    run: Callable[[jax.Array, jax.Array], jax.Array]  # From rows [n,D] and shares [n], to [n,D].
    tokens: jax.Array  # [n]
    pairs: jax.Array  # [n]: places in the flattened choices.


def _over_tiles(stack: Mlp, chosen: jax.Array, add: Callable[[_Tile, Any], Any], sums: Any) -> Any:
    experts, active = len(jax.tree.leaves(stack)[0]), chosen.shape[1]
    size = min(_LARGEST_TILE, max(8, 1 << (chosen.size // experts).bit_length()))
    chosen = jnp.where((chosen >= 0) & (chosen < experts), chosen, experts).reshape(-1)
    order = jnp.argsort(chosen)
    edges = jnp.searchsorted(chosen[order], jnp.arange(experts + 1))

    def take_tile(carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        start, sums = carry
        expert = chosen[order[start]]
        count = jnp.minimum(size, edges[expert + 1] - start)
        pairs = order.take(start + jnp.arange(size), mode="clip")
        pairs = jnp.where(jnp.arange(size) < count, pairs, chosen.size)
        mlp = jax.tree.map(lambda weights: weights[expert], stack)

        def run(rows: jax.Array, shares: jax.Array) -> jax.Array:
            return mlp(rows[None], count[None])[0] * shares[:, None]

        return start + count, add(_Tile(run, pairs // active, pairs), sums)

    return jax.lax.while_loop(lambda own: own[0] < edges[-1], take_tile, (jnp.int32(0), sums))[1]


def _inputs(tile: _Tile, x: jax.Array, shares: jax.Array) -> tuple[jax.Array, jax.Array]:
    return x.take(tile.tokens, 0, mode="clip"), shares.take(tile.pairs, mode="clip")


def _mix_grouped(stack: Mlp, x: jax.Array, chosen: jax.Array, shares: jax.Array) -> jax.Array:
    experts = len(jax.tree.leaves(stack)[0])
    is_held = (chosen >= 0) & (chosen < experts)
    flat = jnp.where(is_held, chosen, experts).reshape(-1)
    order, sizes = jnp.argsort(flat), (flat == jnp.arange(experts)[:, None]).sum(1)
    results = stack(x[order // chosen.shape[1]][None], sizes)[0]
    places = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
    weighted = results[places.reshape(chosen.shape)] * shares[..., None].astype(jnp.float32)
    return jnp.where(is_held[..., None], weighted, 0).sum(1)


def _mix(stack: Mlp, x: jax.Array, chosen: jax.Array, shares: jax.Array) -> jax.Array:
    """[N,D], of `x` [N,D] and each token's A experts with their shares [N,A]."""
    mix = _mix_grouped if isinstance(stack.down.weight, Grouped) else _mix_in_tiles
    return mix(stack, x, chosen, shares)


@jax.custom_vjp
def _mix_in_tiles(
    stack: Mlp,
    x: jax.Array,  # [N,D]
    chosen: jax.Array,  # [N,A]: experts. Those that we do not hold are left out.
    shares: jax.Array,  # [N,A]
) -> jax.Array:
    def add(tile: _Tile, total: jax.Array) -> jax.Array:
        return total.at[tile.tokens].add(tile.run(*_inputs(tile, x, shares)), mode="drop")

    return _over_tiles(stack, chosen, add, jnp.zeros(x.shape, jnp.float32))


def _mix_backward(given: tuple, cotangent: jax.Array) -> tuple:
    """The same loop, since JAX cannot reverse it. The experts' own weights get no gradient."""
    stack, x, chosen, shares = given

    def add(tile: _Tile, sums: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        _, pull_back = jax.vjp(tile.run, *_inputs(tile, x, shares))
        of_rows, of_shares = pull_back(cotangent.take(tile.tokens, 0, mode="clip"))
        return (
            sums[0].at[tile.tokens].add(of_rows, mode="drop"),
            sums[1].at[tile.pairs].add(of_shares, mode="drop"),
        )

    of_x, of_shares = _over_tiles(stack, chosen, add, (jnp.zeros_like(x), jnp.zeros(shares.size)))
    return None, of_x, None, of_shares.reshape(shares.shape)


_mix_in_tiles.defvjp(lambda *given: (_mix_in_tiles(*given), given), _mix_backward)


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
        if self.mesh is None:
            mixed = _mix(self.stack, *flat)
        else:
            mixed = self._mix_on_mesh(self.stack, *flat)
        return mixed.reshape(x.shape).astype(x.dtype)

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
