"""A budget that follows confidence and load, by a table of what rounds cost.

Within a round, drafts compete for the target's forward pass across the whole batch. The likeliest
are verified, until one's probability of acceptance is less than its price: the tokens that decoding
yields in the time that it adds. That is DSpark's stopping rule (arXiv 2607.05147), with the
long-run rate in place of the round's own. No draft's fate depends on its own token, so the output
stays exact.

Between chunks of rounds the host picks the compiled size with the best expected rate. The smallest
makes no drafts. A table made on made-up text misjudges drafting, so the clock corrects it: a change
in time between two sizes counts against the size, and one within a size is the machine's drift.
"""

import collections
import dataclasses
import statistics
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_CHUNK = 8  # Rounds between choices.
_MEMORY = 400  # Requests' rounds over which a draft's record fades.
_PROBE_EVERY, _PROBE = 96, 2  # Rounds at the best size, and then at the one longest untried.
_HOPE = 0.85  # A size that has not been timed is taken to cost this much of the table's figure.


@dataclasses.dataclass(frozen=True, eq=False)
class AdaptiveBudget:
    """Milliseconds of one target and drafter, at one concurrency."""

    pass_ms: np.ndarray  # By the tokens verified, from 0. Convex.
    overhead_ms: Mapping[int, np.ndarray]  # For each size, 1 included: by the requests running.
    padded: bool  # Idle rows and drafts that were cut cost as much as live ones.
    corrected: bool = False  # Whether the times of real rounds correct it.

    @property
    def concurrency(self) -> int:
        return len(self.overhead_ms[1]) - 1


class RoundCounts(NamedTuple):
    """Summed over rounds and requests."""

    rounds: jax.Array  # []
    verified: jax.Array  # [K]: how often each draft was...
    accepted: jax.Array  # [K]
    expected: jax.Array  # []: the accepted drafts, by the drafter's confidence.

    @classmethod
    def none(cls, drafts: int) -> "RoundCounts":
        each = jnp.zeros(drafts, jnp.int32)
        return cls(jnp.int32(0), each, each, jnp.float32(0))


def sizes(largest: int) -> list[int]:
    return sorted({largest, *(size for size in (1, 2, 4, 8) if 1.5 * size <= largest)})


def affordable(survival: jax.Array, length: jax.Array, prices: jax.Array) -> jax.Array:
    """[B]: how many of each row's `length` drafts are worth their place in rising `prices`."""
    offers = jnp.where(jnp.arange(survival.shape[1]) < length[:, None], survival, -1).reshape(-1)
    place = jnp.argsort(jnp.argsort(-offers, stable=True))  # Of each, among the likeliest.
    return (offers >= prices[place]).reshape(survival.shape).sum(1, dtype=length.dtype)


class NextRounds(NamedTuple):
    size: int  # The budget that they are compiled for.
    rounds: int
    prices: np.ndarray  # [B·K]


class Controller:
    def __init__(self, costs: AdaptiveBudget) -> None:
        self._costs, self.sizes = costs, sorted(costs.overhead_ms)
        # Of each draft: rounds that could have made it, that verified it and that accepted it.
        # Prices rise with the load and cut more drafts, so each doubling of it has its own record.
        self._records = np.zeros((costs.concurrency.bit_length(), 3, self.sizes[-1] - 1))
        self._promises = np.full(2, 10.0)  # Drafts that were expected, and that were accepted.
        self._recent = list(self.sizes)  # The size that ran last comes last.
        self._since_probe = 0
        self._drift = 1.0
        self._errors: dict[int, list[float]] = {}  # Each size's times over the table's, less drift.
        self.rounds: collections.Counter[int] = collections.Counter()  # Requests' rounds, by size.

    def _record(self, rows: int) -> np.ndarray:
        return self._records[rows.bit_length() - 1]

    def _table_ms(self, size: int, rows: int, verified: float) -> float:
        costs = self._costs
        tokens = costs.concurrency * size if costs.padded else rows * verified
        ms = np.interp(tokens, np.arange(len(costs.pass_ms)), costs.pass_ms)
        return float(ms + costs.overhead_ms[size][rows])

    def _error(self, size: int) -> float:
        return statistics.median(self._errors.get(size, [_HOPE if self._errors else 1]))

    def _rate(self, size: int, rows: int) -> float:
        """Expected tokens a millisecond."""
        seen, *counts = self._record(rows)[:, : size - 1]
        verified, accepted = 1 + (counts / np.maximum(seen, 1)).sum(1)
        return float(rows * accepted / self._table_ms(size, rows, verified) / self._error(size))

    def choose(self, rows: int) -> NextRounds:
        costs = self._costs
        rate, size = max((self._rate(size, rows), size) for size in self.sizes)
        rounds = _CHUNK if size in self._errors or not costs.corrected else _PROBE
        if self._record(rows)[0, -1:].sum() < _MEMORY / 4:  # The last drafts are hardly known.
            size, rounds = self.sizes[-1], _PROBE
        elif self._since_probe >= _PROBE_EVERY:
            size, rounds, self._since_probe = self._recent[0], _PROBE, 0
        places = rows + np.arange(costs.concurrency * (size - 1))
        added_ms = np.diff(costs.pass_ms).take(places, mode="clip") * (not costs.padded)
        modesty = self._promises[1] / self._promises[0]  # Greedy drafts beat their confidence.
        return NextRounds(size, rounds, (rate * added_ms / modesty).astype(np.float32))

    def learn(self, size: int, rows: int, counts: RoundCounts, ms: float) -> None:
        """From a chunk of rounds, which took `ms`."""
        rounds, verified, accepted, expected = counts
        if not rounds:
            return
        if self._costs.corrected:
            table_ms = self._table_ms(size, rows, float(1 + verified.sum() / rounds))
            ratio = float(ms * rows / rounds / table_ms)
            if not self._errors:
                self._drift, self._errors[size] = ratio, [1.0]
            elif size == self._recent[-1]:
                self._drift = ratio / self._error(size)
            else:
                self._errors[size] = [*self._errors.get(size, [])[-4:], ratio / self._drift]
        self._recent = [*(other for other in self._recent if other != size), size]
        self._since_probe += int(rounds) // rows
        self.rounds[size] += int(rounds)
        fading = np.exp(-rounds / _MEMORY)
        self._promises = np.maximum(fading * self._promises + [expected, accepted.sum()], 10)
        known = self._record(rows)[:, : size - 1]
        known *= fading
        known += np.broadcast_arrays(rounds, verified, accepted)
