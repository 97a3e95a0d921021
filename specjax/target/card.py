"""The model card: all of a model that needs no forward pass, whatever its architecture."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

from specjax.chat.records import Dialogue
from specjax.chat.template import Chat
from specjax.chat.tokenizer import TOKENIZER_FILES, end_token, has_tokenizer
from specjax.io.documents import Json, provenance, read_json
from specjax.io.errors import UserError, UserNotice, require
from specjax.io.files import PathLike
from specjax.target.adapter import Adapter
from specjax.target.architecture import Architecture
from specjax.target.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS, locate, origin, stem
from specjax.target.config import parse_model
from specjax.target.fp8 import scale_block
from specjax.target.keys import text_part
from specjax.target.shape import DecoderConfig
from specjax.target.sizes import read_sizes

CARD_FILES = (
    "config.json",
    "generation_config.json",
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    *TOKENIZER_FILES,
)


@dataclasses.dataclass(frozen=True)
class Identity:
    """What corpora and drafters record of the target that they were made for."""

    name: str  # The hub id, or the folder's last component.
    fingerprint: str  # Empty if the weights were not read.
    vocabulary: int
    width: int
    layers: int


@dataclasses.dataclass(frozen=True, eq=False)
class ModelCard:
    identity: Identity
    config: DecoderConfig  # Its sizes, as those of a plain decoder.
    architecture: Architecture = dataclasses.field(repr=False)  # No layers, for an unknown family.
    end_tokens: tuple[int, ...]
    folder: Path  # The base's, if there is an adapter.
    origin: str  # The same as a hub id or an absolute path.
    tokenizer_folder: Path
    lora: Adapter | None = dataclasses.field(repr=False)
    refusal: str  # Why our decoder cannot run the model. Empty if it can.
    tokenizer_origin: str = dataclasses.field(default="", kw_only=True)  # If it is another model's.

    @property
    def gguf(self) -> Path | None:
        """The model's file, if it is one. `folder` then has only what we made of its metadata."""
        return Path(self.origin) if Path(self.origin).is_file() else None

    @property
    def context(self) -> int:
        """The most tokens in a prompt with its answer."""
        return self.config.context

    @property
    def adapter(self) -> str:
        """Its hub id or absolute path, if there is one."""
        return self.lora.origin if self.lora else ""

    @functools.cached_property
    def chat(self) -> Chat:
        require(
            not self.gguf or has_tokenizer(self.tokenizer_folder),
            f"{self.origin} has no tokenizer that we can rebuild. Give --tokenizer, as the hub id "
            "or the folder of the model that it was converted from.",
        )
        return Chat(self.tokenizer_folder)

    @functools.cached_property
    def turn_end(self) -> list[int]:
        """Of the end tokens, the one with which the template closes an answer."""
        request = Dialogue([{"role": "user", "content": "x"}])
        tokens = self.chat.encode_answer(request, {"role": "assistant", "content": "x"})
        return [*(token for token in tokens if token in self.end_tokens), *self.end_tokens][:1]

    def has_tokens(self, ids: Sequence[int]) -> bool:
        """Whether all of these ids are in its vocabulary."""
        return not ids or 0 <= min(ids) <= max(ids) < self.identity.vocabulary

    def provenance(self) -> Json:
        return {"target": dataclasses.asdict(self.identity), **provenance("transformers")}


def _find(name: str, given: str | None) -> tuple[str, Path, Adapter | None]:
    """The base's name and folder, and its adapter: the one `given`, or the target if it is one."""
    if (file := Path(name).expanduser()).suffix.lower() == ".gguf" and not file.is_dir():
        from specjax.target.gguf_card import card_folder

        require(file.is_file(), f"The target {name} does not exist. Check the path.")
        require(given is None, f"An adapter cannot be merged into {name}. Give the original model.")
        return name, card_folder(file), None
    folder = locate(name, CARD_FILES, "target")
    if given is not None:
        adapter = Adapter(locate(given, CARD_FILES, "adapter"), given)
        if adapter.base and stem(adapter.base) not in (stem(name), stem(folder.resolve())):
            message = (
                f"The adapter {given} was trained on {adapter.base}, and the target is {name}."
            )
            warnings.warn(f"{message} If that is another model, it will not work.", UserNotice, 2)
        return name, folder, adapter
    if not (folder / ADAPTER_CONFIG).exists():
        return name, folder, None
    adapter = Adapter(folder, name)
    if (folder / "config.json").exists() and any(folder.glob("model*.safetensors")):
        return name, folder, adapter
    try:
        return adapter.base, locate(adapter.base, CARD_FILES, "base"), adapter
    except UserError as error:
        raise UserError(
            f"{name} is an adapter, and its base, {adapter.base or 'unnamed'}, was not found. Give "
            f"the base as --target, and --adapter={name}. {error}"
        ) from None


