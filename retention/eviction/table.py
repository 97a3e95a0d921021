"""The order in which a full pool evicts: the small table that `pool` saves.

Only a leaf, a block with no stored successor, is ever evicted: the one of lowest priority, and
among equals the least recently used.

    kind      a block's priority
    lru       the same for all
    deadline  its last use, plus the timeout of its history group
    index     the most hits for each second held that it can still be expected to earn

The index rests on a *forecast*. A block is used again with probability p, after a log-logistic
delay F. At age a its index is the Gittins index of holding it,

    max over h > a of   p (F(h) - F(a)) / ∫_a^h (1 - p F).

The logarithms of p's odds, of the median delay and of the delay's spread are each a sum of
*effects*, one for each signal. Effects are whole sixteenths of a doubling, so that a server and
the replay rank blocks exactly alike.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping
from typing import Literal

EvictionKind = Literal["lru", "deadline", "index"]
Effect = tuple[int, int, int]  # On the odds of reuse, the delay in microseconds and its spread.

STEPS = 16  # In a doubling.
HISTORY_GROUPS = 5  # A count of 0, 1, 2–3, 4–7, or 8 and more.
# What is known of a block when its request ends. A value's level is its bit length.
SIGNALS = (
    "count",  # Earlier requests that named it.
    "gap",  # Milliseconds since the last of them. A new block takes that of the deepest known one.
    "shared",  # 1 if a later request named it than named the deepest known block.
    "last",  # 1 for the request's last block.
    "repeats",  # The count of the deepest known block.
    "known",  # The depth of that block.
    "growth",  # New blocks in the request.
    "dropped",  # Blocks past the deepest known one in the request that last named that: its parent.
    "added",  # If it keeps most of its parent, 1 + its tokens past the parent's prompt and answer.
    "length",  # All its blocks.
    "output",  # 1 + the tokens that it generated, or 0 if that is unknown.
)
STOP = "stop reason"  # Beside the log's labels, the one signal that is text.

_AGES = range(-4 * STEPS, 12 * STEPS + 1, STEPS // 2)  # Relative to the median delay.
COARSENESS = 4  # Forecasts are rounded to this many steps, which bounds the number of curves.
FORECAST_LIMITS = ((-10 * STEPS, 10 * STEPS), (0, 46 * STEPS), (-2 * STEPS, 2 * STEPS))


@dataclasses.dataclass(frozen=True)
class EvictionTable:
    kind: EvictionKind
    capacity: int  # Blocks in the pool.
    forget_after: int = 0  # Idle microseconds that erase what is known of a block.
    reserve: int = 0  # The hits by which the table may trail LRU before the pool falls back.
    deadlines: tuple[int, ...] = ()  # Microseconds, by history group.
    base: Effect = (0, 0, 0)
    # By signal and level. A signal's last level stands for all higher ones.
    effects: Mapping[str, tuple[Effect, ...]] = dataclasses.field(default_factory=dict)
    # By label, or `STOP`, and value. A value that is not listed has no effect.
    label_effects: Mapping[str, Mapping[str, Effect]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.capacity <= 0:
            raise ValueError("capacity should be more than zero.")
        numbers = (self.capacity, self.forget_after, self.reserve, *self.deadlines)
        if not all(0 <= number <= 2**48 for number in numbers):
            raise ValueError(
                "capacity, forget_after, reserve and deadlines should lie within 0 and 2**48."
            )
        if (count := len(self.deadlines)) != (HISTORY_GROUPS if self.kind == "deadline" else 0):
            raise ValueError(f"a table of the kind {self.kind} cannot have {count} deadlines.")
        for name, levels in self.effects.items():
            if name not in SIGNALS or not levels:
                raise ValueError(f"the signal {name} is unknown or empty.")
        by_value = (values.values() for values in self.label_effects.values())
        effects = itertools.chain([self.base], *self.effects.values(), *by_value)
        if any(abs(step) >= 2**16 for own in effects for step in own):
            raise ValueError("an effect is too large.")

    def timeout(self, count: int) -> int:
        """Of a block that `count` earlier requests named."""
        return self.deadlines[min(count.bit_length(), HISTORY_GROUPS - 1)]

    def settle(self, balance: int, lead: int) -> int:
        """The table's balance after a request in which it hit `lead` more blocks than LRU.

        The balance starts at `reserve`, and while it is below zero the pool follows LRU. It is
        bounded, so that neither old gains nor old losses hide a change in the traffic.
        """
        return max(-self.reserve - 1, min(balance + lead, self.reserve))

    def forecast(self, signals: Mapping[str, int], labels: Mapping[str, str]) -> Effect:
        effects = [self.base]
        for name, levels in self.effects.items():
            effects.append(levels[min(signals[name].bit_length(), len(levels) - 1)])
        for name, values in self.label_effects.items():
            effects.append(values.get(labels.get(name, ""), (0, 0, 0)))
        odds, delay, spread = map(sum, zip(*effects, strict=True))
        return odds, delay, spread


def _rounded(forecast: Effect) -> Effect:
    odds, delay, spread = (
        (min(max(steps, low), high) + COARSENESS // 2) // COARSENESS * COARSENESS
        for steps, (low, high) in zip(forecast, FORECAST_LIMITS, strict=True)
    )
    return odds, delay, spread


def index_curve(forecast: Effect) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The ages [B-1], in microseconds, at which a block's index changes, and its logarithms [B]."""
    return _curve(*_rounded(forecast))


@functools.lru_cache(2**12)
def _curve(odds: int, delay: int, spread: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return _changes(delay), tuple(index - delay for index in _indices(odds, spread))


@functools.cache
def _changes(delay: int) -> tuple[int, ...]:
    middles = ((low + high) / 2 for low, high in itertools.pairwise(_AGES))
    return tuple(math.ceil(2 ** ((delay + middle) / STEPS)) for middle in middles)


@functools.cache
def _indices(odds: int, spread: int) -> tuple[int, ...]:
    """For a median delay of one."""
    reuse, scale = 1 / (1 + 2 ** (-odds / STEPS)), 2 ** (spread / STEPS)
    ages = [2 ** (age / STEPS) for age in (*_AGES, _AGES[-1] + _AGES.step)]
    to_come = [reuse / (1 + age ** (1 / scale)) for age in ages]  # p (1 - F)
    held = [0.0]
    for (young, old), pair in zip(*map(itertools.pairwise, (ages, to_come)), strict=True):
        held.append(held[-1] + (old - young) * (1 - reuse + sum(pair) / 2))
    rates = (
        max((to_come[a] - to_come[h]) / (held[h] - held[a]) for h in range(a + 1, len(ages)))
        for a in range(len(_AGES))
    )
    return tuple(round(STEPS * math.log2(rate)) for rate in rates)
