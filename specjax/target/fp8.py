"""FP8 weights, which are widened at load. Activations and the cache are never quantised here."""

from typing import Any

import ml_dtypes
import numpy as np

from specjax.io.documents import Json
from specjax.io.errors import require

TYPES = {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2}
SCALES = ("_scale_inv", "_scale")  # After a weight's name. Both multiply, despite the first's name.
ACTIVATION_SCALES = (
    *(f".{part}_scale" for part in ("input", "output", "activation", "q", "k", "v", "kv", "prob")),
    ".input_scale_ub",
)


def _is_fp8(scheme: Any) -> bool:
    weights = scheme.get("weights") or {}
    return (weights.get("type"), weights.get("num_bits")) == ("float", 8)


def scale_block(document: Json) -> tuple[int, int] | None:
    """The weights that share a scale, if config.json says. Refuses any other quantisation."""
    given = document.get("quantization_config") or document.get("compression_config") or {}
    method = str(given.get("quant_method", "bitsandbytes" if given else "fp8"))
    schemes = list((given.get("config_groups") or {}).values())
    if method == "compressed-tensors":
        dense = (given.get("sparsity_config") or {}).get("format", "dense") == "dense"
        readable = all(map(_is_fp8, schemes)) and dense and not given.get("transform_config")
        method += f" ({given.get('format')})"
    elif method == "modelopt":
        readable = given.get("quant_algo") == "FP8"
        method += f" ({given.get('quant_algo')})"
    else:
        readable = method in ("fp8", "fbgemm_fp8")
    require(
        readable,
        f"quantization_config is {method}, which we do not read. Use the model's FP8 or "
        "unquantised weights",
    )
    blocks = [
        given.get("weight_block_size"),
        *(s["weights"].get("block_structure") for s in schemes),
    ]
    return next(((int(b[0]), int(b[1])) for b in blocks if isinstance(b, list)), None)


def dequantize(
    values: np.ndarray, scales: np.ndarray, block: tuple[int, int] | None, name: str
) -> np.ndarray:
    """`values` [outputs, inputs] in float32, given one scale, or one for each row or block."""
    scales = scales.astype(np.float32).reshape(len(scales) if scales.ndim else 1, -1)
    for axis, (size, count) in enumerate(zip(values.shape[-2:], scales.shape, strict=True)):
        if 1 < count != size:
            step = block[axis] if block else size // count  # The last block may be short.
            require(
                step > 0 and count == -(-size // step),
                f"{name} has shape {list(values.shape)}, which its scales and the config's "
                f"weight_block_size, {block}, do not cover.",
            )
            scales = np.repeat(scales, step, axis).take(range(size), axis)
    # Looking bytes up is several times quicker than converting them.
    table = np.arange(256, dtype=np.uint8).view(values.dtype).astype(np.float32)
    return table[values.view(np.uint8)] * scales
