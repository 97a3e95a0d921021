"""The sizes of a language model of any architecture, as those of a plain decoder."""

import contextlib
import dataclasses
from pathlib import Path

from specjax.chat.tokenizer import import_transformers
from specjax.io import limits
from specjax.io.documents import Json, validated
from specjax.io.errors import require
from specjax.ops.rotary import Rotary
from specjax.target.architecture import Conventions
from specjax.target.conventions import read_conventions
from specjax.target.keys import text_part
from specjax.target.shape import DecoderConfig

# What older families, and those with code of their own, call each size.
_SYNONYMS = {
    "vocab_size": ("padded_vocab_size",),
    "hidden_size": ("n_embd", "d_model", "dim"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads"),
    "rms_norm_eps": ("layer_norm_epsilon", "layer_norm_eps", "norm_eps", "norm_epsilon"),
    "max_position_embeddings": ("n_positions", "max_seq_len", "seq_length", "model_max_length"),
}


@dataclasses.dataclass(frozen=True)
class _Sizes:
    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    max_position_embeddings: int = 2**20  # A recurrent model has no limit.
    num_attention_heads: int = 0
    num_key_value_heads: int = 0
    head_dim: int = 0
    intermediate_size: int = 0
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False


def _defaults(folder: Path) -> Json:
    """What transformers assumes where the file is silent, if it knows the architecture."""
    loader = import_transformers().AutoConfig
    with contextlib.suppress(Exception):  # Its validators raise types of their own.
        return text_part(loader.from_pretrained(folder, trust_remote_code=False).to_dict())
    return {}


def read_sizes(folder: Path, document: Json, where: str) -> tuple[DecoderConfig, Conventions]:
    """Enough to render a log, and to shape a drafter. It does not describe the model's layers."""
    keys = _defaults(folder) | text_part(document)
    stated = {key: value for key, value in keys.items() if isinstance(value, int | float)}
    for key, synonyms in _SYNONYMS.items():
        if found := [stated[name] for name in (key, *synonyms) if name in stated]:
            stated[key] = found[0]
    sizes = validated(_Sizes, stated, where, strict=False)
    width, layers = sizes.hidden_size, sizes.num_hidden_layers
    for name in _SYNONYMS.keys() - {"num_attention_heads"}:
        require(getattr(sizes, name) > 0, f"{where}: {name} must be positive.")
    require(layers <= limits.LAYERS, f"{where}: num_hidden_layers is over {limits.LAYERS}.")
    rope = keys.get("rope_scaling") or keys.get("rope_parameters")
    rope = rope if isinstance(rope, dict) else {}
    rope = stated | rope.get("full_attention", rope)
    context = sizes.max_position_embeddings
    if rope.get("rope_type", rope.get("type")) == "yarn":
        original = rope.get("original_max_position_embeddings") or context
        context = max(context, int(original * (rope.get("factor") or 1)))
    heads = sizes.num_attention_heads or max(1, width // 128)
    config = DecoderConfig(
        vocabulary=sizes.vocab_size,
        width=width,
        mlp_width=sizes.intermediate_size or 3 * width,
        heads=heads,
        kv_heads=sizes.num_key_value_heads or heads,
        head_dim=sizes.head_dim or width // heads,
        windows=(0,) * layers,
        context=context,
        epsilon=sizes.rms_norm_eps,
        rotary=Rotary(float(rope.get("rope_theta") or 1e4)),
        tied_head=sizes.tie_word_embeddings,
    )
    return config, read_conventions(keys, width, where)
