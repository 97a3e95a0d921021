"""The timeouts that each group may take. Zero is always allowed, and never listed."""

from collections.abc import Iterable, Sequence

import numpy as np

from retention.quantities import DAY, HOUR, MINUTE, Number, microseconds
from retention.solve.reuse import Reuse


def listed(seconds: Iterable[Number]) -> np.ndarray:
    return np.array(sorted({microseconds(time, "--grid") for time in seconds} - {0}), np.int64)


PAPER = listed([0.001, 0.1, 0.3, 1, 3, 10, 30, 60, 120, 300, 600, 900])


def reaching(oldest: int) -> np.ndarray:
    """The paper's grid, continued until it reaches `oldest`."""
    further = iter([30 * MINUTE, HOUR, 2 * HOUR, 4 * HOUR, 8 * HOUR, 16 * HOUR, DAY])
    grid = PAPER.tolist()
    while grid[-1] < oldest:
        grid.append(next(further, 2 * grid[-1]))
    return np.array(grid, np.int64)


def breakpoints(reuse: Reuse, groups: int, parents: Sequence[int] | None) -> list[np.ndarray]:
    """Grids that hold an optimum over all non-negative timeouts (the paper's section 7).

    Lowering a timeout to the nearest age at or below it loses no hit and adds no cost, so a
    group's own ages are enough. In an ordered profile it must also stay at or above the timeouts
    of its descendants, so given `parents` it takes their ages too.
    """
    ages, owners = reuse.ages[reuse.repeats], reuse.groups[reuse.repeats]
    grids = [np.unique(ages[owners == group]) for group in range(groups)]
    if parents is not None:
        for group in leaves_first(parents):
            if parents[group] >= 0:
                grids[parents[group]] = np.union1d(grids[parents[group]], grids[group])
    return grids


def leaves_first(parents: Sequence[int]) -> list[int]:
    """The groups of a forest, each before its parent."""

    def height(group: int) -> int:
        return 0 if group < 0 else 1 + height(parents[group])

    return sorted(range(len(parents)), key=height, reverse=True)
