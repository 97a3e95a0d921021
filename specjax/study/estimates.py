"""Rough arithmetic and disk use of a study's cells, from shapes alone."""

from pathlib import Path
from typing import NamedTuple

from specjax.drafters.settings import Training
from specjax.ops import platform
from specjax.target.card import open_card
from specjax.target.config import DecoderConfig

# Decoding waits for memory, and reaches about this share of what training does.
_DECODING_EFFICIENCY = 0.2
_ANSWER_TOKENS = 800  # Assumed, where the cap allows.
_TAPS = 11  # Of all recipes together.


class Shape(NamedTuple):
    vocabulary: int
    width: int
    layers: int
    mlp_width: int
    attention_width: int  # Of the queries and keys together.

    def layer(self, mlp_width: int | None = None) -> int:
        """Parameters in one."""
        return self.width * (3 * (mlp_width or self.mlp_width) + 2 * self.attention_width)


_KNOWN = {  # The paper's, so that its dry run needs no network.
    "Qwen/Qwen3-4B": Shape(151936, 2560, 36, 9728, 40 * 128),
    "Qwen/Qwen3-8B": Shape(151936, 4096, 36, 12288, 40 * 128),
}


def find_shape(target: str) -> Shape:
    if target in _KNOWN and not Path(target).is_dir():
        return _KNOWN[target]
    return shape_of(open_card(target).config)


def shape_of(c: DecoderConfig) -> Shape:
    return Shape(c.vocabulary, c.width, c.layers, c.mlp_width, (c.heads + c.kv_heads) * c.head_dim)


def sequence_flops(
    per_slot: float, per_token: float, frozen_head: float, slots: float, tokens: float
) -> float:
    """Of training on one sequence: 6 for each use of a trained weight, and 4 of a frozen one."""
    return (6 * per_slot + 4 * frozen_head) * slots + 6 * per_token * tokens


class Text(NamedTuple):
    rows: int
    prompt: float  # Mean tokens.
    cap: int  # On an answer's.

    @property
    def answer(self) -> float:
        return min(self.cap, _ANSWER_TOKENS)

    @property
    def length(self) -> float:
        return self.prompt + self.answer


class Cost(NamedTuple):
    flops: float = 0  # Those of decoding count for more.
    disk: float = 0


class Estimator:
    def __init__(self, shape: Shape, training: Training, on_cpu: bool | None) -> None:
        self._shape, self._on_cpu = shape, platform.on_cpu() if on_cpu is None else on_cpu
        self._pass = 2 * (shape.layers * shape.layer() + shape.vocabulary * shape.width)
        self._draft = 2 * sum(self._drafter(training))

    def _drafter(self, training: Training) -> tuple[int, int]:
        """Parameters of its layers and of its head."""
        shape, design = self._shape, training.design
        pruned = 8192 * self._on_cpu if design.vocabulary is None else design.vocabulary
        layers = design.layers or (1 if self._on_cpu else 5)
        head = min(pruned or shape.vocabulary, shape.vocabulary) * shape.width
        return layers * shape.layer(design.mlp_width), head

    def _answering(self, text: Text, width: float = 1) -> float:
        return text.rows * self._pass * (text.prompt + text.answer * width / _DECODING_EFFICIENCY)

    def _taps(self, text: Text, size: int) -> float:
        return text.rows * text.length * _TAPS * self._shape.width * size

    def corpus(self, text: Text) -> Cost:
        disk = self._taps(text, 2) if self._on_cpu else 4 * text.rows * text.length
        return Cost(self._answering(text), disk)

    def train(self, training: Training, text: Text) -> Cost:
        layers, head = self._drafter(training)
        batch = training.batch_size or (4 if self._on_cpu else 8)
        sequences = 3 * text.rows if training.steps is None else training.steps * batch
        anchors = min(training.anchors or (96 if self._on_cpu else 512), text.answer)
        fusion = 5 * self._shape.width**2
        slots = anchors * (training.budget or 8)
        flops = sequence_flops(layers, fusion, head, slots, text.length)
        flops += 0 if self._on_cpu else self._pass * text.length  # A CPU has them cached.
        # Two checkpoints of float32 weights and two moments, and two drafters in bf16.
        return Cost(sequences * flops, (2 * 12 + 2 * 2) * (layers + fusion))

    def record(self, text: Text) -> Cost:
        return Cost(self._answering(text), self._taps(text, 4 if self._on_cpu else 2))

    def replay(self, text: Text, budget: int) -> Cost:
        anchors = text.rows * text.answer
        return Cost(anchors * budget * self._draft / _DECODING_EFFICIENCY, 4 * anchors)

    def profile(self, slots: int, budget: int) -> Cost:
        return Cost(20 * slots * budget * self._pass / _DECODING_EFFICIENCY)

    def live(self, text: Text, budget: int) -> Cost:
        return Cost(self._answering(text) + self._answering(text, budget / 2))
