"""What a replay counts, and whether one replay's lead over another is more than noise."""

import dataclasses
import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from retention.quantities import GIB, MINUTE, SECOND
from retention.traces.trace import Trace

HITS, RAW_HITS, REWARD, STORED = range(4)  # What a simulator tallies for each request.
_RESAMPLES = 10_000


@dataclasses.dataclass(frozen=True, eq=False)
class Outcome:
    """A window's totals, and the same in each of S stretches of time."""

    lookups: int
    hits: int  # Usable: in the unbroken cached run at the start of a request.
    raw_hits: int  # Stored, usable or not.
    reward: Fraction  # The hits, weighed. Equal to `hits` unless the trace has rewards.
    block_seconds: Fraction
    peak_blocks: Fraction
    seconds: Fraction
    edges: np.ndarray  # [S+1] seconds
    timeline: np.ndarray  # [4,S]: lookups, reward, block-seconds and peak blocks
    request_hits: np.ndarray  # Of each request that counts.

    @property
    def hit_rate(self) -> float:
        return self.hits / max(self.lookups, 1)

    @property
    def mean_blocks(self) -> float:
        return float(self.block_seconds / self.seconds) if self.seconds else 0.0

    def utility(self, price: Fraction) -> Fraction:
        return self.reward - price * self.block_seconds

    def utility_per_lookup(self, price: Fraction) -> float:
        return float(self.utility(price) / max(self.lookups, 1))

    def to_json(self, price: Fraction, block_bytes: int | None = None) -> dict[str, Any]:
        peak = self.peak_blocks
        figures = {
            "lookups": self.lookups,
            "hits": self.hits,
            "raw_hits": self.raw_hits,
            "hit_rate": self.hit_rate,
            "reward": float(self.reward),
            "block_seconds": float(self.block_seconds),
            "mean_blocks": self.mean_blocks,
            "peak_blocks": int(peak) if peak.denominator == 1 else float(peak),
            "seconds": float(self.seconds),
            "utility": float(self.utility(price)),
            "utility_per_lookup": self.utility_per_lookup(price),
        }
        if block_bytes:
            figures["mean_gib"] = self.mean_blocks * block_bytes / GIB
            figures["peak_gib"] = float(peak * block_bytes / GIB)
        return figures


def all_rewards(window: Trace) -> Fraction:
    """What hitting every lookup that counts would earn."""
    rewards, counted = window.rewards, window.blocks[window.offsets[window.first] :]
    total = rewards.per_block[counted].sum() if len(rewards.per_block) else len(counted)
    return Fraction(int(total), rewards.unit)


def stretch_of(window: Trace) -> int:
    """A minute, as in the paper, unless that makes fewer than 6 stretches or more than 120."""
    return max(min(MINUTE, window.horizon // 6), math.ceil(window.horizon / 120), 1)


def new_ledger(window: Trace, stretch: int) -> np.ndarray:
    """For each stretch [S,2]: the net change in storage, and each change times its delay."""
    return np.zeros((max(1, math.ceil(window.horizon / stretch)), 2), np.int64)


def summarise(window: Trace, tally: np.ndarray, ledger: np.ndarray, stretch: int) -> Outcome:
    """The outcome of a simulator's `tally` [R,4] and `ledger`."""
    edges = np.minimum(np.arange(len(ledger) + 1) * stretch, window.horizon)
    changes, delays = ledger.astype(object).T
    storage = np.cumsum(changes) * np.diff(edges).astype(object) - delays
    gain_unit, size_unit = window.rewards.unit, window.sizes.unit

    tally = tally[window.first :]
    stretches = np.minimum(window.times[window.first :] // stretch, len(ledger) - 1)
    timeline = np.zeros((4, len(ledger)))
    timeline[0] = np.bincount(stretches, np.diff(window.offsets[window.first :]), len(ledger))
    timeline[1] = np.bincount(stretches, tally[:, REWARD], len(ledger)) / gain_unit
    timeline[2] = storage / (size_unit * SECOND)
    timeline[3, 1:] = np.cumsum(changes)[:-1] / size_unit
    np.maximum.at(timeline[3], stretches, tally[:, STORED] / size_unit)
    return Outcome(
        lookups=window.lookups,
        hits=int(tally[:, HITS].sum()),
        raw_hits=int(tally[:, RAW_HITS].sum()),
        reward=Fraction(int(tally[:, REWARD].sum()), gain_unit),
        block_seconds=Fraction(storage.sum(), size_unit * SECOND),
        peak_blocks=Fraction(int(tally[:, STORED].max(initial=0)), size_unit),
        seconds=Fraction(window.horizon, SECOND),
        edges=edges / SECOND,
        timeline=timeline,
        request_hits=tally[:, HITS].astype(np.int32),
    )


def summarise_arrivals(window: Trace, tally: np.ndarray) -> Outcome:
    """The same, for a cache whose storage changes only when a request arrives."""
    stretch = stretch_of(window)
    times, changes = np.maximum(window.times, 0), np.diff(tally[:, STORED], prepend=0)
    ledger = new_ledger(window, stretch)
    rows = np.minimum(times // stretch, len(ledger) - 1)
    np.add.at(ledger, rows, np.column_stack([changes, changes * (times - rows * stretch)]))
    return summarise(window, tally, ledger, stretch)


class Gain(NamedTuple):
    """A difference in utility per lookup, with a 95% bootstrap interval over stretches of time."""

    mean: float
    low: float
    high: float
    error: float  # The standard error.

    @property
    def clear(self) -> bool:
        """A gain inside its interval is no gain."""
        return self.low > 0


def gain(ours: list[Outcome], theirs: list[Outcome], price: Fraction, seed: int | None) -> Gain:
    """Pairs two policies' replays of the same windows, stretch by stretch (paper, section 10).

    Neighbouring stretches are not independent, so the interval is descriptive.
    """
    lookups, our_rewards, our_storage, _ = np.hstack([outcome.timeline for outcome in ours])
    _, their_rewards, their_storage, _ = np.hstack([outcome.timeline for outcome in theirs])
    lead = (our_rewards - their_rewards) - float(price) * (our_storage - their_storage)

    def per_lookup(lead: np.ndarray, lookups: np.ndarray, axis: int = -1) -> np.ndarray:
        return lead.sum(axis) / np.maximum(lookups.sum(axis), 1)

    mean = float(per_lookup(lead, lookups))
    if len(lead) < 2 or not lead.any():
        return Gain(mean, mean, mean, 0.0)
    from scipy import stats  # Slow to import, and a plain replay has no need of it.

    resampled = stats.bootstrap(
        (lead, lookups),
        per_lookup,
        paired=True,
        n_resamples=_RESAMPLES,
        method="percentile",
        rng=np.random.default_rng(seed),
    )
    low, high = map(float, resampled.confidence_interval)
    return Gain(mean, low, high, float(resampled.bootstrap_distribution.std()))


def gain_in_hits(ours: Outcome, theirs: Outcome, seed: int | None = 0) -> Gain:
    """For caches whose memory costs the same, so that only hits count."""
    return gain([ours], [theirs], Fraction(0), seed)
