"""What stands beside a drafter's results: its size, its training, and which engines serve it."""

import dataclasses
from collections.abc import Callable, Sequence

from flax import nnx

from specjax.drafters.interface import Drafter
from specjax.drafters.kinds import recipe_of
from specjax.drafters.recipes import Recipe, find_recipe
from specjax.drafters.tree import Tree
from specjax.formats.drafter import is_trained, load_drafter
from specjax.formats.engines import ENGINES
from specjax.formats.layouts import method
from specjax.formats.stored import StoredDrafter
from specjax.io.documents import Json
from specjax.io.errors import require
from specjax.study.estimates import find_shape, sequence_flops
from specjax.study.settings import Entry, Study
from specjax.target.loading import Target

# These run once for each token of a sequence, not for each slot of a block; those are looked up.
_READING, _TABLES = ("fc.", "_proj_target."), ("markov_w1.",)
_CONDITIONS = {
    "corpus_digest": "corpus",
    "steps": "updates",
    "batch_size": "batch size",
    "anchors": "anchors",
    "learning_rate": "learning rate",
}


def _obstacle(engine: str, recipe: Recipe, is_tree: bool) -> str | None:
    serving = ENGINES[engine]
    if recipe.lookup:
        return "lookup mixed with a network"
    if is_tree and not (serving.trees and recipe.backbone == "eagle"):
        return "such trees"
    return serving.obstacle(recipe)


def _trained(name: str, drafter: Drafter, suffix: str, target: Target) -> Json:
    stored = StoredDrafter(name, target)
    blueprint, training = stored.blueprint, stored.document.get("training") or {}
    sizes = {k: x.size for k, x in stored.build(trainable=True).tensors(nnx.Param).items()}
    recipe = dataclasses.replace(
        recipe_of(blueprint), lookup=blueprint.lookup or "+ngram" in suffix
    )
    facts: Json = {
        "parameters": sum(sizes.values()),
        "method": method(blueprint.network),
        "recipe": training.get("recipe") or method(blueprint.network),
        "engines": [e for e in ENGINES if not _obstacle(e, recipe, isinstance(drafter, Tree))],
        "exported": "format" not in stored.document,
    }
    if not training:
        return facts
    vocabulary = target.config.vocabulary if blueprint.ids is None else len(blueprint.ids)
    reading, tables = (
        sum(n for k, n in sizes.items() if any(part in k for part in parts))
        for parts in (_READING, _TABLES)
    )
    answer = training["corpus_answer_tokens"] / training["corpus_answers"]
    flops = sequence_flops(
        facts["parameters"] - reading - tables,
        reading,
        (not blueprint.own_head) * vocabulary * target.config.width,
        min(training["anchors"], answer)
        * getattr(blueprint.network, "slots", blueprint.network.drafts),
        answer,
    )
    conditions = {name: training[key] for key, name in _CONDITIONS.items()}
    conditions["optimizer"] = training["design"]["optimizer"]
    conditions["start"] = training["init"] or "fresh"
    shape = blueprint.network.decoder
    conditions |= {"layers": shape.layers, "inner width": shape.mlp_width, "vocabulary": vocabulary}
    conditions["lookup"] = "mixed in" if recipe.lookup else "no"
    return facts | {
        "training_flops": flops * training["steps"] * training["batch_size"],
        "learning_rate": training["learning_rate"],
        "conditions": conditions,
    }


def describe(name: str, suffix: str, target: Target) -> Json:
    drafter = load_drafter(name + suffix, target)
    facts: Json = {
        "taps": drafter.taps,
        "max_budget": drafter.max_budget,
        # A tree's, or 0 where that follows the budget.
        "branches": (drafter.width or 0) if isinstance(drafter, Tree) else 1,
        "training_flops": None,
        "conditions": {},
        "exported": True,
    }
    if name == "ngram":
        engines = [] if suffix else [*ENGINES]
        return facts | {"parameters": 0, "method": name, "recipe": name, "engines": engines}
    if is_trained(name):
        return facts | _trained(name, drafter, suffix, target)
    shape = find_shape(name)
    parameters = shape.layers * shape.layer() + shape.vocabulary * shape.width
    kind = {"method": "draft_model", "recipe": "draft model", "engines": [] if suffix else ["vllm"]}
    return facts | kind | {"parameters": parameters}


def restrict(
    study: Study, entries: Sequence[Entry], target: Target | None, announce: Callable[[str], None]
) -> tuple[Study, list[Entry]]:
    """Only what `study.engine` serves. Without a target, ready-made drafters go unchecked."""
    if not study.engine:
        return study, list(entries)
    engine, kept = ENGINES[study.engine], []
    for entry in entries:
        reason = None
        if entry.training:
            recipe = find_recipe(entry.training.recipe_name, entry.training.design)
            recipe = dataclasses.replace(recipe, lookup=recipe.lookup or "+ngram" in entry.suffix)
            reason = _obstacle(study.engine, recipe, entry.is_tree)
        elif target and study.engine not in describe(entry.source, entry.suffix, target)["engines"]:
            reason = "such a drafter"
        if reason:
            announce(f"Leaving out {entry.name}: {engine.title} has no code for {reason}.")
        else:
            kept.append(entry)
    require(bool(kept), f"{engine.title} serves none of --recipes and --drafters.")
    pairs = [pair if engine.sampled_drafts else pair._replace(draft=0) for pair in study.pairs]
    return dataclasses.replace(study, temperatures=tuple(map(str, pairs))), kept
