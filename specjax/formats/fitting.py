"""Finds the layout that holds a drafter, and changes the drafter as far as an engine needs."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from specjax.drafters.blueprint import Blueprint, NetworkConfig
from specjax.drafters.heads import HeadConfig
from specjax.drafters.kinds import kind_of, recipe_of
from specjax.drafters.learned import Rescaler
from specjax.formats.engines import ENGINES, GGUF, algorithm, served_algorithm
from specjax.formats.layouts import LAYOUTS
from specjax.formats.released import parse_released
from specjax.formats.tensor_names import Tensors
from specjax.io.documents import Json
from specjax.io.errors import UserError
from specjax.target.loading import Target

_IDLE_RANK = 8
_CANDIDATES = 16  # DFlash2's authors'.
_UNSTORED = ("head.temperatures", "decoder.tied_head")  # The first has a file of its own.
# These have a row for each logit.
_BY_TOKEN = ("markov_head.markov_w2.weight", "embed_proj.2.weight", "selector.successors.weight")


@dataclasses.dataclass(frozen=True)
class Fit:
    blueprint: Blueprint  # As it is written.
    layout: str
    config: Json
    tables: tuple[str, ...]  # Of embed_tokens and lm_head, those that are stored.
    losses: tuple[str, ...]  # What of the drafter would not come back from the config.


def _flat(values: Mapping[str, Any], prefix: str = "") -> Json:
    flat: Json = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def settings_of(network: NetworkConfig) -> Json:
    """Every setting of a network, whatever its kind, under a name such as head.rank."""
    return _flat(dataclasses.asdict(network))


def with_candidates(blueprint: Blueprint, count: int) -> Blueprint:
    """DFlash2's selector then rescores this many tokens, or with 0 all. Others have none."""
    if algorithm(recipe_of(blueprint)) != "dflash2":
        return blueprint
    network: Any = blueprint.network
    return blueprint.with_network(head=dataclasses.replace(network.head, candidates=count))


def _try(blueprint: Blueprint, name: str, target: Target, engine: str | None) -> Fit:
    layout, kind = LAYOUTS[name], kind_of(blueprint)
    if kind.name not in layout.writers:
        return Fit(blueprint, name, {}, (), (f"the {kind.name} backbone",))
    config = layout.config(blueprint, target, engine)
    read = parse_released(config, target.config.layers, name)
    theirs = settings_of(read.network)
    losses = [
        f"{key}={value}"
        for key, value in settings_of(blueprint.network).items()
        if value != theirs[key] and key not in _UNSTORED
    ]
    own = {"lm_head": blueprint.own_head, "embed_tokens": blueprint.own_embedding}
    optional = (table for table in layout.optional_tables if own[table])
    tables = tuple(dict.fromkeys((*layout.tables, *read.stores, *optional)))
    losses += [f"its own {table}" for table, has in own.items() if has and table not in tables]
    if blueprint.ids is not None and read.draft_vocabulary != len(blueprint.ids):
        losses.append("a reduced vocabulary")
    return Fit(blueprint, name, config, tables, tuple(losses))


def _refusal(
    blueprint: Blueprint, names: Sequence[str], target: Target, engine: str | None
) -> UserError:
    tries = [_try(blueprint, name, target, engine) for name in names]
    closest = min(tries, key=lambda fit: (not fit.config, len(fit.losses)))
    others = (name for name in LAYOUTS if name != GGUF)  # That one is an engine's.
    formats = [f"--format={n}" for n in others if not _try(blueprint, n, target, None).losses]
    reader = f", as {ENGINES[engine].title} reads it," if engine else ""
    return UserError(
        f"The layout {closest.layout}{reader} cannot hold this drafter: it has no place for "
        f"{', '.join(closest.losses) or 'a reduced vocabulary'}. "
        + (f"Use {' or '.join(formats)}." if formats else "No released layout has.")
    )


