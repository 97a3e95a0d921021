"""Tiny GGUF targets in any type, with random codes, beside the model that they stand for."""

import json

import gguf
import numpy as np
import safetensors.numpy

from tests import tiny

# Where each type keeps its float16 scales, and how large they are made.
_HALVES = {"Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,), "Q4_1": (0, 2)}
_SIZES = {"Q8_0": 1e-3, "Q4_K": 3e-4, "Q5_K": 1.5e-4, "Q6_K": 6e-5}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8}


def random_blocks(kind, outputs, inputs, seed=0):
    rng = np.random.default_rng(seed)
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = rng.integers(256, size=(outputs * inputs // weights, size), dtype=np.uint8)
    for place, factor in zip(_HALVES.get(kind, (0,)), (1, 8), strict=False):
        scales = rng.uniform(0.5, 1, (len(blocks), 1)) * _SIZES.get(kind, 1e-2) * factor
        blocks[:, place : place + 2] = np.float16(scales).view(np.uint8)
    return blocks.reshape(outputs, -1)


def write_pair(folder, kinds, architecture="llama", keys=(), tokenizer=True, **shape):
    """The file, and a folder with its values in float32. Matrices take the `kinds` in turn."""
    twin = tiny.write_target(folder / "twin", **WIDE | shape)
    config = json.loads((twin / "config.json").read_text())
    tensors = safetensors.numpy.load_file(twin / "model.safetensors")
    writer = gguf.GGUFWriter(folder / "model.gguf", architecture)
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    stated = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": head_dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": config.get("rope_theta", 1e4),
        **dict(keys),
    }
    for key, value in stated.items():
        writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    if tokenizer:
        _add_tokenizer(writer, twin)
    known = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    names, stacks = gguf.get_tensor_name_map(known[architecture], stated["block_count"]), {}
    for number, name in enumerate(sorted(tensors)):
        data, kind, is_expert = tensors[name], gguf.GGMLQuantizationType.F32, ".experts." in name
        if data.ndim == 2 and not name.endswith("mlp.gate.weight"):
            kind = gguf.GGMLQuantizationType[kinds[0 if is_expert else number % len(kinds)]]
            data = random_blocks(kind.name, *data.shape, number)
            tensors[name] = gguf.dequantize(data, kind)
        if architecture in ("llama", "smollm3") and name.split(".")[-2] in ("q_proj", "k_proj"):
            data = (
                data.reshape(-1, 2, head_dim // 2, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
            )
        parts = name.split(".")
        shared = ".".join(parts[:5] + parts[6:]) if is_expert else name
        stacks.setdefault((names.get_name(shared, (".weight", ".bias")), kind), []).append(data)
    for (name, kind), parts in stacks.items():
        writer.add_tensor(name, np.stack(parts) if "_exps" in name else parts[0], raw_dtype=kind)
    if scaling := config.get("rope_scaling"):
        writer.add_tensor("rope_freqs.weight", _llama3_factors(scaling["factor"], head_dim))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    safetensors.numpy.save_file(tensors, twin / "model.safetensors")
    return folder / "model.gguf", twin


def _llama3_factors(factor, head_dim):
    turns = 8192 * 1e4 ** (-np.arange(0, head_dim, 2) / head_dim) / (2 * np.pi)
    kept = np.clip((turns - 1) / 3, 0, 1)
    return np.float32(1 / ((1 - kept) / factor + kept))


def _add_tokenizer(writer, folder):
    document = json.loads((folder / "tokenizer.json").read_text())
    added = {token["content"]: token for token in document["added_tokens"]}
    tokens = [*sorted(vocab := document["model"]["vocab"], key=vocab.get), *added]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([(3 if added[t]["special"] else 4) if t in added else 1 for t in tokens])
    writer.add_eos_token_id(259)
    writer.add_chat_template(tiny.TEMPLATE)
