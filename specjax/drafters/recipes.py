"""Recipes are rows of one table. A `Design` overrides their switches. Imports no JAX."""

import dataclasses
import importlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from specjax.drafters.settings import SWITCHES, Design, Recipe
from specjax.io.errors import UserError, did_you_mean, require

_SHORT_TRAINING = Recipe(
    primed=True,
    standardized=True,
    loss="kl",
    weighting="dpace",
    teacher_temperature=0.7,
    optimizer="muon",
    lookup=True,
)
RECIPES = {
    "eagle3": Recipe("eagle", tap_count=3, own_head=True, loss="kl"),  # arXiv 2503.01840
    "dflash": Recipe(),  # arXiv 2602.06036
    "dflare": Recipe(context="mixture", tap_count=9),  # arXiv 2606.02091
    "dpace": Recipe(weighting="dpace"),  # arXiv 2605.18810
    "domino": Recipe(head="gru", curriculum=True),  # arXiv 2605.29707
    "dspark": Recipe(head="markov", confidence=True, shifted=True),  # arXiv 2607.05147
    "dcore": Recipe(context="mixture", tap_count=9, weighting="dpace"),  # arXiv 2610.24993
    "dflash2": Recipe(head="selector", convolved=True),
    # Ours: a block for short training, and the fastest combination that we measured on a CPU.
    "primed": dataclasses.replace(_SHORT_TRAINING, shifted=True),
    "kestrel": dataclasses.replace(
        _SHORT_TRAINING,
        backbone="eagle",
        last_tap=True,
        unrolled_steps=3,
        unrolled_share=0.5,
        quiet_start=True,
        branches=4,
        int8=True,
    ),
    # EAGLE-3 as every engine serves it, with as much of kestrel as that leaves room for.
    "merlin": Recipe(
        "eagle",
        tap_count=3,
        late_taps=True,
        rescaled=True,
        loss="kl",
        weighting="dpace",
        teacher_temperature=0.7,
        optimizer="muon",
        unrolled_share=0.5,
        quiet_start=True,
        int8=True,
    ),
}


def resolve(column: str, name: str, table: Mapping[str, Any], base: type | None = None) -> Any:
    """An entry of `table`, or module:name. Stored files name those, so nothing is imported."""
    if name in table:
        return table[name]
    module, colon, attribute = name.partition(":")
    hint = did_you_mean(name, table)
    require(bool(colon), f"The {column} {name} is unknown.{hint} Choose among {', '.join(table)}.")
    require(
        module in sys.modules,
        f"The {column} {name} belongs to a recipe that is not loaded. Give --recipe={module}:NAME, "
        f"or in Python import {module} first.",
    )
    found = vars(sys.modules[module]).get(attribute)
    fits = isinstance(found, type) and issubclass(found, base) if base else callable(found)
    require(fits, f"{name} is not a {column} at the top level of its module.")
    return found


def _imported(name: str) -> Recipe:
    module, _, attribute = name.partition(":")
    if str(Path.cwd()) not in sys.path:  # As under `python -m`, the user's own files are found.
        sys.path.append(str(Path.cwd()))
    try:
        recipe = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"--recipe={name} cannot be imported: {error}.") from None
    require(isinstance(recipe, Recipe), f"--recipe={name} is not a specjax.Recipe.")
    return recipe


def find_recipe(name: str, design: Design = Design()) -> Recipe:
    """A row of the table, or a user's own as package.module:name, with the design's switches."""
    require(
        name in RECIPES or ":" in name,
        f"--recipe={name} is unknown.{did_you_mean(name, RECIPES)} Choose among "
        f"{', '.join(RECIPES)}, or give your own as package.module:name.",
    )
    given = {own: value for own in SWITCHES if (value := getattr(design, own)) is not None}
    return dataclasses.replace(RECIPES.get(name) or _imported(name), **given)


def spread_taps(count: int, layers: int) -> tuple[int, ...]:
    """DFlash's choice: evenly from layer 1 to the third from last. A shallow target has fewer."""
    first, last = (1, layers - 3) if layers > 4 else (0, max(layers - 2, 0))
    places = (first + j * (last - first) / max(count - 1, 1) for j in range(count))
    return tuple(sorted(set(map(round, places))))


def eagle_taps(layers: int) -> tuple[int, ...]:
    """EAGLE-3's choice, which its released drafters assume when they name none."""
    return (1, layers // 2 - 1, layers - 4)


def check_taps(taps: tuple[int, ...], layers: int) -> None:
    require(
        bool(taps) and len(set(taps)) == len(taps) and all(0 <= tap < layers for tap in taps),
        f"--taps must be distinct layers of the target, from 0 to {layers - 1}, not {list(taps)}.",
    )
