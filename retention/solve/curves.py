"""Hits against memory on held-out time: the chosen grouping, one timeout and LRU."""

import math

import numpy as np

from retention.assignment import assign
from retention.simulate.evaluation import Lru, score
from retention.simulate.outcome import Outcome
from retention.simulate.simulator import Cache, simulate
from retention.solve.envelope import trace_out
from retention.solve.recipes import Recipe
from retention.solve.result import Result
from retention.traces.trace import Trace

_POINTS = 16


def replayed_frontier(recipe: Recipe, seen: Trace, held: Trace) -> list[Outcome]:
    """Optima of `seen` over the whole range of prices, each replayed on `held`."""
    front = trace_out(recipe.problem(seen), recipe.policy)
    groups = assign(front.grouping, held)
    return [simulate(held, point.timeouts, groups) for point in front.sample(_POINTS)]


def pool_curves(result: Result, capacity: int) -> dict[str, dict[int, Outcome]]:
    """The profile and LRU alone, by the size of the pool, from a quarter of `capacity` to 4×."""
    sizes = sorted({math.ceil(capacity * 2 ** (step / 2)) for step in range(-4, 5)})
    held = result.judged
    return {
        "These timeouts": {size: score(held, result.profile, Cache(size)) for size in sizes},
        "LRU": {size: Lru.of(held, size).outcome for size in sizes},
    }


def held_out_curves(result: Result) -> dict[str, list[Outcome]]:
    seen = result.trace.window(0, result.fitted_until)
    held = result.judged
    alone = Recipe("global").problem(seen)
    ages = alone.reuse.ages[alone.reuse.repeats]
    grid = alone.tables("ordered").times
    useful = np.unique(grid[np.searchsorted(grid, ages)])
    curves = {"One timeout": [simulate(held, [timeout]) for timeout in useful]}
    if result.recipe.kind != "global":
        curves["Timeouts by group"] = replayed_frontier(result.recipe, seen, held)
    outcomes = [outcome for curve in curves.values() for outcome in curve if outcome.mean_blocks]
    least = min((outcome.mean_blocks for outcome in outcomes), default=1)
    most = max((outcome.peak_blocks for outcome in outcomes), default=1)
    sizes = np.geomspace(math.ceil(least), math.ceil(most), _POINTS).round().astype(int)
    return curves | {"LRU": [Lru.of(held, int(size)).outcome for size in np.unique(sizes)]}
