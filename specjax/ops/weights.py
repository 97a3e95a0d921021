"""How modules get their weights by name, and give them back under the same names.

A module is built from a `Source`, which may read a checkpoint or draw initial values. Each
variable remembers its name, which decides its sharding and is its key in every stored file.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from specjax.ops.backend import XLA, Backend
from specjax.ops.matrices import Coded
from specjax.ops.mesh import Mesh, to_devices
from specjax.ops.quantized import Quantized, Stored

Reader = Callable[[str, tuple[int, ...]], Stored]
Modules = TypeVar("Modules")  # A module, or any pytree of them.


class Constant(nnx.Variable):
    """A stored array that training leaves alone."""


def shapes_only(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """The reader for a module that is only to be lowered or counted. It takes no memory."""
    return np.broadcast_to(np.zeros((), jnp.bfloat16), shape)


@dataclasses.dataclass(frozen=True)
class Source:
    read: Reader  # Gives the tensor of that name, which must have that shape.
    dtype: DTypeLike = jnp.float32
    kernels: Backend | None = None  # A faster back end than plain XLA.
    mesh: Mesh | None = None
    abstract: bool = False  # Variables hold a shape, a type and a sharding, and no values.
    prefix: str = ""
    gain_offset: float = 0.0  # Norms multiply by their stored weight plus this.

    @property
    def backend(self) -> Backend:
        return self.kernels or XLA

    def scope(self, name: str) -> "Source":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    def stored(self, name: str, *shape: int) -> Stored:
        """On the host, in its stored type."""
        return self.read(self.prefix + name, shape)

    def tensor(self, name: str, *shape: int) -> np.ndarray:
        """The same, but widened if it is quantised."""
        return np.asarray(self.stored(name, *shape))

    def place(self, name: str, tensor: np.ndarray, dtype: DTypeLike) -> Any:
        sharding = self.mesh.of_weight(self.prefix + name, tensor.shape) if self.mesh else None
        if self.abstract:
            return jax.ShapeDtypeStruct(tensor.shape, dtype, sharding=sharding)
        return to_devices(tensor.astype(dtype, copy=False), sharding)

    def variable(
        self, name: str, *shape: int, kind: type[nnx.Variable] = nnx.Param
    ) -> nnx.Variable:
        return self._variable(name, self.tensor(name, *shape), kind)

    def matrix(self, name: str, *shape: int) -> nnx.Variable | Coded:
        """A variable, unless it is quantised: then it stays so, and frozen."""
        stored = self.stored(name, *shape)
        if isinstance(stored, Quantized):
            return self.coded(name, stored)
        return self._variable(name, stored, nnx.Param)

    def coded(self, name: str, stored: Quantized) -> Coded:
        arrays = (stored.codes, stored.affine())
        codes, affine = (Constant(self.place(name, x, x.dtype)) for x in arrays)
        return Coded(codes, affine, stored.format.group)

    def _variable(self, name: str, tensor: np.ndarray, kind: type[nnx.Variable]) -> nnx.Variable:
        return kind(self.place(name, tensor, self.dtype), stored_as=self.prefix + name)


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


def named(modules: Any, kind: type[nnx.Variable] = nnx.Variable) -> dict[str, Any]:
    """The arrays of modules that were built without kernels, by the names that they read."""
    variables = jax.tree.leaves(modules, is_leaf=_is_variable)
    return {v.stored_as: v.get_value() for v in variables if isinstance(v, kind)}


def gathered(modules: Modules, mesh: Mesh | None) -> Modules:
    """A copy whose arrays are not split over the data axis, for a loop that reads them often."""
    if not (mesh and mesh.fully_sharded):
        return modules
    whole = dataclasses.replace(mesh, fully_sharded=False)

    def gather(variable: nnx.Variable) -> nnx.Variable:
        name, x = variable.get_metadata().get("stored_as"), variable.get_value()
        if name is None:
            return variable
        return variable.replace(jax.lax.with_sharding_constraint(x, whole.of_weight(name, x.shape)))

    return jax.tree.map(gather, modules, is_leaf=_is_variable)


def replaced(modules: Modules, arrays: Mapping[str, Any]) -> Modules:
    """A copy of the modules in which the named arrays are these."""

    def swap(variable: nnx.Variable) -> nnx.Variable:
        name = variable.get_metadata().get("stored_as", "")
        return variable.replace(arrays[name]) if name in arrays else variable

    return jax.tree.map(swap, modules, is_leaf=_is_variable)
