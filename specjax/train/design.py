"""Settles what the user left open, by the target and the hardware."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from specjax.drafters.blueprint import Blueprint
from specjax.drafters.kinds import Order, design_of, draw_up, kind_of, recipe_of
from specjax.drafters.settings import Recipe, Training, switches
from specjax.formats.engines import ENGINES, served_recipe
from specjax.io.errors import require
from specjax.ops.mesh import DATA
from specjax.ops.tuning import Tuning
from specjax.target.config import DecoderConfig
from specjax.target.loading import Target
from specjax.train.batches import Examples, Sizes, anchor_positions, held_out_count
from specjax.train.settings import Bookkeeping

_BUDGET = 8


class Outline(NamedTuple):
    recipe: Recipe
    blueprint: Blueprint
    sizes: Sizes


def checked_recipe(training: Training) -> Recipe:
    """The recipe with the flags' switches, as far as it can be judged without the target."""
    recipe = served_recipe(training)
    if not training.init:  # That drafter's kind counts, not the recipe's.
        kind_of(recipe).check(recipe, training.design)
    return recipe


def without_teacher(recipe: Recipe, training: Training) -> Recipe:
    """For hidden states that lack the final one, from which the teacher's logits come."""
    cause = "needs the target's final hidden state, which SGLang does not give"
    route = "or take the hidden states from vLLM"
    loss = training.design.loss or "ce"
    require(loss == "ce", f"--loss={loss} {cause}. Give --loss=ce, {route}.")
    require(not recipe.confidence, f"A confidence head {cause}. Give --confidence=false, {route}.")
    return dataclasses.replace(recipe, loss="ce")


def _replicas(target: Target) -> int:
    return target.mesh.size(DATA) if target.mesh else 1


def _sizes(
    training: Training,
    recipe: Recipe,
    width: int,
    tuning: Tuning,
    replicas: int,
    answers: int,
    most_anchors: int,
) -> Sizes:
    batch_size = training.batch_size or math.ceil(tuning.batch_size / replicas) * replicas
    # The study's rate for widths from 2560; narrower layers take larger steps.
    rate = min(3e-3, 6e-4 * max(1, 2560 / width))
    steps = math.ceil(training.epochs * answers / batch_size)
    return Sizes(
        steps if training.steps is None else training.steps,
        batch_size,
        min(training.anchors or tuning.anchors, most_anchors),
        rate if training.learning_rate is None else training.learning_rate,
        recipe.unrolled_share,
    )


def sizes_for(training: Training, recipe: Recipe, target: Target, examples: Examples) -> Sizes:
    anchors = [len(anchor_positions(examples.samples[index])) for index in examples.training]
    width, replicas = target.config.width, _replicas(target)
    tuning = target.backend.tuning
    return _sizes(training, recipe, width, tuning, replicas, len(anchors), max(anchors))


def outline(
    training: Training,
    config: DecoderConfig,
    tuning: Tuning,
    *,
    answers: int,
    answer_tokens: int,
    replicas: int = 1,
) -> Outline:
    """What `train` would run on so many answers of at most that length, from shapes alone.

    A drafter of --init is taken to be shaped like a new one.
    """
    recipe = checked_recipe(training)
    trained_on = training.answers or max(1, answers - held_out_count(answers, training.held_out))
    anchors = max(1, min(answer_tokens, training.max_length) - 1)
    sizes = _sizes(training, recipe, config.width, tuning, replicas, trained_on, anchors)
    return Outline(recipe, new_blueprint(training, recipe, config, tuning), sizes)


def require_divisible(batch_size: int, bookkeeping: Bookkeeping, target: Target) -> None:
    devices, count = _replicas(target), bookkeeping.accumulate or 1
    require(
        batch_size % (devices * count) == 0,
        f"--batch_size is {batch_size}, which {devices} devices on the data axis of --mesh, times "
        f"--accumulate={count}, do not divide.",
    )


def rematerializes(bookkeeping: Bookkeeping, target: Target) -> bool:
    given = bookkeeping.rematerialize
    return target.backend.tuning.saves_memory if given is None else given


def commonest_tokens(examples: Examples, size: int, vocabulary: int) -> np.ndarray:
    """Ascending ids. Ties go to tokens of the prompts, then to low ids, which BPE merged first."""
    samples = [examples.samples[index] for index in examples.training]
    answers = np.bincount(np.concatenate([t[n:] for t, n in samples]), minlength=vocabulary)
    prompts = np.bincount(np.concatenate([t[:n] for t, n in samples]), minlength=vocabulary)
    return np.sort(np.lexsort((-prompts, -answers))[:size])


def _vocabulary(training: Training, recipe: Recipe, tuning: Tuning) -> int:
    """How many tokens the head keeps; 0 is all."""
    size, kind = training.design.vocabulary, kind_of(recipe)
    engine = ENGINES.get(training.engine or "")
    has_block_window = not kind.autoregressive and training.design.window
    if engine and not engine.takes_reduced_vocabulary(recipe, bool(has_block_window)):
        require(not size, f"{engine.title} needs --vocabulary=0 for this drafter.")
        return 0
    usual = tuning.drafter_vocabulary or kind.vocabulary
    return usual if size is None else size


def new_blueprint(
    training: Training,
    recipe: Recipe,
    config: DecoderConfig,
    tuning: Tuning,
    examples: Examples | None = None,
) -> Blueprint:
    """Without `examples`, a pruned head has the right size but arbitrary tokens."""
    size, ids = _vocabulary(training, recipe, tuning), None
    if 0 < size < config.vocabulary:
        ids = commonest_tokens(examples, size, config.vocabulary) if examples else np.arange(size)
    engine = ENGINES.get(training.engine or "")
    budget = training.budget or (engine and engine.budget) or _BUDGET
    order = Order(recipe, training.design, config, budget, served=bool(training.engine))
    return draw_up(order, tuning.drafter_layers, ids)


def with_vocabulary(blueprint: Blueprint, size: int | None, examples: Examples) -> Blueprint:
    """For --init: another size comes from this corpus, if no tensor has a row for each token."""
    if blueprint.ids is None or blueprint.own_head or not kind_of(blueprint).autoregressive:
        return blueprint
    if size is None or size == len(blueprint.ids):
        return blueprint
    whole = blueprint.network.decoder.vocabulary
    ids = commonest_tokens(examples, size, whole) if size else None
    return dataclasses.replace(blueprint, ids=ids)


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
    if not (kind := kind_of(blueprint)).autoregressive:
        kind.check_unrolling(given.get("unrolled_share", 1))
        learning["unrolled_share"] = 1.0
    recipe = dataclasses.replace(recipe_of(blueprint), **learning, **decoding)
    return recipe, dataclasses.replace(blueprint, **decoding)
