"""The kinds of trained network, by the name that recipes and stored drafters give them."""

import dataclasses
from typing import Any

from specjax.drafters.block import BlockDrafter
from specjax.drafters.block_network import BlockConfig
from specjax.drafters.eagle import EagleConfig, EagleDrafter
from specjax.drafters.learned import Blueprint, Learned
from specjax.drafters.recipes import Recipe
from specjax.ops.weights import Reader
from specjax.target.loading import Target

BACKBONES: dict[str, tuple[Any, Any]] = {
    "block": (BlockConfig, BlockDrafter),
    "eagle": (EagleConfig, EagleDrafter),
}


def backbone_of(blueprint: Blueprint) -> str:
    return next(name for name, kind in BACKBONES.items() if isinstance(blueprint.network, kind[0]))


def recipe_of(blueprint: Blueprint) -> Recipe:
    """The columns that a drafter's shape shows. The others are DFlash's."""
    network = blueprint.network
    recipe = Recipe(
        backbone_of(blueprint),
        tap_count=len(network.taps),
        primed=network.primed,
        standardized=network.standardized,
        own_head=blueprint.own_head,
    )
    if not isinstance(network, BlockConfig):
        return recipe
    return dataclasses.replace(
        recipe,
        context=network.context,
        head=network.head.kind,
        confidence=network.head.confidence,
        shifted=network.shifted,
        convolved=network.convolved,
    )


def build(blueprint: Blueprint, read: Reader, target: Target, trainable: bool = False) -> Learned:
    return BACKBONES[backbone_of(blueprint)][1](blueprint, read, target, trainable)
