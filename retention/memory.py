"""The bytes of KV cache that a token takes, from a model's configuration."""

from pathlib import Path
from typing import Any

from specjax.io.documents import read_json
from specjax.io.errors import UserError

_STATEFUL = ("linear", "mamba", "conv", "recurrent")  # Layers that keep a state, not a cache.


def token_bytes(model: str, bits: int = 16) -> int:
    """`model` is a config.json, its folder or a hub id.

    A sliding-window layer counts in full, because a stored prefix may be resumed at any block.
    """
    path = _config_path(model)
    config = read_json(path)
    config = config | (config.get("text_config") or config.get("llm_config") or {})

    def field(*names: str) -> int:
        value: Any = next((config[name] for name in names if config.get(name)), None)
        if type(value) is not int or value < 0:
            raise UserError(f"{path} gives no {names[0]}. Give --block_bytes in place of --model.")
        return value

    kinds = config.get("layer_types") or config.get("layers_block_type")
    if kinds:
        layers = sum(not any(word in kind for word in _STATEFUL) for kind in kinds)
    else:
        layers = field("num_hidden_layers", "n_layer", "num_layers")
        layers //= config.get("full_attention_interval") or config.get("attn_layer_period") or 1
    if config.get(
        "kv_lora_rank"
    ):  # Latent attention stores one vector in place of keys and values.
        values = field("kv_lora_rank") + field("qk_rope_head_dim")
    else:
        heads = field("num_attention_heads", "n_head")
        width = (
            field("head_dim") if config.get("head_dim") else field("hidden_size", "n_embd") // heads
        )
        stored = 1 if config.get("multi_query") else heads
        values = 2 * width * (config.get("num_key_value_heads") or stored)
    if not layers:
        raise UserError(f"{path} has no attention layers. Give --block_bytes in place of --model.")
    return -(-layers * values * bits // 8)


def _config_path(model: str) -> str | Path:
    local = Path(model).expanduser()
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
