"""Hits against memory on held-out time, in a cache that earlier traffic has warmed."""

import collections
import dataclasses
import math

import numpy as np

from retention.assignment import assign
from retention.simulate import pool
from retention.simulate.evaluation import Lru, score
from retention.simulate.outcome import Outcome
from retention.simulate.routing import routed
from retention.simulate.simulator import Cache, simulate
from retention.solve.envelope import trace_out
from retention.solve.pool_result import ROUTINGS, PoolResult
from retention.solve.recipes import Recipe
from retention.solve.result import Result
from retention.traces.trace import Trace, last_span

Curve = list[tuple[float, float]]  # Blocks and hit rate.

_POINTS = 16


def replayed_frontier(recipe: Recipe, seen: Trace, held: Trace) -> list[Outcome]:
    """Optima of `seen` over the whole range of prices, each replayed on `held`."""
    front = trace_out(recipe.problem(seen), recipe.policy)
    groups = assign(front.grouping, held)
    return [simulate(held, point.timeouts, groups) for point in front.sample(_POINTS)]


def _sizes_around(capacity: int) -> list[int]:
    """From a quarter of it to four times."""
    return sorted({math.ceil(capacity * 2 ** (step / 2)) for step in range(-4, 5)})


def pool_curves(result: Result, capacity: int) -> dict[str, Curve]:
    """The profile and LRU alone, by the size of the pool."""
    sizes, held = _sizes_around(capacity), result.warmed
    return {
        "These timeouts": [(n, score(held, result.profile, Cache(n)).hit_rate) for n in sizes],
        "LRU": [(n, Lru.of(held, n).outcome.hit_rate) for n in sizes],
    }


def eviction_curves(result: PoolResult) -> dict[str, Curve]:
    """Each order of eviction, and LRU under a better routing, by the size of each pool."""
    held, curves = result.judged, collections.defaultdict[str, Curve](list)
    sizes = _sizes_around(result.table.capacity)
    for size in sizes:
        replays = {
            f"Belady's ceiling{result.as_routed}": pool.belady(held, size),
            "LRU": pool.lru(held, size),
        }
        if result.policy != "lru":
            table = dataclasses.replace(result.table, capacity=size)
            replays["This policy"] = pool.under(table, held, replays["LRU"])
        for name, replay in replays.items():
            curves[name].append((size, replay.outcome.hit_rate))
    if routing := result.better_routing:
        dealt = routed(result.trace, result.settings.replicas, routing)
        held = dealt.window(*last_span(result.spans), warm=True)
        curves[f"LRU, {ROUTINGS[routing]} routing"] = [
            (size, pool.lru(held, size).outcome.hit_rate) for size in sizes
        ]
    return curves


def held_out_curves(result: Result) -> dict[str, Curve]:
    """The chosen grouping, one timeout and LRU, by their mean memory."""
    seen = result.trace.window(0, result.fitted_until)
    held = result.warmed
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
    curves["LRU"] = [Lru.of(held, int(size)).outcome for size in np.unique(sizes)]
    return {
        name: [(own.mean_blocks, own.hit_rate) for own in curve] for name, curve in curves.items()
    }
