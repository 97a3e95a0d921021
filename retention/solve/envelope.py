"""The whole frontier of hits against storage: the optimum at every price, exactly.

The optima are the vertices of the upper concave envelope of all profiles. Between two vertices,
solve at the slope that joins them: either nothing lies above that segment, which certifies it, or
the optimum is a new vertex. Smallest optima are nested, so each solve looks only at the nodes in
which its two vertices differ, and the graphs shrink as the search goes down.
"""

import bisect
import dataclasses
import itertools
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from retention.groupings import Grouping
from retention.quantities import Number, exact
from retention.settings import Family, Policy
from retention.solve import mincut
from retention.solve.problem import Point, Problem
from retention.solve.recipes import Recipe
from retention.traces.trace import Trace
from specjax.io.keywords import as_keywords, checked


class Mixture(NamedTuple):
    """Before the window begins, take `high` with probability `share`, and otherwise `low`."""

    low: Point
    high: Point
    share: Fraction
    price: Fraction  # The segment's slope, at which the budget bound is tight.

    @property
    def reward(self) -> Fraction:
        return self.low.reward + self.share * (self.high.reward - self.low.reward)

    @property
    def block_seconds(self) -> Fraction:
        low, high = self.low.block_seconds, self.high.block_seconds
        return low + self.share * (high - low)


@dataclasses.dataclass(frozen=True)
class Frontier:
    grouping: Grouping
    points: tuple[Point, ...]  # By rising storage, from the profile that stores nothing.

    @property
    def prices(self) -> list[Fraction]:
        """The least price at which each point is the smallest optimum. They fall to zero."""
        pairs = itertools.pairwise(self.points)
        slopes = [(b.reward - a.reward) / (b.block_seconds - a.block_seconds) for a, b in pairs]
        return [*slopes, Fraction(0)]

    def at(self, price: Number) -> Point:
        asked = exact(price, "price")
        return next(
            point for point, low in zip(self.points, self.prices, strict=True) if low <= asked
        )

    def within(self, block_seconds: Fraction) -> Mixture:
        """The most hits that a budget allows on average. No single profile earns more."""
        return self._mix([point.block_seconds for point in self.points], block_seconds)

    def reaching(self, reward: Fraction) -> Mixture:
        """The least storage that earns `reward` on average. No single profile needs less."""
        return self._mix([point.reward for point in self.points], reward)

    def _mix(self, values: list[Fraction], wanted: Fraction) -> Mixture:
        low = bisect.bisect_right(values, wanted) - 1
        high = min(low + 1, len(values) - 1)
        share = (wanted - values[low]) / (values[high] - values[low]) if high > low else Fraction(0)
        return Mixture(self.points[low], self.points[high], share, self.prices[low])

    def sample(self, count: int) -> list[Point]:
        """Up to `count` points that store something, spread evenly along the frontier."""
        places = np.linspace(1, len(self.points) - 1, min(count, len(self.points) - 1))
        return [self.points[place] for place in np.unique(places.round().astype(int))]


def trace_out(problem: Problem, policy: Policy) -> Frontier:
    closure = problem.closure(policy)
    chosen = np.zeros(len(closure), bool)
    points = [problem.point(policy, chosen)]
    cheapest = mincut.heaviest(closure.weights(Fraction(0)), closure.arcs)
    pending = [(np.flatnonzero(cheapest), closure.within(cheapest))] if cheapest.any() else []
    while pending:  # Each entry holds the nodes between two vertices. The dearer price goes first.
        nodes, part = pending.pop()
        slope = Fraction(part.gains.sum(), part.costs.sum())
        above = mincut.heaviest(part.weights(slope), part.arcs)
        if above.any():
            pending += [(nodes[side], part.within(side)) for side in (~above, above)]
        else:
            chosen[nodes] = True
            points.append(problem.point(policy, chosen))
    return Frontier(problem.grouping, tuple(points))


@as_keywords("family")
@checked
def frontier(trace: Trace, *, family: Family) -> Frontier:
    """Every optimum for all of `trace`, over all prices."""
    recipe = Recipe.of(family, family.grouping or "history")
    return trace_out(recipe.problem(trace), recipe.policy)
