"""The kinds of trained drafter, and all that differs between them, in one table.

Another kind is a config in blueprint.py, a subclass of `Learned`, and a row here.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from specjax.drafters.block import BlockDrafter
from specjax.drafters.blueprint import BlockConfig, Blueprint, EagleConfig, MtpConfig, NetworkConfig
from specjax.drafters.eagle import EagleDrafter
from specjax.drafters.heads import HeadConfig
from specjax.drafters.learned import Learned
from specjax.drafters.mtp import MtpDrafter
from specjax.drafters.recipes import RECIPES, check_taps, eagle_taps, spread_taps
from specjax.drafters.settings import SWITCHES, Design, Recipe, switches
from specjax.io.errors import UserError, require
from specjax.ops.weights import Reader
from specjax.target.config import DecoderConfig
from specjax.target.loading import Target

_SELECTOR_CANDIDATES = 16
_QWEN3_VOCABULARY, _QWEN3_MASK = 151936, 151669  # DFlash's mask: a spare row of Qwen3's embedding.
Values = dict[str, Any]


class Order(NamedTuple):
    """What a new drafter is to be."""

    recipe: Recipe
    design: Design
    target: DecoderConfig
    budget: int
    served: bool = False  # It is for a serving engine, and must draft as that does.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kind:
    name: str  # `Recipe.backbone`, and the key of its config in a stored drafter.
    title: str
    config: Any  # Its class.
    drafter: type[Learned]
    # It drafts a token at a time, so one set of weights serves every budget. If not, it is
    # trained for one budget and makes all its drafts in one forward pass.
    autoregressive: bool
    layers: int | None  # Its depth, if that is fixed.
    head_norms: bool  # On queries and keys.
    vocabulary: int  # How many tokens its authors keep in the output head; 0 is all.
    own_head: bool  # Its released drafters all have an output head of their own.
    skips_pruned_tokens: bool  # In training, a token that a pruned head lacks has no weight.
    taps: Callable[[Recipe, int], tuple[int, ...]]  # For a target of so many layers.
    configure: Callable[[Order], Values]  # The fields of its config that are not just switches...
    flags: Callable[[Any], Values]  # ...and from a config, the flags that would give them.

    def check(self, recipe: Recipe, design: Design) -> None:
        """Refuses what this kind has no place for."""
        for name in switches("network"):
            if not self._has(name) and getattr(recipe, name) != getattr(Recipe, name):
                others = " and ".join(kind.title for kind in KINDS.values() if kind._has(name))
                raise UserError(f"--{name} is for {others} drafters, not for {self.title}.")
        require(
            not (recipe.standardized and recipe.rescaled),
            "--rescaled takes the place of --standardized. Add --nostandardized.",
        )
        self.check_unrolling(recipe.unrolled_share)
        require(
            self.layers is None or design.layers in (None, self.layers),
            f"--layers must be {self.layers} for {self.title} drafters.",
        )

    def check_unrolling(self, share: float) -> None:
        require(
            self.autoregressive or share == 1,
            f"--unrolled_share is for drafters that draft a token at a time, not for {self.title}.",
        )

    def _has(self, switch: str) -> bool:
        return hasattr(self.config, switch) or hasattr(Blueprint, switch)


def _spread_taps(recipe: Recipe, layers: int) -> tuple[int, ...]:
    taps = spread_taps(recipe.tap_count, layers)
    return (*taps[:-1], layers - 1) if recipe.last_tap and len(taps) > 2 else taps


def _eagle_taps(recipe: Recipe, layers: int) -> tuple[int, ...]:
    if recipe.late_taps and layers > 6:
        return (layers // 2 - 1, layers - 4, layers - 2)
    is_the_papers = recipe.tap_count == 3 and layers > 6
    return eagle_taps(layers) if is_the_papers else _spread_taps(recipe, layers)


def _head(order: Order) -> HeadConfig:
    """From a width of 2048 the sizes are those of Domino and DSpark."""
    recipe, design, width = order.recipe, order.design, order.target.width
    rank = 0 if recipe.head == "none" else design.head_rank or min(256, max(8, width // 32 * 8))
    return HeadConfig(
        recipe.head,
        rank,
        memory=min(1024, width // 2) if recipe.head == "gru" else 0,
        plain_drafts=int(recipe.head == "gru"),
        confidence=recipe.confidence,
        confidence_reads_token=recipe.confidence and "markov" in recipe.head,
        candidates=_SELECTOR_CANDIDATES if order.served and recipe.head == "selector" else 0,
    )


def _configure_block(order: Order) -> Values:
    recipe, design, target, budget, _ = order
    drafts = design.drafts or budget - 1
    require(
        drafts == budget - 1 or (recipe.lookup and drafts < budget),
        f"--drafts is {drafts}, but must be --budget less 1, or with --lookup at most that.",
    )
    spare = _QWEN3_MASK if target.vocabulary == _QWEN3_VOCABULARY else target.vocabulary - 1
    mask = spare if design.mask_token is None else design.mask_token
    require(mask < target.vocabulary, f"--mask_token must be below {target.vocabulary}.")
    return {"drafts": drafts, "mask_token": mask, "head": _head(order)}


def _block_flags(config: BlockConfig) -> Values:
    return {"head": config.head.kind, "head_rank": config.head.rank or None}


def _configure_eagle(order: Order) -> Values:
    return {"drafts": order.design.drafts or min(order.budget - 1, order.recipe.unrolled_steps)}


def _never_new(*_: object) -> Any:
    raise UserError("An MTP head is tuned, not made anew. Give --init=mtp.")


KINDS = {
    kind.name: kind
    for kind in (
        Kind(
            name="block",
            title="block",
            config=BlockConfig,
            drafter=BlockDrafter,
            autoregressive=False,
            layers=None,
            head_norms=True,
            vocabulary=0,
            own_head=False,
            skips_pruned_tokens=False,
            taps=_spread_taps,
            configure=_configure_block,
            flags=_block_flags,
        ),
        Kind(
            name="eagle",
            title="EAGLE-3",
            config=EagleConfig,
            drafter=EagleDrafter,
            autoregressive=True,
            layers=1,
            head_norms=False,
            vocabulary=32000,
            own_head=True,
            skips_pruned_tokens=True,
            taps=_eagle_taps,
            configure=_configure_eagle,
            flags=lambda config: {},
        ),
        Kind(
            name="mtp",
            title="MTP",
            config=MtpConfig,
            drafter=MtpDrafter,
            autoregressive=True,
            layers=1,
            head_norms=False,
            vocabulary=0,
            own_head=False,
            skips_pruned_tokens=False,
            taps=_never_new,
            configure=_never_new,
            flags=lambda config: {},
        ),
    )
}


def kind_of(described: Recipe | Blueprint | NetworkConfig) -> Kind:
    if isinstance(described, Recipe):
        require(
            described.backbone in KINDS,
            f"The recipe's backbone is {described.backbone}. Choose among {', '.join(KINDS)}.",
        )
        return KINDS[described.backbone]
    network = described.network if isinstance(described, Blueprint) else described
    return next(kind for kind in KINDS.values() if isinstance(network, kind.config))


def backbone_of(blueprint: Blueprint) -> str:
    return kind_of(blueprint).name


def default_taps(recipe: Recipe, layers: int) -> tuple[int, ...]:
    return kind_of(recipe).taps(recipe, layers)


def recipe_taps(layers: int) -> tuple[int, ...]:
    """Every layer of the target whose hidden states some recipe reads by default."""
    return tuple(sorted({tap for row in RECIPES.values() for tap in default_taps(row, layers)}))


def _values(record: object, names: Iterable[str]) -> Values:
    return {name: getattr(record, name) for name in names if hasattr(record, name)}


def _switches_for(record: Any, recipe: Recipe) -> Values:
    return _values(recipe, (own.name for own in dataclasses.fields(record) if own.name in SWITCHES))


def draw_up(order: Order, layers: int, ids: np.ndarray | None) -> Blueprint:
    """A new drafter. It has `layers` unless its kind or the design says otherwise."""
    recipe, design, target, budget, _ = order
    kind = kind_of(recipe)
    kind.check(recipe, design)
    taps = default_taps(recipe, target.layers) if design.taps is None else design.taps
    check_taps(taps, target.layers)
    sizes = ("vocabulary", "width", "heads", "kv_heads", "head_dim", "context", "epsilon", "rotary")
    decoder = DecoderConfig(
        **_values(target, sizes),
        mlp_width=design.mlp_width or target.mlp_width,
        windows=(design.window or 0,) * (design.layers or kind.layers or layers),
        head_norms=kind.head_norms,
    )
    fields = _switches_for(kind.config, recipe) | kind.configure(order)
    network = kind.config(decoder, taps, **fields)
    return Blueprint(network, ids, budget, **_switches_for(Blueprint, recipe))


def design_of(blueprint: Blueprint) -> Values:
    """The flags that shape a network, at the values that give this one. Unset ones are None."""
    network, decoder = blueprint.network, blueprint.network.decoder
    sizes = ("taps", "drafts", "mask_token", "head_rank")
    return {
        **dict.fromkeys(sizes),
        **_values(Recipe, switches("network")),
        **_values(blueprint, switches("network")),
        **_values(network, (*switches("network"), *sizes)),
        **kind_of(network).flags(network),
        "layers": decoder.layers,
        "mlp_width": decoder.mlp_width,
        "window": max(decoder.windows),
        "vocabulary": 0 if blueprint.ids is None else len(blueprint.ids),
    }


def recipe_of(blueprint: Blueprint) -> Recipe:
    """With the switches that a drafter's network shows. The others are DFlash's."""
    shown = design_of(blueprint)
    return Recipe(
        kind_of(blueprint).name,
        tap_count=len(blueprint.network.taps),
        **{name: shown[name] for name in switches("network")},
    )


def build(blueprint: Blueprint, read: Reader, target: Target, trainable: bool = False) -> Learned:
    return kind_of(blueprint).drafter(blueprint, read, target, trainable)
