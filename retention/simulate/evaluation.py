"""Replays profiles on traffic, and sets them beside LRU with the same memory."""

import bisect
import dataclasses
import math
import warnings
from typing import Any, Literal

import numpy as np

from retention.assignment import assign, warn_of_strangers
from retention.profile import Profile
from retention.quantities import Number
from retention.settings import Evaluation
from retention.simulate import simulator
from retention.simulate.outcome import STORED, Outcome, stretch_of
from retention.simulate.simulator import Cache, simulate
from retention.traces.trace import Source, Trace
from specjax.io.errors import UserNotice, require


def replay(
    trace: Trace,
    profile: Profile | Number | None = None,
    *,
    capacity: int | None = None,
    eviction: Literal["lru", "fifo"] = "lru",
    tails_first: bool = True,
) -> Outcome:
    """Replays `trace` from an empty cache.

    Args:
        profile: A profile, one timeout in seconds, or `None` for no timeout.
        capacity: The most blocks that the cache holds. Past it, `eviction` makes room.
        tails_first: Whether a request's last blocks are evicted first, as engines do it.
    """
    require(capacity is None or capacity > 0, "--capacity should be more than zero.")
    require(eviction in ("lru", "fifo"), "--eviction should be lru or fifo.")
    cache = Cache(capacity, eviction, tails_first)
    if profile is None:
        return simulate(trace, cache=cache)
    profile = profile if isinstance(profile, Profile) else Profile.single(profile)
    check_suits(profile, trace)
    return score(trace, profile, cache)


def check_suits(profile: Profile, trace: Trace) -> None:
    """Warns of what makes a saved profile a poor fit for another log."""
    warn_of_strangers(profile.grouping, trace)
    sizes = profile.block_size, trace.source.block_size
    if None not in sizes and sizes[0] != sizes[1]:
        message = (
            f"The profile was fitted on blocks of {sizes[0]} tokens; this log's hold {sizes[1]}."
        )
        warnings.warn(message, UserNotice, stacklevel=3)


def score(
    window: Trace, profile: Profile, cache: Cache = simulator.MODEL, stretch: int | None = None
) -> Outcome:
    return simulate(window, profile.microseconds, assign(profile.grouping, window), cache, stretch)


def capacity_of(evaluation: Evaluation, source: Source) -> int | None:
    if evaluation.capacity_gib is None:
        return evaluation.capacity
    blocks = math.floor(source.blocks_in(evaluation.capacity_gib, "--capacity_gib"))
    require(blocks > 0, f"--capacity_gib holds no block: one takes {source.block_bytes} bytes.")
    return blocks


@dataclasses.dataclass(frozen=True)
class Lru:
    """LRU alone, evicting tails first."""

    capacity: int
    outcome: Outcome

    @classmethod
    def of(cls, window: Trace, capacity: int) -> "Lru":
        return cls(capacity, simulate(window, cache=Cache(capacity)))

    def to_json(self, *units: Any) -> dict[str, Any]:
        return {"capacity": self.capacity} | self.outcome.to_json(*units)


def lru_rivals(window: Trace, ours: Outcome) -> dict[str, Lru]:
    """LRU with the same mean memory as `ours`, and with the same peak, both rounded up.

    LRU holds all that it has seen until it is full, so one unbounded replay gives its mean memory
    at every capacity.
    """
    if not ours.peak_blocks:
        return {}
    tally, _ = simulator.run(window, (simulator.NEVER,), None, simulator.MODEL, stretch_of(window))
    seen = tally[:, STORED] / window.sizes.unit
    lasts = np.diff(np.maximum(window.times, 0), append=window.horizon) / max(window.horizon, 1)
    capacity = 1 + bisect.bisect_left(
        range(1, math.ceil(seen[-1])),
        ours.mean_blocks * (1 - 1e-12),
        key=lambda blocks: (np.minimum(seen, blocks) * lasts).sum(),
    )
    return {
        "equal_mean": Lru.of(window, capacity),
        "equal_peak": Lru.of(window, math.ceil(ours.peak_blocks)),
    }
