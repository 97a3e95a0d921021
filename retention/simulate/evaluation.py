"""Replays profiles on traffic, and sets them beside LRU with the same memory."""

import bisect
import dataclasses
import math
import warnings
from fractions import Fraction
from typing import Any

import numpy as np

from retention.assignment import assign, warn_of_strangers
from retention.eviction.identity import CacheIdentity
from retention.profile import Profile
from retention.quantities import Number, exact
from retention.settings import DEFAULT_PRICE, Eviction, Fleet, ReplaySettings, Sizing, as_flags
from retention.simulate import pool, simulator
from retention.simulate.outcome import STORED, Outcome, stretch_of
from retention.simulate.routing import routed
from retention.simulate.simulator import Cache, simulate
from retention.traces.trace import Source, Trace, spans
from specjax.io.documents import Format, provenance
from specjax.io.errors import UserNotice, require
from specjax.io.keywords import as_keywords, checked

_FORMAT = Format("retention replay", 1)


@checked
def replay(
    trace: Trace,
    profile: Profile | Number | None = None,
    *,
    capacity: int | None = None,
    eviction: Eviction = "lru",
    tails_first: bool = True,
) -> Outcome:
    """Replays `trace` from an empty cache.

    Args:
        profile: A profile, one timeout (TTL) in seconds, or `None` for no timeout.
        capacity: The most blocks that the cache holds. Past it, `eviction` makes room.
        tails_first: Whether a request's last blocks are evicted first, as engines do it.
    """
    require(capacity is None or capacity > 0, "--capacity should be more than zero.")
    if isinstance(profile, Profile):
        check_fleet(profile, Fleet())
    return _replay(trace, profile, Cache(capacity, eviction, tails_first))


def _replay(trace: Trace, profile: Profile | Number | None, cache: Cache) -> Outcome:
    capacity = cache.capacity
    if capacity and len(trace.routes) and not (isinstance(profile, Profile) and profile.eviction):
        require(
            profile is None and cache == Cache(capacity),
            "--replicas of a fixed size evict by LRU, tails first, or by a profile from `pool`. "
            "Leave out --capacity, or the timeouts, --eviction and --notails_first.",
        )
        pool.require_unweighted(trace)
        return pool.lru(trace, capacity).outcome
    if profile is None:
        return simulate(trace, cache=cache)
    profile = profile if isinstance(profile, Profile) else Profile.single(profile)
    check_suits(profile, trace)
    if table := profile.eviction:
        require(
            cache == Cache(capacity) and capacity in (None, table.capacity),
            f"The profile evicts by its own rule, in a pool of {table.capacity:,} blocks. Leave "
            "out --capacity, --eviction and --notails_first, or run `retention pool` again.",
        )
        pool.require_unweighted(trace)
        return pool.under(table, trace, pool.lru(trace, table.capacity)).outcome
    return score(trace, profile, cache)


@dataclasses.dataclass(frozen=True)
class Replays:
    trace: Trace
    settings: ReplaySettings
    profile: Profile | None
    price: Fraction
    capacity: int | None
    windows: dict[str, Outcome]  # An unsplit log is one window, "all".

    @property
    def notes(self) -> list[str]:
        table = self.profile.eviction if self.profile else None
        return pool.overflows(self.trace, table.capacity if table else self.capacity)

    def to_json(self) -> dict[str, Any]:
        units = self.price, self.trace.source.block_bytes
        return _FORMAT.stamp(
            {
                "timeouts": self.profile and self.profile.timeouts,
                "price": float(self.price),
                **{name: outcome.to_json(*units) for name, outcome in self.windows.items()},
                "notes": self.notes,
                "trace": self.trace.to_json(),
                "settings": as_flags(self.settings) | {"capacity": self.capacity},
                **provenance(),
            }
        )


@as_keywords("settings")
@checked
def replay_windows(
    trace: Trace, profile: Profile | None = None, *, settings: ReplaySettings
) -> Replays:
    """Replays each window of `trace`. Unless `split` is given, the whole log is one window."""
    if settings.timeout is not None:
        require(profile is None, "Give --profile or --timeout, not both.")
        profile = Profile.single(settings.timeout)
    price = profile.price if profile else DEFAULT_PRICE
    if settings.price is not None:
        price = exact(settings.price, "--price")
    capacity, cuts = capacity_of(settings, trace.source), spans(trace, settings.split or "none")
    cache = Cache(capacity, settings.eviction or "lru", settings.tails_first)
    if profile:
        check_fleet(profile, settings)
    dealt = routed(trace, settings.replicas, settings.routing)
    named = cuts if len(cuts) > 1 else {"all": cuts["train"]}
    windows = {
        name: _replay(dealt.window(*span, warm=settings.warm), profile, cache)
        for name, span in named.items()
    }
    return Replays(trace, settings, profile, price, capacity, windows)


def check_suits(profile: Profile, trace: Trace) -> None:
    """Names what makes a saved profile a poor fit for another log."""
    source = trace.source
    check_cache(profile, CacheIdentity(source.block_size, source.block_bytes, trace.models))
    warn_of_strangers(profile.grouping, trace)
    if profile.faster_tiers:
        message = f"The profile's {len(profile.tiers)} tiers count as one cache here."
        warnings.warn(message, UserNotice, stacklevel=3)


def check_cache(profile: Profile, cache: CacheIdentity) -> None:
    """Names another block size or model, and refuses it if the profile cannot carry over."""
    if profile.eviction or profile.faster_tiers:  # These are sized in blocks and priced in bytes.
        profile.require_made_for(cache)
    elif mismatch := profile.made_for.mismatch(cache):
        warnings.warn(mismatch, UserNotice, stacklevel=4)


def check_fleet(profile: Profile, fleet: Fleet) -> None:
    """Names a replay in another fleet. A log does not say whether it is one replica's or all's."""
    replicas, routing = profile.fleet
    if replicas == 1 or (replicas, routing) == (fleet.replicas, fleet.routing):
        return
    replayed = f"{fleet.replicas} with {fleet.routing} routing"
    if fleet.replicas == 1:
        replayed = "one pool, which suits one replica's own log"
    message = (
        f"The profile was fitted for {replicas} replicas with {routing} routing, and this replays "
        f"{replayed}. For that fleet's whole log, give --replicas={replicas} --routing={routing}."
    )
    warnings.warn(message, UserNotice, stacklevel=4)


def score(
    window: Trace, profile: Profile, cache: Cache = simulator.MODEL, stretch: int | None = None
) -> Outcome:
    return simulate(window, profile.microseconds, assign(profile.grouping, window), cache, stretch)


def capacity_of(sizing: Sizing, source: Source) -> int | None:
    if sizing.capacity_gib is None:
        return sizing.capacity
    blocks = math.floor(source.blocks_in(sizing.capacity_gib, "--capacity_gib"))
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
    tally, _ = simulator.run(
        window, (simulator.FOREVER,), None, simulator.MODEL, stretch_of(window)
    )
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