def _describe(folder: Path, document: Json, where: str) -> tuple[DecoderConfig, Architecture, str]:
    """As much as we understand of the model, and why we cannot run it."""
    try:
        config, architecture = parse_model(document, where)
    except UserError as error:
        config, conventions = read_sizes(folder, document, where)
        return config, Architecture((), conventions), str(error)
    try:
        scale_block(text_part(document))
    except UserError as error:
        return config, architecture, f"{where}: {str(error).rstrip('.')}."
    return config, architecture, ""


def _other_tokenizer(name: str, vocabulary: int) -> Path:
    folder = locate(name, CARD_FILES, "tokenizer")
    require(has_tokenizer(folder), f"--tokenizer={name} has no tokenizer.json.")
    config = folder / "config.json"
    theirs = text_part(read_json(config)).get("vocab_size") if config.exists() else None
    require(
        theirs in (None, vocabulary),
        f"--tokenizer={name} is of a model with {theirs} tokens, and the target has {vocabulary}.",
    )
    return folder


def open_card(
    path: PathLike, adapter: PathLike | None = None, tokenizer: PathLike | None = None
) -> ModelCard:
    """Reads, or fetches, a model's configuration and tokenizer, and none of its weights."""
    given = None if adapter is None else os.fspath(adapter)
    name, folder, lora = _find(os.fspath(path), given)
    require((folder / "config.json").exists(), f"{name} is not a model: it has no config.json.")
    document, where = read_json(folder / "config.json"), f"{name}/config.json"
    config, architecture, refusal = _describe(folder, document, where)
    homes = [lora.folder, folder] if lora else [folder]
    if lora and lora.vocabulary:
        config = dataclasses.replace(config, vocabulary=lora.vocabulary)

    files = (home / "generation_config.json" for home in homes)
    generation = [*map(read_json, filter(Path.exists, files)), document, text_part(document)]
    stated = {k: v for keys in reversed(generation) for k, v in keys.items() if v is not None}
    ends, penalty = stated.get("eos_token_id", []), stated.get("repetition_penalty", 1)
    end_tokens = tuple(ends) if isinstance(ends, list) else (ends,)
    require(
        all(isinstance(token, int) for token in end_tokens),
        f"{name}: eos_token_id is {ends!r}, but must be a token id or a list of them.",
    )
    if penalty != 1:
        message = (
            f"{name} asks for a repetition_penalty of {penalty}, which only `specjax serve` "
            "applies unasked. Give transformers or an engine the same to compare answers."
        )
        warnings.warn(message, UserNotice, stacklevel=3)
    source = Path(lora.origin if lora else origin(name))
    label = source.name if source.is_absolute() else source.as_posix()
    identity = Identity(label, "", config.vocabulary, config.width, config.layers)
    tokenizer_folder = next(filter(has_tokenizer, homes), folder)
    if tokenizer is not None:
        tokenizer_folder = _other_tokenizer(os.fspath(tokenizer), config.vocabulary)
    if (own := end_token(tokenizer_folder)) not in (None, *end_tokens):  # Engines stop there too.
        end_tokens += (own,)
    return ModelCard(
        identity,
        config,
        architecture,
        end_tokens,
        folder,
        origin(name),
        tokenizer_folder,
        lora,
        refusal,
        tokenizer_origin="" if tokenizer is None else origin(os.fspath(tokenizer)),
    )
