"""Applies a saved profile to live requests. Plain Python: a server loads no solver and no Numba."""

import collections
import dataclasses
import itertools
import math
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from retention.eviction.identity import CacheIdentity
from retention.eviction.leaves import Claim
from retention.eviction.ranking import Ending, Ranking
from retention.eviction.table import STOP
from retention.profile import Profile
from retention.quantities import SECOND, microseconds
from retention.traces.cells import given_ids, label_text
from retention.traces.ids import block_keys
from specjax.io.errors import UserError, require
from specjax.io.keywords import checked

# TensorRT-LLM's priorities run from 0 to 100. Blocks below the default are recycled ahead of empty
# ones, which leaves a pool half unused, so no hint goes below it.
PROTECTED, DEFAULT_PRIORITY = 80, 35


class Retainer:
    """Gives each block of a request its timeout (TTL), or its place in a pool's order of eviction.

    Safe to share between threads.

    Only groups by history and pools need memory: a count for each block named in the profile's last
    `forget_after` seconds, and never for more than `max_blocks` (about 250 bytes each).

    Args:
        content: Whether ids hash their block alone, as those of `hash_tokens` do.
        block_size: Your cache's tokens in a block. A profile made for another size is refused.
        block_bytes: Likewise, its bytes in a block.
        model: Likewise, its model, as the log named it.
        capacity: The blocks in your pool, if not as many as the profile was made for.
    """

    @checked
    def __init__(
        self,
        profile: Profile,
        *,
        content: bool = False,
        max_blocks: int = 10**6,
        block_size: int | None = None,
        block_bytes: int | None = None,
        model: str | None = None,
        capacity: int | None = None,
    ) -> None:
        require(max_blocks > 0, "max_blocks should be more than zero.")
        require(capacity is None or capacity > 0, "capacity should be more than zero.")
        models = [label_text(model)] if model else []
        profile.require_made_for(CacheIdentity(block_size, block_bytes, models))
        self._grouping, self._tiers = profile.grouping, profile.tier_timeouts
        self._ranking = None
        if table := profile.eviction:
            table = dataclasses.replace(table, capacity=capacity or table.capacity)
            self._ranking = Ranking(table, max_blocks)
        self._content, self._max_blocks = content, max_blocks
        known: Sequence[int | str] = profile.grouping.families or profile.grouping.values
        self._rows = {name: row for row, name in enumerate(known)}
        # Key → the time of its latest write, its count and its group. The idlest comes first.
        self._seen: collections.OrderedDict[int, tuple[int, int, int]] = collections.OrderedDict()
        self._lock = threading.Lock()
        self._now = -(2**63)

    @property
    def tracked_blocks(self) -> int:
        return self._ranking.tracked_blocks if self._ranking else len(self._seen)

    @property
    def on_lru(self) -> bool:
        """Whether `priority` now follows LRU: by the profile's choice, or by falling back."""
        return self._pool().on_lru

    @checked
    def timeouts(
        self, ids: Iterable[Any], *, now: float | None = None, label: Any = None, model: str = ""
    ) -> list[float]:
        """Seconds to keep each of a request's full blocks from now on. Zero means "delete it".

        Call it once for every request, hit or miss, and restart every block's timer with it.

        Args:
            now: The arrival time in seconds, on any one clock. By default, the monotonic one.
            label: The request's tenant, model or type, if the profile groups by that.
            model: The model's name, if the log was read with `mixed_models`.
        """
        return [self._tiers[-1][group] for group in self._groups(ids, now, label, model)]

    @checked
    def tier_timeouts(
        self, ids: Iterable[Any], *, now: float | None = None, label: Any = None, model: str = ""
    ) -> list[list[float]]:
        """In place of `timeouts`: for each tier, the seconds until each block leaves it."""
        groups = self._groups(ids, now, label, model)
        return [[timeouts[group] for group in groups] for timeouts in self._tiers]

    @checked
    def claims(
        self,
        ids: Iterable[Any],
        *,
        now: float | None = None,
        stop: str | None = None,
        prompt_tokens: int | None = None,
        output_tokens: int | None = None,
        labels: Mapping[str, Any] | None = None,
        model: str = "",
    ) -> list[Claim]:
        """For a profile from `pool`: what to keep with each full block, for `priority` to read.

        Call it once for every request, when it ends, and replace each block's earlier claim.

        Args:
            now: The request's time in seconds, on any one clock. By default, the monotonic one.
            stop: Why generation stopped, in the log's words.
            prompt_tokens: How many tokens its prompt had, cached or not.
            output_tokens: How many tokens it generated.
            labels: The request's value of each label that the log had, such as "tenant".
            model: The model's name, if the log was read with `mixed_models`.
        """
        ranking, keys, moment = self._pool(), self._keys(ids, model), _moment(now)
        counts = prompt_tokens, output_tokens
        require(all((n or 0) >= 0 for n in counts), "Counts of tokens should be zero or more.")
        prompt, output = (-1 if count is None else count for count in counts)
        texts = {name: label_text(text) for name, text in {**(labels or {}), STOP: stop}.items()}
        with self._lock:
            self._now = max(self._now, moment)
            return ranking.claims(keys, self._now, Ending(prompt, output, texts))

    def priority(self, claim: Claim, now: float | None = None) -> tuple[int, int]:
        """To make room, evict the idle block of lowest priority that has no stored successor."""
        return self._pool().priority(claim, _moment(now))

    def _pool(self) -> Ranking:
        if self._ranking is None:
            raise UserError("This profile has no order of eviction. `retention pool` saves one.")
        return self._ranking

    def _keys(self, ids: Iterable[Any], model: str) -> list[int]:
        try:
            return block_keys(given_ids(ids), content=self._content, scope=model)
        except ValueError as error:
            raise UserError(f"In ids, {error}.") from None

    def _groups(self, ids: Iterable[Any], now: float | None, label: Any, model: str) -> list[int]:
        grouping, moment, keys = self._grouping, _moment(now), self._keys(ids, model)
        family = keys[1] if len(keys) > 1 else -1
        row = self._rows.get(label_text(label) if grouping.values else family, len(self._rows))
        if grouping.kind not in ("history", "label"):
            depths = range(1, len(keys) + 1)
            return [grouping.group(row, grouping.level(depth)) for depth in depths]
        with self._lock:
            self._advance(moment)
            groups = [self._write(key, row) for key in keys]
            for key in reversed(keys):  # Tails are forgotten first, which keeps prefixes whole.
                self._seen.move_to_end(key)
            while len(self._seen) > self._max_blocks:
                self._seen.popitem(last=False)
        return groups

    def _advance(self, moment: int) -> None:
        self._now = max(self._now, moment)  # Threads may call out of order.
        oldest = self._now - self._grouping.forget_after
        while self._seen and next(iter(self._seen.values()))[0] < oldest:
            self._seen.popitem(last=False)

    def _write(self, key: int, row: int) -> int:
        written, count, before = self._seen.get(key, (None, 0, 0))
        group = self._grouping.group(row, self._grouping.level(count))
        if written == self._now:  # Tied writes take the lowest group.
            group = min(group, before)
        self._seen[key] = self._now, count + 1, group
        return group


