"""Replays a window through T tiers of storage, fastest first. The audit of every tiered optimum.

A request writes its blocks to the first tier. As each tier's timeout passes, a block moves down,
and past the last it is deleted. A hit counts for the tier that holds the block, provided that every
block before it is held in some tier.
"""

import dataclasses
import heapq
import itertools
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numba
import numpy as np

from retention.compiling import compiled
from retention.simulate.evaluation import Lru
from retention.simulate.outcome import (
    HITS,
    RAW_HITS,
    REWARD,
    STORED,
    Outcome,
    new_ledger,
    stretch_of,
    summarise,
)
from retention.simulate.simulator import book
from retention.traces.trace import Trace

_TIER, _WRITTEN, _GROUP = range(3)  # The columns of a block's state. Tier T means "not stored".


class Tier(NamedTuple):
    price: Fraction  # λ: the hits that one block-second here must earn.
    reward: Fraction  # What a hit here is worth.


@dataclasses.dataclass(frozen=True)
class TieredOutcome:
    tiers: Sequence[Tier]
    by_tier: Sequence[Outcome]  # [T]: the hits that each tier served, and what it alone held

    def total(self, *, priced: bool = False) -> Outcome:
        """All tiers together, each hit at its tier's reward. Peaks add: tiers share no room.

        If `priced`, storage is at its tier's price too, so the utility is that at a price of one.
        """
        factors = [(1, tier.reward, tier.price if priced else 1) for tier in self.tiers]
        return _combined(self.by_tier, factors)

    @property
    def utility(self) -> Fraction:
        return self.total(priced=True).utility(Fraction(1))

    @property
    def hit_rate(self) -> float:
        return self.total().hit_rate

    @property
    def worth(self) -> np.ndarray:
        """The mean reward of each request's hits."""
        pairs = zip(self.tiers, self.by_tier, strict=True)
        earned = sum(float(tier.reward) * own.request_hits for tier, own in pairs)
        return earned / np.maximum(self.total().request_hits, 1)

    def to_json(self, block_bytes: int | None) -> dict[str, Any]:
        whole = self.total()

        def figures(outcome: Outcome, utility: Fraction) -> dict[str, Any]:
            return outcome.to_json(Fraction(0), block_bytes) | {
                "utility": float(utility),
                "utility_per_lookup": float(utility / max(whole.lookups, 1)),
            }

        tiers = [
            figures(own, tier.reward * own.reward - tier.price * own.block_seconds)
            for tier, own in zip(self.tiers, self.by_tier, strict=True)
        ]
        return figures(whole, self.utility) | {"tiers": tiers}


def _combined(
    outcomes: Sequence[Outcome], factors: Sequence[tuple[int, Fraction | int, Fraction | int]]
) -> Outcome:
    """A weighted sum of replays of one window, with factors for counts, rewards and storage."""
    counts, rewards, storage = zip(*factors, strict=True)

    def total(name: str, weights: Sequence[Any]) -> Any:
        return sum(w * getattr(own, name) for w, own in zip(weights, outcomes, strict=True))

    rows = np.array([counts, rewards, storage, counts], float).T[:, :, None]
    timeline = total("timeline", list(rows))
    timeline[0] = outcomes[0].timeline[0]
    return dataclasses.replace(
        outcomes[0],
        hits=total("hits", counts),
        raw_hits=total("raw_hits", counts),
        reward=total("reward", rewards),
        block_seconds=total("block_seconds", storage),
        peak_blocks=total("peak_blocks", counts),
        timeline=timeline,
        request_hits=total("request_hits", counts),
    )


def simulate_lru(window: Trace, tiers: Sequence[Tier], capacities: Sequence[int]) -> TieredOutcome:
    """Tiers that each pass their least recently used block down when full.

    The first k tiers then hold just what one LRU cache of their total size would.
    """
    nested = [Lru.of(window, size).outcome for size in itertools.accumulate(capacities)]
    rest = (_combined(pair, [(-1, -1, -1), (1, 1, 1)]) for pair in itertools.pairwise(nested))
    return TieredOutcome(tiers, [nested[0], *rest])


