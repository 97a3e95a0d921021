"""A drafter as a GGUF file. To the rest of us its tensors have their released names and forms."""

import functools
import json
import re
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType as TensorType
from gguf import GGUFValueType as ValueType

from specjax.drafters.blueprint import NetworkConfig
from specjax.formats.gguf_keys import ARCHITECTURE, MASK_TOKEN, read_network, rope_factors
from specjax.formats.tensor_names import Tensors
from specjax.io.documents import Json
from specjax.io.errors import require
from specjax.io.files import replacing
from specjax.target.gguf_card import refusing_damage

SUFFIX, IN_A_FOLDER = ".gguf", "drafter.gguf"
_OURS = "specjax"  # Of the keys that start so, those that are records are stored as JSON.
_TOKENS, _FACTORS = "tokenizer.ggml.tokens", "rope_freqs.weight"
_SUCCESSORS = "candidate_selector.successor_codebook"

# The beginnings of released names, and llama.cpp's. # is a layer's number.
_SHARED_NAMES = {
    "embed_tokens.": "token_embd.",
    "lm_head.": "output.",
    "norm.": "output_norm.",
    "layers.#.input_layernorm.": "blk.#.attn_norm.",
    "layers.#.post_attention_layernorm.": "blk.#.ffn_norm.",
    "layers.#.self_attn.o_proj.": "blk.#.attn_output.",
    **{f"layers.#.self_attn.{part}_proj.": f"blk.#.attn_{part}." for part in "qkv"},
    **{f"layers.#.mlp.{part}_proj.": f"blk.#.ffn_{part}." for part in ("gate", "up", "down")},
}
_NAMES = {
    "eagle3": {
        **_SHARED_NAMES,
        "input_norm.": "enc.output_norm.",
        "layers.#.hidden_norm.": "blk.#.attn_norm_2.",
    },
    "dflash": {
        **_SHARED_NAMES,
        "hidden_norm.": "enc.output_norm.",
        **{f"layers.#.self_attn.{part}_norm.": f"blk.#.attn_{part}_norm." for part in "qk"},
        "markov_head.markov_w": "markov_w",
        "confidence_head.proj.": "conf_proj.",
        "layers.#.attention_conv.base_kernel": "blk.#.attn_conv_base",
        "layers.#.attention_conv.kernel_projection.": "blk.#.attn_conv_proj.",
        "layers.#.mlp_conv.base_kernel": "blk.#.ffn_conv_base",
        "layers.#.mlp_conv.kernel_projection.": "blk.#.ffn_conv_proj.",
        "candidate_selector.predecessor_codebook": "selector_predecessor.weight",
        _SUCCESSORS: "selector_successor.weight",
        "candidate_selector.hidden_projection.": "selector_hidden.",
    },
}
# What becomes Q8_0. Not fc: ggml would round its input too, where a few channels dwarf the rest.
_ROUNDED = re.compile(r"output\.weight|blk\.\d+\.(attn_([qkv]|output)|ffn_(gate|up|down))\.weight")


def _renamed(tensors: Tensors, names: dict[str, str]) -> Tensors:
    def rename(name: str) -> str:
        for old, new in names.items():
            if found := re.match(re.escape(old).replace(r"\#", r"(\d+)"), name):
                return found.expand(new.replace("#", r"\1")) + name[found.end() :]
        return name

    return {rename(name): tensor for name, tensor in tensors.items()}


def _paired_otherwise(tensors: Tensors, document: Json, head: tuple[int, int]) -> Tensors:
    """Transposes each `head` of EAGLE-3's queries and keys.

    Its RoPE there pairs channel 2i with 2i + 1, and ours i with i + E/2.
    """
    names = {f"layers.0.self_attn.{part}_proj.weight" for part in "qk"}
    return tensors | {
        name: own.reshape(-1, *head, own.shape[-1]).swapaxes(1, 2).reshape(own.shape)
        for name, own in tensors.items()
        if name in names and document[ARCHITECTURE] == "eagle3"
    }


