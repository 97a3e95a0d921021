"""Matrix products with their norm, gate and residual: one CPU kernel, or the same in XLA."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from specjax.ops import native
from specjax.ops.norm import Norm
from specjax.ops.weights import Constant, Source

# Accelerators otherwise multiply float32 in fewer bits. It changes nothing for bf16.
EXACT = jax.lax.Precision.HIGHEST


def pack(matrix: np.ndarray, kernels: native.Kernels) -> np.ndarray:
    """Lays [outputs, inputs] out as kernels/linear.h describes, in words. Rounds nothing."""
    bf16 = matrix.dtype == jnp.bfloat16
    bits = matrix.view(np.uint16) if bf16 else matrix.astype(np.float32).view(np.uint32)
    outputs, inputs = bits.shape
    half = -(-outputs // 2)
    panels = -(-half // kernels.panel)
    vectors = (panels, kernels.panel // kernels.lanes, kernels.lanes, inputs)
    halves = []  # Each [panel, input, vector, lane].
    for rows in (bits[:half], bits[half:]):
        padded = np.pad(rows, ((0, panels * kernels.panel - len(rows)), (0, 0)))
        halves.append(padded.reshape(vectors).transpose(0, 3, 1, 2))
    paired = np.ascontiguousarray(np.stack(halves, axis=-1 if bf16 else -2))
    return paired.reshape(panels, inputs, -1).view(np.uint32)


def unpack(words: np.ndarray, outputs: int, kernels: native.Kernels) -> np.ndarray:
    """The matrix that `pack` was given."""
    panels, inputs, width = words.shape
    if width == kernels.panel:
        paired = words.view(jnp.bfloat16).reshape(panels, inputs, -1, kernels.lanes, 2)
    else:
        paired = words.view(np.float32).reshape(panels, inputs, -1, 2, kernels.lanes)
        paired = paired.swapaxes(-1, -2)
    halves = paired.transpose(4, 0, 2, 3, 1).reshape(2, -1, inputs)
    return np.concatenate(halves[:, : -(-outputs // 2)])[:outputs]


class Linear(nnx.Module):
    """Several named maps of the same input, fused into one whose outputs follow each other."""

    def __init__(
        self, source: Source, outputs: Mapping[str, int], inputs: int, bias: bool = False
    ) -> None:
        rows = {f"{name}.weight": n for name, n in outputs.items()}
        self.outputs = sum(outputs.values())
        self.kernels = source.kernels
        self.weight = (
            Constant(jax.device_put(pack(source.stack(rows, inputs), source.kernels)))
            if source.kernels
            else source.variable(rows, inputs)
        )
        self.bias = source.variable({f"{k}.bias": n for k, n in outputs.items()}) if bias else None

    def matrix(self) -> np.ndarray:
        """The weights as [outputs, inputs], on the host."""
        weight = np.asarray(self.weight[...])
        return unpack(weight, self.outputs, self.kernels) if self.kernels else weight

    def __call__(
        self,
        x: jax.Array,  # [B,T,inputs]
        count: jax.Array | None = None,  # [B]: results after a row's first `count` are not needed.
        *,
        norm: Norm | None = None,
        gated: bool = False,  # SwiGLU: the first half of the outputs gates the second.
        residual: jax.Array | None = None,
        skip: int = 0,  # Leaves out this many leading outputs.
    ) -> jax.Array:
        bias = None if self.bias is None else self.bias[...].astype(x.dtype)
        if self.kernels:
            batch, tokens, _ = x.shape
            result = jax.ShapeDtypeStruct((batch, tokens, self.outputs // (1 + gated)), x.dtype)
            return jax.ffi.ffi_call(self.kernels.linear, result)(
                x,
                jnp.full(batch, tokens, jnp.int32) if count is None else count,
                self.weight[...],
                *map(native.optional, (None if norm is None else norm.gain[...], bias, residual)),
                outputs=np.int64(self.outputs),
                gated=gated,
                epsilon=np.float32(0 if norm is None else norm.epsilon),
            )[..., skip:]
        x = x if norm is None else norm(x)
        y = jnp.einsum("...i,oi->...o", x, self.weight[...][skip:].astype(x.dtype), precision=EXACT)
        y = y if bias is None else y + bias[skip:]
        if gated:
            gate, value = jnp.split(y, 2, axis=-1)
            y = jax.nn.silu(gate) * value
        return y if residual is None else residual + y


class Embedding(nnx.Module):
    def __init__(self, table: np.ndarray, dtype: jax.typing.DTypeLike) -> None:
        # To gather from a bf16 table, XLA's CPU back end widens all of it. Integers it leaves be.
        bf16 = table.dtype == jnp.bfloat16
        self.table = Constant(
            jax.device_put(table.view(np.uint16) if bf16 else table.astype(dtype))
        )
        self.dtype = jnp.dtype(dtype)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        rows = jnp.take(self.table[...], tokens, axis=0, mode="clip")
        return (rows.view(jnp.bfloat16) if rows.dtype == jnp.uint16 else rows).astype(self.dtype)
