"""A GGUF file's metadata as the folder of a Hugging Face model, with no weights in it.

The rest of us then need know no second format. Parsing a tokenizer takes seconds, so the folder is
kept in the user's cache.
"""

import atexit
import contextlib
import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

from specjax.io.documents import Json
from specjax.io.errors import UserError, require
from specjax.io.files import cache_folder
from specjax.ops.rotary import Rotary
from specjax.target import gguf_tokenizer

TENSORS = "tensors.json"  # For each: its type, shape and offset in the file.
ROPE_FACTORS = "rope_freqs.weight"
_LAYOUT = 1  # Of the folder. Raise it with any change here.
_FAMILIES = {
    "llama": "llama",
    "smollm3": "smollm3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
}
_NEEDED = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_OPTIONAL = {
    "attention.head_count_kv": "num_key_value_heads",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_SCALING = {
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


@contextlib.contextmanager
def refusing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError, IndexError, KeyError, TypeError, OverflowError) as error:
        raise UserError(
            f"{path} is not a GGUF file, or is truncated or damaged ({error}). "
            "Check the path, or copy the file again."
        ) from None


def _under(keys: Json, prefix: str) -> Json:
    return {key.removeprefix(prefix): own for key, own in keys.items() if key.startswith(prefix)}


def _taken(keys: Json, names: dict[str, str]) -> Json:
    return {ours: keys.pop(theirs) for theirs, ours in names.items() if theirs in keys}


def _llama3_scaling(factors: np.ndarray, base: float, path: Path) -> Json:
    """The file has only its effect on each frequency."""
    rotary, head_dim = Rotary(base, "llama3", float(factors.max()), 8192, 1, 4), 2 * len(factors)
    ours = Rotary(base).frequencies(head_dim) / rotary.frequencies(head_dim)
    require(
        np.allclose(factors, ours, rtol=1e-4),
        f"{path} scales RoPE by a {ROPE_FACTORS} that is not Llama 3's, which is all that we read.",
    )
    limits = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
    return {"rope_type": "llama3", "factor": rotary.factor, **limits}


def _config(keys: Json, tensors: dict[str, gguf.ReaderTensor], path: Path) -> Json:
    architecture = keys.get("general.architecture")
    require(
        architecture in _FAMILIES,
        f"{path} has the architecture {architecture}, and we run GGUF files of "
        f"{', '.join(_FAMILIES)}. Give the model that it was converted from.",
    )
    require(
        keys.get("split.count", 1) <= 1,
        f"{path} is one of several parts. Join them with `llama-gguf-split --merge`.",
    )
    own = _under(keys, f"{architecture}.")
    for key in _NEEDED:
        require(key in own, f"{path} lacks the key {architecture}.{key}.")
    config = _taken(own, _NEEDED | _OPTIONAL)
    head_dim = own.pop(
        "attention.key_length", config["hidden_size"] // config["num_attention_heads"]
    )
    rope = {"rope_theta": own.pop("rope.freq_base", 10000.0), **_taken(own, _SCALING)}
    if rope.get("rope_type") == "none":
        rope["rope_type"] = "default"
    if ROPE_FACTORS in tensors:
        rope |= _llama3_scaling(tensors[ROPE_FACTORS].data, rope["rope_theta"], path)
    vocabulary = int(tensors["token_embd.weight"].shape[1])
    implied = dict.fromkeys(("attention.value_length", "rope.dimension_count"), head_dim)
    implied |= {"vocab_size": vocabulary, "attention.causal": True}
    for key, value in own.items():
        require(
            implied.get(key) == value,
            f"{path} has {architecture}.{key} = {value!r:.60}, which we do not apply.",
        )
    ends = (keys.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom"))
    return {
        "model_type": _FAMILIES[str(architecture)],
        "vocab_size": vocabulary,
        "num_key_value_heads": config["num_attention_heads"],
        "head_dim": head_dim,
        "rope_parameters": rope,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "tie_word_embeddings": "output.weight" not in tensors,
        "norm_topk_prob": True,
        "eos_token_id": list(dict.fromkeys(end for end in ends if end is not None)),
        **config,
    }


def _write_card(path: Path, folder: Path) -> None:
    reader = gguf.GGUFReader(path)
    require(reader.byte_order == "I", f"{path} is big-endian. Convert it with gguf-convert-endian.")
    keys = {key: field.contents() for key, field in reader.fields.items()}
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    files = {
        "config.json": _config(keys, tensors, path),
        "generation_config.json": _taken(_under(keys, "general.sampling."), _SAMPLING),
        TENSORS: {
            name: [own.tensor_type.name, own.shape[::-1].tolist(), own.data_offset]
            for name, own in tensors.items()
        },
    }
    if gguf_tokenizer.is_readable(tokenizer := _under(keys, "tokenizer.")):
        files["tokenizer_config.json"] = gguf_tokenizer.write_tokenizer(tokenizer, folder)
    for name, document in files.items():
        (folder / name).write_text(json.dumps(document, default=int))


def card_folder(path: Path) -> Path:
    status = path.stat()
    version = (_LAYOUT, path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    kept = cache_folder("gguf") / hashlib.sha256(repr(version).encode()).hexdigest()[:20]
    if (kept / TENSORS).exists():
        return kept
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with refusing_damage(path):
        _write_card(path, folder)
    with contextlib.suppress(OSError):  # The cache is read-only, or another process was first.
        Path(shutil.copytree(folder, kept.with_suffix(f".{folder.name}"))).rename(kept)
    return kept if kept.exists() else folder
