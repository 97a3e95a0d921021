"""What stands beside a drafter's results: its size, its training, and which engines serve it."""

import dataclasses
import functools
import warnings
from collections.abc import Sequence

from flax import nnx

from specjax.drafters.kinds import kind_of, recipe_of
from specjax.drafters.settings import Recipe
from specjax.drafters.tree import Tree
from specjax.formats.drafter import is_trained, load_drafter
from specjax.formats.engines import ENGINES, algorithm
from specjax.formats.serving import require_servable
from specjax.formats.stored import StoredDrafter
from specjax.io.errors import UserError, UserNotice, require
from specjax.plan.deployment import served_method
from specjax.plan.study_results import DrafterDescription
from specjax.plan.study_settings import Study
from specjax.study.contenders import Contender
from specjax.target.card import open_card
from specjax.target.loading import Target
from specjax.train.flops import head_parameters, model_parameters, sequence_flops, whole_blocks

# These run once for each token of a sequence, not for each draft; those are looked up.
_READING, _TABLES = ("fc.", "_proj_target."), ("markov_w1.",)
_CONDITIONS = {
    "corpus_digest": "corpus",
    "steps": "updates",
    "batch_size": "batch size",
    "anchors": "anchors",
    "learning_rate": "learning rate",
}


def _obstacle(engine: str, recipe: Recipe, suffix: str, is_tree: bool) -> str | None:
    serving = ENGINES[engine]
    if recipe.lookup or "+ngram" in suffix:
        return "lookup mixed with a network"
    if is_tree and not (serving.trees and kind_of(recipe).autoregressive):
        return "such trees"
    return serving.obstacle(recipe)


def _fits(engine: str, stored: StoredDrafter, target: Target) -> bool:
    """Whether `specjax export` would take it for this engine."""
    try:
        require_servable(engine, stored.blueprint, target, stored.name)
    except UserError:
        return False
    return True


def _with_training(
    described: DrafterDescription, stored: StoredDrafter, sizes: dict[str, int], suffix: str
) -> DrafterDescription:
    blueprint, training = stored.blueprint, stored.document["training"]
    shape = blueprint.network.decoder
    reading, tables = (
        sum(size for name, size in sizes.items() if any(part in name for part in parts))
        for parts in (_READING, _TABLES)
    )
    answer = training["corpus_answer_tokens"] / training["corpus_answers"]
    drafting, anchors = described.parameters - reading - tables, min(training["anchors"], answer)
    blocks = whole_blocks(blueprint, anchors, training.get("design", {}).get("unrolled_share", 1))
    flops = sequence_flops(blueprint, drafting, reading, blocks, answer)
    return dataclasses.replace(
        described,
        recipe=training.get("recipe") or described.recipe,
        training_flops=flops * training["steps"] * training["batch_size"],
        learning_rate=training["learning_rate"],
        conditions={
            **{name: training[key] for key, name in _CONDITIONS.items()},
            "answers": training.get("answers") or "all",
            "optimizer": training["design"]["optimizer"],
            "start": training["init"] or "fresh",
            "layers": shape.layers,
            "inner width": shape.mlp_width,
            "vocabulary": head_parameters(blueprint) // shape.width,
            "lookup": "mixed in" if blueprint.lookup or "+ngram" in suffix else "no",
        },
    )


def describe(name: str, suffix: str, target: Target) -> DrafterDescription:
    drafter = load_drafter(name + suffix, target)
    described_as = functools.partial(
        DrafterDescription,
        taps=drafter.taps,
        max_budget=drafter.max_budget,
        branches=(drafter.width or 0) if isinstance(drafter, Tree) else 1,
    )
    if name == "ngram":
        engines = [] if suffix else [*ENGINES]
        return described_as(parameters=0, method=name, recipe=name, engines=engines)
    if not is_trained(name):
        return described_as(
            parameters=model_parameters(open_card(name).config),
            method="draft_model",
            recipe="draft model",
            engines=[] if suffix else ["vllm"],
        )
    stored = StoredDrafter(name, target)
    blueprint, is_tree = stored.blueprint, isinstance(drafter, Tree)
    sizes = {k: x.size for k, x in stored.build(trainable=True).tensors(nnx.Param).items()}
    recipe = dataclasses.replace(recipe_of(blueprint), lookup=blueprint.lookup)
    possible = [engine for engine in ENGINES if not _obstacle(engine, recipe, suffix, is_tree)]
    described = described_as(
        parameters=sum(sizes.values()),
        method=served_method(recipe, stored.is_released),
        recipe=algorithm(recipe),
        engines=[engine for engine in possible if _fits(engine, stored, target)],
        exported=stored.is_released,
        window=max(blueprint.network.decoder.windows),
    )
    is_ours = stored.document.get("training")
    return _with_training(described, stored, sizes, suffix) if is_ours else described


def restrict(
    study: Study, contenders: Sequence[Contender], target: Target | None
) -> tuple[Study, list[Contender]]:
    """Only what `study.engine` serves. Without a target, ready-made drafters go unchecked."""
    if not study.engine:
        return study, list(contenders)
    engine, kept = ENGINES[study.engine], []
    for own in contenders:
        reason = None
        if recipe := own.trained_as:
            reason = _obstacle(study.engine, recipe, own.suffix, own.is_tree)
        elif target and study.engine not in describe(own.source, own.suffix, target).engines:
            reason = "such a drafter"
        if reason:
            message = f"Leaving out {own.name}: {engine.title} has no code for {reason}."
            warnings.warn(message, UserNotice, stacklevel=2)
        else:
            kept.append(own)
    require(bool(kept), f"{engine.title} serves none of --recipes and --drafters.")
    pairs = [pair if engine.sampled_drafts else pair._replace(draft=0) for pair in study.pairs]
    return dataclasses.replace(study, temperatures=tuple(map(str, pairs))), kept