def _for_llama_cpp(tensors: Tensors, document: Json, network: NetworkConfig) -> Tensors:
    shape = network.decoder
    tensors = _paired_otherwise(tensors, document, (2, shape.head_dim // 2))
    if tensors.pop("t2d", None) is not None:
        ids = tensors["d2t"] = tensors["d2t"] + np.arange(len(tensors["d2t"]))  # Not offsets.
        if (pruned := tensors.get(_SUCCESSORS)) is not None:  # It is looked up by token.
            tensors[_SUCCESSORS] = np.zeros_like(pruned, shape=(shape.vocabulary, pruned.shape[1]))
            tensors[_SUCCESSORS][ids] = pruned
    if (factors := rope_factors(shape)) is not None:
        tensors[_FACTORS] = factors
    return _renamed(tensors, _NAMES[document[ARCHITECTURE]])


def _from_llama_cpp(tensors: Tensors, document: Json, where: Path) -> Tensors:
    shape = read_network(document, str(where)).decoder
    factors, known = tensors.pop(_FACTORS, 1), rope_factors(shape)
    require(
        np.allclose(factors, 1 if known is None else known),
        f"{where} scales RoPE by {_FACTORS}, which we read only in our own exports. Give the "
        "drafter that it was converted from.",
    )
    names = {theirs: released for released, theirs in _NAMES[document[ARCHITECTURE]].items()}
    tensors = _paired_otherwise(_renamed(tensors, names), document, (shape.head_dim // 2, 2))
    if (ids := tensors.get("d2t")) is not None:
        tensors["d2t"] = ids - np.arange(len(ids))
        if _SUCCESSORS in tensors:
            tensors[_SUCCESSORS] = np.take(tensors[_SUCCESSORS], ids, 0, mode="clip")
    return tensors


def _encoded(name: str, tensor: np.ndarray, int8: bool) -> tuple[np.ndarray, TensorType | None]:
    """Matrices keep their type. ggml adds and multiplies everything else in float32."""
    if tensor.ndim != 2:
        return (tensor if name == "d2t" else tensor.astype(np.float32)), None
    block, _ = gguf.GGML_QUANT_SIZES[TensorType.Q8_0]
    if int8 and _ROUNDED.fullmatch(name) and tensor.shape[1] % block == 0:
        return gguf.quantize(tensor.astype(np.float32), TensorType.Q8_0), TensorType.Q8_0
    if int8 or tensor.dtype == ml_dtypes.bfloat16:
        return np.ascontiguousarray(tensor, ml_dtypes.bfloat16).view(np.uint8), TensorType.BF16
    return np.ascontiguousarray(tensor), None


def write(path: Path, document: Json, tensors: Tensors, int8: bool = False) -> None:
    """`document` is what `gguf_keys.py` writes. With `int8`, matrices are Q8_0 or bfloat16."""
    network = read_network(document, str(path))
    # llama.cpp passes a drafter token ids alone, but takes their number and the mask token from a
    # tokenizer. Numbers for names suit a target of any family.
    tokens = [f"<{token}>" for token in range(network.decoder.vocabulary)]
    tokenizer = {"tokenizer.ggml.model": "llama", _TOKENS: tokens}
    with replacing(path) as scratch:
        writer = gguf.GGUFWriter(scratch, document[ARCHITECTURE])
        for key, value in (document | tokenizer).items():
            if isinstance(value, dict):
                writer.add_string(key, json.dumps(value))
            elif "." in key and key != ARCHITECTURE:
                kind = ValueType.UINT32 if type(value) is int else ValueType.get_type(value)
                writer.add_key_value(key, value, kind)
        for name, tensor in _for_llama_cpp(tensors, document, network).items():
            data, encoding = _encoded(name, tensor, int8)
            writer.add_tensor(name, data, raw_dtype=encoding)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


@functools.lru_cache(1)  # A tokenizer takes seconds to parse.
def _parsed(path: Path, *version: int) -> tuple[Json, list[gguf.ReaderTensor]]:
    reader = gguf.GGUFReader(path)
    document = {
        key: json.loads(value) if key.startswith(_OURS) and isinstance(value, str) else value
        for key, field in reader.fields.items()
        if not key.startswith(("GGUF.", "tokenizer.")) or key == MASK_TOKEN
        for value in [field.contents()]
    }
    rows = {tensor.name: int(tensor.shape[0]) for tensor in reader.tensors}
    count = len(reader.fields[_TOKENS].data)
    sizes = {
        "token_count": count,
        "draft_vocab_size": rows.get("d2t", count),
        "markov_rank": rows.get("markov_w1.weight", 0),
    }
    return {ARCHITECTURE: None} | document | sizes, reader.tensors


def _open(path: Path) -> tuple[Json, list[gguf.ReaderTensor]]:
    with refusing_damage(path):
        status = path.stat()
        return _parsed(path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns)


def read_metadata(path: Path) -> Json:
    return _open(path)[0]


def _decoded(tensor: gguf.ReaderTensor) -> np.ndarray:
    if tensor.tensor_type == TensorType.BF16:
        return tensor.data.view(ml_dtypes.bfloat16)
    is_quantized = tensor.data.dtype == np.uint8
    return gguf.dequantize(tensor.data, tensor.tensor_type) if is_quantized else tensor.data


def read_tensors(path: Path) -> Tensors:
    document, stored = _open(path)
    return _from_llama_cpp({tensor.name: _decoded(tensor) for tensor in stored}, document, path)
