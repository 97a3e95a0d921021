"""What `train` says of a run: its sizes, where its result is served, and its speed."""

import contextlib
import dataclasses
import statistics
import time

import jax

from specjax.drafters.blueprint import Blueprint
from specjax.formats.engines import ENGINES
from specjax.formats.serving import require_servable
from specjax.io.errors import UserError
from specjax.io.progress import duration
from specjax.target.loading import Target
from specjax.train.batches import Batches, Examples
from specjax.train.flops import peak_flops, training_flops, whole_blocks
from specjax.train.folder import RunSettings

_TIMED_STEPS = 5


def sizes(settings: RunSettings, blueprint: Blueprint, examples: Examples, size: int) -> str:
    answers, network = len(examples.training), blueprint.network
    vocabulary = network.decoder.vocabulary if blueprint.ids is None else len(blueprint.ids)
    return (
        f"Corpus: {settings.corpus_answers:,} answers of {settings.corpus_answer_tokens:,} tokens; "
        f"{answers:,} to train on, {len(examples.held_out):,} to measure on.\n"
        f"Drafter: {settings.recipe} at a budget of {settings.budget}, {size:,} parameters, depth "
        f"{network.decoder.layers}, a vocabulary of {vocabulary:,}, hidden states of layers "
        f"{', '.join(map(str, network.taps))}.\n"
        f"Training: {settings.steps:,} steps of {settings.batch_size} sequences "
        f"({settings.steps * settings.batch_size / answers:.1f} epochs), {settings.anchors} "
        f"anchors each, at a peak learning rate of {settings.learning_rate:.2g}."
    )


def servers(blueprint: Blueprint, target: Target) -> str:
    engines = []
    for name, engine in ENGINES.items():
        with contextlib.suppress(UserError):
            require_servable(name, blueprint, target, "it")
            engines.append(engine.title)
    if not engines:
        return "Serving: only by `specjax serve`. To export a drafter, train it with --engine."
    return f"Serving: by `specjax serve` and, after `specjax export`, by {', '.join(engines)}."


def packing(batches: Batches) -> str:
    usual, *longer = sorted(set(batches.layouts))
    others = f", or up to {longer[-1].tokens:,} for the longest" if longer else ""
    return (
        f"Packing: {usual.sequences} in each row of {usual.tokens:,} tokens{others}. "
        f"{batches.padding:.1%} of all tokens are padding."
    )


@dataclasses.dataclass(frozen=True)
class Throughput:
    """In the median step, over all devices, and without padding."""

    tokens_per_second: float
    flops_per_second: float  # As train/flops.py counts them.
    share_of_peak: float | None  # None where we do not know the device's peak.

    def __str__(self) -> str:
        share = "" if self.share_of_peak is None else f", {self.share_of_peak:.0%} of the peak"
        return (
            f"Speed: {self.tokens_per_second:,.0f} tokens a second, "
            f"{self.flops_per_second / 1e12:.3g} TFLOP/s{share}."
        )


class Stopwatch:
    def __init__(self) -> None:
        self._last, self._seconds = time.monotonic(), list[float]()

    def after_step(self, steps_left: int) -> str | None:
        """Once, as soon as it can tell, how long the rest will take."""
        began, self._last = self._last, time.monotonic()
        self._seconds.append(self._last - began)
        if len(self._seconds) != _TIMED_STEPS or not steps_left:
            return None
        step = statistics.median(self._seconds[1:])  # The first compiles.
        return f"Time: about {duration(steps_left * step)} more, at {step:.2g} s a step."

    def throughput(
        self, batches: Batches, blueprint: Blueprint, target: Target
    ) -> Throughput | None:
        if len(self._seconds) < _TIMED_STEPS:
            return None
        seconds, is_online = statistics.median(self._seconds[1:]), bool(batches.batcher.forward)
        blocks = whole_blocks(blueprint, batches.anchors, batches.sizes.unrolled_share)
        flops = training_flops(blueprint, target.config, blocks, batches.tokens, is_online)
        devices = target.mesh.devices.size if target.mesh else 1
        peak = peak_flops(jax.devices()[0].device_kind)
        share = peak and flops / seconds / peak / devices
        return Throughput(batches.tokens / seconds, flops / seconds, share)
