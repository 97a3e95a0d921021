"""Which page of a paged KV cache holds what. It knows no arrays.

A full page is named by a hash of its tokens, of all before them and of the request's salt, so the
cached pages make a tree of prefixes. Pages that no request uses stay until their room is needed,
and then leaves go first: a page is of no use without its parent.
"""

import collections
import dataclasses
import hashlib
import heapq
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np


class Eviction(Protocol):
    """A policy other than LRU, such as `retention.Retainer`."""

    def claims(
        self, ids: list[bytes], /, *, stop: str, prompt_tokens: int, output_tokens: int
    ) -> Sequence[Any]:
        """One for each page that a request leaves behind, by the pages' hashes."""

    def priority(self, claim: Any, /, *, now: float) -> Any:
        """Of the leaves, the least goes first."""


@dataclasses.dataclass(frozen=True)
class Paging:
    pages: int | None = None  # By default enough for every row, and for one more.
    page_size: int = 16  # Tokens.
    eviction: Eviction | None = None  # By default, LRU.


@dataclasses.dataclass(eq=False)
class _Page:
    index: int  # In the arrays.
    key: bytes = b""  # Empty unless it is cached.
    parent: "_Page | None" = None
    children: int = 0
    users: int = 0
    last_use: int = 0
    claim: Any = None


@dataclasses.dataclass
class Lease:
    """The pages of one request, in order."""

    root: bytes
    pages: list[_Page]
    shared: int  # So many lead that are cached. Only the others may be written.
    known: int  # So many were cached when it came, though perhaps without a snapshot.

    @property
    def indices(self) -> list[int]:
        return [page.index for page in self.pages]


class PagePool:
    def __init__(
        self,
        pages: int,
        page_size: int,
        eviction: Eviction | None = None,
        lookahead: int = 0,
        snapshots: int = 0,
    ) -> None:
        """Page 0 is never given out, so that it can fill the unused part of a table.

        Args:
            lookahead: Tokens after a page that are part of its name.
            snapshots: Unless 0, a prefix is of use only as far as a page that has a snapshot of
                the state that pages do not hold. So many are kept, the latest to be used.
        """
        self.size, self.page_size = pages, page_size
        self._eviction, self._lookahead, self._most_snapshots = eviction, lookahead, snapshots
        self._free = list(range(pages, 0, -1))
        self._cached: dict[bytes, _Page] = {}
        self._leaves: set[_Page] = set()  # Cached, with no user and no child.
        self._snapshots: collections.OrderedDict[bytes, Any] = collections.OrderedDict()
        self._clock = itertools.count()
        self.in_use = 0

    def acquire(self, tokens: Sequence[int], salt: str, positions: int) -> Lease | None:
        """Pages for so many positions, led by the longest cached prefix; None if there is no room.

        The last of `tokens` is never part of that prefix, since it must be run.
        """
        root = hashlib.sha256(salt.encode(errors="surrogatepass")).digest()
        keys = self._keys(root, tokens, 0, (len(tokens) - 1) // self.page_size)
        found = [self._cached[key] for key in itertools.takewhile(self._cached.__contains__, keys)]
        known = len(found)
        while found and self._most_snapshots and found[-1].key not in self._snapshots:
            found.pop()
        needed = self._pages_for(positions) - sum(page.users > 0 for page in found)
        if needed > self.size - self.in_use:
            return None
        lease = Lease(root, [*map(self._hold, found)], len(found), known)
        self.grow(lease, positions)
        return lease

    def grow(self, lease: Lease, positions: int) -> bool:
        """Whether there was room."""
        missing = self._pages_for(positions) - len(lease.pages)
        if missing > self.size - self.in_use:
            return False
        if missing > len(self._free):
            self._evict(missing - len(self._free))
        lease.pages += [self._hold(_Page(self._free.pop())) for _ in range(missing)]
        return True

    def publish(self, lease: Lease, tokens: Sequence[int], computed: int) -> None:
        """Caches the full pages among the first `computed` positions. `tokens` goes on past them.

        A page that is cached already takes the place of the lease's own.
        """
        parent = lease.pages[lease.shared - 1] if lease.shared else None
        before = parent.key if parent else lease.root
        for key in self._keys(before, tokens, lease.shared, computed // self.page_size):
            page = lease.pages[lease.shared]
            if key in self._cached:
                self._drop(page)
                page = lease.pages[lease.shared] = self._hold(self._cached[key])
            else:
                page.key, page.parent, self._cached[key] = key, parent, page
                if parent:
                    parent.children += 1
            parent, lease.shared = page, lease.shared + 1

    def snapshot(self, lease: Lease) -> Any:
        """The one after the lease's cached pages, if there is one."""
        key = lease.pages[lease.shared - 1].key if lease.shared else b""
        if key in self._snapshots:
            self._snapshots.move_to_end(key)
        return self._snapshots.get(key)

    def keep_snapshot(self, lease: Lease, snapshot: Any) -> None:
        self._snapshots[lease.pages[lease.shared - 1].key] = snapshot
        if len(self._snapshots) > self._most_snapshots:
            self._snapshots.popitem(last=False)

    def release(
        self,
        lease: Lease,
        finish_reason: str | None = None,
        prompt_tokens: int = 0,
        new_tokens: int = 0,
    ) -> None:
        """Without a `finish_reason` the request will be back, so the policy is not told."""
        cached = lease.pages[: lease.shared]
        if self._eviction and finish_reason:
            keys = [page.key for page in cached]
            claims = self._eviction.claims(
                keys, stop=finish_reason, prompt_tokens=prompt_tokens, output_tokens=new_tokens
            )
            for page, claim in zip(cached, claims, strict=True):
                page.claim = claim
        for page in reversed(lease.pages):
            self._drop(page)

    def _pages_for(self, positions: int) -> int:
        return (positions + self.page_size - 1) // self.page_size

    def _keys(self, key: bytes, tokens: Sequence[int], first: int, end: int) -> Iterator[bytes]:
        """Of pages `first` to `end`, from the key before them."""
        for start in range(first * self.page_size, end * self.page_size, self.page_size):
            own = np.array(tokens[start : start + self.page_size + self._lookahead], np.int32)
            key = hashlib.sha256(key + own.tobytes()).digest()
            yield key

    def _hold(self, page: _Page) -> _Page:
        self.in_use += not page.users
        page.users += 1
        self._leaves.discard(page)
        return page

    def _drop(self, page: _Page) -> None:
        page.users, page.last_use = page.users - 1, next(self._clock)
        self.in_use -= not page.users
        if not page.key:
            self._free.append(page.index)
        elif not (page.users or page.children):
            self._leaves.add(page)

    def _evict(self, count: int) -> None:
        now = time.monotonic()

        def ranked(page: _Page) -> tuple:
            """Under a policy, pages without a claim are a preempted request's, and go last."""
            if self._eviction and page.claim is not None:
                return 0, self._eviction.priority(page.claim, now=now), page.last_use, page
            return 1, 0, page.last_use, page

        queue = sorted(map(ranked, self._leaves))
        for _ in range(count):
            page = heapq.heappop(queue)[-1]
            self._leaves.remove(page)
            self._snapshots.pop(page.key, None)
            self._free.append(self._cached.pop(page.key).index)
            if parent := page.parent:
                parent.children -= 1
                if not (parent.users or parent.children):
                    self._leaves.add(parent)
                    heapq.heappush(queue, ranked(parent))
