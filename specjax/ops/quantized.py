"""Quantised matrices on the host. NumPy takes one as the float32 values that it stands for."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

BLOCK = 32  # Inputs that the kernels round together.
FP8 = np.dtype(ml_dtypes.float8_e4m3fn)


class Coding(enum.IntEnum):
    FLOATS = 0  # A weight is scale · code.
    SYMMETRIC = 1  # scale · (code − half the codes' range)
    TWO_LEVEL = 2  # scale · factor · code − offset · factor, as in llama.cpp's K types.


class Format(NamedTuple):
    coding: Coding
    bits: int  # That a code takes in memory.
    group: int = 0  # Inputs that share a scale, or a factor. 0 if there are none.


Q8_0 = Format(Coding.SYMMETRIC, 8, BLOCK)


@dataclasses.dataclass(frozen=True)
class Quantized:
    """Every array leads with [..., outputs]."""

    format: Format
    codes: np.ndarray  # [O,I]: uint8, or FP8.
    scales: np.ndarray  # [O,groups], or with two levels [O,I/256,2]: the scale and the offset.
    factors: np.ndarray | None = None  # [O,groups,2] in int8.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def arrays(self) -> list[np.ndarray]:
        return [x for x in (self.codes, self.scales, self.factors) if x is not None]

    def __getitem__(self, rows: Any) -> "Quantized":
        return Quantized(self.format, *(x[rows] for x in self.arrays))

    def affine(self) -> np.ndarray:
        """[O,groups,2]: a weight is its group's first number times its code, less the second."""
        if self.factors is not None:
            shared = np.repeat(self.scales, 256 // self.format.group, axis=-2)
            return shared * self.factors
        middle = 0 if self.format.coding == Coding.FLOATS else 2 ** (self.format.bits - 1)
        return self.scales[..., None] * np.array([1, middle], np.float32)

    def take(self, places: np.ndarray) -> np.ndarray:
        """As NumPy's, of a matrix."""
        rows, columns = np.divmod(places, self.shape[1])
        affine = self.affine()[rows, columns // self.format.group]
        return self.codes[rows, columns].astype(np.float32) * affine[:, 0] - affine[:, 1]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        # Looking bytes up is several times quicker than converting FP8.
        table = np.arange(256, dtype=np.uint8).view(self.codes.dtype).astype(np.float32)
        values = widened(table[self.codes.view(np.uint8)], self.affine(), self.format.group)
        return values.astype(dtype or np.float32, copy=False)


Stored = np.ndarray | Quantized


def widened(codes: Any, affine: Any, group: int) -> Any:
    """The values of float32 `codes` [...,I], in NumPy or in JAX. The last group may be short."""
    scale, offset = (affine[..., i].repeat(group, -1)[..., : codes.shape[-1]] for i in range(2))
    return codes * scale - offset


def format_of(matrix: Stored) -> Format:
    if isinstance(matrix, Quantized):
        return matrix.format
    return Format(Coding.FLOATS, 16 if matrix.dtype == ml_dtypes.bfloat16 else 32)


def joined(parts: Sequence[Stored], join: Callable[[list[np.ndarray]], np.ndarray]) -> Stored:
    """`join` of the parts. They stay quantised if they are all so in one format."""
    quantized = [part for part in parts if isinstance(part, Quantized)]
    if len(quantized) < len(parts) or len({part.format for part in quantized}) > 1:
        return join([np.asarray(part) for part in parts])
    arrays = zip(*(part.arrays for part in quantized), strict=True)
    return Quantized(quantized[0].format, *(join(list(own)) for own in arrays))


def to_int8(matrix: np.ndarray) -> Quantized:
    """Rounded as Q8_0 is, but with float32 scales."""
    outputs, inputs = matrix.shape
    padded = np.pad(matrix.astype(np.float32), ((0, 0), (0, -inputs % BLOCK)))
    blocks = padded.reshape(outputs, -1, BLOCK)
    scales = np.maximum(np.abs(blocks).max(-1) / 127, np.float32(1e-30))
    codes = (np.rint(blocks / scales[..., None]) + 128).astype(np.uint8)
    return Quantized(Q8_0, codes.reshape(outputs, -1)[:, :inputs], scales)
