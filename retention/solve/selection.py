"""Chooses a grouping on the time before the test window, and prefers the simplest.

That time is cut into quarters. Each candidate is fitted on all that precedes the second, the third
and the fourth, and replayed on that quarter from a cold start. Candidates then challenge the
simplest survivor in turn, and win only by a lead that stands out from its own noise.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

from retention.quantities import exact
from retention.settings import Kind, Settings
from retention.simulate.evaluation import score
from retention.simulate.outcome import Gain, Outcome, gain
from retention.simulate.simulator import Cache
from retention.solve.recipes import Recipe
from retention.traces.trace import Trace
from specjax.io.progress import Progress, silent

_FOLDS = 4
_SHRINK = Fraction(1, 100)


@dataclasses.dataclass(frozen=True)
class Trial:
    recipe: Recipe
    utility_per_lookup: float  # Over the validation quarters.
    against: str  # The survivor that it challenged.
    lead: Gain
    won: bool

    def to_json(self) -> dict[str, Any]:
        return {
            "grouping": self.recipe.title,
            "utility_per_lookup": self.utility_per_lookup,
            "against": self.against,
            "lead": self.lead._asdict(),
            "won": self.won,
        }


def candidates(settings: Settings, past: Trace) -> list[Recipe]:
    """The recipes that `settings` leave open, simplest first."""

    def recipe(kind: Kind, label: str | None = None) -> Recipe:
        # Ordered history groups need no shrinking: a thin one is held by its neighbours.
        thin = not settings.grouping and kind not in ("global", "history")
        usual = _SHRINK if thin and settings.timeouts != "exact" else 0
        return dataclasses.replace(
            Recipe.of(settings, kind),
            label=label,
            shrink=exact(usual if settings.shrink is None else settings.shrink, "--shrink"),
            margin=exact(settings.margin, "--margin"),
        )

    if settings.grouping:
        return [recipe(settings.grouping)]
    labels = [name for name, label in past.labels.items() if label.codes.min() < label.codes.max()]
    return [
        recipe("global"),
        recipe("history"),
        *(recipe("label", name) for name in labels),
        recipe("depth"),
        recipe("group"),
        recipe("group_depth"),
    ]


def choose(
    recipes: Sequence[Recipe],
    past: Trace,
    price: Fraction,
    seed: int | None,
    progress: Progress = silent,
    pool: int | None = None,
) -> tuple[Recipe, list[Trial]]:
    """In a `pool` of so many blocks, candidates are replayed warm, and only their hits count."""

    def replay(recipe: Recipe, seen: Trace, held: Trace) -> Outcome:
        return score(held, recipe.fit(recipe.problem(seen), price), Cache(pool))

    charged = Fraction(0) if pool else price
    return contest(recipes, folds_of(past, warm=bool(pool)), replay, charged, seed, progress)


def folds_of(past: Trace, *, warm: bool = False) -> list[tuple[Trace, Trace]]:
    """Each of the last three quarters of `past`, after all the time that precedes it."""
    cuts = [past.horizon * fold // _FOLDS for fold in range(1, _FOLDS + 1)]
    return [
        (past.window(0, start), past.window(start, end, warm=warm))
        for start, end in itertools.pairwise(cuts)
        if 0 < start < end
    ]


def contest(
    recipes: Sequence[Recipe],
    folds: Sequence[tuple[Trace, Trace]],
    replay: Callable[[Recipe, Trace, Trace], Outcome],
    charged: Fraction,
    seed: int | None,
    progress: Progress,
) -> tuple[Recipe, list[Trial]]:
    """`replay` fits a recipe on a fold's first window and scores it on the second."""
    if len(recipes) == 1 or not folds:
        return recipes[0], []
    best, trials = recipes[0], []
    record: list[Outcome] = []  # The survivor's replays.
    for done, recipe in enumerate(recipes):
        progress("Choosing a grouping", done, len(recipes))
        outcomes = [replay(recipe, seen, held) for seen, held in folds]
        lead = gain(outcomes, record or outcomes, charged, seed)
        # History is the one expected to win, so it needs one standard error. The others are many
        # tries at the same data, and need two.
        errors = 1 if recipe.kind == "history" else 2
        won = not record or lead.mean > errors * lead.error + 1e-12
        utility = sum(outcome.utility(charged) for outcome in outcomes)
        lookups = max(1, sum(outcome.lookups for outcome in outcomes))
        trials.append(Trial(recipe, float(utility / lookups), best.title, lead, won))
        if won:
            best, record = recipe, outcomes
    return best, trials
