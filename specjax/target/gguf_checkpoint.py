"""The tensors of a GGUF file, by the names and in the order of the model it was converted from."""

import collections
import warnings
from collections.abc import Iterator
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np

from specjax.io.documents import read_json
from specjax.io.errors import UserNotice
from specjax.ops.quantized import Stored
from specjax.target import gguf_blocks
from specjax.target.checkpoint import Checkpoint, Place
from specjax.target.gguf_card import ROPE_FACTORS, TENSORS, refusing_damage

_FLOATS = {"F32": "<f4", "F16": "<f2", "BF16": ml_dtypes.bfloat16}
_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_gate_inp": "mlp.gate",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_exps": f"mlp.experts.#.{part}_proj" for part in ("gate", "up", "down")},
}
# Their RoPE there pairs channel 2i with 2i + 1, and ours i with i + E/2.
_INTERLEAVED = ("llama", "smollm3")


def _bytes_shape(place: Place) -> tuple[int, ...]:
    return gguf.quant_shape_to_byte_shape(place.shape, gguf.GGMLQuantizationType[place.dtype])


def _renamed(name: str, place: Place) -> Iterator[tuple[str, Place]]:
    """A layer's experts are one tensor there."""
    *layer, stem, leaf = ["", *name.split(".")]
    home = f"model.layers.{layer[-1]}." if "blk" in layer else ""
    ours = f"{home}{_NAMES[stem]}.{leaf}" if stem in _NAMES else name
    if "#" not in ours:
        yield ours, place
        return
    experts, rows, size = _bytes_shape(place)
    for n in range(experts):
        own = place._replace(shape=place.shape[1:], offset=place.offset + n * rows * size)
        yield ours.replace("#", str(n)), own


class GgufCheckpoint(Checkpoint):
    def __init__(self, file: Path, card_folder: Path) -> None:
        config, tensors = read_json(card_folder / "config.json"), read_json(card_folder / TENSORS)
        self._folder, self._stored, self._samples = file, {}, {}
        self._head_dim = config["head_dim"]
        self._is_interleaved = config["model_type"] in _INTERLEAVED
        tensors.pop(ROPE_FACTORS, None)  # The config has its meaning.
        for name, (kind, shape, offset) in tensors.items():
            self._stored |= _renamed(name, Place(file, kind, tuple(shape), offset))
        kinds = collections.Counter(kind for kind, _, _ in tensors.values())
        if others := sorted(kinds.keys() - _FLOATS.keys() - gguf_blocks.KEPT.keys()):
            message = (
                f"{file} has {sum(map(kinds.__getitem__, others))} tensors in {', '.join(others)}, "
                f"which are widened to float32. {', '.join(gguf_blocks.KEPT)} stay quantised."
            )
            warnings.warn(message, UserNotice, stacklevel=2)

    def _decoded(self, place: Place) -> Stored:
        shape = _bytes_shape(place)
        data = np.fromfile(place.file, np.uint8, np.prod(shape), offset=place.offset).reshape(shape)
        if place.dtype in gguf_blocks.KEPT and len(shape) == 2:
            return gguf_blocks.decode(data, place.dtype)
        if place.dtype not in _FLOATS:
            return gguf.dequantize(data, gguf.GGMLQuantizationType[place.dtype])
        return data.view(_FLOATS[place.dtype])

    def _tensor(self, name: str) -> Stored:
        place = self._stored[name]
        with refusing_damage(place.file):
            tensor = self._decoded(place)
        if self._is_interleaved and name.rsplit(".", 2)[-2] in ("q_proj", "k_proj"):
            rows = np.arange(place.shape[0]).reshape(-1, self._head_dim // 2, 2)
            return tensor[rows.swapaxes(1, 2).ravel()]
        return tensor
