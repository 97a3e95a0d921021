"""What a log offers any cache: how much is reused, after how long, and how deep."""

import dataclasses
from typing import Any

import numpy as np

from retention.groupings import Grouping
from retention.quantities import SECOND
from retention.solve import grids
from retention.solve.problem import Problem
from retention.traces.trace import Trace, Weights
from specjax.io.documents import Format, provenance
from specjax.io.keywords import checked

_FORMAT = Format("retention description", 1)
_QUANTILES = (0.1, 0.5, 0.9, 0.99)
_SHOWN_VALUES = 10


@dataclasses.dataclass(frozen=True)
class AgeBand:
    up_to: float  # Seconds since the block's last use.
    reuses: int
    hit_rate: float  # With `up_to` as the one timeout.


@dataclasses.dataclass(frozen=True)
class DepthBand:
    depth: str
    lookups: int
    reuses: int


@dataclasses.dataclass(frozen=True)
class Description:
    trace: Trace
    most_hits: int  # What a cache with no limit would hit.
    most_hit_rate: float
    age_quantiles: dict[float, float]  # A share of the reuses → the seconds within which they come.
    ages: list[AgeBand]
    depths: list[DepthBand]
    labels: dict[str, dict[str, int]]  # The requests of each label's commonest values.

    def to_json(self) -> dict[str, Any]:
        return _FORMAT.stamp(
            {
                **vars(self),
                "trace": self.trace.to_json(),
                "age_quantiles": {str(share): age for share, age in self.age_quantiles.items()},
                "ages": [vars(band) for band in self.ages],
                "depths": [vars(band) for band in self.depths],
                **provenance(),
            }
        )


@checked
def describe(trace: Trace) -> Description:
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
    return Description(
        trace=trace,
        # A block's predecessor is never older than it is, so with no limit every repeat is usable.
        most_hits=int(counts.sum()),
        most_hit_rate=float(counts.sum() / lookups),
        age_quantiles={
            share: float(np.quantile(ages, share, weights=counts, method="inverted_cdf") / SECOND)
            for share in (_QUANTILES if len(ages) else ())
        },
        ages=[
            AgeBand(float(time / SECOND), int(count), float(total / lookups))
            for time, count, total in zip(grid, within, np.cumsum(within), strict=True)
            if total
        ],
        depths=[
            DepthBand(name, int(count), int(repeats))
            for name, count, repeats in zip(bands.names, by_depth, reused, strict=True)
            if count
        ],
        labels={name: _commonest(*label) for name, label in trace.labels.items()},
    )


def _commonest(codes: np.ndarray, values: tuple[str, ...]) -> dict[str, int]:
    counts = np.bincount(codes, minlength=len(values))
    return {
        values[code]: int(counts[code])
        for code in np.argsort(-counts, kind="stable")[:_SHOWN_VALUES]
    }
