"""The bytes of KV cache that a token takes, from a model's configuration."""

import math
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from specjax.io.documents import Json, read_json
from specjax.io.errors import UserError, UserNotice, require
from specjax.io.files import local_path

# The architectures that the rules below are known to count rightly. Any other gets a notice.
KNOWN = frozenset(
    """
    bamba cohere cohere2 deepseek_v2 deepseek_v3 ernie4_5 ernie4_5_moe exaone4 falcon falcon_h1
    gemma gemma2 gemma3_text gemma3n_text gemma4_text glm4 glm4_moe gpt2 gpt_bigcode gpt_neox
    gpt_oss granite granitemoe granitemoehybrid jamba kimi_k2 kimi_linear lfm2 llama llama4_text
    minimax minimax_m1 minimax_m2 ministral ministral3 mistral mixtral nemotron nemotron_h olmo2
    olmo3 olmoe opt phi phi3 qwen2 qwen2_moe qwen3 qwen3_5_moe_text qwen3_5_text qwen3_moe
    qwen3_next recurrent_gemma seed_oss smollm3 starcoder2
    """.split()  # noqa: SIM905
)
# Those in which only some layers attend, so that a config must say which.
_HYBRIDS = re.compile(
    r"bamba|jamba|.*hybrid|kimi_linear|minimax(_m1)?$|nemotron_h|qwen3_(5|next)|recurrent"
)
# Keys that change what is cached, in ways that we do not count.
_UNCOUNTED = re.compile(
    r"index(er)?_head_dim|swa_|kv_source|cross_attention_layers|compress_ra|block_configs"
    r"|multi_query_group|key_value_heads_per_layer|num_loops|use_cla"
)
_CACHED = ("attention", "full_attention", "sliding_attention", "chunked_attention", "hybrid",
           "indexed_attention", "deepseek_sparse_attention")  # fmt: skip
_UNCACHED = ("linear_attention", "mamba", "conv", "recurrent", "mlp", "moe")
_LETTERS = {"*": "attention", "M": "mamba", "-": "mlp", "E": "moe"}
_REMEDY = "Give --block_bytes in place of --model."


def _attention_if(condition: bool) -> str:
    return "attention" if condition else "linear_attention"


# Each way that a config says which layers attend: from its value and a layer's index to its kind.
_LAYER_KINDS: dict[str, Callable[[Any, int], str]] = {
    "layer_types": lambda kinds, index: kinds[index],
    "layers_block_type": lambda kinds, index: kinds[index],
    "block_types": lambda cycle, index: cycle[index % len(cycle)],
    "hybrid_override_pattern": lambda letters, index: _LETTERS.get(letters[index], letters[index]),
    "attn_type_list": lambda flags, index: _attention_if(flags[index] == 1),
    "linear_attn_config": lambda own, index: _attention_if(index + 1 in own["full_attn_layers"]),
    "full_attn_idxs": lambda indices, index: _attention_if(index in indices),
    "attn_layer_indices": lambda indices, index: _attention_if(index in indices),
    "full_attention_interval": lambda period, index: _attention_if((index + 1) % period == 0),
    "attn_layer_period": lambda period, index: _attention_if((index + 1) % period == 0),
}


def token_bytes(model: str, bits: int = 16) -> int:
    """`model` is a config.json, its folder or a hub id.

    A sliding-window layer counts in full, because a stored prefix may be resumed at any block.
    """
    path = _config_path(model)
    config = read_json(path)
    try:
        config |= config.get("text_config") or config.get("llm_config") or {}
        values = [_values(_of_layer(config, index, kind)) for index, kind in _cached_layers(config)]
    except UserError as error:
        raise UserError(f"{path} {error} {_REMEDY}") from None
    except (LookupError, TypeError, ValueError, AttributeError):
        raise UserError(f"{path} lists its layers in an unknown way. {_REMEDY}") from None
    require(bool(values), f"{path} has no attention layers. {_REMEDY}")
    total = math.ceil(sum(values) * bits / 8)
    if doubt := _doubt(config):
        warnings.warn(
            f"{path} {doubt}. Its KV cache is counted as {len(values)} layers of ordinary or "
            f"latent attention, {total:,} bytes a token. If your engine reports another size, "
            "give --block_bytes.",
            UserNotice,
            stacklevel=2,
        )
    return total


