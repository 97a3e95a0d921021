"""A model less its weights: all that it takes to render a log, or to talk to its server."""

import dataclasses
import functools
import os
from pathlib import Path

from specjax.io.documents import Json, provenance, read_json
from specjax.io.errors import require
from specjax.io.files import PathLike
from specjax.target.chat import TOKENIZER_FILES, Chat, Dialogue, has_tokenizer
from specjax.target.checkpoint import locate
from specjax.target.config import DecoderConfig, parse_config
from specjax.target.loading import Identity


@dataclasses.dataclass(frozen=True, eq=False)
class Outline:
    identity: Identity  # Without a fingerprint.
    config: DecoderConfig
    end_tokens: tuple[int, ...]
    folder: Path

    @functools.cached_property
    def chat(self) -> Chat:
        return Chat(self.folder)

    @property
    def has_tokenizer(self) -> bool:
        return has_tokenizer(self.folder)

    @functools.cached_property
    def turn_end(self) -> list[int]:
        """Of the end tokens, the one with which the template closes an answer."""
        request = Dialogue([{"role": "user", "content": "x"}])
        tokens = self.chat.encode_answer(request, {"role": "assistant", "content": "x"})
        return [*(token for token in tokens if token in self.end_tokens), *self.end_tokens][:1]

    def provenance(self) -> Json:
        return {"target": dataclasses.asdict(self.identity), **provenance("transformers")}


def open_outline(path: PathLike) -> Outline:
    name = os.fspath(path)
    folder = locate(name, ("config.json", "generation_config.json", *TOKENIZER_FILES), "target")
    require((folder / "config.json").exists(), f"{name} is not a model: it has no config.json.")
    document = read_json(folder / "config.json")
    config = parse_config(document, f"{name}/config.json")
    generation = folder / "generation_config.json"
    ends = read_json(generation).get("eos_token_id") if generation.exists() else None
    ends = document.get("eos_token_id") if ends is None else ends
    end_tokens = (ends,) if isinstance(ends, int) else tuple(ends or ())
    label = folder.resolve().name if Path(name).expanduser().is_dir() else name
    identity = Identity(label, "", config.vocabulary, config.width, config.layers)
    return Outline(identity, config, end_tokens, folder)
