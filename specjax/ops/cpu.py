"""The back end of our C++ kernels, for float32 on one CPU. It has no gradients."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from specjax.ops import native
from specjax.ops.backend import Backend, Tensors, Top
from specjax.ops.heads import Angles, Heads
from specjax.ops.huge_pages import in_huge_pages
from specjax.ops.matrices import Product, Weight
from specjax.ops.mesh import Mesh, to_host
from specjax.ops.packing import Words, pack, unpack
from specjax.ops.pages import KeysValues, Table
from specjax.ops.quantized import Coding, Quantized, Stored, format_of, joined, to_int8
from specjax.ops.span import Span
from specjax.ops.tuning import Tuning, with_kernels
from specjax.ops.weights import Constant

STRIP = 16  # As in kernels/attention.h.


def _optional(array: jax.Array | None, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """An operand that the kernels may be called without."""
    return jnp.zeros(0, dtype) if array is None else array


def _like(*arrays: jax.Array) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]


def _in_strips(cache: KeysValues) -> bool:
    """Whether the kernels serve this cache. They then keep its keys in an order of their own."""
    return all(size % STRIP == 0 for size in cache[0].shape[2:])


class Packed(Weight):
    """Matrices of one format, fused and laid out for kernels/linear.h."""

    def __init__(
        self,
        matrix: Stored,  # [outputs, inputs], or a stack of them.
        sizes: tuple[int, ...],  # The outputs of each matrix that is fused.
        kernels: native.Kernels,
    ) -> None:
        self.sizes, self.inputs, self.kernels = sizes, matrix.shape[-1], kernels
        self.format = format_of(matrix)
        codes, scales = pack(matrix, kernels)
        self.codes = Constant(in_huge_pages(codes))
        self.scales = nnx.data(Constant(in_huge_pages(scales)) if scales.size else None)

    def multiply(self, product: Product) -> jax.Array:
        x, outputs = product.x, sum(self.sizes)
        rows = x.reshape(len(x), -1, x.shape[-1])
        batch, tokens, _ = rows.shape
        width = outputs // 2 if product.gated else outputs
        result = jax.ShapeDtypeStruct((*x.shape[:-1], width), x.dtype)
        y = jax.ffi.ffi_call(self.kernels.target("Linear"), result)(
            rows,
            jnp.full(batch, tokens, jnp.int32) if product.count is None else product.count,
            self.codes[...],
            _optional(None if self.scales is None else self.scales[...], jnp.uint32),
            _optional(product.gain),
            _optional(jnp.concatenate(list(product.biases)) if product.biases else None),
            _optional(product.residual),
            outputs=np.int64(outputs),
            **{name: np.int32(value) for name, value in self.format._asdict().items()},
            gated=product.gated,
            epsilon=np.float32(product.epsilon),
        )
        return y[..., sum(self.sizes[: product.skip]) :]

    def _fused(self) -> np.ndarray:
        scales = np.zeros(0) if self.scales is None else to_host(self.scales.get_value())
        words = Words(to_host(self.codes.get_value()), scales)
        return np.asarray(unpack(words, self.format, sum(self.sizes), self.inputs, self.kernels))

    def matrix(self) -> np.ndarray:
        return self._fused()[: self.sizes[0]]

    def rounded(self) -> Weight:
        is_stack = self.codes.ndim > 4
        if is_stack or self.format.coding != Coding.FLOATS:
            return self
        return Packed(to_int8(self._fused()), self.sizes, self.kernels)


class Mixed(Weight):
    """Matrices of several formats, such as Q4_K_M's keys and values. Each has its own product."""

    def __init__(self, parts: Sequence[Weight]) -> None:
        self.parts = nnx.List(parts)

    def multiply(self, product: Product) -> jax.Array:
        bare = dataclasses.replace(product, biases=(), gated=False, residual=None, skip=0)
        return product.finish([part.multiply(bare) for part in self.parts[product.skip :]])

    def matrix(self) -> np.ndarray:
        return self.parts[0].matrix()