def _adapted(blueprint: Blueprint, engine: str | None) -> Blueprint:
    """Engines capture hidden states in the order of their layers, whatever order is asked."""
    recipe, settings = recipe_of(blueprint), settings_of(blueprint.network)
    blueprint = blueprint.with_network(taps=tuple(sorted(blueprint.network.taps)))
    if recipe.rescaled and recipe.context == "concatenate":  # It is folded into fc.
        blueprint = blueprint.with_network(rescaled=False)
    if engine and served_algorithm(recipe) != algorithm(recipe):
        head = HeadConfig("markov", _IDLE_RANK, confidence=recipe.confidence)
        return blueprint.with_network(head=head)
    usual = min(_CANDIDATES, settings["decoder.vocabulary"])
    return with_candidates(blueprint, settings.get("head.candidates") or usual)


def fit_layout(blueprint: Blueprint, target: Target, to: str) -> Fit:
    """`to` is an engine or a layout. Only if no layout takes a reduced vocabulary is it widened."""
    engine = to if to in ENGINES else None
    recipe = recipe_of(blueprint)
    support = ENGINES[to].support(recipe) if engine else None
    names = support.layouts if support else (to,)
    blueprint = _adapted(blueprint, engine)
    # No class of DFlash2 has a vocabulary map, though speculators' config has the key.
    takes_reduced = support.reduced_vocabulary if support else algorithm(recipe) != "dflash2"
    forms = [blueprint] if takes_reduced or blueprint.ids is None else []
    if blueprint.ids is not None and not blueprint.own_head:
        forms.append(dataclasses.replace(blueprint, ids=None))
    for form in forms:
        for name in names:
            if not (fit := _try(form, name, target, engine)).losses:
                return fit
    raise _refusal(blueprint, names, target, engine)


def _in_order_of_layers(tensors: Tensors, taps: Sequence[int]) -> Tensors:
    """Moves what belongs to each tap to where the sorted taps have it."""
    order, moved = np.argsort(taps, kind="stable"), {}
    for name in tensors.keys() & {"fc.weight", "input_norm.weight", "layer_fusion_weights"}:
        shape = tensors[name].shape
        by_tap = tensors[name].reshape(*shape[:-1], len(taps), -1)
        moved[name] = by_tap[..., order, :].reshape(shape)
    if "fc_norm.0.weight" in tensors:
        for new, old in enumerate(order):
            moved[f"fc_norm.{new}.weight"] = tensors[f"fc_norm.{old}.weight"]
    return tensors | moved


def fit_tensors(tensors: Tensors, original: Blueprint, fit: Fit, target: Target) -> Tensors:
    """The tensors of `original` as those of `fit`, still under our names."""
    if recipe_of(original).rescaled:
        mean, scale = tensors.pop("tap_mean"), tensors.pop("tap_scale")
        tensors["fc.weight"] = Rescaler.fold(tensors["fc.weight"], mean, scale)
    tensors = _in_order_of_layers(tensors, original.network.taps)
    ids, vocabulary = fit.blueprint.ids, target.config.vocabulary
    rows = np.arange(vocabulary) if ids is None else ids
    if ids is None and original.ids is not None:
        for name in tensors.keys() & _BY_TOKEN:
            wide = np.zeros_like(tensors[name], shape=(vocabulary, tensors[name].shape[1]))
            wide[original.ids] = tensors[name]
            tensors[name] = wide
    if recipe_of(fit.blueprint).head != recipe_of(original).head:
        dtype = tensors["norm.weight"].dtype
        tensors["markov_head.markov_w1.weight"] = np.zeros((vocabulary, _IDLE_RANK), dtype)
        tensors["markov_head.markov_w2.weight"] = np.zeros((len(rows), _IDLE_RANK), dtype)
    if "embed_tokens" in fit.tables and not original.own_embedding:
        tensors["embed_tokens.weight"] = target.ends.embedding.matrix()
    if "lm_head" in fit.tables and not original.own_head:
        tensors["lm_head.weight"] = target.ends.head.matrix()[rows]
    if ids is not None:
        tensors["d2t"] = ids.astype(np.int64) - np.arange(len(ids))  # Offsets, not ids.
        tensors["t2d"] = np.isin(np.arange(vocabulary), ids)
    return tensors
