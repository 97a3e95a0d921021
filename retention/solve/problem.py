"""One window and one grouping, prepared once and then solved at any price."""

import dataclasses
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from retention.assignment import assign
from retention.groupings import Grouping
from retention.settings import Policy, Solver
from retention.simulate.outcome import Outcome
from retention.simulate.simulator import simulate
from retention.solve import closure as closures
from retention.solve import grids, mincut
from retention.solve.closure import Closure, SolverError
from retention.solve.ordered import best_ordered
from retention.solve.reuse import measure
from retention.solve.tables import Tables, tabulate
from retention.traces.trace import Trace

Grid = np.ndarray | Literal["wide", "exact"]


@dataclasses.dataclass(frozen=True)
class Point:
    """A profile, and what the optimiser says that it earns and costs on its window."""

    timeouts: tuple[int, ...]  # [G] microseconds
    reward: Fraction
    block_seconds: Fraction

    @classmethod
    def of(cls, tables: Tables, closure: Closure, chosen: np.ndarray) -> "Point":
        gain, cost = closure.totals(chosen)
        reward, storage = Fraction(gain, tables.gain_unit), Fraction(cost, tables.cost_unit)
        return cls(tables.timeouts(chosen), reward, storage)

    def utility(self, price: Fraction) -> Fraction:
        return self.reward - price * self.block_seconds


@dataclasses.dataclass(frozen=True)
class Bounds:
    """The optima of three nested classes at one price: ordered ≤ unrestricted ≤ independent.

    The last counts every raw hit as usable, so no profile need reach it. It needs no cut, and
    its distance from the first caps what ordering can cost.
    """

    ordered: Fraction
    unrestricted: Fraction
    independent: Fraction

    def most_hits(self, price: Fraction, block_seconds: Fraction) -> Fraction:
        """The budget bound: no profile that stores at most `block_seconds` earns more."""
        return self.unrestricted + price * block_seconds

    def to_json(self) -> dict[str, Any]:
        return {name: float(value) for name, value in vars(self).items()} | {
            "cost_of_ordering": float(self.unrestricted - self.ordered)
        }


def heaviest(weights: np.ndarray, arcs: np.ndarray, solver: Solver) -> np.ndarray:
    """The smallest closed set [V] of greatest weight, proved so by either solver."""
    if solver == "highs":
        from retention.solve import programs  # CVXPY takes a second to import.

        return programs.heaviest(weights, arcs)
    return mincut.heaviest(weights, arcs)


class Problem:
    def __init__(self, window: Trace, grouping: Grouping, grid: Grid) -> None:
        self.window, self.grouping, self.grid = window, grouping, grid
        self.groups = assign(grouping, window)
        self.reuse = measure(window, self.groups)
        self._ready: dict[Policy, tuple[Tables, Closure]] = {}

    def tables(self, policy: Policy) -> Tables:
        return self._prepared(policy)[0]

    def closure(self, policy: Policy) -> Closure:
        return self._prepared(policy)[1]

    def _parents(self, policy: Policy) -> list[int] | None:
        return self.grouping.parents if policy == "ordered" else None

    def _prepared(self, policy: Policy) -> tuple[Tables, Closure]:
        if policy not in self._ready:
            self._ready[policy] = self._prepare(policy)
        return self._ready[policy]

    def _prepare(self, policy: Policy) -> tuple[Tables, Closure]:
        parents, count = self._parents(policy), len(self.grouping)
        if isinstance(self.grid, np.ndarray):
            choices = [self.grid] * count
        elif self.grid == "wide":
            choices = [grids.reaching(self.reuse.ages[self.reuse.repeats].max(initial=0))] * count
        else:
            choices = grids.breakpoints(self.reuse, count, parents)
        tables = tabulate(self.window, self.reuse, choices)
        if parents is None:
            return tables, closures.unrestricted(tables)
        return tables, closures.ordered(tables, parents)

    def point(self, policy: Policy, chosen: np.ndarray) -> Point:
        """The profile of a closed set [V]."""
        return Point.of(self.tables(policy), self.closure(policy), chosen)

    def solve(
        self, price: Fraction, policy: Policy, solver: Solver = "mincut", shrink: Fraction | int = 0
    ) -> Point:
        """The smallest optimal profile. Ordered profiles need no cut, and skip it."""
        tables, closure, parents = self.tables(policy), self.closure(policy), self._parents(policy)
        steered = closures.shrunk(closure, tables, Fraction(shrink)) if shrink else closure
        weights = steered.weights(tables.rate(price))
        if parents is not None and solver == "mincut":
            return self.point(policy, best_ordered(tables, weights, parents))
        return self.point(policy, heaviest(weights, closure.arcs, solver))

    def independent(self, price: Fraction) -> Point:
        """Each group's own best timeout, credited with raw hits that may not be usable."""
        tables = self.tables("unrestricted")
        raw = Closure(tables.gains, tables.costs, np.empty((0, 2), np.int64))
        chosen = best_ordered(tables, raw.weights(tables.rate(price)), [-1] * len(self.grouping))
        return Point.of(tables, raw, chosen)

    def bounds(self, price: Fraction) -> Bounds:
        best = self.solve(price, "ordered"), self.solve(price, "unrestricted")
        return Bounds(*(point.utility(price) for point in (*best, self.independent(price))))

    def audit(self, point: Point) -> Outcome:
        """Replays `point` on the window, and refuses it unless both accounts agree exactly."""
        outcome = simulate(self.window, point.timeouts, self.groups)
        if (outcome.reward, outcome.block_seconds) != (point.reward, point.block_seconds):
            raise SolverError(
                f"The optimiser counts {point.reward} hits and {float(point.block_seconds)} "
                f"block-seconds, but replay counts {outcome.reward} and "
                f"{float(outcome.block_seconds)}. This is a fault in retention: please report it."
            )
        return outcome
