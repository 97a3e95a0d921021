"""The best ordered profile by dynamic programming, in time linear in the number of thresholds.

When no group's timeout exceeds its parent's, every raw hit is usable and the groups' scores
s_g(k) = hits - λ × storage simply add (the paper's section 8). From the leaves up,

    D_g(k) = s_g(k) + Σ over children u of max { D_u(j) : q_j ≤ q_k }.
"""

from collections.abc import Sequence

import numpy as np

from retention.solve.grids import leaves_first
from retention.solve.tables import Tables


def best_ordered(tables: Tables, weights: np.ndarray, parents: Sequence[int]) -> np.ndarray:
    """The thresholds [K] of the smallest optimum, given the weight that each adds [K].

    With no parents at all, each group simply takes the maximum of its own score.
    """
    groups, order = tables.groups, leaves_first(parents)
    grids = [np.append(0, tables.times[own]) for own in groups]
    values = [np.cumsum(np.append(0, weights[own])) for own in groups]
    for group in order:
        if (parent := parents[group]) >= 0:
            best = np.maximum.accumulate(values[group])
            if len(grids[group]) < len(grids[parent]):  # Exact timeouts: link equal times.
                best = best[np.searchsorted(grids[group], grids[parent], side="right") - 1]
            values[parent] += best

    chosen, timeouts = np.zeros(len(tables.times), bool), {-1: np.inf}
    for group in reversed(order):
        allowed = np.searchsorted(grids[group], timeouts[parents[group]], side="right")
        index = int(np.argmax(values[group][:allowed]))  # The first maximum is the smallest.
        timeouts[group] = grids[group][index]
        chosen[groups[group]][:index] = True
    return chosen
