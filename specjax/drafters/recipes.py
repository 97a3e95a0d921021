"""Recipes are rows of one table. A `Design` overrides any of their columns."""

import dataclasses

from specjax.io.errors import UserError, did_you_mean, require
from specjax.settings import Context, Design, Loss, Optimizer, Weighting


@dataclasses.dataclass(frozen=True)
class Recipe:
    context: Context
    tap_count: int
    weighting: Weighting
    loss: Loss = "ce"
    teacher_temperature: float = 1.0
    optimizer: Optimizer = "adamw"
    shifted: bool = False
    primed: bool = False
    standardized: bool = False
    lookup: bool = False


RECIPES = {
    "dflash": Recipe("concatenate", 5, "exponential"),  # arXiv 2602.06036
    "dflare": Recipe("mixture", 9, "exponential"),  # arXiv 2606.02091
    "dpace": Recipe("concatenate", 5, "dpace"),  # arXiv 2605.18810
    "dcore": Recipe("mixture", 9, "dpace"),  # arXiv 2610.24993
    # Ours, for training that is short of data and time.
    "primed": Recipe(
        "concatenate",
        5,
        "dpace",
        "kl",
        teacher_temperature=0.7,
        optimizer="muon",
        shifted=True,
        primed=True,
        standardized=True,
        lookup=True,
    ),
}


def find_recipe(name: str, design: Design) -> Recipe:
    if name not in RECIPES:
        hint = did_you_mean(name, RECIPES)
        raise UserError(f"--recipe={name} is unknown.{hint} Choose among {', '.join(RECIPES)}.")
    columns = (field.name for field in dataclasses.fields(Recipe))
    overrides = {column: getattr(design, column, None) for column in columns}
    return dataclasses.replace(
        RECIPES[name], **{k: v for k, v in overrides.items() if v is not None}
    )


def spread_taps(count: int, layers: int) -> tuple[int, ...]:
    """DFlash's choice: evenly from block 1 to the third from last. A shallow target has fewer."""
    first, last = (1, layers - 3) if layers > 4 else (0, max(layers - 2, 0))
    return tuple(sorted({round(first + j * (last - first) / (count - 1)) for j in range(count)}))


def recipe_taps(layers: int) -> tuple[int, ...]:
    """Every tap that some recipe reads by default."""
    return tuple(sorted({t for r in RECIPES.values() for t in spread_taps(r.tap_count, layers)}))


def check_taps(taps: tuple[int, ...], layers: int) -> None:
    require(
        bool(taps) and len(set(taps)) == len(taps) and all(0 <= tap < layers for tap in taps),
        f"--taps must be distinct blocks of the target, from 0 to {layers - 1}, not {list(taps)}.",
    )
