"""Replays a store of fixed size under Mooncake's soft pins, which protect and never delete.

When room is needed, the least recently used block goes, unpinned ones first. A pin runs from the
block's write, and hits do not renew it.
"""

import heapq
from collections.abc import Sequence

import numba
import numpy as np

from retention.compiling import compiled
from retention.simulate.outcome import (
    HITS,
    RAW_HITS,
    REWARD,
    STORED,
    Outcome,
    summarise_arrivals,
)
from retention.traces.trace import Trace

_ORDINARY, _PINNED = 0, 1 << 56  # A rank's leading bits.
_RECENCY = (1 << 56) - 1
_UNLISTED = 2**63 - 1

# The columns of a block's state. A rank of 0 means that the block is not stored.
_RANK, _UNTIL, _LISTED_RANK, _LISTED_UNTIL, _GROUP = range(5)


def simulate(window: Trace, timeouts: Sequence[int], groups: np.ndarray, capacity: int) -> Outcome:
    state = np.zeros((len(window.keys), 5), np.int64)
    state[:, [_LISTED_RANK, _LISTED_UNTIL]] = _UNLISTED
    tally = np.zeros((len(window.times), 4), np.int64)
    _run(
        (window.times, window.offsets, window.blocks),
        groups,
        (window.rewards.per_block, window.sizes.per_block),
        np.array(timeouts, np.int64),
        min(capacity * window.sizes.unit, _UNLISTED),
        state,
        tally,
    )
    return summarise_arrivals(window, tally)


@compiled
def _offer(heap: list[tuple[int, int]], state: np.ndarray, column: int, block: int) -> None:
    """Lists a block under its value in `column`, unless it is already listed as early.

    Values mostly rise, so a block's entry is corrected when it surfaces, not at every access.
    """
    if state[block, column] < state[block, column + 2]:
        state[block, column + 2] = state[block, column]
        heapq.heappush(heap, (state[block, column], block))


@compiled
def _take(heap: list[tuple[int, int]], state: np.ndarray, column: int) -> int:
    """Pops an entry, and returns its block if that is stored and the entry true, or else -1."""
    value, block = heapq.heappop(heap)
    if value != state[block, column + 2]:
        return -1
    state[block, column + 2] = _UNLISTED
    if state[block, _RANK] and value == state[block, column]:
        return block
    if state[block, _RANK]:
        _offer(heap, state, column, block)
    return -1


@compiled
def _run(
    trace: tuple[np.ndarray, np.ndarray, np.ndarray],
    groups: np.ndarray,
    weights: tuple[np.ndarray, np.ndarray],
    timeouts: np.ndarray,
    capacity: int,
    state: np.ndarray,
    tally: np.ndarray,
) -> None:
    (times, offsets, blocks), (rewards, sizes) = trace, weights
    by_rank, by_expiry = [(0, 0)][:0], [(0, 0)][:0]  # Empty heaps, of a type that Numba can see.
    stored = uses = end = 0
    while end < len(times):
        start, now = end, times[end]
        while end < len(times) and times[end] == now:
            end += 1
        while by_expiry and by_expiry[0][0] <= now:
            block = _take(by_expiry, state, _UNTIL)
            if block >= 0:
                state[block, _RANK] = _ORDINARY | state[block, _RANK] & _RECENCY
                state[block, _UNTIL] = _UNLISTED
                _offer(by_rank, state, _RANK, block)

        for request in range(start, end):
            usable = True
            for lookup in range(offsets[request], offsets[request + 1]):
                block = numba.int64(blocks[lookup])
                state[block, _GROUP] = groups[lookup]
                usable &= state[block, _RANK] > 0
                tally[request, RAW_HITS] += state[block, _RANK] > 0
                tally[request, HITS] += usable
                tally[request, REWARD] += usable * (rewards[block] if len(rewards) else 1)
        for lookup in range(offsets[start], offsets[end]):
            state[blocks[lookup], _GROUP] = min(state[blocks[lookup], _GROUP], groups[lookup])

        for request in range(start, end):
            for lookup in range(offsets[request + 1] - 1, offsets[request] - 1, -1):
                block, uses = numba.int64(blocks[lookup]), uses + 1
                tier, timeout = state[block, _RANK] & ~_RECENCY, timeouts[state[block, _GROUP]]
                absent = state[block, _RANK] == 0
                if absent:
                    stored += sizes[block] if len(sizes) else 1
                if absent or lookup - offsets[request] >= tally[request, HITS]:
                    tier = _PINNED if timeout else _ORDINARY
                    state[block, _UNTIL] = now + timeout if timeout else _UNLISTED
                    _offer(by_expiry, state, _UNTIL, block)
                state[block, _RANK] = tier | uses
                _offer(by_rank, state, _RANK, block)
            while stored > capacity:
                block = _take(by_rank, state, _RANK)
                if block >= 0:
                    state[block, _RANK] = 0
                    stored -= sizes[block] if len(sizes) else 1
        for request in range(start, end):
            tally[request, STORED] = stored
