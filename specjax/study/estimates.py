"""Rough arithmetic and disk use of a study's cells, from shapes alone.

What training leaves to defaults is settled by the code that trains.
"""

import dataclasses
from pathlib import Path
from typing import NamedTuple

from specjax.decode.settings import Model
from specjax.drafters.kinds import recipe_taps
from specjax.drafters.settings import Training
from specjax.ops.rotary import Rotary
from specjax.ops.tuning import Tuning
from specjax.target.config import DecoderConfig
from specjax.train.design import Outline, outline
from specjax.train.flops import (
    head_parameters,
    layer_parameters,
    model_parameters,
    trained_parameters,
    training_flops,
    whole_blocks,
)

# Decoding waits for memory, and reaches about this share of what training does.
_DECODING_EFFICIENCY = 0.2
_ANSWER_TOKENS = 800  # Assumed, where the cap allows.
TYPICAL = Training(recipe="dflash")  # Stands for a ready-made drafter, whose files may be far away.


def _qwen3(width: int, mlp_width: int) -> DecoderConfig:
    return DecoderConfig(
        vocabulary=151936, width=width, mlp_width=mlp_width, heads=32, kv_heads=8, head_dim=128,
        windows=(0,) * 36, context=40960, epsilon=1e-6, rotary=Rotary(1e6), head_norms=True,
    )  # fmt: skip


# The paper's, so that its dry run needs no network.
_KNOWN = {"Qwen/Qwen3-4B": _qwen3(2560, 9728), "Qwen/Qwen3-8B": _qwen3(4096, 12288)}


def find_config(model: Model) -> DecoderConfig:
    name = model.target
    is_known = isinstance(name, str) and name in _KNOWN and not Path(name).is_dir()
    return _KNOWN[name] if is_known else model.card().config


class TextSize(NamedTuple):
    rows: int
    prompt: float  # Mean tokens.
    cap: int  # On an answer's.

    @property
    def answer(self) -> float:
        return min(self.cap, _ANSWER_TOKENS)

    @property
    def length(self) -> float:
        return self.prompt + self.answer


class CellCost(NamedTuple):
    flops: float = 0  # Those of decoding count for more.
    disk: float = 0


class Estimator:
    def __init__(self, target: DecoderConfig, tuning: Tuning) -> None:
        self._target, self._tuning = target, tuning
        self._forward = 2 * model_parameters(target)

    def _outline(self, training: Training, text: TextSize) -> Outline:
        """A warm start is taken for a fresh drafter of its recipe."""
        if training.init:  # Its flags suit that drafter, and may not suit the recipe.
            training = dataclasses.replace(training, init=None, engine=None, design=TYPICAL.design)
        sizes = {"answers": max(text.rows, 1), "answer_tokens": int(text.answer)}
        return outline(training, self._target, self._tuning, **sizes)

    def _answering(self, text: TextSize, width: float = 1) -> float:
        decoding = text.answer * width / _DECODING_EFFICIENCY
        return text.rows * self._forward * (text.prompt + decoding)

    def _hidden_states(self, text: TextSize, itemsize: int) -> float:
        layers = len(recipe_taps(self._target.layers))
        return text.rows * text.length * layers * self._target.width * itemsize

    def corpus(self, text: TextSize) -> CellCost:
        cached = self._tuning.caches_hidden_states
        disk = self._hidden_states(text, 2) if cached else 4 * text.rows * text.length
        return CellCost(self._answering(text), disk)

    def train(self, training: Training, text: TextSize) -> CellCost:
        _, blueprint, sizes = self._outline(training, text)
        tokens, is_online = (
            min(text.length, training.max_length),
            not self._tuning.caches_hidden_states,
        )
        blocks = whole_blocks(blueprint, sizes.anchors, sizes.unrolled_share)
        flops = training_flops(blueprint, self._target, blocks, tokens, is_online)
        # Two checkpoints of float32 weights and two moments, and two drafters in bf16.
        disk = (2 * 12 + 2 * 2) * sum(trained_parameters(blueprint))
        return CellCost(sizes.steps * sizes.batch_size * flops, disk)

    def record(self, text: TextSize) -> CellCost:
        itemsize = 4 if self._tuning.caches_hidden_states else 2  # A CPU computes in float32.
        return CellCost(self._answering(text), self._hidden_states(text, itemsize))

    def replay(self, training: Training | None, text: TextSize, budget: int) -> CellCost:
        """Without `training` there is no network, as with lookup."""
        anchors, parameters = text.rows * text.answer, 0
        if training:
            blueprint = self._outline(training, text).blueprint
            parameters = layer_parameters(blueprint.network.decoder) + head_parameters(blueprint)
        return CellCost(anchors * budget * 2 * parameters / _DECODING_EFFICIENCY, 4 * anchors)

    def profile(self, rows: int, budget: int) -> CellCost:
        return CellCost(20 * rows * budget * self._forward / _DECODING_EFFICIENCY)

    def live(self, text: TextSize, budget: int) -> CellCost:
        return CellCost(self._answering(text) + self._answering(text, budget / 2))
