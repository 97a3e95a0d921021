"""A pool that stores keys alone, to count what an order of eviction would hit. Plain Python."""

import bisect
import dataclasses
import heapq
from collections.abc import Sequence
from typing import NamedTuple


class Claim(NamedTuple):
    """A block's claim to its slot, until a request names it again. Times are in microseconds."""

    request: int  # Serial number.
    written: int
    changes: Sequence[int] = ()  # The ages at which its priority steps.
    priorities: Sequence[int] = (0,)

    def step(self, now: int) -> int:
        return bisect.bisect_right(self.changes, now - self.written)


@dataclasses.dataclass(slots=True)
class _Block:
    claim: Claim
    before: "_Block | None"
    key: int
    successors: int = 0


class ShadowPool:
    """Its two heaps list the leaves. An entry that is out of date is dropped when it surfaces."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._blocks: dict[int, _Block] = {}
        self._by_priority: list[tuple[int, int, int]] = []  # With the request and the key.
        self._by_change: list[tuple[int, int, int]] = []

    def serve(self, keys: Sequence[int], claims: Sequence[Claim], now: int) -> int:
        """Stores a request, as far as the pool can hold it, and returns its hits."""
        hits, tail = 0, None
        for key, claim in zip(keys[: self._capacity], claims, strict=False):
            if key in self._blocks:
                hits += 1
                self._blocks[key].claim = claim
            else:
                self._blocks[key] = _Block(claim, tail, key)
                if tail:
                    tail.successors += 1
            tail = self._blocks[key]
        if tail:
            tail.successors += 1  # So that the request's own blocks stay.
            self._make_room(now)
            tail.successors -= 1
            self._offer(tail, now)
        if len(self._by_priority) + len(self._by_change) > 4 * self._capacity:
            self._by_priority, self._by_change = [], []
            for block in self._blocks.values():
                self._offer(block, now)
        return hits

    def _make_room(self, now: int) -> None:
        while self._by_change and self._by_change[0][0] <= now:
            if leaf := self._leaf(*heapq.heappop(self._by_change)[1:]):
                self._offer(leaf, now)
        while len(self._blocks) > self._capacity:
            priority, request, key = heapq.heappop(self._by_priority)
            leaf = self._leaf(request, key)
            if leaf and priority == leaf.claim.priorities[leaf.claim.step(now)]:
                del self._blocks[key]
                if leaf.before:
                    leaf.before.successors -= 1
                    self._offer(leaf.before, now)

    def _leaf(self, request: int, key: int) -> _Block | None:
        block = self._blocks.get(key)
        return block if block and not block.successors and block.claim.request == request else None

    def _offer(self, block: _Block, now: int) -> None:
        if block.successors:
            return
        claim, step = block.claim, block.claim.step(now)
        heapq.heappush(self._by_priority, (claim.priorities[step], claim.request, block.key))
        if step < len(claim.changes):
            change = claim.written + claim.changes[step]
            heapq.heappush(self._by_change, (change, claim.request, block.key))
