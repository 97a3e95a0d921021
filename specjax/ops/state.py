"""Layer state: what a layer remembers of each row's text between forward passes."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from specjax.ops.backend import Backend
from specjax.ops.mesh import DATA, MODEL, Mesh, constrain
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

    @classmethod
    def new(cls, shape: tuple[int, int, int, int], dtype: DTypeLike, mesh: Mesh | None) -> Self:
        return cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)).sharded(mesh)

    def reset(self) -> Self:
        return self

    def commit(self, kept: Kept, backend: Backend) -> Self:
        if kept.path is None:
            return self
        cache = (self.keys, self.values)
        return type(self)(*backend.compact(cache, kept.start, kept.path, kept.count))
