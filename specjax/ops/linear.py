"""Matrix products with their norm, gate and residual: one CPU kernel, or the same in XLA."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from specjax.ops import native
from specjax.ops.mesh import DATA, constrain, to_host
from specjax.ops.norm import Norm
from specjax.ops.packing import pack, unpack
from specjax.ops.weights import Constant, Modules, Source

# Accelerators otherwise multiply float32 in fewer bits. It changes nothing for bf16.
EXACT = jax.lax.Precision.HIGHEST


class Linear(nnx.Module):
    """Maps of the same input, whose outputs follow each other.

    The kernels fuse them. For XLA they stay apart, so that each can be sharded by its own heads.
    """

    def __init__(
        self,
        source: Source,
        outputs: Mapping[str, int],
        inputs: int,
        bias: bool = False,
        suffix: str = ".weight",
    ) -> None:
        self.sizes, self.kernels, self.mesh = tuple(outputs.values()), source.kernels, source.mesh
        self.inputs = inputs
        self.scales: Constant | None = nnx.data(None)  # [outputs], of int8 weights.
        shapes = {name + suffix: (size, inputs) for name, size in outputs.items()}
        self.weights: nnx.List[nnx.Variable]
        if source.kernels:
            matrix = np.concatenate([source.tensor(n, *shape) for n, shape in shapes.items()], -2)
            self.weights = nnx.List([Constant(jax.device_put(pack(matrix, source.kernels)))])
        else:
            self.weights = nnx.List(source.variable(name, *shape) for name, shape in shapes.items())
        self.biases = nnx.List(source.variable(f"{k}.bias", n) for k, n in outputs.items() if bias)

    def matrix(self) -> np.ndarray:
        """The first map's weights as [outputs, inputs], on the host."""
        weight = to_host(self.weights[0].get_value())
        if self.kernels:
            return unpack(weight, sum(self.sizes), self.inputs, self.kernels)[: self.sizes[0]]
        return weight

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
        if self.kernels:
            rows = x.reshape(len(x), -1, x.shape[-1])
            batch, tokens, _ = rows.shape
            result = jax.ShapeDtypeStruct((*x.shape[:-1], sum(self.sizes) // (1 + gated)), x.dtype)
            scales = None if self.scales is None else self.scales[...]
            gain = None if norm is None else norm.gain[...]
            bias = jnp.concatenate(biases) if biases else None
            return jax.ffi.ffi_call(self.kernels.target("Linear"), result)(
                rows,
                jnp.full(batch, tokens, jnp.int32) if count is None else count,
                self.weights[0][...],
                *map(native.optional, (scales, gain, bias, residual)),
                outputs=np.int64(sum(self.sizes)),
                gated=gated,
                epsilon=np.float32(0 if norm is None else norm.epsilon),
            )[..., sum(self.sizes[:skip]) :]
        x, parts = x if norm is None else norm(x), []
        for index in range(skip, len(self.sizes)):
            weight = self.weights[index][...].astype(x.dtype)
            y = constrain(self.mesh, jnp.einsum("...i,oi->...o", x, weight, precision=EXACT), DATA)
            parts.append(y + biases[index] if biases else y)
        y = jax.nn.silu(parts[0]) * parts[1] if gated else jnp.concatenate(parts, axis=-1)
        return y if residual is None else residual + y


def quantized(modules: Modules) -> Modules:
    """A copy whose packed matrices are int8, with a scale for each output. For drafters only."""

    def convert(node: object) -> object:
        if not isinstance(node, Linear) or not node.kernels or node.weights[0].ndim > 4:
            return node
        words = to_host(node.weights[0].get_value())
        matrix = unpack(words, sum(node.sizes), node.inputs, node.kernels).astype(np.float32)
        scales = np.maximum(np.abs(matrix).max(1) / 127, np.float32(1e-30))
        words = pack(np.rint(matrix / scales[:, None]).astype(np.int8), node.kernels)
        copy = jax.tree.map(lambda x: x, node)
        copy.weights = nnx.List([Constant(jax.device_put(words))])
        copy.scales = Constant(jax.device_put(scales))
        return copy

    return jax.tree.map(convert, modules, is_leaf=lambda node: isinstance(node, Linear))


class Embedding(nnx.Module):
    """A frozen table."""

    def __init__(self, source: Source, vocabulary: int, width: int) -> None:
        name = "embed_tokens.weight"
        table = source.tensor(name, vocabulary, width)
        self.dtype, self.mesh = jnp.dtype(source.dtype), source.mesh
        # To gather from a bf16 table, XLA's CPU back end widens all of it. Integers it leaves be.
        bf16 = table.dtype == jnp.bfloat16
        stored = (table.view(np.uint16), jnp.uint16) if bf16 else (table, self.dtype)
        self.table = Constant(source.place(name, *stored))

    def matrix(self) -> np.ndarray:
        """The table as [V,D], on the host."""
        table = to_host(self.table.get_value())
        return table.view(jnp.bfloat16) if table.dtype == jnp.uint16 else table

    def __call__(self, tokens: jax.Array) -> jax.Array:
        rows = jnp.take(self.table[...], tokens, axis=0, mode="clip")
        rows = (rows.view(jnp.bfloat16) if rows.dtype == jnp.uint16 else rows).astype(self.dtype)
        return constrain(self.mesh, rows, DATA, *[None] * tokens.ndim) if tokens.ndim else rows
