"""The back end for NVIDIA's GPUs: XLA's products, and the kernels in ops/pallas."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from specjax.io.errors import UserNotice
from specjax.ops.backend import Backend, Tensors
from specjax.ops.heads import Angles, Attended, Heads
from specjax.ops.matrices import Dense, Fused, Grouped, Weight
from specjax.ops.mesh import DATA, MODEL, Mesh
from specjax.ops.pages import KeysValues, Table
from specjax.ops.pallas import cached, cutoff, grouped, ranges, trials
from specjax.ops.span import Span
from specjax.ops.tuning import GPU, Tuning

CACHED, RANGES, GROUPED, CUTOFF = trials.TRIALS
TOLERANCE = 0.03  # Of a trial's largest value: a few roundings in bfloat16.


def _suits_attention(dim: int) -> bool:
    return 16 <= dim <= 256 and dim & (dim - 1) == 0


@functools.cache
def refusals(backend: "GpuKernels", dim: int) -> frozenset[str]:
    """The kernels that do not run on this card, or disagree with XLA. It says so once."""
    reasons = {}
    for name in trials.TRIALS:
        try:
            if name in (CACHED, RANGES) and not _suits_attention(dim):
                reasons[name] = f"heads of width {dim} are no power of two from 16 to 256"
            elif not (error := trials.error(name, backend, jnp.bfloat16, dim)) <= TOLERANCE:
                reasons[name] = f"it differs from XLA by {error:.0%}"
        except Exception as failure:  # Pallas, Triton and the driver each raise their own.
            reasons[name] = f"{type(failure).__name__}: {failure}".splitlines()[0][:200]
    if reasons:
        listed = "; ".join(f"{name} ({reason})" for name, reason in reasons.items())
        message = f"These GPU kernels are not used: {listed}. XLA does their work, more slowly."
        warnings.warn(message, UserNotice, stacklevel=2)
    return frozenset(reasons)


@dataclasses.dataclass(frozen=True)
class GpuKernels(Backend):
    mesh: Mesh | None = None
    refused: frozenset[str] = frozenset()
    interpret: bool = False  # Whether they run as XLA programs, on any hardware.
    trains: bool = False  # Weights then stay apart, under their own names.

    @classmethod
    def open(cls, dtype: jnp.dtype, head_dim: int, mesh: Mesh | None) -> Backend | None:
        return cls(mesh, refusals(cls(), head_dim)) if dtype == jnp.bfloat16 else None

    @property
    def name(self) -> str:
        return "gpu_kernels"

    @property
    def tuning(self) -> Tuning:
        return GPU

    def hardware(self) -> dict[str, object]:
        return super().hardware() | {"refused_kernels": sorted(self.refused)}

    def for_training(self) -> Backend:
        return dataclasses.replace(self, trains=True)

    def weight(self, source: Tensors, shapes: Mapping[str, tuple[int, int]]) -> Weight:
        dense = super().weight(source, shapes)
        if self.trains or not isinstance(dense, Dense) or dense.is_quantized:
            return dense
        if jax.tree.leaves(dense)[0].ndim == 3:
            return dense if GROUPED in self.refused else Grouped(dense, self)
        # A fused query-key-value matrix could not be split by head.
        return dense if self.mesh or len(shapes) == 1 else Fused(dense)

    def _by_row(self, rows: int) -> str | None:
        return DATA if self.mesh and rows % self.mesh.size(DATA) == 0 else None

    def _on_each(self, function: Callable, inputs: Any, outputs: Any) -> Callable:
        """XLA cannot split a kernel among devices, so each is given its share."""
        if self.mesh is None:
            return function
        return jax.shard_map(
            function, mesh=self.mesh.devices, in_specs=inputs, out_specs=outputs, check_vma=False
        )

    def _by_head(self, kv_heads: int) -> str | None:
        return MODEL if self.mesh and kv_heads % self.mesh.size(MODEL) == 0 else None

    def attend(
        self,
        heads: Heads,
        qkv: jax.Array,
        cache: KeysValues,
        span: Span,
        angles: Angles,
        table: Table = None,
    ) -> tuple[jax.Array, KeysValues]:
        if CACHED in self.refused or span.whole or not _suits_attention(heads.dim):
            return super().attend(heads, qkv, cache, span, angles, table)
        if self.mesh is None:
            return cached.attend(heads, qkv, cache, span, angles, table, self.interpret)

        def share(
            parts: list, cache: KeysValues, gains: dict, span: Span, angles: Angles, table: Table
        ) -> Any:
            own = heads._replace(kv_heads=cache[0].shape[1], **gains)
            qkv = jnp.concatenate(parts, -1)
            return cached.attend(own, qkv, cache, span, angles, table, self.interpret)

        # Every row may write to any page of a pool, so then all devices have all rows.
        row, head = self._by_row(len(qkv)) if table is None else None, self._by_head(heads.kv_heads)
        wide, cached_as = PartitionSpec(row, None, head), PartitionSpec(row, head)
        inputs = (wide, cached_as, PartitionSpec(), *[PartitionSpec(row)] * 3)
        keys = heads.kv_heads * heads.dim
        parts = jnp.split(qkv, [qkv.shape[-1] - 2 * keys, qkv.shape[-1] - keys], axis=-1)
        parts = [part for part in parts if part.size]  # A call that only writes has no queries.
        gains = {"query_gain": heads.query_gain, "key_gain": heads.key_gain}
        run = self._on_each(share, inputs, (wide, cached_as))
        return run(parts, cache, gains, span, angles, table)

    def compact(
        self,
        cache: KeysValues,
        start: jax.Array,
        path: jax.Array,
        count: jax.Array,
        table: Table = None,
    ) -> KeysValues:
        if CACHED in self.refused or not _suits_attention(cache[0].shape[-1]):
            return super().compact(cache, start, path, count, table)
        row = self._by_row(len(start)) if table is None else None
        cached_as = PartitionSpec(row, self._by_head(cache[0].shape[1]))
        inputs = (cached_as, *[PartitionSpec(row)] * 4)
        run = self._on_each(functools.partial(cached.compact, self.interpret), inputs, cached_as)
        return run(cache, start, path, count, table)

    def attend_ranges(
        self,
        queries: jax.Array,
        keys: jax.Array,
        values: jax.Array,
        first: jax.Array,
        end: jax.Array,
    ) -> Attended:
        arrays = (queries, keys, values, first, end)
        if RANGES in self.refused or not _suits_attention(keys.shape[-1]):
            return super().attend_ranges(*arrays)
        row = self._by_row(len(keys))
        wide = PartitionSpec(row, None, self._by_head(keys.shape[2]))
        inputs = (wide, wide, wide, PartitionSpec(row), PartitionSpec(row))
        run = self._on_each(functools.partial(ranges.attend, self.interpret), inputs, wide)
        return run(*arrays)

    def multiply_groups(self, x: jax.Array, matrices: jax.Array, sizes: jax.Array) -> jax.Array:
        return grouped.multiply(x, matrices, sizes, self.interpret)

    def leading(self, values: jax.Array, need: jax.Array, by_mass: bool) -> jax.Array:
        if CUTOFF in self.refused:
            return super().leading(values, need, by_mass)
        search = functools.partial(cutoff.leading, by_mass=by_mass, interpret=self.interpret)
        rows = PartitionSpec(self._by_row(len(values)))
        need = jnp.broadcast_to(need, values[..., :1].shape)
        return self._on_each(search, (rows, rows), rows)(values, need)
