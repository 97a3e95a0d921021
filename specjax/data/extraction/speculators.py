"""Hidden states in a folder that speculators' offline generation wrote. It is only read.

Each hs_N.safetensors is one of vLLM's files. A sample is found by its tokens, as the beginning of
a stored sequence, so each turn of a conversation is found in the whole one's file.
"""

import bisect
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from specjax.data.extraction.source import SCORED, Extracted, FromEngine, layers_for
from specjax.data.extraction.vllm import our_layers, read_file
from specjax.io.errors import UserError, require
from specjax.target.loading import Target

_PATTERN = "hs_*.safetensors"
_FILES_CHECKED = 8
_LEAST_AGREEMENT = 0.15  # Another model's head ranks next to none of the next tokens first.


def _key(tokens: np.ndarray) -> bytes:
    return tokens.astype(np.int32).tobytes()


class FromSpeculators(FromEngine):
    def __init__(
        self, target: Target, folder: Path, layer_ids: Sequence[int] | None, prefetch: int
    ) -> None:
        super().__init__(target, f"The folder {folder}", prefetch)
        files = sorted(folder.glob(_PATTERN)) or sorted(folder.glob(f"hidden_states/{_PATTERN}"))
        require(
            bool(files),
            f"--hidden_states={folder} is neither a URL, vllm, sglang, nor a folder with "
            f"speculators' {_PATTERN}.",
        )
        depth = target.config.layers
        if not layer_ids:
            raise UserError(
                f"{self.title} does not say which layers it holds. Give those that its vLLM was "
                f"started with. speculators' default is --layer_ids=2,{depth // 2},{depth - 3},"
                f"{depth}."
            )
        self.layers = our_layers(layer_ids, target, "--layer_ids")
        self._files = sorted((_key(*read_file(file, "token_ids")), file) for file in files)
        self._require_our_head()

    def remedy(self, taps: Sequence[int]) -> str:
        ids = ",".join(str(layer + 1) for layer in layers_for(taps, self.target))
        return f"Check --layer_ids and --taps: this needs a folder written with the ids {ids}."

    def sequences(self, count: int) -> list[np.ndarray]:
        return [np.frombuffer(key, np.int32) for key, _ in self._files[:count]]

    def _require_our_head(self) -> None:
        """No engine is there to ask, but the model must often predict the stored text."""
        agreements = []
        for tokens in self.sequences(_FILES_CHECKED):
            best = self.logits(self.extract(tokens).states[:-1][-SCORED:]).argmax(-1)
            agreements += (best == tokens[1:][-SCORED:]).tolist()
        if sum(agreements) < _LEAST_AGREEMENT * len(agreements):
            raise self.mismatch(f"it predicts {sum(agreements)} of {len(agreements)} next tokens")

    def extract(self, tokens: np.ndarray) -> Extracted:
        key = _key(tokens)
        place = bisect.bisect_left(self._files, key, key=lambda entry: entry[0])
        require(
            place < len(self._files) and self._files[place][0].startswith(key),
            f"{self.title} has no file whose token ids begin with those of a sample of the corpus "
            f"({len(tokens)} tokens). Make the corpus from the same conversations, with "
            "`specjax data --answers=logged`, and leave out those that speculators cut or skipped.",
        )
        states = read_file(self._files[place][1], "hidden_states")[0][: len(tokens)]
        self.require_sound(states, len(tokens))
        return Extracted(states)
