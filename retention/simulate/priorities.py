"""Replays a pool under TensorRT-LLM's eviction, in which a timeout raises a block's priority.

The rules are those of its `evictionPolicy.cpp` and `kvCacheManager.cpp`:

- Idle slots wait in one queue for each priority. A new block takes the front of the lowest queue.
- Empty slots start in the default priority's queue, so nothing is evicted until they are used up.
- A request claims its cached prefix, then takes slots for the rest, and releases all, tail first.
- A duration starts at the release. When it ends, the slot joins the *back* of the default queue.
- Evicting a block cuts off its successors, which keep their slots until their own turn comes.

A priority below the default would be recycled ahead of the empty slots, so we never ask for one.
"""

import heapq
from collections.abc import Sequence

import numba
import numpy as np

from retention.compiling import compiled
from retention.simulate.outcome import HITS, RAW_HITS, REWARD, STORED, Outcome, summarise_arrivals
from retention.simulate.simulator import AFTER, append, empty_lists, unlink
from retention.traces.trace import Trace

# The columns of a slot's state. Each filling of a slot has a serial number, from 1.
_BLOCK, _SERIAL, _PARENT_SERIAL, _RELEASE = range(4)


def simulate(window: Trace, timeouts: Sequence[int], groups: np.ndarray, capacity: int) -> Outcome:
    """A timeout of zero leaves a block at the default priority. Every block takes a whole slot."""
    slots = min(capacity, len(window.blocks))
    tally = np.zeros((len(window.times), 4), np.int64)
    _run(
        (window.times, window.offsets, window.blocks),
        groups,
        window.rewards.per_block,
        np.array(timeouts, np.int64),
        np.full(len(window.keys), -1, np.int64),
        np.zeros((slots, 4), np.int64),
        empty_lists(slots, 2),
        tally,
    )
    tally[:, STORED] *= window.sizes.unit
    return summarise_arrivals(window, tally)


@compiled
def _cached_prefix(request: np.ndarray, slot_of: np.ndarray, state: np.ndarray) -> int:
    """How many of a request's blocks can still be reached from the root."""
    parent_serial = 0
    for depth, block in enumerate(request):
        slot = slot_of[block]
        if slot < 0 or state[slot, _PARENT_SERIAL] != parent_serial:
            return depth
        parent_serial = state[slot, _SERIAL]
    return len(request)


@compiled
def _run(
    trace: tuple[np.ndarray, np.ndarray, np.ndarray],
    groups: np.ndarray,  # [M]
    rewards: np.ndarray,  # [N] or [0]
    timeouts: np.ndarray,  # [G]
    slot_of: np.ndarray,  # [N]: where a block was last stored, or -1
    state: np.ndarray,  # [slots,4]
    queues: np.ndarray,
    tally: np.ndarray,
) -> None:
    times, offsets, blocks = trace
    capacity = len(state)
    default, protected = capacity, capacity + 1  # The heads of the queues.
    timers = [(0, 0, 0)][:0]  # A heap of expiries, each with its release and its slot.
    used = serial = releases = end = 0
    while end < len(times):
        start, now = end, times[end]
        while end < len(times) and times[end] == now:
            end += 1
        while timers and timers[0][0] <= now:
            _, release, slot = heapq.heappop(timers)
            if state[slot, _RELEASE] == release:
                unlink(queues, slot)
                append(queues, default, slot)

        for request in range(start, end):  # Tied requests all read before any writes.
            named = blocks[offsets[request] : offsets[request + 1]]
            hits = _cached_prefix(named, slot_of, state)
            tally[request, HITS] = tally[request, RAW_HITS] = hits
            tally[request, REWARD] = rewards[named[:hits]].sum() if len(rewards) else hits

        for request in range(start, end):
            named = blocks[offsets[request] : offsets[request + 1]][:capacity]
            cached = _cached_prefix(named, slot_of, state)
            for block in named[:cached]:
                unlink(queues, slot_of[block])
            for depth in range(cached, len(named)):
                if used < capacity:
                    slot, used = used, used + 1
                else:
                    lowest = default if queues[default, AFTER] != default else protected
                    slot = numba.int64(queues[lowest, AFTER])
                    unlink(queues, slot)
                    if slot_of[state[slot, _BLOCK]] == slot:
                        slot_of[state[slot, _BLOCK]] = -1
                serial += 1
                slot_of[named[depth]] = slot
                state[slot, _BLOCK], state[slot, _SERIAL] = named[depth], serial
                parent_serial = state[slot_of[named[depth - 1]], _SERIAL] if depth else 0
                state[slot, _PARENT_SERIAL] = parent_serial
            for depth in range(len(named) - 1, -1, -1):
                slot, timeout = slot_of[named[depth]], timeouts[groups[offsets[request] + depth]]
                releases += 1
                state[slot, _RELEASE] = releases
                append(queues, protected if timeout else default, slot)
                if timeout:
                    heapq.heappush(timers, (now + timeout, releases, slot))
        tally[start:end, STORED] = used
