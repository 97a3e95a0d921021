"""Deals a trace's requests out to replicas, as a load balancer would.

    round_robin   each replica in turn
    sticky        each session in turn, and then always to the same replica
    prefix_aware  to the replica that was sent the longest prefix, of those that are not overloaded

No router here asks a replica what it has evicted, so the routes do not depend on the policy.
"""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from retention.compiling import compiled
from retention.settings import Routing
from retention.traces.trace import Trace, Weights

_COMMON = 8  # A block with so many successors ends a prefix that sessions share.
_OVERLOAD = 1.5  # Times the least load.
_LOAD_MEMORY = 32  # Requests for each replica, over which load is averaged.


def routed(trace: Trace, replicas: int, routing: Routing) -> Trace:
    """`trace` with a replica for each request. Each replica has blocks of its own."""
    if replicas == 1:
        return trace
    routes = _ROUTERS[routing](trace, replicas)
    by_replica = np.argsort(routes, kind="stable")
    blocks, originals = _copy_blocks(
        trace.offsets, trace.blocks, len(trace.keys), routes, by_replica
    )

    def copied(weights: Weights) -> Weights:
        if not len(weights.per_block):
            return weights
        return Weights(weights.per_block[originals], weights.unit)

    return dataclasses.replace(
        trace,
        blocks=blocks,
        keys=trace.keys[originals],
        rewards=copied(trace.rewards),
        sizes=copied(trace.sizes),
        routes=routes,
    )


def busiest(window: Trace, replicas: int) -> float:
    """The requests of the replica that gets most, over the mean."""
    routes = window.routes[window.first :]
    return float(np.bincount(routes).max() * replicas / len(routes))


def _round_robin(trace: Trace, replicas: int) -> np.ndarray:
    return np.arange(len(trace.times)) % replicas


def _sticky(trace: Trace, replicas: int) -> np.ndarray:
    """Few logs name sessions, so one is known by its first block past any common prefix."""
    sessions = _first_own_blocks(trace.offsets, trace.blocks, len(trace.keys))
    _, first_requests, numbers = np.unique(sessions, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_requests))[numbers] % replicas


def _prefix_aware(trace: Trace, replicas: int) -> np.ndarray:
    sent = np.zeros((replicas, math.ceil(len(trace.keys) / 8)), np.uint8)
    return _longest_matches(trace.offsets, trace.blocks, sent)


_ROUTERS: dict[Routing, Callable[[Trace, int], np.ndarray]] = {
    "round_robin": _round_robin,
    "sticky": _sticky,
    "prefix_aware": _prefix_aware,
}


@compiled
def _first_own_blocks(offsets: np.ndarray, blocks: np.ndarray, distinct: int) -> np.ndarray:
    """For each request [R]. One that has none is a session alone, with a negative number."""
    seen, successors = np.zeros(distinct, np.bool_), np.zeros(distinct, np.int32)
    for request in range(len(offsets) - 1):
        for lookup in range(offsets[request] + 1, offsets[request + 1]):
            successors[blocks[lookup - 1]] += not seen[blocks[lookup]]
            seen[blocks[lookup]] = True
    sessions = -1 - np.arange(len(offsets) - 1)
    for request in range(len(sessions)):
        for lookup in range(offsets[request + 1] - 1, offsets[request] - 1, -1):
            if successors[blocks[lookup]] >= _COMMON:
                break
            sessions[request] = blocks[lookup]
    return sessions


@compiled
def _longest_matches(offsets: np.ndarray, blocks: np.ndarray, sent: np.ndarray) -> np.ndarray:
    """Among equals, the least loaded. `sent` has a bit for each replica and block."""
    routes, loads = np.empty(len(offsets) - 1, np.int64), np.zeros(len(sent))
    for request in range(len(routes)):
        own = blocks[offsets[request] : offsets[request + 1]]
        limit, best, longest = _OVERLOAD * loads.min() + 1, 0, -1
        for replica in range(len(sent)):
            if loads[replica] > limit:
                continue
            match = 0
            while match < len(own) and sent[replica, own[match] >> 3] >> (own[match] & 7) & 1:
                match += 1
            if match > longest or (match == longest and loads[replica] < loads[best]):
                best, longest = replica, match
        for block in own:
            sent[best, block >> 3] |= 1 << (block & 7)
        loads *= 1 - 1 / (_LOAD_MEMORY * len(sent))
        loads[best] += 1
        routes[request] = best
    return routes


@compiled
def _copy_blocks(
    offsets: np.ndarray, blocks: np.ndarray, distinct: int, routes: np.ndarray, order: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each lookup's block [M], numbered anew in each replica, and the original of each number."""
    copies, originals = np.empty_like(blocks), np.empty_like(blocks)
    holders, numbers = np.full(distinct, -1, np.int32), np.empty(distinct, np.int32)
    count = 0
    for request in order:
        for lookup in range(offsets[request], offsets[request + 1]):
            block = blocks[lookup]
            if holders[block] != routes[request]:
                holders[block], numbers[block], originals[count] = routes[request], count, block
                count += 1
            copies[lookup] = numbers[block]
    return copies, originals[:count]
