"""What each threshold costs and which hits need it. Built once for a window, for every price.

Threshold (g, q) says "the timeout of group g is at least q". A *certificate* says "these lookups
are usable hits": it needs one threshold, and the certificate of the lookups before them.

A hit depends only on the highest threshold that its path needs in each group. So a lookup that
raises none of them joins the certificate before it, and paths that raise them alike are merged.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from retention.compiling import compiled
from retention.quantities import SECOND
from retention.solve.reuse import Reuse
from retention.traces.trace import Trace

_LOW_BITS = 24  # Block-microseconds pass 2**63 in a busy week, so they are summed in two parts.


@dataclasses.dataclass(frozen=True, eq=False)
class Tables:
    """Gains and costs are Python integers, in units of 1 / `gain_unit` and 1 / `cost_unit`."""

    starts: np.ndarray  # [G+1]: the thresholds of group g are starts[g] to starts[g + 1], rising
    times: np.ndarray  # [K] microseconds
    gains: np.ndarray  # [K] the raw hits that a threshold adds to the one below it
    costs: np.ndarray  # [K] the storage that it adds
    needs: np.ndarray  # [C] each certificate's threshold
    previous: np.ndarray  # [C] the certificate that it builds on, or -1
    rewards: np.ndarray  # [C] the usable hits that it stands for
    runs: np.ndarray  # [U,2] each run's certificate and own threshold; -1 if it can never hit
    gain_unit: int  # One hit.
    cost_unit: int  # One block-second.

    @property
    def groups(self) -> list[slice]:
        return [slice(*ends) for ends in itertools.pairwise(self.starts.tolist())]

    def rate(self, price: Fraction) -> Fraction:
        """`price` in the tables' own units."""
        return price * self.gain_unit / self.cost_unit

    def timeouts(self, chosen: np.ndarray) -> tuple[int, ...]:
        """Each group's highest threshold among those `chosen` [K or more]."""
        times = np.where(chosen[: len(self.times)], self.times, 0).tolist()
        return tuple(max(times[own], default=0) for own in self.groups)


def tabulate(window: Trace, reuse: Reuse, grids: Sequence[np.ndarray]) -> Tables:
    starts = np.cumsum([0, *map(len, grids)])
    times = np.concatenate(grids)
    gains, waits, beyond, certificates, runs = _count(
        reuse.requests, reuse.ages, reuse.groups, reuse.rewards, reuse.sizes, starts, times
    )
    sizes, high, low = waits.astype(object).T
    # A threshold adds the end of each wait that stops inside its step, and its whole step for
    # each wait that goes on: C(q) = Σ min(q, wait).
    costs = (high << _LOW_BITS) + low
    for group, grid in enumerate(grids):
        own = slice(starts[group], starts[group + 1])
        longer = int(beyond[group]) + sizes[own].sum() - np.cumsum(sizes[own])
        costs[own] += longer * np.diff(grid, prepend=0).astype(object)
    needs, previous, rewards = certificates.T
    return Tables(
        starts,
        times,
        gains.astype(object),
        costs,
        needs,
        previous,
        rewards.astype(object),
        runs,
        gain_unit=window.rewards.unit,
        cost_unit=window.sizes.unit * SECOND,
    )


@compiled
def _count(
    requests: np.ndarray,
    ages: np.ndarray,
    groups: np.ndarray,
    rewards: np.ndarray,
    sizes: np.ndarray,
    starts: np.ndarray,
    times: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    gains = np.zeros(len(times), np.int64)
    waits = np.zeros((len(times), 3), np.int64)  # Storage that waits into a step, and how far.
    beyond = np.zeros(len(starts) - 1, np.int64)  # Storage that waits past a group's grid.
    highest = np.full((len(starts) - 1, 2), -1)  # A group's highest need, and in which request.
    certificates = [(-1, -1, 0)]  # Need, previous and reward. The first is the empty path.
    numbers = {(-1, -1): 0}
    runs = np.full((len(ages), 2), -1, np.int32)
    current, usable = 0, True
    for run in range(len(ages)):
        request, age, group = requests[run], ages[run], groups[run]
        if run == 0 or request != requests[run - 1]:
            current, usable = 0, True
        need, end = starts[group], starts[group + 1]
        while need < end:  # Bisects for the least threshold that covers the age.
            middle = (need + end) // 2
            need, end = (middle + 1, end) if times[middle] < age else (need, middle)
        if age == 0 or need == starts[group + 1]:
            beyond[group] += sizes[run] if age else 0
            usable = False
            continue
        into = age - (times[need - 1] if need > starts[group] else 0)
        gains[need] += rewards[run]
        waits[need, 0] += sizes[run]
        waits[need, 1] += sizes[run] * (into >> _LOW_BITS)
        waits[need, 2] += sizes[run] * (into & (1 << _LOW_BITS) - 1)
        if not usable or not rewards[run]:
            continue
        if highest[group, 1] != request or highest[group, 0] < need:
            highest[group, 0], highest[group, 1] = need, request
            if starts[group] <= certificates[current][0] < need:  # Implied by the new threshold.
                current = certificates[current][1] + 1
            if (need, current) not in numbers:
                numbers[need, current] = len(certificates)
                certificates.append((need, current - 1, 0))
            current = numbers[need, current]
        threshold, previous, reward = certificates[current]
        certificates[current] = (threshold, previous, reward + rewards[run])
        runs[run, 0], runs[run, 1] = current - 1, need
    return gains, waits, beyond, np.array(certificates)[1:], runs
