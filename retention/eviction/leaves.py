"""The stored blocks of a pool as a prefix tree, and the order in which its leaves leave."""

import bisect
import collections
import dataclasses
import heapq
from collections.abc import Callable, Sequence
from typing import NamedTuple


class Claim(NamedTuple):
    """A block's claim to its slot, until a request names it again. Times are in microseconds."""

    request: int  # Serial number.
    written: int
    changes: Sequence[int] = ()  # The ages at which its priority steps.
    priorities: Sequence[int] = (0,)

    def step(self, now: int) -> int:
        return bisect.bisect_right(self.changes, now - self.written)

    def priority(self, now: int) -> int:
        return self.priorities[self.step(now)]


@dataclasses.dataclass(slots=True)
class _Block:
    key: int
    claim: Claim
    before: "_Block | None" = None
    successors: int = 0


class Leaves:
    """Two heaps list the leaves. An entry that is out of date is dropped when it surfaces."""

    def __init__(self) -> None:
        self._blocks: dict[int, _Block] = {}
        self._by_priority: list[tuple[int, int, int]] = []  # With the request and the key.
        self._by_change: list[tuple[int, int, int]] = []
        self._in_use: set[int] = set()  # Leaves that were passed over, and so are in no heap.

    def __len__(self) -> int:
        return len(self._blocks)

    def __contains__(self, key: int) -> bool:
        return key in self._blocks

    def store(self, keys: Sequence[int], claims: Sequence[Claim], now: int) -> None:
        """Adds or renews a request's blocks, each as the successor of the one before."""
        tail = None
        for key, claim in zip(keys, claims, strict=False):
            block = self._blocks.get(key)
            if block is None:
                block = self._blocks[key] = _Block(key, claim)
            block.claim = claim
            if block.before is not tail:  # New, or an engine holds two copies of its prefix.
                if block.before:
                    self._detach(block, now)
                if tail:
                    block.before, tail.successors = tail, tail.successors + 1
            tail = block
        if tail:
            self._offer(tail, now)
        if len(self._by_priority) + len(self._by_change) > 4 * len(self._blocks):
            self._by_priority, self._by_change = [], []
            for block in self._blocks.values():
                self._offer(block, now)

    def forget(self, key: int, now: int) -> None:
        """Removes a block that left by another order."""
        if block := self._blocks.pop(key, None):
            self._in_use.discard(key)
            self._detach(block, now)

    def evict(self, count: int, now: int, is_idle: Callable[[int], bool]) -> list[int]:
        """Removes up to `count` blocks, each the idle leaf of lowest priority in its turn."""
        for key in list(filter(is_idle, self._in_use)):
            self._in_use.remove(key)
            self._offer(self._blocks[key], now)
        while self._by_change and self._by_change[0][0] <= now:
            if leaf := self._leaf(*heapq.heappop(self._by_change)[1:]):
                self._offer(leaf, now)

        victims: list[int] = []
        while len(victims) < count and self._by_priority:
            priority, request, key = heapq.heappop(self._by_priority)
            leaf = self._leaf(request, key)
            if leaf is None or priority != leaf.claim.priority(now):
                continue
            if not is_idle(key):
                self._in_use.add(key)
                continue
            # Blocks with one claim go one after another, with no visit to the heap between.
            while (
                len(victims) + 1 < count
                and (before := leaf.before)
                and before.claim is leaf.claim
                and before.successors == 1
                and self._blocks.get(before.key) is before
                and is_idle(before.key)
            ):
                victims.append(self._blocks.pop(leaf.key).key)
                leaf = before
            victims.append(leaf.key)
            self.forget(leaf.key, now)
        return victims

    def _detach(self, block: _Block, now: int) -> None:
        before, block.before = block.before, None
        if before:
            before.successors -= 1
            self._offer(before, now)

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


class ShadowPool:
    """A pool that stores keys alone, to count what an order of eviction would hit."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._leaves = capacity, Leaves()
        self.hits = 0

    def serve(self, keys: Sequence[int], claims: Sequence[Claim], now: int) -> int:
        """Stores a request, as far as the pool can hold it, and returns its hits."""
        keys, stored = keys[: self._capacity], len(self._leaves)
        self._leaves.store(keys, claims, now)
        hits = len(keys) - (len(self._leaves) - stored)
        if len(self._leaves) > self._capacity:
            excess = len(self._leaves) - self._capacity
            self._leaves.evict(excess, now, is_idle=lambda key: key != keys[-1])
        self.hits += hits
        return hits


class ShadowLru:
    """A `ShadowPool` whose claims are all alike. It needs no tree, since tails are older."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._stored = capacity, collections.OrderedDict[int, None]()
        self.hits = 0

    def serve(self, keys: Sequence[int]) -> int:
        keys, stored, hits = keys[: self._capacity], self._stored, 0
        for key in reversed(keys):
            if key in stored:
                stored.move_to_end(key)
                hits += 1
            else:
                stored[key] = None
        for _ in range(len(stored) - self._capacity):
            stored.popitem(last=False)
        self.hits += hits
        return hits
