"""Replays a pool of fixed size that evicts leaves in a given order, and never lets a block expire.

Requests are served one at a time, tied ones in the log's order. Each hits its longest stored
prefix and stores the rest, and no block of its own is evicted to make room for it.
In a trace with routes, each replica is such a pool.

A stored block belongs to the last request that named it, so each request has at most one leaf.
Two tournament trees over the requests find the leaf of lowest priority, and the next whose
priority changes with age.
"""

import itertools
import math
from typing import NamedTuple

import numba
import numpy as np

from retention.compiling import compiled, compiled_in_place
from retention.eviction.table import (
    BETWEEN_KNOTS,
    HISTORY_GROUPS,
    KNOTS,
    NEVER,
    STEPS,
    EvictionTable,
)
from retention.signals import KNOT_WEIGHTS, next_requests, observe
from retention.simulate.outcome import HITS, RAW_HITS, REWARD, STORED, Outcome, summarise_arrivals
from retention.traces.trace import Trace
from specjax.io.errors import require

_NONE = 2**62  # The key of a request with no leaf, and the time of a change that never comes.
_OWNER, _SUCCESSORS = 0, 1  # The columns of a block's state. An owner of -1 means "not stored".


class Order(NamedTuple):
    """A lookup's priority is its rank, plus the value of its curve at its block's age."""

    ranks: np.ndarray = np.empty(0, np.int64)  # [M], or [0] for all zero
    curves: np.ndarray = np.empty(0, np.int32)  # [M], or [0] for all the first
    changes: np.ndarray = np.empty(0, np.int64)  # [B] the ages at which the curves step
    values: np.ndarray = np.zeros((1, 1), np.int64)  # [C,B+1]


class PoolReplay(NamedTuple):
    outcome: Outcome
    hits: np.ndarray  # [R]
    fallen_back: float  # The share of the requests that count, for which LRU made room.


def require_unweighted(window: Trace) -> None:
    require(
        not len(window.rewards.per_block),
        "In a pool every block takes one slot and earns one hit. Leave out --reward.",
    )


def require_fits(window: Trace, capacity: int) -> None:
    longest = int(np.diff(window.offsets).max(initial=0))
    require(
        longest <= capacity,
        f"The pool of {capacity:,} blocks is smaller than the longest request of "
        f"{window.source.name}, which has {longest:,}. Raise --capacity or --capacity_gib, or give "
        "--truncate to store only the start of such a request.",
    )


def overflows(trace: Trace, capacity: int | None) -> list[str]:
    """A sentence on the requests that are longer than the pool, if there are any."""
    longer = int((np.diff(trace.offsets) > capacity).sum()) if capacity else 0
    sentence = f"Requests longer than the pool, whose tails always miss: {longer:,}."
    return [sentence] if longer else []


def lru(window: Trace, capacity: int) -> PoolReplay:
    return _simulate(window, capacity, Order())


def belady(window: Trace, capacity: int) -> PoolReplay:
    """Evicts what is next used furthest ahead. No policy hits more, warming included."""
    return _simulate(window, capacity, Order(ranks=-next_requests(window).astype(np.int64)))


def under(table: EvictionTable, window: Trace, shadow: PoolReplay) -> PoolReplay:
    """Falls back to LRU while the table, left to itself, trails `shadow`: LRU in the same pool."""
    if table.kind == "lru":
        return shadow
    order = _order(table, window)
    alone = _simulate(window, table.capacity, order)
    on_lru = np.zeros(len(window.times), np.bool_)
    for own in window.by_replica:
        leads = (alone.hits[own] - shadow.hits[own]).tolist()
        balances = itertools.accumulate(leads, table.settle, initial=table.reserve)
        on_lru[own] = np.fromiter(balances, np.int64)[1:] < 0
    return _simulate(window, table.capacity, order, on_lru) if on_lru.any() else alone


def _order(table: EvictionTable, window: Trace) -> Order:
    signals = observe(window, table.forget_after)
    if table.kind == "deadline":
        groups = np.minimum(signals.levels("count"), HISTORY_GROUPS - 1)
        deadlines = window.times[signals.requests] + np.array(table.deadlines)[groups]
        return Order(ranks=np.repeat(deadlines, signals.lengths))
    forecasts = signals.forecasts(table)
    curves = np.zeros(len(forecasts), np.int64)  # Equal forecasts get one number.
    for at_knot in forecasts.T:
        curves = np.unique(curves * 2**32 + at_knot, return_inverse=True)[1]
    distinct = np.empty((curves.max(initial=0) + 1, KNOTS), np.int64)
    distinct[curves] = forecasts
    shifts = distinct @ KNOT_WEIGHTS // BETWEEN_KNOTS
    ages, hazards = np.array(table.ages), np.clip(table.hazards + shifts, NEVER, 0)
    return Order(
        curves=np.repeat(curves.astype(np.int32), signals.lengths),
        changes=ages,
        values=_indices(np.diff(ages, prepend=0), np.exp2(hazards / STEPS)),
    )


