"""Settles what the user left open, by the target and the hardware, and makes the first weights."""

import dataclasses
import math
import zlib

import jax.numpy as jnp
import numpy as np

from specjax.drafters.backbone import BlockConfig
from specjax.drafters.recipes import Recipe, check_taps, spread_taps
from specjax.formats.drafter import Blueprint
from specjax.io.errors import require
from specjax.ops.platform import on_cpu
from specjax.ops.weights import Reader
from specjax.settings import Training
from specjax.target.loading import Target
from specjax.train.batches import Batcher, Examples, anchor_positions

_BUDGET = 8
_CPU_VOCABULARY = 8192
_MAX_SCORES = 2**29  # Logits and attention scores in a step, of which a few copies are live.
_QWEN3_VOCABULARY, _QWEN3_MASK = 151936, 151669  # DFlash's mask: a spare row of Qwen3's embedding.


@dataclasses.dataclass(frozen=True)
class Sizes:
    steps: int
    batch_size: int
    anchors: int
    learning_rate: float


def choose_sizes(training: Training, blueprint: Blueprint, examples: Examples) -> Sizes:
    shape = blueprint.block.decoder
    available = [len(anchor_positions(examples.samples[i])) for i in examples.training]
    batch_size = training.batch_size or (4 if on_cpu() else 8)
    longest = max(len(sample.tokens) for sample in examples.samples)
    logits = shape.vocabulary if blueprint.ids is None else len(blueprint.ids)
    scores_an_anchor = blueprint.block.slots * (logits + shape.layers * shape.heads * longest)
    fitting = max(1, _MAX_SCORES // (batch_size * scores_an_anchor))
    anchors = min(training.anchors or min(96 if on_cpu() else 512, fitting), max(available))
    three_passes = math.ceil(3 * len(available) / batch_size)
    # The study's rate for widths from 2560; narrower layers take larger steps.
    rate = min(3e-3, 6e-4 * max(1, 2560 / shape.width))
    return Sizes(
        three_passes if training.steps is None else training.steps,
        batch_size,
        anchors,
        rate if training.learning_rate is None else training.learning_rate,
    )


def commonest_tokens(examples: Examples, size: int, target: Target) -> np.ndarray:
    """Ascending ids. Ties go to tokens of the prompts, then to low ids, which BPE merged first."""
    samples = [examples.samples[index] for index in examples.training]
    vocabulary = target.config.vocabulary
    answers = np.bincount(np.concatenate([t[n:] for t, n in samples]), minlength=vocabulary)
    prompts = np.bincount(np.concatenate([t[:n] for t, n in samples]), minlength=vocabulary)
    return np.sort(np.lexsort((-prompts, -answers))[:size])


def new_blueprint(
    training: Training, recipe: Recipe, target: Target, examples: Examples
) -> Blueprint:
    design, config, budget = training.design, target.config, training.budget or _BUDGET
    taps = spread_taps(recipe.tap_count, config.layers) if design.taps is None else design.taps
    check_taps(taps, config.layers)
    drafts = design.drafts or budget - 1
    require(
        drafts == budget - 1 or (recipe.lookup and drafts < budget),
        f"--drafts is {drafts}, but must be --budget less 1, or with --lookup at most that.",
    )
    mask = _QWEN3_MASK if config.vocabulary == _QWEN3_VOCABULARY else config.vocabulary - 1
    mask = mask if design.mask_token is None else design.mask_token
    require(mask < config.vocabulary, f"--mask_token must be below {config.vocabulary}.")
    shape = dataclasses.replace(
        config,
        windows=(0,) * (design.layers or (1 if on_cpu() else 5)),
        head_norms=True,
        qkv_bias=False,
        output_bias=False,
        mlp_bias=False,
    )
    block = BlockConfig(
        shape,
        taps,
        drafts,
        mask,
        recipe.context,
        recipe.shifted,
        recipe.primed,
        recipe.standardized,
    )
    size = (_CPU_VOCABULARY if on_cpu() else 0) if design.vocabulary is None else design.vocabulary
    ids = commonest_tokens(examples, size, target) if 0 < size < config.vocabulary else None
    return Blueprint(block, ids, budget, recipe.lookup)


def inherited_blueprint(blueprint: Blueprint, training: Training) -> Blueprint:
    """The blueprint of --init, which the flags must not contradict."""
    design = training.design
    fixed = dataclasses.asdict(blueprint.block) | {
        "budget": blueprint.budget,
        "layers": blueprint.block.decoder.layers,
        "vocabulary": 0 if blueprint.ids is None else len(blueprint.ids),
    }
    for name, value in (dataclasses.asdict(design) | {"budget": training.budget}).items():
        require(
            value is None or fixed.get(name, value) == value,
            f"--{name} is {value}, but the drafter of --init has {fixed.get(name)}. Drop the flag.",
        )
    return (
        blueprint if design.lookup is None else dataclasses.replace(blueprint, lookup=design.lookup)
    )


def _tap_statistics(batcher: Batcher) -> dict[str, np.ndarray]:
    """Over answers alone: a sequence's first token has activations a thousand times the rest."""
    rows = []
    for index in batcher.examples.training[:32]:
        positions = anchor_positions(batcher.examples.samples[index])
        features = batcher.gather([index], [positions[:1]], 1).features
        rows.append(np.asarray(features)[0, positions, :-1].astype(np.float32))
    taps = np.concatenate(rows)
    deviation = taps.std(0)
    floor = 0.1 * np.sqrt(np.mean(taps**2, axis=(0, 2)))[:, None]  # For channels that hardly vary.
    return {"tap_mean": taps.mean(0), "tap_scale": 1 / np.maximum(deviation, floor)}


def initial_weights(block: BlockConfig, batcher: Batcher, seed: int) -> Reader:
    statistics = _tap_statistics(batcher) if block.standardized else {}

    def read(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name in statistics:  # Rounded now as they will be when stored.
            return statistics[name].astype(jnp.bfloat16)
        if name.endswith(("norm.weight", "slot_gains")):
            return np.ones(shape, np.float32)
        if name == "layer_fusion_weights":  # DFlare starts each layer near one tap.
            layers, taps = shape
            return 2 * np.eye(taps, dtype=np.float32)[np.arange(layers) * taps // layers]
        rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
        return (0.5 if name.endswith("slot_offsets") else 0.02) * rng.standard_normal(
            shape, np.float32
        )

    return read
