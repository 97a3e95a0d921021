"""Compares an engine's hidden states with our decoder's, and finds the layer that each one is."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from specjax.data.extraction.source import FromEngine
from specjax.data.hidden_states import FromDecoder, Passage
from specjax.target.loading import Target

_MOST_TOKENS = 128  # Of a sequence, since every layer's hidden states are kept.
_LARGEST_ERROR = 0.3  # Leaves room for a quantised engine. Neighbours are told apart by `nearest`.


@dataclasses.dataclass(frozen=True)
class LayerComparison:
    layer: int  # Whose output the engine is said to give, from 0.
    error: float  # The median over tokens of the distance to ours, over the length of ours.
    nearest: int  # Our layer with the least error.
    nearest_error: float

    @property
    def fault(self) -> str | None:
        said = f"the engine's hidden states after layer {self.layer}"
        if self.nearest_error > _LARGEST_ERROR:
            return f"{said} are those of no layer of ours"
        if self.nearest_error < self.error:
            distance = abs(self.nearest - self.layer)
            off = "one" if distance == 1 else distance
            return f"{said} are ours after layer {self.nearest}, so its id is off by {off}"
        return None


def compare_layers(
    engine: FromEngine, target: Target, sequences: Sequence[Sequence[int] | np.ndarray]
) -> list[LayerComparison]:
    layers = tuple(range(-1, target.config.layers))
    passages = [Passage(n, np.array(s[:_MOST_TOKENS], np.int32)) for n, s in enumerate(sequences)]
    engine.choose(engine.layers)
    errors = []  # [n,the engine's layers,ours]
    pairs = zip(engine.read(passages), FromDecoder(target, layers).read(passages), strict=True)
    for pair in pairs:
        theirs, ours = (states[:, :-1].astype(np.float32) for states in pair)
        distances = [np.linalg.norm(ours - own[:, None], axis=-1) for own in theirs.swapaxes(0, 1)]
        errors.append(np.stack(distances, 1) / (np.linalg.norm(ours, axis=-1)[:, None] + 1e-30))
    return [
        LayerComparison(layer, float(own[layer + 1]), layers[own.argmin()], float(own.min()))
        for layer, own in zip(engine.layers, np.median(np.concatenate(errors), 0), strict=True)
    ]
