"""Reads the ends of a model of any family, and fetches only the shards that hold them."""

import re
from collections.abc import Callable, Iterable

import numpy as np

from specjax.io.errors import UserError, require
from specjax.target.card import ModelCard
from specjax.target.checkpoint import INDEX, SINGLE, Checkpoint, fetch, shards_by_tensor
from specjax.target.ends import EMBEDDING, HEAD, NORM

_BODY = r"((model|transformer|backbone|gpt_neox|decoder|thinker)\.)*"
_SPELLINGS = {
    EMBEDDING: "embed_tokens|wte|tok_embeddings|embeddings?|word_embeddings|embed_in|embed",
    NORM: "norm|ln_f|norm_f|final_layer_?norm|final_norm|embedding_norm",
    HEAD: "lm_head|embed_out|output|head",
}


def end_name(name: str) -> str | None:
    """Our name for a stored tensor, if it belongs to one of the ends."""
    for ours, spellings in _SPELLINGS.items():
        if found := re.fullmatch(rf"{_BODY}({spellings})(?P<leaf>\.\w+)", name):
            return ours + found["leaf"]
    return None


def open_gguf(card: ModelCard) -> Checkpoint | None:
    if not card.gguf:
        return None
    from specjax.target.gguf_checkpoint import GgufCheckpoint

    return GgufCheckpoint(card.gguf, card.folder)


def open_tensors(
    card: ModelCard, wanted: Callable[[str], object], block: tuple[int, int] | None = None
) -> Checkpoint | None:
    """The shards that hold a tensor whose name is `wanted`, or None if no shard does."""
    folder = card.folder
    if not (folder / SINGLE).exists() and fetch(card.origin, folder, INDEX):
        names: Iterable[str] = {
            own for name, own in shards_by_tensor(folder).items() if wanted(name)
        }
    else:
        names = [SINGLE]
    for name in names:
        require(
            fetch(card.origin, folder, name),
            f"{card.origin} has no {name}. Weights are read from safetensors only.",
        )
    files = [folder / name for name in sorted(names)]
    return Checkpoint(folder, files, block) if files else None


class EndsCheckpoint:
    """Gives the embedding, the final norm and the head by Llama's names."""

    def __init__(self, card: ModelCard) -> None:
        checkpoint = open_gguf(card) or open_tensors(card, end_name)
        names = checkpoint.names if checkpoint else []
        self._names = {ours: name for name in names if (ours := end_name(name))}
        missing = [end for end in (EMBEDDING, NORM) if f"{end}.weight" not in self._names]
        if checkpoint is None or missing:
            raise UserError(f"{card.origin} has no tensor that we know as {missing[0]}.weight.")
        self._checkpoint = checkpoint
        require(
            f"{HEAD}.weight" in self or not any(name.startswith(HEAD) for name in self._names),
            f"The head of {card.origin} is quantised. Give the unquantised model as --target: only "
            "its embedding, final norm and head are read.",
        )
        require(f"{HEAD}.bias" not in self, f"The head of {card.origin} has a bias, which we lack.")

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name == f"{NORM}.bias" and name not in self:
            return np.zeros(shape, np.float32)
        return self._checkpoint.read(self._names.get(name, name), shape)

    read_stored = read  # The ends alone are small enough to widen.

    def pass_over(self, name: str) -> None:
        """Nothing here has to be used."""
