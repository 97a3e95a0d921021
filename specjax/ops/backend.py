"""The back end: products, attention and top-k, and the tuning that goes with them.

This class is plain XLA, which runs anywhere and is the oracle of the others. A faster back end
overrides what it can do better, and is a row of `platform.BACKENDS`.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import nnx

from specjax.ops import pages, sampling
from specjax.ops.heads import HIDDEN, Angles, Attended, Heads, attended
from specjax.ops.matrices import EXACT, Coded, Dense, Weight
from specjax.ops.mesh import Mesh
from specjax.ops.pages import KeysValues, Table
from specjax.ops.pieces import piecewise
from specjax.ops.quantized import Stored
from specjax.ops.span import Span
from specjax.ops.tuning import ACCELERATOR, CPU, Tuning


class Tensors(Protocol):
    """What a back end needs of a `weights.Source`."""

    @property
    def mesh(self) -> Mesh | None: ...

    def stored(self, name: str, *shape: int) -> Stored: ...

    def matrix(self, name: str, *shape: int) -> nnx.Variable | Coded: ...


class Top(NamedTuple):
    logits: jax.Array  # [B,T,N]: the largest first, and of equals the earliest.
    columns: jax.Array  # [B,T,N]
    total: jax.Array  # [B,T]: log Σ exp over all the columns.


def tuning_here() -> Tuning:
    """For plain XLA on this machine."""
    return CPU if jax.default_backend() == "cpu" else ACCELERATOR


def _over_cache(
    heads: Heads, queries: jax.Array, cache: KeysValues, span: Span, table: Table, chunk: int
) -> jax.Array:
    """A cache of more than a `chunk` is read a chunk at a time, and only as far as it is filled."""
    capacity = pages.capacity(cache[0], table)
    size = min(chunk, capacity)
    numbered = (queries, jnp.broadcast_to(jnp.arange(queries.shape[1]), queries.shape[:2]))

    def over(index: jax.Array | int) -> Attended:
        first = jnp.minimum(index * size, capacity - size)  # The last may overlap the one before.
        keys, values = (pages.stretch(own, table, first, size) for own in cache)
        place = first + jnp.arange(size)

        def attend_some(some: tuple[jax.Array, jax.Array]) -> Attended:
            sees = heads.visible(span, some[1], place) & (place >= index * size)
            return attended(some[0], keys, values, sees)

        return piecewise(attend_some, numbered, math.prod(queries.shape[2:4]) * size)

    if size == capacity:
        return over(0).mixed
    is_live = span.count > 0
    end = jnp.where(is_live, span.start + span.count, 0).max()
    oldest = jnp.where(is_live, jnp.minimum(span.positions.min(1) - heads.window, span.start), end)
    begin = jnp.maximum(oldest.min(), 0) // size if heads.window else 0
    nothing = Attended(jnp.zeros(queries.shape), jnp.full(queries.shape[:-1], HIDDEN, jnp.float32))
    chunks = (end + size - 1) // size
    found = jax.lax.fori_loop(begin, chunks, lambda i, sofar: sofar.and_also(over(i)), nothing)
    return found.mixed.astype(queries.dtype)


@dataclasses.dataclass(frozen=True)
class Backend:
    @property
    def name(self) -> str:
        return "xla"

    @property
    def tuning(self) -> Tuning:
        return tuning_here()

    def min_confidence(self, model: nnx.Module) -> float:
        """The default floor on a draft's probability of acceptance, with that target."""
        return self.tuning.min_confidence

    def hardware(self) -> dict[str, object]:
        """To store beside a result."""
        return {"device": jax.devices()[0].device_kind, "backend": self.name, "kernel_lanes": None}

    def for_training(self) -> "Backend":
        """The fastest that has gradients."""
        return XLA

    def weight(self, source: Tensors, shapes: Mapping[str, tuple[int, int]]) -> Weight:
        """The named matrices, in the form that this back end multiplies."""
        parts = {name: source.matrix(name, *shape) for name, shape in shapes.items()}
        return Dense(parts, source.mesh)

    def attend(
        self,
        heads: Heads,
        qkv: jax.Array,  # [B,T,(H+2G)·E]. With H = 0 the call only writes to the cache.
        cache: KeysValues,
        span: Span,
        angles: Angles,
        table: Table = None,
    ) -> tuple[jax.Array, KeysValues]:
        """The mixed values [B,T,H·E], and the cache with the new tokens written."""
        queries, *written = heads.split(qkv, angles)
        keys, values = (
            pages.write(old, table, span.start, span.count, own)
            for old, own in zip(cache, written, strict=True)
        )
        if queries.size == 0:
            return qkv[..., :0], (keys, values)
        if span.whole:
            end = jnp.broadcast_to(1 + jnp.arange(qkv.shape[1]), span.positions.shape)
            first = jnp.maximum(span.beginnings, end - heads.window if heads.window else 0)
            mixed, _ = self.attend_ranges(queries, written[0], written[1], first, end)
        else:
            chunk = self.tuning.attention_chunk
            mixed = _over_cache(heads, queries, (keys, values), span, table, chunk)
        return mixed.reshape(*qkv.shape[:2], -1), (keys, values)

    def attend_ranges(
        self,
        queries: jax.Array,  # [B,N,G,H/G,E]
        keys: jax.Array,  # [B,T,G,E]
        values: jax.Array,
        first: jax.Array,  # [B,N]: a query sees the keys from this one...
        end: jax.Array,  # [B,N]: ...to just before this.
    ) -> Attended:
        """It has gradients."""
        place, by_head = jnp.arange(keys.shape[1]), (keys.swapaxes(1, 2), values.swapaxes(1, 2))

        def attend_some(some: tuple[jax.Array, ...]) -> Attended:
            queries, first, end = some
            return attended(
                queries, *by_head, (first[..., None] <= place) & (place < end[..., None])
            )

        scores = math.prod(queries.shape[2:4]) * len(place)
        return piecewise(attend_some, (queries, first, end), scores)

    def multiply_groups(self, x: jax.Array, matrices: jax.Array, sizes: jax.Array) -> jax.Array:
        """Runs of `sizes` [n] rows of `x` [M,I], each by its own of the `matrices` [n,O,I]."""
        return jax.lax.ragged_dot(x, matrices.swapaxes(1, 2), sizes, precision=EXACT)

    def leading(self, values: jax.Array, need: jax.Array, by_mass: bool) -> jax.Array:
        return sampling.leading(values, need, by_mass)

    def distribution(self, logits: jax.Array, sampler: sampling.Sampler) -> jax.Array:
        return sampling.distribution(logits, sampler, self.leading)

    def compact(
        self,
        cache: KeysValues,
        start: jax.Array,
        path: jax.Array,
        count: jax.Array,
        table: Table = None,
    ) -> KeysValues:
        """Makes a chain of the first `count` [B] nodes of a `path` [B,T] of the tree at `start`."""
        nodes = start[:, None] + path
        keys, values = (
            pages.write(x, table, start, count, pages.read(x, table, nodes)) for x in cache
        )
        return keys, values

    def top(self, logits: jax.Array, count: jax.Array, keep: int) -> Top:
        """Of float32 `logits` [B,T,W]. Results after a row's first `count` [B] are not needed."""
        found = jax.lax.top_k(logits, min(keep, logits.shape[-1]))
        # If its results are sliced, XLA on a CPU no longer sees a top-k, and sorts the whole row.
        best, columns = jax.lax.optimization_barrier(found)
        return Top(best, columns, jax.nn.logsumexp(logits, -1))

    def best(self, logits: jax.Array, count: jax.Array) -> jax.Array:
        """[B,T]: the first column of `top`."""
        return sampling.argmax(logits)


XLA = Backend()
