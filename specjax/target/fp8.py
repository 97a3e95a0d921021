"""FP8 weights. Activations and the KV cache are never quantised here."""

import dataclasses
import math

import ml_dtypes
import numpy as np

from specjax.io.documents import Json, validated
from specjax.io.errors import require
from specjax.ops.quantized import FP8, Coding, Format, Quantized, Stored

TYPES = {"F8_E4M3": FP8, "F8_E5M2": ml_dtypes.float8_e5m2}
SCALES = ("_scale_inv", "_scale")  # After a weight's name. Both multiply, despite the first's name.
ACTIVATION_SCALES = (
    *(f".{part}_scale" for part in ("input", "output", "activation", "q", "k", "v", "kv", "prob")),
    ".input_scale_ub",
)


@dataclasses.dataclass(frozen=True)
class _Weights:
    type: str = ""
    num_bits: int = 0
    block_structure: tuple[int, int] | str | None = None


@dataclasses.dataclass(frozen=True)
class _Scheme:
    weights: _Weights | None = None


@dataclasses.dataclass(frozen=True)
class _Quantization:
    quant_method: str = "bitsandbytes"  # Its older configs name none.
    format: str | None = None
    quant_algo: str | None = None
    weight_block_size: tuple[int, int] | None = None
    config_groups: dict[str, _Scheme] | None = None
    sparsity_config: Json | None = None
    transform_config: Json | None = None


def scale_block(document: Json) -> tuple[int, int] | None:
    """The weights that share a scale, if config.json says. Refuses any other quantisation."""
    stated = document.get("quantization_config") or document.get("compression_config")
    if not stated:
        return None
    given = validated(_Quantization, stated, "quantization_config", strict=False)
    method = given.quant_method
    weights = [scheme.weights or _Weights() for scheme in (given.config_groups or {}).values()]
    if method == "compressed-tensors":
        dense = (given.sparsity_config or {}).get("format", "dense") == "dense"
        are_fp8 = all((own.type, own.num_bits) == ("float", 8) for own in weights)
        readable = are_fp8 and dense and not given.transform_config
        method += f" ({given.format})"
    elif method == "modelopt":
        readable = given.quant_algo == "FP8"
        method += f" ({given.quant_algo})"
    else:
        readable = method in ("fp8", "fbgemm_fp8")
    require(
        readable,
        f"quantization_config is {method}, which we do not read. Use the model's FP8 or "
        "unquantised weights",
    )
    blocks = [given.weight_block_size, *(own.block_structure for own in weights)]
    return next((block for block in blocks if isinstance(block, tuple)), None)


def scaled(
    values: np.ndarray, scales: np.ndarray, block: tuple[int, int] | None, name: str
) -> Stored:
    """`values` [outputs, inputs] with one scale, or one for each row or block."""
    scales = scales.astype(np.float32).reshape(len(scales) if scales.ndim else 1, -1)
    steps = []
    for axis, (size, count) in enumerate(zip(values.shape, scales.shape, strict=True)):
        step = block[axis] if block and 1 < count != size else size // count
        require(
            step > 0 and count == math.ceil(size / step),  # The last block may be short.
            f"{name} has shape {list(values.shape)}, which its scales and the config's "
            f"weight_block_size, {block}, do not cover.",
        )
        steps.append(step)
    by_row = np.repeat(scales, steps[0], 0)[: len(values)]
    matrix = Quantized(Format(Coding.FLOATS, 8, steps[1]), values, by_row)
    suits_kernels = values.dtype == FP8 and (scales.shape[1] == 1 or steps[1] % 16 == 0)
    return matrix if suits_kernels else np.asarray(matrix)
