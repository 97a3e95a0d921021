"""A weight: matrices in the form that a back end multiplies, dense or quantised."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from specjax.ops.mesh import DATA, Mesh, constrain, to_host
from specjax.ops.quantized import widened

# Accelerators otherwise multiply float32 in fewer bits. It changes nothing for bf16.
EXACT = jax.lax.Precision.HIGHEST


def unit_rms(x: jax.Array, epsilon: float) -> jax.Array:
    """Scales the last axis to a root mean square of 1. bf16 is too coarse for the mean."""
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + epsilon)).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class Product:
    """A matrix product, with the steps around it that a kernel may do in the same pass."""

    x: jax.Array  # [B,...,inputs]
    count: jax.Array | None  # [B]: results after a row's first `count` are not needed.
    gain: jax.Array | None  # [inputs]: if given, `x` is first normalised, with `epsilon`.
    epsilon: float
    biases: Sequence[jax.Array]  # One for each matrix, or none.
    gated: bool  # SwiGLU: the first of two matrices gates the second.
    residual: jax.Array | None  # Is added last.
    skip: int  # Leaves out this many leading matrices.

    def normalized(self) -> jax.Array:
        x = self.x
        return x if self.gain is None else unit_rms(x, self.epsilon) * self.gain.astype(x.dtype)

    def finish(self, outputs: Sequence[jax.Array]) -> jax.Array:
        """From the bare product with each matrix that is not skipped."""
        if self.biases:
            outputs = [y + bias for y, bias in zip(outputs, self.biases[self.skip :], strict=True)]
        y = jax.nn.silu(outputs[0]) * outputs[1] if self.gated else jnp.concatenate(outputs, -1)
        return y if self.residual is None else self.residual + y


class Weight(nnx.Module):
    """Matrices [outputs, inputs] of the same input, whose outputs follow each other."""

    mesh: Mesh | None = None  # Over which its products are split by row.

    def multiply(self, product: Product) -> jax.Array:
        raise NotImplementedError

    def matrix(self) -> np.ndarray:
        """The values that the first matrix stands for, on the host."""
        raise NotImplementedError

    def rounded(self) -> "Weight":
        """With int8 values, where that is quicker to multiply."""
        return self


class Coded(nnx.Module):
    """A quantised matrix as plain arrays. Indexing it gives those rows in float32."""

    def __init__(self, codes: nnx.Variable, affine: nnx.Variable, group: int) -> None:
        self.codes, self.affine, self.group = codes, affine, group

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Any) -> jax.Array:
        return widened(self.codes[rows].astype(jnp.float32), self.affine[rows], self.group)

    def get_value(self) -> np.ndarray:
        codes, affine = (to_host(x.get_value()) for x in (self.codes, self.affine))
        return widened(codes.astype(np.float32), affine, self.group)


class Dense(Weight):
    """Plain arrays. They stay apart, so that each can be trained and sharded by its own name."""

    def __init__(self, parts: Mapping[str, nnx.Variable | Coded], mesh: Mesh | None) -> None:
        self.parts, self.mesh = nnx.List(parts.values()), mesh

    @property
    def is_quantized(self) -> bool:
        return any(isinstance(part, Coded) for part in self.parts)

    def multiply(self, product: Product) -> jax.Array:
        x, outputs = product.normalized(), []
        for index in range(product.skip, len(self.parts)):
            matrix = self.parts[index][...].astype(x.dtype)
            y = jnp.einsum("...i,oi->...o", x, matrix, precision=EXACT)
            outputs.append(constrain(self.mesh, y, DATA))
        return product.finish(outputs)

    def matrix(self) -> np.ndarray:
        return to_host(self.parts[0].get_value())


class Fused(Weight):
    """Plain matrices as one, so that they make one product."""

    def __init__(self, dense: Dense) -> None:
        parts = [part.get_value() for part in dense.parts]
        self.edges = (0, *itertools.accumulate(part.shape[-2] for part in parts))
        if isinstance(first := parts[0], jax.ShapeDtypeStruct):
            shape = (*first.shape[:-2], self.edges[-1], first.shape[-1])
            self.whole = nnx.Variable(first.update(shape=shape))
        else:
            self.whole = nnx.Variable(jnp.concatenate(parts, -2))

    def _product(self, x: jax.Array, matrix: jax.Array, count: jax.Array | None) -> jax.Array:
        return jnp.einsum("...i,oi->...o", x, matrix, precision=EXACT)

    def multiply(self, product: Product) -> jax.Array:
        x, (first, *later, _) = product.normalized(), self.edges[product.skip :]
        y = self._product(x, self.whole[...][..., first:, :].astype(x.dtype), product.count)
        return product.finish(jnp.split(y, [edge - first for edge in later], axis=-1))

    def matrix(self) -> np.ndarray:
        return to_host(self.whole.get_value())[: self.edges[1]]


class Grouped(Fused):
    """A stack of experts' matrices. A product has one row of tokens, sorted by expert, and its
    `count` is how many each expert has.
    """

    def __init__(self, dense: Dense, backend: Any) -> None:
        super().__init__(dense)
        self.backend = backend

    def _product(self, x: jax.Array, matrix: jax.Array, count: jax.Array | None) -> jax.Array:
        return self.backend.multiply_groups(x[0], matrix, count)[None]