def _moment(now: float | None) -> int:
    """In microseconds."""
    require(now is None or math.isfinite(now), f"now is {now}, but must be a time in seconds.")
    return round((time.monotonic() if now is None else now) * SECOND)


@checked
def token_ranges(timeouts: Sequence[float], block_size: int) -> list[dict[str, Any]]:
    """One request's timeouts, block by block, as TensorRT-LLM's `TokenRangeRetentionConfig`s.

    A timeout becomes a raised priority with that duration, and zero the default priority. The last
    range runs to the end of the prompt.
    """
    require(block_size > 0, "block_size should be more than zero.")
    ranges, start = [], 0
    for timeout, run in itertools.groupby(timeouts):
        end = start + block_size * len(list(run))
        last = end == block_size * len(timeouts)
        ranges.append({"token_start": start, "token_end": None if last else end} | hint(timeout))
        start = end
    return ranges


def hint(timeout: float) -> dict[str, Any]:
    if not timeout:
        return {"priority": DEFAULT_PRIORITY, "duration_ms": None}
    return {"priority": PROTECTED, "duration_ms": whole_milliseconds(timeout)}


def whole_milliseconds(seconds: float) -> int:
    """Rounded up, so that no hit is lost."""
    return math.ceil(microseconds(seconds, "A timeout") / 1000)
