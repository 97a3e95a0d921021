"""A tokenizer's files: whether a folder has them, what they say, and loading them."""

import os
from pathlib import Path
from typing import Any

from specjax.io.documents import Json, read_json
from specjax.io.errors import UserError, require

TOKENIZER_FILES = ("tokenizer*", "*_tokens*.json", "vocab.json", "merges.txt", "chat_template.*")


def has_tokenizer(folder: Path) -> bool:
    return any((folder / n).exists() for n in ("tokenizer.json", "tokenizer.model", "vocab.json"))


def import_transformers() -> Any:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would miss PyTorch.
    import transformers

    return transformers


def load_tokenizer(source: Path | str) -> Any:
    """Of a folder, or of whatever a string names to transformers."""
    require(
        isinstance(source, str) or has_tokenizer(source),
        f"{source} has no tokenizer.json, so it takes token ids but not text. Copy the model's "
        "tokenizer files there.",
    )
    loader = import_transformers().AutoTokenizer
    try:
        # With tekken.json and mistral-common it would choose a back end that has no template.
        return loader.from_pretrained(source, trust_remote_code=False, mistral_format=False)
    except Exception as error:  # The Rust tokenizer raises a bare Exception.
        raise UserError(f"The tokenizer in {source} cannot be loaded: {error}") from None


def _document(path: Path) -> Json:
    return read_json(path) if path.exists() else {}


def _stated_id(folder: Path, config: Json, text: str) -> int | None:
    """From the smallest file that has it."""
    for number, token in (config.get("added_tokens_decoder") or {}).items():
        if token["content"] == text:
            return int(number)
    whole = _document(folder / "tokenizer.json")
    for token in whole.get("added_tokens") or ():
        if token["content"] == text:
            return int(token["id"])
    return None


def end_token(folder: Path) -> int | None:
    """The id of the tokenizer's `eos_token`, at which engines stop whatever the config says.

    Ordinary files give it without the seconds that importing transformers takes.
    """
    if not has_tokenizer(folder):
        return None
    config = _document(folder / "tokenizer_config.json")
    stating = config if config.get("eos_token") else _document(folder / "special_tokens_map.json")
    token = stating.get("eos_token")
    text = token.get("content") if isinstance(token, dict) else token
    if not text:
        return None
    try:
        stated = _stated_id(folder, config, text)
    except (KeyError, TypeError, AttributeError, ValueError):
        stated = None  # transformers will say what is wrong with them.
    return load_tokenizer(folder).eos_token_id if stated is None else stated
