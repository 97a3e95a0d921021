"""Layer state: what a layer remembers of each row's text between forward passes."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from specjax.ops.backend import Backend
from specjax.ops.mesh import DATA, MODEL, Mesh, constrain, replicate
from specjax.ops.span import Kept


class LayerState:
    """A pytree whose arrays lead with [B, heads]. Each kind has a `new` that takes its own sizes.

    A forward pass returns a state that holds all its new tokens, drafts among them. That state
    must be committed before the next pass.
    """

    # Whether committed tokens can still be taken back, by a span that starts before them.
    rewinds = True

    def reset(self) -> Self:
        """For a new text."""
        raise NotImplementedError

    def commit(self, kept: Kept, backend: Backend) -> Self:
        """As if the last forward pass had run only the `kept` tokens."""
        raise NotImplementedError

    def sharded(self, mesh: Mesh | None) -> Self:
        """Split by row and by head."""
        return jax.tree.map(lambda x: constrain(mesh, x, DATA, MODEL, *[None] * (x.ndim - 2)), self)


def all_rewind(tree: Any) -> bool:
    """Whether the layer states in `tree` can all go on from any earlier position."""
    parts = jax.tree.leaves(tree, is_leaf=lambda part: isinstance(part, LayerState))
    return all(part.rewinds for part in parts if isinstance(part, LayerState))


def shard_rows(mesh: Mesh | None, tree: Any) -> Any:
    """Splits the layer states in `tree` as they say, and its other arrays [B,...] by row."""

    def shard(part: Any) -> Any:
        return part.sharded(mesh) if isinstance(part, LayerState) else constrain(mesh, part, DATA)

    return jax.tree.map(shard, tree, is_leaf=lambda part: isinstance(part, LayerState))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVCache(LayerState):
    """Attention reads only what precedes a span, so rejected drafts and old texts can stay."""

    keys: jax.Array  # [B,G,S,E], rotated. Index s holds position s.
    values: jax.Array  # [B,G,S,E]
    table: jax.Array | None = None  # With one, those are pools: see ops/pages.py.

    @classmethod
    def new(cls, shape: tuple[int, int, int, int], dtype: DTypeLike, mesh: Mesh | None) -> Self:
        return cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)).sharded(mesh)

    def paged(self, pages: int, page_size: int) -> Self:
        """An empty pool for the same rows."""
        rows, heads, capacity, dim = self.keys.shape
        pool = jnp.zeros((pages, heads, page_size, dim), self.keys.dtype)
        return type(self)(pool, pool, jnp.zeros((rows, capacity // page_size), jnp.int32))

    def with_table(self, table: jax.Array) -> Self:
        return dataclasses.replace(self, table=table)

    def sharded(self, mesh: Mesh | None) -> Self:
        if self.table is None:
            return super().sharded(mesh)
        keys, values = (constrain(mesh, x, None, MODEL) for x in (self.keys, self.values))
        return type(self)(keys, values, replicate(mesh, self.table))

    def reset(self) -> Self:
        return self

    def commit(self, kept: Kept, backend: Backend) -> Self:
        if kept.path is None:
            return self
        cache = (self.keys, self.values)
        moved = backend.compact(cache, kept.start, kept.path, kept.count, self.table)
        return type(self)(*moved, self.table)
