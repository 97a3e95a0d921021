"""Settles what the user left open, by the target and the hardware."""

import dataclasses
import math
from typing import Any

import numpy as np

from specjax.drafters.block_network import BlockConfig
from specjax.drafters.eagle import EagleConfig
from specjax.drafters.heads import HeadConfig
from specjax.drafters.kinds import recipe_of
from specjax.drafters.learned import Blueprint
from specjax.drafters.recipes import (
    DECODING_COLUMNS,
    SHAPE_COLUMNS,
    Recipe,
    check_taps,
    default_taps,
)
from specjax.drafters.settings import Design, Training
from specjax.formats.engines import ENGINES
from specjax.io.errors import require
from specjax.ops.mesh import DATA
from specjax.ops.platform import on_cpu
from specjax.target.config import DecoderConfig
from specjax.target.loading import Target
from specjax.train.batches import Examples, anchor_positions
from specjax.train.settings import Bookkeeping

_BUDGET = 8
_EAGLE_STEPS = 7
_CPU_VOCABULARY, _EAGLE_VOCABULARY = 8192, 32000
_QWEN3_VOCABULARY, _QWEN3_MASK = 151936, 151669  # DFlash's mask: a spare row of Qwen3's embedding.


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


def _head(recipe: Recipe, design: Design, width: int) -> HeadConfig:
    """From a width of 2048 the sizes are those of Domino and DSpark."""
    rank = 0 if recipe.head == "none" else design.head_rank or min(256, max(8, width // 32 * 8))
    return HeadConfig(
        recipe.head,
        rank,
        memory=min(1024, width // 2) if recipe.head == "gru" else 0,
        plain_drafts=int(recipe.head == "gru"),
        confidence=recipe.confidence,
        confidence_reads_token=recipe.confidence and "markov" in recipe.head,
    )


def _network(
    training: Training, recipe: Recipe, config: DecoderConfig
) -> BlockConfig | EagleConfig:
    design, budget, is_eagle = (
        training.design,
        training.budget or _BUDGET,
        recipe.backbone == "eagle",
    )
    taps = default_taps(recipe, config.layers) if design.taps is None else design.taps
    check_taps(taps, config.layers)
    layers = design.layers or (1 if on_cpu() or is_eagle else 5)
    sizes = ("vocabulary", "width", "heads", "kv_heads", "head_dim")
    shape = DecoderConfig(
        **{name: getattr(config, name) for name in (*sizes, "context", "epsilon", "rotary")},
        mlp_width=design.mlp_width or config.mlp_width,
        windows=(design.window or 0,) * layers,
        head_norms=not is_eagle,
    )
    columns = {c: getattr(recipe, c) for c in ("primed", "standardized")}
    if is_eagle:
        return EagleConfig(shape, taps, design.drafts or min(budget - 1, _EAGLE_STEPS), **columns)
    drafts = design.drafts or budget - 1
    require(
        drafts == budget - 1 or (recipe.lookup and drafts < budget),
        f"--drafts is {drafts}, but must be --budget less 1, or with --lookup at most that.",
    )
    mask = _QWEN3_MASK if config.vocabulary == _QWEN3_VOCABULARY else config.vocabulary - 1
    mask = mask if design.mask_token is None else design.mask_token
    require(mask < config.vocabulary, f"--mask_token must be below {config.vocabulary}.")
    columns |= {c: getattr(recipe, c) for c in ("context", "shifted", "convolved")}
    return BlockConfig(
        shape, taps, drafts, mask, head=_head(recipe, design, config.width), **columns
    )


def _vocabulary(training: Training, recipe: Recipe) -> int:
    """How many tokens the head keeps; 0 is all."""
    size, is_eagle = training.design.vocabulary, recipe.backbone == "eagle"
    engine = ENGINES.get(training.engine or "")
    if engine and not is_eagle and (not engine.pruned_blocks or training.design.window):
        require(not size, f"{engine.title} needs --vocabulary=0 for this drafter.")
        return 0
    usual = _CPU_VOCABULARY if on_cpu() else _EAGLE_VOCABULARY * is_eagle
    return usual if size is None else size


def new_blueprint(
    training: Training, recipe: Recipe, target: Target, examples: Examples | None
) -> Blueprint:
    """Without `examples`, a pruned head has the right size but arbitrary tokens."""
    size, ids = _vocabulary(training, recipe), None
    if 0 < size < target.config.vocabulary:
        ids = commonest_tokens(examples, size, target) if examples else np.arange(size)
    return Blueprint(
        _network(training, recipe, target.config),
        ids,
        training.budget or _BUDGET,
        recipe.lookup,
        recipe.branches,
        own_head=recipe.own_head,
        int8=recipe.int8,
    )


def inherited_blueprint(blueprint: Blueprint, training: Training) -> Blueprint:
    """The blueprint of --init, which the flags must not contradict."""
    design = training.design
    network, shown = blueprint.network, dataclasses.asdict(recipe_of(blueprint))
    fixed = {column: shown[column] for column in SHAPE_COLUMNS} | {
        "taps": network.taps,
        "drafts": network.drafts,
        "mask_token": getattr(network, "mask_token", None),
        "head_rank": network.head.rank if isinstance(network, BlockConfig) else None,
        "budget": blueprint.budget,
        "layers": network.decoder.layers,
        "mlp_width": network.decoder.mlp_width,
        "window": max(network.decoder.windows),
        "vocabulary": 0 if blueprint.ids is None else len(blueprint.ids),
    }
    for name, value in (dataclasses.asdict(design) | {"budget": training.budget}).items():
        require(
            value is None or fixed.get(name, value) == value,
            f"--{name} is {value}, but the drafter of --init has {fixed.get(name)}. Drop the flag.",
        )
    given = {name: getattr(design, name) for name in DECODING_COLUMNS}
    changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    return dataclasses.replace(blueprint, **changes)
