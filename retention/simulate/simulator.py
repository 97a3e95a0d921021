"""Replays a window through a cache, block by block. The audit of every optimum.

It shares nothing with the optimiser's tables: it stores blocks, lets them expire and evicts them.
Blocks with equal timeouts expire in the order of their writes, so each distinct timeout has a
linked list in place of a heap, and one more list keeps the order of eviction.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from retention.compiling import compiled_in_place
from retention.quantities import LONGEST
from retention.settings import Eviction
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
from retention.traces.trace import Trace

FOREVER = 2 * LONGEST  # A timeout that no trace outlasts.
BEFORE, AFTER = 0, 1


@dataclasses.dataclass(frozen=True)
class Cache:
    """A store's rules. The defaults are the model's: no size limit, and every access renews."""

    capacity: int | None = None  # In blocks.
    eviction: Eviction = "lru"
    tails_first: bool = True  # As engines evict. The paper's baselines evict heads first.
    hits_renew: bool = True  # If not, only the blocks that a request had to compute are renewed.


MODEL = Cache()


def simulate(
    window: Trace,
    timeouts: Sequence[int] = (FOREVER,),  # [G] microseconds
    groups: np.ndarray | None = None,  # [M]; unset, all blocks are in group 0
    cache: Cache = MODEL,
    stretch: int | None = None,
) -> Outcome:
    stretch = stretch or stretch_of(window)
    return summarise(window, *run(window, timeouts, groups, cache, stretch), stretch)


def run(
    window: Trace, timeouts: Sequence[int], groups: np.ndarray | None, cache: Cache, stretch: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each request's tally [R,4], and the ledger of storage."""
    lifetimes, queues = np.unique(np.array(timeouts, np.int64), return_inverse=True)
    count = len(window.keys)
    tally, ledger = np.zeros((len(window.times), 4), np.int64), new_ledger(window, stretch)
    _run(
        (window.times, window.offsets, window.blocks),
        np.zeros(len(window.blocks), np.uint16) if groups is None else groups,
        (window.rewards.per_block, window.sizes.per_block),
        (queues, lifetimes),
        FOREVER if cache.capacity is None else min(cache.capacity * window.sizes.unit, FOREVER),
        (cache.eviction == "lru", cache.tails_first, cache.hits_renew),
        (np.zeros(count, np.bool_), np.empty(count, np.int64), np.empty(count, np.uint16)),
        empty_lists(count, len(lifetimes)),
        empty_lists(0 if cache.capacity is None else count, 1),
        (window.horizon, stretch),
        tally,
        ledger,
    )
    return tally, ledger


def empty_lists(members: int, lists: int) -> np.ndarray:
    """Links [members + lists, 2] of empty circular lists, whose heads are the last rows."""
    links = np.empty((members + lists, 2), np.int32)
    links[members:] = np.arange(members, members + lists)[:, None]
    return links


@compiled_in_place
def unlink(links: np.ndarray, member: int) -> None:
    before, after = links[member, BEFORE], links[member, AFTER]
    links[before, AFTER], links[after, BEFORE] = after, before


@compiled_in_place
def append(links: np.ndarray, head: int, member: int) -> None:
    last = links[head, BEFORE]
    links[member, BEFORE], links[member, AFTER] = last, head
    links[last, AFTER] = links[head, BEFORE] = member


@compiled_in_place
def book(ledger: np.ndarray, horizon: int, stretch: int, time: int, change: int) -> None:
    """Records that storage changed at `time`."""
    time = min(max(time, 0), horizon)
    row = min(time // stretch, len(ledger) - 1)
    ledger[row, 0] += change
    ledger[row, 1] += change * (time - row * stretch)


@compiled_in_place
def _run(
    trace: tuple[np.ndarray, np.ndarray, np.ndarray],
    groups: np.ndarray,
    weights: tuple[np.ndarray, np.ndarray],
    timers: tuple[np.ndarray, np.ndarray],
    capacity: int,
    rules: tuple[bool, bool, bool],
    state: tuple[np.ndarray, np.ndarray, np.ndarray],
    by_expiry: np.ndarray,
    by_use: np.ndarray,
    clock: tuple[int, int],
    tally: np.ndarray,
    ledger: np.ndarray,
) -> None:
    (times, offsets, blocks), (rewards, sizes), (queues, lifetimes) = trace, weights, timers
    (lru, tails_first, hits_renew), (present, expiry, wanted) = rules, state
    horizon, stretch = clock
    count, bounded = len(present), capacity < FOREVER
    stored = end = 0
    while True:  # One batch at a time, and last an empty one at the horizon.
        start = end
        now = times[start] if start < len(times) else horizon
        while end < len(times) and times[end] == now:
            end += 1

        # The whole batch reads before any of it writes. An age equal to the timeout is a hit.
        for request in range(start, end):
            usable = True
            for lookup in range(offsets[request], offsets[request + 1]):
                block = blocks[lookup]
                wanted[block] = groups[lookup]
                found = present[block] and expiry[block] >= now
                usable &= found
                tally[request, RAW_HITS] += found
                tally[request, HITS] += usable
                tally[request, REWARD] += usable * (rewards[block] if len(rewards) else 1)
        if end > start + 1:
            for lookup in range(offsets[start], offsets[end]):
                wanted[blocks[lookup]] = min(wanted[blocks[lookup]], groups[lookup])

        for head in range(count, len(by_expiry)):
            while by_expiry[head, AFTER] != head and expiry[by_expiry[head, AFTER]] <= now:
                block = by_expiry[head, AFTER]
                size = sizes[block] if len(sizes) else 1
                book(ledger, horizon, stretch, expiry[block], -size)
                present[block], stored = False, stored - size
                unlink(by_expiry, block)
                if bounded:
                    unlink(by_use, block)
        if start == end:
            break

        before = stored
        for request in range(start, end):
            length = offsets[request + 1] - offsets[request]
            for step in range(length):
                depth = length - 1 - step if tails_first else step
                block = blocks[offsets[request] + depth]
                queue, was_present = queues[wanted[block]], present[block]
                if hits_renew or depth >= tally[request, HITS]:
                    if was_present:
                        unlink(by_expiry, block)
                    present[block], expiry[block] = lifetimes[queue] > 0, now + lifetimes[queue]
                    if present[block]:
                        append(by_expiry, count + queue, block)
                    stored += (present[block] - was_present) * (sizes[block] if len(sizes) else 1)
                if not bounded:
                    continue
                if was_present and (lru or not present[block]):
                    unlink(by_use, block)
                if present[block] and (lru or not was_present):
                    append(by_use, count, block)
                while stored > capacity and (hits_renew or step == length - 1):
                    victim = by_use[count, AFTER]
                    present[victim] = False
                    stored -= sizes[victim] if len(sizes) else 1
                    unlink(by_use, victim)
                    unlink(by_expiry, victim)
        book(ledger, horizon, stretch, now, stored - before)
        for request in range(start, end):
            tally[request, STORED] = stored
