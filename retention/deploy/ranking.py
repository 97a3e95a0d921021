"""Applies a pool's eviction table to live requests, in plain Python. `Retainer` is its front."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from retention.deploy.shadow import Claim, ShadowPool
from retention.eviction import HISTORY, EvictionTable, index_curve


class _Past(NamedTuple):
    time: int
    request: int
    uses: int


_UNKNOWN = _Past(0, -1, 0)


class Ranking:
    def __init__(self, table: EvictionTable, max_blocks: int) -> None:
        self._table, self._max_blocks = table, max_blocks
        self._requests = 0
        self._pasts: collections.OrderedDict[int, _Past] = (
            collections.OrderedDict()
        )  # Idlest first.
        # The table and LRU each run in shadow, whichever of them the real pool follows.
        self._by_table, self._by_lru = ShadowPool(table.capacity), ShadowPool(table.capacity)
        self._balance = table.reserve

    @property
    def tracked_blocks(self) -> int:
        return len(self._pasts)

    @property
    def on_lru(self) -> bool:
        return self._table.kind == "lru" or self._balance < 0

    def priority(self, claim: Claim, now: int) -> tuple[int, int]:
        return 0 if self.on_lru else claim.priorities[claim.step(now)], claim.request

    def claims(
        self, keys: Sequence[int], now: int, output: int, labels: Mapping[str, str]
    ) -> list[Claim]:
        self._requests += 1
        claims = self._claims(self._remember(keys, now), now, output, labels)
        if self._table.kind != "lru":
            hits = self._by_table.serve(keys, claims, now)
            lru_hits = self._by_lru.serve(keys, [Claim(self._requests, now)] * len(keys), now)
            self._balance = self._table.settle(self._balance, hits - lru_hits)
        return claims

    def _claims(
        self, pasts: Sequence[_Past], now: int, output: int, labels: Mapping[str, str]
    ) -> list[Claim]:
        known = [past for past in pasts if past.uses]
        deepest = known[-1] if known else _UNKNOWN
        of_request = {
            "repeats": deepest.uses,
            "known": len(known),
            "growth": len(pasts) - len(known),
            "length": len(pasts),
            "output": output,
        }

        def claim(past: _Past, last: bool) -> Claim:
            table, since = self._table, past if past.uses else deepest
            if table.kind != "index":
                timeout = table.deadlines[HISTORY.level(past.uses)] if table.deadlines else 0
                return Claim(self._requests, now, (), (now + timeout,))
            of_block = {
                "count": past.uses,
                "gap": (now - since.time) // 1000 if since.uses else 0,
                "shared": int(past.request > deepest.request),
                "last": int(last),
            }
            forecast = table.forecast(of_request | of_block, labels)
            return Claim(self._requests, now, *index_curve(forecast))

        kinds = [(past, depth == len(pasts)) for depth, past in enumerate(pasts, 1)]
        made = {kind: claim(*kind) for kind in set(kinds)}
        return [made[kind] for kind in kinds]

    def _remember(self, keys: Sequence[int], now: int) -> list[_Past]:
        """Records the request, and returns what was known of its blocks before."""
        oldest = now - self._table.forget_after
        while self._pasts and next(iter(self._pasts.values())).time < oldest:
            self._pasts.popitem(last=False)
        pasts = [self._pasts.pop(key, _UNKNOWN) for key in keys]
        for key, past in zip(reversed(keys), reversed(pasts), strict=True):  # Tails go first.
            self._pasts[key] = _Past(now, self._requests, past.uses + 1)
        while len(self._pasts) > self._max_blocks:
            self._pasts.popitem(last=False)
        return pasts
