"""The back end: products, attention and top-k, and the tuning that goes with them.

This class is plain XLA, which runs anywhere and is the oracle of the others. A faster back end
overrides what it can do better, and is a row of `platform.BACKENDS`.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import nnx

from specjax.ops import pages
from specjax.ops.heads import HIDDEN, Angles, Heads
from specjax.ops.matrices import EXACT, Coded, Dense, Weight
from specjax.ops.mesh import Mesh
from specjax.ops.pages import Table
from specjax.ops.pieces import piecewise
from specjax.ops.quantized import Stored
from specjax.ops.sampling import argmax
from specjax.ops.span import Span
from specjax.ops.tuning import ACCELERATOR, CPU, Tuning

KeysValues = tuple[jax.Array, jax.Array]  # [B,G,S,E] each, or pools of pages.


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


@dataclasses.dataclass(frozen=True)
class Backend:
    @property
    def name(self) -> str:
        return "xla"

    @property
    def tuning(self) -> Tuning:
        return tuning_here()

    def hardware(self) -> dict[str, object]:
        """To store beside a result."""
        return {"device": jax.devices()[0].device_kind, "backend": self.name, "kernel_lanes": None}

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
        batch, tokens, kv_heads, group, dim = queries.shape
        keys, values = (
            pages.write(old, table, span.start, span.count, own)
            for old, own in zip(cache, written, strict=True)
        )
        cache, (keys, values) = (keys, values), (pages.dense(x, table) for x in (keys, values))
        capacity, new = keys.shape[2], jnp.arange(tokens)
        if group == 0:
            return qkv[..., :0], cache

        def attend_some(some: tuple[jax.Array, jax.Array]) -> jax.Array:
            queries, readers = some
            scores = jnp.einsum(
                "btghe,bgse->bghts", queries, keys, precision=EXACT,
                preferred_element_type=jnp.float32,
            )  # fmt: skip
            visible = heads.visible(span, readers, capacity)[:, None, None]
            weights = jax.nn.softmax(jnp.where(visible, scores, HIDDEN) * dim**-0.5)
            return jnp.einsum(
                "bghts,bgse->btghe", weights.astype(qkv.dtype), values, precision=EXACT
            )

        numbered = (queries, jnp.broadcast_to(new, (batch, tokens)))
        mixed = piecewise(attend_some, numbered, kv_heads * group * capacity)
        return mixed.reshape(batch, tokens, -1), cache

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
        return argmax(logits)


XLA = Backend()
