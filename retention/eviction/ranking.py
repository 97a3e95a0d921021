"""Applies a pool's eviction table to live requests. `Retainer` and the plug-ins are its fronts."""

import collections
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .leaves import Claim, ShadowLru, ShadowPool
from .table import EvictionTable


class _Past(NamedTuple):
    time: int
    request: int
    uses: int
    length: int  # Of that request, in blocks.
    tokens: int  # In its prompt and its answer.


class Ending(NamedTuple):
    """What is known of a request, beside its blocks, when it ends. -1 is unknown."""

    prompt_tokens: int
    output_tokens: int
    labels: Mapping[str, str]  # With `STOP`.


_UNKNOWN = _Past(0, -1, 0, 0, 0)
_Runs = Sequence[tuple[_Past, int]]  # Neighbouring blocks that have one past, and how many.


class Ranking:
    """Remembers the past of at most `max_blocks` blocks. Times are in microseconds."""

    def __init__(self, table: EvictionTable, max_blocks: int) -> None:
        self._table, self._max_blocks = table, max_blocks
        self._requests = 0
        self._pasts = collections.OrderedDict[int, _Past]()  # The idlest comes first.
        # The table and LRU each run in shadow, whichever of them the real pool follows.
        self.by_table, self.by_lru = ShadowPool(table.capacity), ShadowLru(table.capacity)
        self._balance = table.reserve

    @property
    def tracked_blocks(self) -> int:
        return len(self._pasts)

    @property
    def on_lru(self) -> bool:
        return self._table.kind == "lru" or self._balance < 0

    def priority(self, claim: Claim, now: int) -> tuple[int, int]:
        return (0 if self.on_lru else claim.priority(now)), claim.request

    def claims(self, keys: Sequence[int], now: int, ending: Ending) -> list[Claim]:
        """Records a request that has ended."""
        self._requests += 1
        if self._table.kind == "lru":
            return [Claim(self._requests, now)] * len(keys)
        tokens = max(ending.prompt_tokens, 0) + max(ending.output_tokens, 0)
        claims = self._claims(self._remember(keys, now, tokens), now, ending)
        lead = self.by_table.serve(keys, claims, now) - self.by_lru.serve(keys)
        self._balance = self._table.settle(self._balance, lead)
        return claims

    def _claims(self, runs: _Runs, now: int, ending: Ending) -> list[Claim]:
        table, length = self._table, sum(count for _, count in runs)
        known = sum(count for past, count in runs if past.uses)
        deepest = next((past for past, _ in reversed(runs) if past.uses), _UNKNOWN)
        dropped, added = deepest.length - known, max(ending.prompt_tokens - deepest.tokens, 0)
        of_request = {
            "repeats": deepest.uses,
            "known": known,
            "growth": length - known,
            "dropped": dropped,
            "added": 1 + added if known > dropped and ending.prompt_tokens >= 0 else 0,
            "length": length,
            "output": 1 + ending.output_tokens,
        }

        def claim(past: _Past, last: bool = False) -> Claim:
            if table.kind == "deadline":
                return Claim(self._requests, now, (), (now + table.timeout(past.uses),))
            since = past if past.uses else deepest
            of_block = {
                "count": past.uses,
                "gap": (now - since.time) // 1000 if since.uses else 0,
                "shared": int(past.request > deepest.request),
                "last": int(last),
            }
            forecast = table.forecast(of_request | of_block, ending.labels)
            return Claim(self._requests, now, table.ages, table.indices(forecast))

        claims: list[Claim] = []
        for past, count in runs:
            if ordinary := min(count, length - 1 - len(claims)):
                claims += [claim(past)] * ordinary
        if runs:
            claims.append(claim(runs[-1][0], last=True))
        return claims

    def _remember(self, keys: Sequence[int], now: int, tokens: int) -> _Runs:
        """Records the request, and returns what was known of its blocks before."""
        pasts, oldest = self._pasts, now - self._table.forget_after
        while pasts and next(iter(pasts.values())).time < oldest:
            pasts.popitem(last=False)
        found = map(pasts.pop, keys, itertools.repeat(_UNKNOWN))
        runs = [(past, len(list(run))) for past, run in itertools.groupby(found)]
        backwards = reversed(keys)  # So that tails are forgotten first.
        for past, count in reversed(runs):
            renewed = _Past(now, self._requests, past.uses + 1, len(keys), tokens)
            pasts.update(dict.fromkeys(itertools.islice(backwards, count), renewed))
        while len(pasts) > self._max_blocks:
            pasts.popitem(last=False)
        return runs
