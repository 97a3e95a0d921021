"""A Llama with a byte-level tokenizer as a GGUF file. llama.cpp's own converter needs PyTorch.

python benchmarks/gguf_target.py MODEL FILE.gguf f16|q8_0|q4_0
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np

from specjax.target.card import open_card
from specjax.target.checkpoint import WEIGHT_FILES, Checkpoint, locate


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | added
    tokens = sorted(ids, key=ids.__getitem__)
    merges = [m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]]
    kinds = [gguf.TokenType.CONTROL if own in added else gguf.TokenType.NORMAL for own in tokens]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges(merges or ["<s> <s>"])  # It needs one.
    gguf.SpecialVocab(folder).add_to_gguf(writer, quiet=True)


def write_target(model: str | Path, path: Path, matrices: str = "f16") -> Path:
    folder = locate(str(model), WEIGHT_FILES, "target")
    shape, checkpoint = open_card(model).config, Checkpoint(folder)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(shape.layers)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.mlp_width)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(shape.epsilon)
    writer.add_rope_freq_base(shape.rotary.base)
    _add_tokenizer(writer, folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shape.layers)
    for name in checkpoint.names:
        tensor = checkpoint.read(name, checkpoint.shape(name)).astype(np.float32)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            halves = tensor.reshape(-1, 2, shape.head_dim // 2, shape.width)
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        kind = gguf.GGMLQuantizationType[matrices.upper() if tensor.ndim == 2 else "F32"]
        theirs = str(names.get_name(name, (".weight",)))
        writer.add_tensor(theirs, gguf.quantize(tensor, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


if __name__ == "__main__":
    write_target(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:])
