"""Timeouts for T tiers as one closure (docs/retention_tiers.md has the proof).

With timeouts τ_1 ≤ … ≤ τ_T, and a price and a reward of zero past the last tier,

    U = Σ_k (r_k - r_{k+1}) × H_k  -  Σ_k (λ_k - λ_{k+1}) × C(τ_k),

where H_k counts the usable hits in the first k tiers. So each tier is a layer of one-tier nodes,
weighed by those differences, and each of its thresholds needs the same one in the layer below.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from retention.settings import Policy, Solver
from retention.simulate import tiers as replay
from retention.simulate.evaluation import Lru
from retention.simulate.tiers import Tier, TieredOutcome
from retention.solve import closure as closures
from retention.solve.closure import Closure, SolverError
from retention.solve.problem import Point, Problem, heaviest
from retention.traces.trace import Trace

_LRU_SIZES_PER_DOUBLING = 4
_Sized = tuple[Fraction, list[int]]  # A utility, and the sizes that earn it.


def _steps(tiers: Sequence[Tier]) -> list[Tier]:
    """By how much each tier's price and reward exceed those of the next."""
    pairs = itertools.pairwise([*tiers, Tier(Fraction(0), Fraction(0))])
    return [Tier(own.price - below.price, own.reward - below.reward) for own, below in pairs]


@dataclasses.dataclass(frozen=True)
class TieredOptimum:
    points: Sequence[Point]  # [T]: each tier's timeouts. Its figures include the faster tiers'.
    utility: Fraction
    nodes: int
    arcs: int


def solve(
    problem: Problem,
    tiers: Sequence[Tier],
    policy: Policy,
    solver: Solver = "mincut",
    shrink: Fraction = Fraction(0),
) -> TieredOptimum:
    """The smallest optimal timeouts."""
    tables, last, steps = problem.tables(policy), problem.closure(policy), _steps(tiers)
    thresholds = np.arange(len(tables.times))
    # In an ordered profile every raw hit is usable, so hits need no nodes of their own.
    faster, certificates = last, np.empty(0, np.int64)
    if len(last) > len(thresholds):
        faster, certificates = closures.faster_tier(tables, problem.reuse.rewards)
    layers = [*[faster] * (len(tiers) - 1), last]
    starts = np.cumsum([0, *map(len, layers)])

    arcs = [layer.arcs + start for layer, start in zip(layers, starts, strict=False)]
    hits = len(thresholds) + np.arange(len(certificates))
    for own, below in itertools.pairwise(starts[:-1]):
        arcs.append(np.column_stack([own + thresholds, below + thresholds]))
        arcs.append(np.column_stack([own + hits, starts[-2] + len(thresholds) + certificates]))
    needs = np.concatenate(arcs)
    steered = [closures.shrunk(layer, tables, shrink) for layer in layers] if shrink else layers
    rates = [Tier(tables.rate(step.price), step.reward) for step in steps]
    chosen = heaviest(_weights(steered, rates), needs, solver)

    points, utility = [], Fraction(0)
    for layer, step, own in zip(layers, steps, np.split(chosen, starts[1:-1]), strict=True):
        point = Point.of(tables, layer, own)
        points.append(point)
        utility += step.reward * point.reward - step.price * point.block_seconds
    return TieredOptimum(points, utility, len(chosen), len(needs))


def _weights(layers: Sequence[Closure], rates: Sequence[Tier]) -> np.ndarray:
    """Every node's weight [V], scaled to integers."""
    scale = math.lcm(*(value.denominator for rate in rates for value in rate))
    return np.concatenate(
        [
            layer.gains * int(rate.reward * scale) - layer.costs * int(rate.price * scale)
            for layer, rate in zip(layers, rates, strict=True)
        ]
    )


def audit(problem: Problem, tiers: Sequence[Tier], optimum: TieredOptimum) -> TieredOutcome:
    """Replays `optimum`, and refuses it unless both accounts agree exactly."""
    timeouts = [point.timeouts for point in optimum.points]
    outcome = replay.simulate(problem.window, tiers, timeouts, problem.groups)
    stored = list(itertools.accumulate(own.block_seconds for own in outcome.by_tier))
    if outcome.utility != optimum.utility or stored != [p.block_seconds for p in optimum.points]:
        raise SolverError(
            f"The optimiser counts a utility of {float(optimum.utility)}, and replay one of "
            f"{float(outcome.utility)}, or their storage differs. This is a fault in retention: "
            "please report it."
        )
    return outcome


def _better(first: _Sized, second: _Sized) -> _Sized:
    return second if second[0] > first[0] else first


def best_lru_sizes(window: Trace, tiers: Sequence[Tier]) -> list[int]:
    """The blocks [T] with which tiers of LRU earn most on `window`, on a ladder of sizes.

    The utility splits as above, with the total size of the first k tiers in place of τ_k.
    """
    everything = max(math.ceil(Lru.of(window, len(window.keys)).outcome.peak_blocks), 1)
    rungs = 1 + math.ceil(_LRU_SIZES_PER_DOUBLING * math.log2(everything))
    ladder = sorted({0, *np.geomspace(1, everything, rungs).round().astype(int).tolist()})
    outcomes = [Lru.of(window, size).outcome for size in ladder]
    # For each rung, the best utility and total sizes of the tiers so far, none of them above it.
    best: list[_Sized] = [(Fraction(0), [0])] * len(ladder)
    for step in _steps(tiers):
        extended = (
            (utility + step.reward * own.reward - step.price * own.block_seconds, [*sizes, size])
            for (utility, sizes), size, own in zip(best, ladder, outcomes, strict=True)
        )
        best = list(itertools.accumulate(extended, _better))
    return np.diff(best[-1][1]).tolist()