@dataclasses.dataclass(frozen=True)
class CpuKernels(Backend):
    kernels: native.Kernels

    @classmethod
    def open(cls, dtype: jnp.dtype, head_dim: int, mesh: Mesh | None) -> Backend | None:
        kernels = native.load() if dtype == jnp.float32 and mesh is None else None
        return cls(kernels) if kernels else None

    @property
    def name(self) -> str:
        return "cpu_kernels"

    @property
    def tuning(self) -> Tuning:
        return with_kernels(self.kernels.lanes)

    def min_confidence(self, model: nnx.Module) -> float:
        """Integer weights are read sooner, so one more token is a larger share of a pass."""
        codings = {own.format.coding for _, own in nnx.iter_graph(model) if isinstance(own, Packed)}
        return self.tuning.min_confidence * (2 if codings - {Coding.FLOATS} else 1)

    def hardware(self) -> dict[str, object]:
        return super().hardware() | {"kernel_lanes": self.kernels.lanes}

    def weight(self, source: Tensors, shapes: Mapping[str, tuple[int, int]]) -> Weight:
        parts = [source.stored(name, *shape) for name, shape in shapes.items()]
        if len({part.format if isinstance(part, Quantized) else None for part in parts}) > 1:
            return Mixed([Packed(part, (part.shape[-2],), self.kernels) for part in parts])
        matrix = joined(parts, functools.partial(np.concatenate, axis=len(parts[0].shape) - 2))
        return Packed(matrix, tuple(outputs for outputs, _ in shapes.values()), self.kernels)

    def attend(
        self,
        heads: Heads,
        qkv: jax.Array,
        cache: KeysValues,
        span: Span,
        angles: Angles,
        table: Table = None,
    ) -> tuple[jax.Array, KeysValues]:
        if not _in_strips(cache):
            return super().attend(heads, qkv, cache, span, angles, table)
        batch, tokens, width = qkv.shape
        mixed_shape = (batch, tokens, width - 2 * heads.kv_heads * heads.dim)
        results = [*_like(*cache), jax.ShapeDtypeStruct(mixed_shape, qkv.dtype)]
        causal = jnp.broadcast_to(jnp.tri(tokens, dtype=bool), (batch, tokens, tokens))
        if span.whole:
            causal &= jnp.arange(tokens) >= span.beginnings[..., None]
        keys, values, mixed = jax.ffi.ffi_call(
            self.kernels.target("Attention"), results, input_output_aliases={0: 0, 1: 1}
        )(
            *cache,
            _optional(table, jnp.int32),
            qkv,
            span.start,
            span.count,
            span.positions,
            causal if span.mask is None else span.mask,
            *angles,
            _optional(heads.query_gain),
            _optional(heads.key_gain),
            window=np.int64(heads.window),
            epsilon=np.float32(heads.epsilon),
        )
        return mixed, (keys, values)

    def compact(
        self,
        cache: KeysValues,
        start: jax.Array,
        path: jax.Array,
        count: jax.Array,
        table: Table = None,
    ) -> KeysValues:
        if not _in_strips(cache):
            return super().compact(cache, start, path, count, table)
        keys, values = jax.ffi.ffi_call(
            self.kernels.target("Compact"), _like(*cache), input_output_aliases={0: 0, 1: 1}
        )(*cache, _optional(table, jnp.int32), start, path, count - 1)
        return keys, values

    def _top(self, logits: jax.Array, count: jax.Array, keep: int, totals: bool) -> Top:
        rows = logits.shape[:2]
        results = [
            jax.ShapeDtypeStruct((*rows, keep), jnp.float32),
            jax.ShapeDtypeStruct((*rows, keep), jnp.int32),
            jax.ShapeDtypeStruct(rows if totals else (0,), jnp.float32),
        ]
        return Top(*jax.ffi.ffi_call(self.kernels.target("Top"), results)(logits, count))

    def top(self, logits: jax.Array, count: jax.Array, keep: int) -> Top:
        return self._top(logits, count, min(keep, logits.shape[-1]), totals=True)

    def best(self, logits: jax.Array, count: jax.Array) -> jax.Array:
        return self._top(logits, count, 1, totals=False).columns[..., 0]