def simulate(
    window: Trace,
    tiers: Sequence[Tier],
    timeouts: Sequence[Sequence[int]],  # [T,G] microseconds since the write
    groups: np.ndarray,  # [M]
) -> TieredOutcome:
    stretch = stretch_of(window)
    state = np.zeros((len(window.keys), 3), np.int64)
    state[:, _TIER], state[:, _WRITTEN] = len(tiers), -1
    tallies = np.zeros((len(tiers) + 1, len(window.times), 4), np.int64)
    ledgers = np.stack([new_ledger(window, stretch)] * (len(tiers) + 1))
    _run(
        (window.times, window.offsets, window.blocks),
        groups,
        (window.rewards.per_block, window.sizes.per_block),
        np.array(timeouts, np.int64),
        (window.horizon, stretch),
        state,
        tallies,
        ledgers,
    )
    accounts = zip(tallies[:-1], ledgers[:-1], strict=True)
    return TieredOutcome(tiers, [summarise(window, *account, stretch) for account in accounts])


@compiled
def _run(
    trace: tuple[np.ndarray, np.ndarray, np.ndarray],
    groups: np.ndarray,
    weights: tuple[np.ndarray, np.ndarray],
    timeouts: np.ndarray,
    clock: tuple[int, int],
    state: np.ndarray,  # [N,3]; a write is known by the first request of its batch
    tallies: np.ndarray,  # [T+1,R,4]; STORED is the most held from a batch until the next
    ledgers: np.ndarray,  # [T+1,S,2]
) -> None:
    (times, offsets, blocks), (rewards, sizes), (horizon, stretch) = trace, weights, clock
    gone = len(timeouts)
    held = np.zeros(gone + 1, np.int64)
    due = [(0, 0, 0)][:0]  # A heap of moves: when, which block, and after which write.
    end = 0
    while end < len(times):
        start, now = end, times[end]
        while end < len(times) and times[end] == now:
            end += 1
        for request in range(start, end):  # The whole batch reads before any of it writes.
            usable = True
            for lookup in range(offsets[request], offsets[request + 1]):
                block = blocks[lookup]
                tier = state[block, _TIER]
                usable &= tier < gone
                tallies[tier, request, RAW_HITS] += 1
                tallies[tier, request, HITS] += usable
                tallies[tier, request, REWARD] += usable * (rewards[block] if len(rewards) else 1)
        for lookup in range(offsets[start], offsets[end]):
            block, group = numba.int64(blocks[lookup]), groups[lookup]
            if state[block, _WRITTEN] == start and state[block, _GROUP] <= group:
                continue  # Tied writes take the lowest group.
            tier, size = state[block, _TIER], sizes[block] if len(sizes) else 1
            held[tier] -= size
            held[0] += size
            book(ledgers[tier], horizon, stretch, now, -size)
            book(ledgers[0], horizon, stretch, now, size)
            state[block, _TIER], state[block, _WRITTEN], state[block, _GROUP] = 0, start, group
            heapq.heappush(due, (now + timeouts[0, group], block, start))

        # An age equal to a timeout is still a hit, so moves due at the next arrival wait for it.
        until, moment = times[end] if end < len(times) else horizon + 1, now
        while True:
            is_due = len(due) > 0 and due[0][0] < until
            if not is_due or due[0][0] > moment:  # Every move of this moment has been made.
                for tier in range(gone):
                    tallies[tier, start, STORED] = max(tallies[tier, start, STORED], held[tier])
            if not is_due:
                break
            moment, block, write = heapq.heappop(due)
            tier, group = state[block, _TIER], state[block, _GROUP]
            is_current = write == state[block, _WRITTEN] and tier < gone
            if is_current and moment == times[write] + timeouts[tier, group]:
                size = sizes[block] if len(sizes) else 1
                held[tier] -= size
                held[tier + 1] += size
                book(ledgers[tier], horizon, stretch, moment, -size)
                book(ledgers[tier + 1], horizon, stretch, moment, size)
                state[block, _TIER] = tier + 1
                if tier + 1 < gone:
                    heapq.heappush(due, (times[write] + timeouts[tier + 1, group], block, write))
