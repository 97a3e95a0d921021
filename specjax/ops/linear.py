"""Matrix products with their norm, gate and residual, and the embedding."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from specjax.ops.matrices import Coded, Product, Weight
from specjax.ops.mesh import DATA, constrain, to_host
from specjax.ops.norm import Norm
from specjax.ops.quantized import Quantized
from specjax.ops.weights import Constant, Modules, Source


class Linear(nnx.Module):
    """Maps of the same input, by their names and sizes. Their outputs follow each other."""

    def __init__(
        self,
        source: Source,
        outputs: Mapping[str, int],
        inputs: int,
        bias: bool = False,
        suffix: str = ".weight",
    ) -> None:
        self.sizes, self.inputs, self.backend = tuple(outputs.values()), inputs, source.backend
        shapes = {name + suffix: (size, inputs) for name, size in outputs.items()}
        self.weight = source.backend.weight(source, shapes)
        self.biases = nnx.List(source.variable(f"{k}.bias", n) for k, n in outputs.items() if bias)

    def matrix(self) -> np.ndarray:
        """The first map's weights as [outputs, inputs], on the host."""
        return self.weight.matrix()

    def __call__(
        self,
        x: jax.Array,  # [B,...,inputs]
        count: jax.Array | None = None,  # [B]: results after a row's first `count` are not needed.
        *,
        norm: Norm | None = None,
        gated: bool = False,  # SwiGLU: the first of two maps gates the second.
        residual: jax.Array | None = None,
        skip: int = 0,  # Leaves out this many leading maps.
    ) -> jax.Array:
        biases = [bias[...].astype(x.dtype) for bias in self.biases]
        gain, epsilon = (None, 0.0) if norm is None else (norm.multiplier, norm.epsilon)
        return self.weight.multiply(Product(x, count, gain, epsilon, biases, gated, residual, skip))


def quantized(modules: Modules) -> Modules:
    """A copy whose weights are rounded to int8, where that is quicker. For drafters only."""
    return jax.tree.map(
        lambda node: node.rounded() if isinstance(node, Weight) else node,
        modules,
        is_leaf=lambda node: isinstance(node, Weight),
    )


class Embedding(nnx.Module):
    """A frozen table, whose rows are multiplied by `scale`."""

    def __init__(
        self,
        source: Source,
        vocabulary: int,
        width: int,
        name: str = "embed_tokens",
        scale: float = 1.0,
    ) -> None:
        name, self.scale = f"{name}.weight", scale
        table = source.stored(name, vocabulary, width)
        self.dtype, self.mesh = jnp.dtype(source.dtype), source.mesh
        self.table: Constant | Coded
        if isinstance(table, Quantized):
            self.table = source.coded(name, table)
            return
        # To gather from a bf16 table, XLA's CPU back end widens all of it. Integers it leaves be.
        bf16 = table.dtype == jnp.bfloat16
        stored = (table.view(np.uint16), jnp.uint16) if bf16 else (table, self.dtype)
        self.table = Constant(source.place(name, *stored))

    def matrix(self) -> np.ndarray:
        """The table as [V,D], unscaled, on the host."""
        table = to_host(self.table.get_value())
        return table.view(jnp.bfloat16) if table.dtype == jnp.uint16 else table

    def __call__(self, tokens: jax.Array) -> jax.Array:
        rows = self.table[jnp.clip(tokens, 0, len(self.table) - 1)]
        rows = (rows.view(jnp.bfloat16) if rows.dtype == jnp.uint16 else rows).astype(self.dtype)
        rows = rows if self.scale == 1 else rows * jnp.asarray(self.scale, self.dtype)
        return constrain(self.mesh, rows, DATA, *[None] * tokens.ndim) if tokens.ndim else rows
