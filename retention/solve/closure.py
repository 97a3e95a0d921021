"""The choice of timeouts as a maximum-weight closure: nodes with weights, and arcs "u needs v".

A set of nodes that holds everything it needs takes a first stretch of each group's thresholds,
which is a profile, and only hits that this profile earns. Its weight is H - λC, so the heaviest
closed set is the best profile (the paper's section 6; closures are cuts by Picard, 1976).
"""

import dataclasses
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from retention.solve.tables import Tables
from specjax.io.errors import UserError


class SolverError(UserError):
    """A solver failed or was contradicted. No profile is returned that could be wrong."""


@dataclasses.dataclass(frozen=True, eq=False)
class Closure:
    """V nodes, of which the first K are the thresholds. Gains and costs are Python integers."""

    gains: np.ndarray  # [V]
    costs: np.ndarray  # [V]
    arcs: np.ndarray  # [A,2]: the first node needs the second

    def __len__(self) -> int:
        return len(self.gains)

    def weights(self, rate: Fraction) -> np.ndarray:
        """gains - rate × costs [V], scaled to integers."""
        return self.gains * rate.denominator - self.costs * rate.numerator

    def totals(self, chosen: np.ndarray) -> tuple[int, int]:
        return self.gains[chosen].sum(), self.costs[chosen].sum()

    def is_closed(self, chosen: np.ndarray) -> bool:
        return bool((chosen[self.arcs[:, 0]] <= chosen[self.arcs[:, 1]]).all())

    def completed(self, thresholds: np.ndarray) -> np.ndarray:
        """The `thresholds` [K] with every certificate that they support [V]."""
        chosen = np.append(thresholds, np.ones(len(self) - len(thresholds), bool))
        needing, needed = self.arcs.T
        while (unmet := chosen[needing] & ~chosen[needed]).any():
            chosen[needing[unmet]] = False
        return chosen

    def within(self, kept: np.ndarray) -> "Closure":
        """The problem among the nodes `kept` [V], once all the others have been decided."""
        numbers = np.cumsum(kept) - 1
        arcs = numbers[self.arcs[kept[self.arcs].all(axis=1)]]
        return Closure(self.gains[kept], self.costs[kept], arcs)


def unrestricted(tables: Tables) -> Closure:
    """Thresholds pay for storage, and certificates earn the hits."""
    thresholds, certificates = len(tables.times), len(tables.needs)
    nodes = thresholds + np.arange(certificates)
    chained = np.column_stack([nodes, thresholds + tables.previous])[tables.previous >= 0]
    return Closure(
        gains=np.append(np.zeros(thresholds, object), tables.rewards),
        costs=np.append(tables.costs, np.zeros(certificates, object)),
        arcs=np.concatenate([_chains(tables), np.column_stack([nodes, tables.needs]), chained]),
    )


def ordered(tables: Tables, parents: Sequence[int]) -> Closure:
    """Each threshold needs the same *time* in the parent group. Then every raw hit is usable."""
    arcs, groups = [_chains(tables)], tables.groups
    for own, parent in zip(groups, parents, strict=True):
        if parent >= 0:
            above = groups[parent]
            equal = above.start + np.searchsorted(tables.times[above], tables.times[own])
            arcs.append(np.column_stack([np.arange(own.start, own.stop), equal]))
    return Closure(tables.gains, tables.costs, np.concatenate(arcs))


def shrunk(closure: Closure, tables: Tables, share: Fraction) -> Closure:
    """`closure` as if every group also held `share` of all the traffic. The groups share a grid.

    A thin group then follows the one timeout that is best for all, and a busy one its own ages.
    """
    count = len(tables.groups)

    def blend(own: np.ndarray, raw: np.ndarray) -> np.ndarray:
        blended = own * share.denominator
        blended[: len(raw)] += np.tile(raw.reshape(count, -1).sum(axis=0), count) * share.numerator
        return blended

    gains, costs = blend(closure.gains, tables.gains), blend(closure.costs, tables.costs)
    return Closure(gains, costs, closure.arcs)


def faster_tier(tables: Tables, rewards: np.ndarray) -> tuple[Closure, np.ndarray]:
    """A tier above the last, for an unrestricted profile, and the certificate [H] of each hit.

    Its hit nodes need their own threshold alone, since the blocks before them may lie in any tier.
    Runs, with their `rewards` [U], share a node if they share a certificate and a threshold.
    """
    thresholds, usable = len(tables.times), tables.runs[:, 0] >= 0
    pairs, node_of = np.unique(tables.runs[usable], axis=0, return_inverse=True)
    gains = np.zeros(thresholds + len(pairs), np.int64)
    np.add.at(gains, thresholds + node_of, rewards[usable])
    certificates, needs = pairs.T.astype(np.int64)
    own = np.column_stack([thresholds + np.arange(len(pairs)), needs])
    costs = np.append(tables.costs, np.zeros(len(pairs), object))
    return Closure(gains.astype(object), costs, np.vstack([_chains(tables), own])), certificates


def _chains(tables: Tables) -> np.ndarray:
    """Each threshold needs the one below it."""
    upper = np.setdiff1d(np.arange(len(tables.times)), tables.starts)
    return np.column_stack([upper, upper - 1])
