"""How modules get their weights by name, and give them back under the same names.

A module is built from a `Source`, which may read a checkpoint or draw initial values. Each
variable remembers the names that it was made from, so `tensors` is the inverse for any module.
"""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from specjax.ops.native import Kernels

Reader = Callable[[str, tuple[int, ...]], np.ndarray]


class Constant(nnx.Variable):
    """A stored array that training leaves alone."""


@dataclasses.dataclass(frozen=True)
class Source:
    read: Reader  # Gives the tensor of that name, which must have that shape.
    dtype: DTypeLike = jnp.float32
    kernels: Kernels | None = None  # If given, matrices are packed for them: inference only.
    prefix: str = ""

    def scope(self, name: str) -> "Source":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    def stack(self, rows: Mapping[str, int], *trailing: int) -> np.ndarray:
        """The named tensors joined along their first axis, in their stored type."""
        parts = [self.read(self.prefix + name, (n, *trailing)) for name, n in rows.items()]
        return np.concatenate(parts) if len(parts) > 1 else parts[0]

    def variable(
        self, rows: Mapping[str, int], *trailing: int, kind: type[nnx.Variable] = nnx.Param
    ) -> nnx.Variable:
        value = jax.device_put(self.stack(rows, *trailing).astype(self.dtype, copy=False))
        return kind(value, parts=tuple((self.prefix + name, n) for name, n in rows.items()))


def tensors(module: nnx.Module) -> dict[str, np.ndarray]:
    """The weights of a module that was built without kernels, by the names that it read."""
    named: dict[str, np.ndarray] = {}
    for variable in jax.tree.leaves(module, is_leaf=lambda node: isinstance(node, nnx.Variable)):
        names, sizes = zip(*variable.parts, strict=True)
        pieces = np.split(np.asarray(variable[...]), np.cumsum(sizes)[:-1])
        named.update(zip(names, pieces, strict=True))
    return named
