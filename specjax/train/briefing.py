"""What `train` says as it begins: the run's sizes, where its result is served, and its time."""

import contextlib
import statistics
import time

from specjax.drafters.blueprint import Blueprint
from specjax.formats.engines import ENGINES
from specjax.formats.serving import require_servable
from specjax.io.errors import UserError
from specjax.io.progress import duration
from specjax.target.loading import Target
from specjax.train.batches import Examples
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


class Countdown:
    """Times the first steps, without the two slowest, which compile."""

    def __init__(self) -> None:
        self._last, self._seconds = time.monotonic(), list[float]()

    def after_step(self, steps_left: int) -> str | None:
        """Once, as soon as it can tell, how long the rest will take."""
        if len(self._seconds) == _TIMED_STEPS:
            return None
        began, self._last = self._last, time.monotonic()
        self._seconds.append(self._last - began)
        if len(self._seconds) < _TIMED_STEPS or not steps_left:
            return None
        step = statistics.mean(sorted(self._seconds)[:-2])
        return f"Time: about {duration(steps_left * step)} more, at {step:.2g} s a step."
