"""Settles what the user left open, by the target and the hardware."""

import dataclasses
import math

import numpy as np

from specjax.drafters.blueprint import Blueprint
from specjax.drafters.kinds import Order, design_of, draw_up, kind_of, recipe_of
from specjax.drafters.settings import Recipe, Training, switches
from specjax.formats.engines import ENGINES
from specjax.io.errors import require
from specjax.ops.mesh import DATA
from specjax.ops.platform import on_cpu
from specjax.target.loading import Target
from specjax.train.batches import Examples, anchor_positions
from specjax.train.settings import Bookkeeping

_BUDGET = 8
_CPU_VOCABULARY = 8192


@dataclasses.dataclass(frozen=True)
class Sizes:
    steps: int
    batch_size: int
    anchors: int
    learning_rate: float


def replicas(target: Target) -> int:
    return target.mesh.size(DATA) if target.mesh else 1


def choose_sizes(training: Training, target: Target, examples: Examples) -> Sizes:
    available = [len(anchor_positions(examples.samples[i])) for i in examples.training]
    usual = math.ceil((4 if on_cpu() else 32) / replicas(target)) * replicas(target)
    batch_size = training.batch_size or usual
    three_passes = math.ceil(3 * len(available) / batch_size)
    # The study's rate for widths from 2560; narrower layers take larger steps.
    rate = min(3e-3, 6e-4 * max(1, 2560 / target.config.width))
    return Sizes(
        three_passes if training.steps is None else training.steps,
        batch_size,
        min(training.anchors or (96 if on_cpu() else 512), max(available)),
        rate if training.learning_rate is None else training.learning_rate,
    )


def choose_passes(batch_size: int, bookkeeping: Bookkeeping, target: Target) -> int:
    devices = replicas(target)
    passes = bookkeeping.accumulate or (1 if on_cpu() else max(1, batch_size // devices))
    require(
        batch_size % (devices * passes) == 0,
        f"--batch_size is {batch_size}, which {devices} devices on the data axis of --mesh, times "
        f"--accumulate={passes}, do not divide.",
    )
    return passes


def commonest_tokens(examples: Examples, size: int, target: Target) -> np.ndarray:
    """Ascending ids. Ties go to tokens of the prompts, then to low ids, which BPE merged first."""
    samples = [examples.samples[index] for index in examples.training]
    vocabulary = target.config.vocabulary
    answers = np.bincount(np.concatenate([t[n:] for t, n in samples]), minlength=vocabulary)
    prompts = np.bincount(np.concatenate([t[:n] for t, n in samples]), minlength=vocabulary)
    return np.sort(np.lexsort((-prompts, -answers))[:size])


def _vocabulary(training: Training, recipe: Recipe) -> int:
    """How many tokens the head keeps; 0 is all."""
    size, kind = training.design.vocabulary, kind_of(recipe)
    engine = ENGINES.get(training.engine or "")
    has_block_window = not kind.autoregressive and training.design.window
    if engine and (has_block_window or not engine.takes_reduced_vocabulary(recipe)):
        require(not size, f"{engine.title} needs --vocabulary=0 for this drafter.")
        return 0
    usual = _CPU_VOCABULARY if on_cpu() else kind.vocabulary
    return usual if size is None else size


def new_blueprint(
    training: Training, recipe: Recipe, target: Target, examples: Examples | None
) -> Blueprint:
    """Without `examples`, a pruned head has the right size but arbitrary tokens."""
    size, ids = _vocabulary(training, recipe), None
    if 0 < size < target.config.vocabulary:
        ids = commonest_tokens(examples, size, target) if examples else np.arange(size)
    budget = training.budget or _BUDGET
    order = Order(recipe, training.design, target.config, budget, served=bool(training.engine))
    return draw_up(order, 1 if on_cpu() else 5, ids)


def inherited(blueprint: Blueprint, training: Training, recipe: Recipe) -> tuple[Recipe, Blueprint]:
    """For --init, whose network the flags must not contradict. `recipe` says how it is trained."""
    fixed = design_of(blueprint) | {"budget": blueprint.budget}
    flags = dataclasses.asdict(training.design) | {"budget": training.budget}
    given = {name: value for name, value in flags.items() if value is not None}
    for name, value in given.items():
        require(
            fixed.get(name, value) == value,
            f"--{name} is {value}, but the drafter of --init has {fixed.get(name)}. Drop the flag.",
        )
    decoding = {name: given.get(name, getattr(blueprint, name)) for name in switches("decoding")}
    learning = {name: getattr(recipe, name) for name in ("last_tap", *switches("training"))}
    recipe = dataclasses.replace(recipe_of(blueprint), **learning, **decoding)
    return recipe, dataclasses.replace(blueprint, **decoding)