@compiled
def _indices(widths: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """`EvictionTable.indices` [C,B+1] from the hazards [C,B], by trying every horizon."""
    found = np.full((len(rates), len(widths) + 1), NEVER, np.int64)
    for curve, own in enumerate(rates):
        probabilities = -np.expm1(-own * widths)
        for age in range(len(widths)):
            hits = held = best = 0.0
            for band in range(age, len(widths)):
                more = (1 - hits) * probabilities[band]
                hits, held = hits + more, held + more / own[band]
                best = max(best, hits / held)
            found[curve, age] = round(STEPS * math.log2(best))
    return found


def _simulate(
    window: Trace, capacity: int, order: Order, on_lru: np.ndarray | None = None
) -> PoolReplay:
    """Room is made by LRU, in place of `order`, for the requests `on_lru` [R]."""
    requests = len(window.times)
    width = 1 << requests.bit_length()
    state = np.zeros((len(window.keys), 2), np.int32)
    state[:, _OWNER] = -1
    tally = np.zeros((requests, 4), np.int64)
    on_lru = np.zeros(requests, np.bool_) if on_lru is None else on_lru
    for own in window.by_replica:
        _run(
            (window.times, window.offsets, window.blocks),
            own,
            min(capacity, len(window.keys) + 1),
            (order.ranks, order.curves, order.changes, order.values),
            state,
            np.full(requests, -1, np.int64),
            (np.full(2 * width, _NONE), np.full(2 * width, _NONE)),
            tally,
            on_lru,
        )
        tally[own, STORED] = np.diff(tally[own, STORED], prepend=0)
    tally[:, STORED] = np.cumsum(tally[:, STORED])  # In all the replicas together.
    tally[:, RAW_HITS] = tally[:, REWARD] = tally[:, HITS]
    fallen_back = on_lru[window.first :].sum() / max(requests - window.first, 1)
    return PoolReplay(summarise_arrivals(window, tally), tally[:, HITS].copy(), float(fallen_back))


@compiled_in_place
def _enter(tree: np.ndarray, request: int, key: int) -> None:
    """Node n holds the least key of nodes 2n and 2n + 1. The requests fill the second half."""
    node = len(tree) // 2 + request
    while node and tree[node] != key:
        tree[node] = key
        key, node = min(key, tree[node ^ 1]), node // 2


@compiled_in_place
def _winner(tree: np.ndarray) -> int:
    """The earliest request that has the least key."""
    node = 1
    while node < len(tree) // 2:
        node = 2 * node + (tree[2 * node] != tree[node])
    return node - len(tree) // 2


@compiled_in_place
def _rank(
    order: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
    trees: tuple[np.ndarray, np.ndarray],
    request: int,
    leaf: int,  # A lookup of that request, or -1 if it has no leaf.
    written: int,
    now: int,
) -> None:
    (ranks, curves, changes, values), (by_priority, by_change) = order, trees
    priority = change = _NONE
    if leaf >= 0:
        curve, step = curves[leaf] if len(curves) else 0, 0
        while step < len(changes) and changes[step] <= now - written:
            step += 1
        priority = values[curve, step] + (ranks[leaf] if len(ranks) else 0)
        if step < len(changes):
            change = written + changes[step]
    _enter(by_priority, request, priority)
    _enter(by_change, request, change)


@compiled_in_place
def _run(
    trace: tuple[np.ndarray, np.ndarray, np.ndarray],
    requests: np.ndarray,  # Those of one replica.
    capacity: int,
    order: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
    state: np.ndarray,  # [N,2]
    leaves: np.ndarray,  # [R]: the lookup of each request's leaf, or -1
    trees: tuple[np.ndarray, np.ndarray],
    tally: np.ndarray,
    on_lru: np.ndarray,  # [R]
) -> None:
    (times, offsets, blocks), (by_priority, by_change) = trace, trees
    stored = oldest = 0
    for request in requests:
        now, start = times[request], offsets[request]
        end = min(offsets[request + 1], start + capacity)
        for lookup in range(start, end):
            owner = numba.int64(state[blocks[lookup], _OWNER])
            if owner < 0:
                stored += 1
                if lookup > start:
                    state[blocks[lookup - 1], _SUCCESSORS] += 1
            else:
                tally[request, HITS] += 1
                if leaves[owner] == offsets[owner] + lookup - start:
                    leaves[owner] = -1
                    _rank(order, trees, owner, leaves[owner], times[owner], now)
            state[blocks[lookup], _OWNER] = request

        while stored > capacity and by_change[1] <= now:
            owner = _winner(by_change)
            _rank(order, trees, owner, leaves[owner], times[owner], now)
        while stored > capacity:
            while leaves[oldest] < 0:
                oldest += 1
            victim = oldest if on_lru[request] else _winner(by_priority)
            lookup = leaves[victim]
            state[blocks[lookup], _OWNER], leaves[victim], stored = -1, -1, stored - 1
            if lookup > offsets[victim]:
                before = blocks[lookup - 1]
                state[before, _SUCCESSORS] -= 1
                owner = numba.int64(state[before, _OWNER])
                if state[before, _SUCCESSORS] == 0 and owner != request:
                    leaves[owner] = offsets[owner] + lookup - 1 - offsets[victim]
                    if owner != victim:
                        _rank(order, trees, owner, leaves[owner], times[owner], now)
            _rank(order, trees, victim, leaves[victim], times[victim], now)
        if end > start and state[blocks[end - 1], _SUCCESSORS] == 0:
            leaves[request] = end - 1
            _rank(order, trees, request, leaves[request], now, now)
        tally[request, STORED] = stored
