"""What a log offers any cache: how much is reused, after how long, and how deep."""

import dataclasses
from typing import Any

import numpy as np

from retention.groupings import Grouping
from retention.quantities import SECOND
from retention.solve import grids
from retention.solve.problem import Problem
from retention.traces.trace import Trace, Weights

_QUANTILES = (0.1, 0.5, 0.9, 0.99)
_SHOWN_VALUES = 10


def describe(trace: Trace) -> dict[str, Any]:
    """Counts lookups plainly, whatever rewards the trace carries."""
    trace = dataclasses.replace(trace, rewards=Weights(), sizes=Weights())
    bands = Grouping.of("depth")
    reuse = Problem(trace, bands, "wide").reuse
    ages, counts = reuse.ages[reuse.repeats], reuse.rewards[reuse.repeats]
    lookups, lengths = max(trace.lookups, 1), np.diff(trace.offsets)

    grid = grids.reaching(ages.max(initial=0))
    grid = grid[: np.searchsorted(grid, ages.max(initial=0)) + 1]
    within = np.bincount(np.searchsorted(grid, ages), counts, len(grid))
    deeper = [int(np.maximum(lengths - edge + 1, 0).sum()) for edge in (1, *bands.edges)]
    by_depth = -np.diff([*deeper, 0])
    reused = np.bincount(reuse.groups[reuse.repeats], counts, len(bands))
    return {
        "trace": trace.to_json(),
        # A block's predecessor is never older than it is, so with no limit every repeat is usable.
        "most_hits": int(counts.sum()),
        "most_hit_rate": float(counts.sum() / lookups),
        "age_quantiles": {
            str(share): float(
                np.quantile(ages, share, weights=counts, method="inverted_cdf") / SECOND
            )
            for share in (_QUANTILES if len(ages) else ())
        },
        "ages": [
            {
                "up_to": float(time / SECOND),
                "reuses": int(count),
                "hit_rate": float(total / lookups),
            }
            for time, count, total in zip(grid, within, np.cumsum(within), strict=True)
            if total
        ],
        "depths": [
            {"depth": name, "lookups": int(count), "reuses": int(repeats)}
            for name, count, repeats in zip(bands.names, by_depth, reused, strict=True)
            if count
        ],
        "labels": {name: _commonest(*label) for name, label in trace.labels.items()},
    }


def _commonest(codes: np.ndarray, values: tuple[str, ...]) -> dict[str, int]:
    counts = np.bincount(codes, minlength=len(values))
    return {
        values[code]: int(counts[code])
        for code in np.argsort(-counts, kind="stable")[:_SHOWN_VALUES]
    }
