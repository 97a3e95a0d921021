"""Where a model keeps its multi-token prediction (MTP) head. Our names for it are Qwen's."""

import dataclasses
import re
import warnings
from collections.abc import Iterable, Mapping

import numpy as np

from specjax.io.documents import read_json
from specjax.io.errors import UserError, UserNotice
from specjax.target import fp8
from specjax.target.card import ModelCard
from specjax.target.keys import text_part
from specjax.target.partial import open_tensors


@dataclasses.dataclass(frozen=True)
class HeadLayout:
    key: str  # Of config.json: how many layers the head has.
    prefix: str  # Of its tensors, for a model of so many {layers}.
    renames: Mapping[str, str]  # Of the start of a name.
    hides_first_token: bool  # The embedding is zeroed at position 0.

    def stored(self, name: str, layers: int) -> str:
        start = next((start for start in self.renames if name.startswith(start)), "")
        return self.prefix.format(layers=layers) + self.renames.get(start, "") + name[len(start) :]

    def among(self, names: Iterable[str], layers: int) -> list[str]:
        """The stored names that belong to the head, its later layers included."""
        numbered = ((name, re.match(r"model\.layers\.(\d+)\.", name)) for name in names)
        prefix, is_numbered = self.prefix.format(layers=layers), "{layers}" in self.prefix
        return [
            name
            for name, found in numbered
            if name.startswith(prefix) or (is_numbered and found and int(found[1]) >= layers)
        ]


HEAD_LAYOUTS = {
    "qwen": HeadLayout("mtp_num_hidden_layers", "mtp.", {}, hides_first_token=False),
    "deepseek": HeadLayout(
        "num_nextn_predict_layers",
        "model.layers.{layers}.",
        {
            "pre_fc_norm_embedding.": "enorm.",
            "pre_fc_norm_hidden.": "hnorm.",
            "fc.": "eh_proj.",
            "layers.0.": "",
            "norm.": "shared_head.norm.",
        },
        hides_first_token=True,
    ),
}


def layout_of(card: ModelCard) -> HeadLayout:
    if card.architecture.mtp_layout is None:
        raise UserError(
            f"We know of no MTP head for the family of {card.identity.name}, only for Qwen3.5, "
            "Qwen3-Next, DeepSeek-V3 and GLM-4.5. Use the drafter ngram, or `specjax train` one."
        )
    return HEAD_LAYOUTS[card.architecture.mtp_layout]


class StoredHead:
    """The head in a model's own files, of which only its shards are fetched."""

    def __init__(self, card: ModelCard) -> None:
        self.layout, self._layers = layout_of(card), card.config.layers
        document = text_part(read_json(card.folder / "config.json"))
        block = None if card.refusal else fp8.scale_block(document)
        checkpoint = open_tensors(card, lambda name: self.layout.among([name], self._layers), block)
        if checkpoint is None or self.stored("fc.weight") not in checkpoint:
            raise UserError(
                f"{card.identity.name} has no MTP head: it lacks {self.stored('fc.weight')}. "
                "Fine-tuning with transformers drops it. The drafter mtp:BASE takes the head of "
                "the model that this one was tuned from."
            )
        self._checkpoint, self._name = checkpoint, card.identity.name
        self.depth = document.get(self.layout.key) or 1

    def stored(self, name: str) -> str:
        return self.layout.stored(name, self._layers)

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        return self._checkpoint.read(self.stored(name), shape)

    def require_all_read(self) -> None:
        """DeepSeek's copies of the model's embedding and head are passed over."""
        unread = self.layout.among(self._checkpoint.unread(), self._layers)
        unused = [name for name in unread if not re.search(r"embed_tokens|shared_head\.head", name)]
        if unused and self.depth == 1:
            raise UserError(
                f"The MTP head of {self._name} has a tensor that we do not know: {unused[0]}."
            )
        if unused:
            message = f"{self._name} has {self.depth} MTP layers. The first makes every draft."
            warnings.warn(message, UserNotice, stacklevel=2)