def _doubt(config: Json) -> str:
    uncounted = [key for key, value in config.items() if value and _UNCOUNTED.match(key)]
    if uncounted:
        return f"sets {', '.join(uncounted)}, whose effect we do not count"
    architecture = config.get("model_type") or config.get("architectures")
    if architecture and str(architecture) not in KNOWN:
        return f"has an architecture that we do not know, {architecture}"
    return ""


def _size(config: Json, *names: str, default: int | None = None) -> int:
    value = next((config[name] for name in names if config.get(name)), default)
    if type(value) is not int or value < 0:
        raise UserError(f"gives no {names[0]}.")
    return value


def _cached_layers(config: Json) -> list[tuple[int, str]]:
    """The index and kind of each layer that stores keys and values of its own."""
    listed = config.get("layer_types") or config.get("layers_block_type")
    names = "num_hidden_layers", "n_layer", "num_layers"
    count = len(listed) if listed else _size(config, *names)
    require(count <= 10_000, f"has {count} layers.")
    count -= _size(config, "num_kv_shared_layers", default=0)  # The last ones read earlier caches.
    key = next((key for key in _LAYER_KINDS if config.get(key)), None)
    is_hybrid = _HYBRIDS.match(str(config.get("model_type")))
    require(bool(key) or not is_hybrid, "does not say which of its layers attend.")
    kinds = [_LAYER_KINDS[key](config[key], i) if key else "attention" for i in range(count)]
    for kind in kinds:
        require(kind in _CACHED + _UNCACHED, f"has {kind} layers, whose KV cache we do not know.")
    return [(index, kind) for index, kind in enumerate(kinds) if kind in _CACHED]


def _of_layer(config: Json, index: int, kind: str) -> Json:
    """The config as one layer sees it. Gemma's leave out sizes that have their default."""
    architecture = str(config.get("model_type"))
    if architecture.startswith("gemma"):
        config = {"head_dim": 256} | config
    if "per_layer_config" in config:
        overrides = config["per_layer_config"] or {}
        return config | {int(layer): own for layer, own in overrides.items()}.get(index, {})
    if architecture.startswith("gemma4") and kind == "full_attention":
        config = config | {"head_dim": _size(config, "global_head_dim", default=512)}
        if config.get("attention_k_eq_v") and config.get("num_global_key_value_heads"):
            config["num_key_value_heads"] = config["num_global_key_value_heads"]
    return config


def _values(layer: Json) -> int:
    """How many numbers a layer stores for a token."""
    if layer.get("kv_lora_rank"):  # Latent attention stores one vector for keys and values.
        return _size(layer, "kv_lora_rank") + _size(layer, "qk_rope_head_dim")
    heads = _size(layer, "num_attention_heads", "n_head")
    key_width = _size(layer, "head_dim", "attention_head_dim", "kv_channels", default=0)
    key_width = key_width or _size(layer, "hidden_size", "n_embd") // heads
    value_width = _size(layer, "v_head_dim", default=key_width)
    # Falcon's newer decoder keeps the flag `multi_query`, and ignores it.
    if layer.get("multi_query") and not layer.get("new_decoder_architecture"):
        return key_width + value_width
    names = "num_key_value_heads", "num_kv_heads", "n_head_kv"
    return (key_width + value_width) * _size(layer, *names, default=heads)


def _config_path(model: str) -> str | Path:
    local = local_path(model)
    if local.is_dir():
        return local / "config.json"
    if local.exists() or model.endswith(".json"):
        return model
    import huggingface_hub

    try:
        return huggingface_hub.hf_hub_download(model, "config.json")
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(
            f"--model={model} is no file or folder, and the hub gave no config.json ({reason})"
        ) from None
