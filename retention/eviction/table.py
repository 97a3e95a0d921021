"""The order in which a full pool evicts: the small table that `pool` saves.

Only a leaf, a block with no stored successor, is ever evicted: the one of lowest priority, and
among equals the least recently used.

    kind      a block's priority
    lru       the same for all
    deadline  its last use, plus the timeout of its history group
    index     the most hits for each second held that it can still be expected to earn

The index rests on a block's *hazard*: the rate at which it is used again, if it has not been yet.
That is constant within each band of ages, and gives the probability S of being still unused at each
age. At age a the index is the Gittins index of holding the block,

    max over h > a of   (S(a) - S(h)) / ∫_a^h S.

The hazard's logarithm is the table's own for the band, plus a *forecast*: a sum of *effects*, one
for each signal. An effect has a value at each of five ages, the knots, and is linear between them.
All are whole sixteenths of a doubling, so that a server and the replay rank blocks alike.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Literal

EvictionKind = Literal["lru", "deadline", "index"]
Effect = tuple[int, int, int, int, int]  # On the hazard's logarithm, at each knot.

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

# Two bands of age lie before the first knot, four between each two, and seven after the last.
KNOTS, BETWEEN_KNOTS, BANDS = 5, 4, 25
NEVER = -64 * STEPS  # The least logarithm of a rate.
NO_EFFECT: Effect = (0, 0, 0, 0, 0)


def _blend(band: int) -> tuple[int, int, int]:
    """The knot before a band, its weight there, and the weight of the next."""
    place = min(max(band - 2, 0), (KNOTS - 1) * BETWEEN_KNOTS)
    knot = min(place // BETWEEN_KNOTS, KNOTS - 2)
    return knot, (knot + 1) * BETWEEN_KNOTS - place, place - knot * BETWEEN_KNOTS


BLENDS = tuple(map(_blend, range(BANDS)))


@dataclasses.dataclass(frozen=True)
class EvictionTable:
    kind: EvictionKind
    capacity: int  # Blocks in the pool.
    forget_after: int = 0  # Idle microseconds that erase what is known of a block.
    reserve: int = 0  # The hits by which the table may trail LRU before the pool falls back.
    deadlines: tuple[int, ...] = ()  # Microseconds, by history group.
    ages: tuple[int, ...] = ()  # Microseconds at which each band ends.
    hazards: tuple[int, ...] = ()  # In each band, the logarithm of reuses for a microsecond.
    # By signal and level. A signal's last level stands for all higher ones.
    effects: Mapping[str, tuple[Effect, ...]] = dataclasses.field(default_factory=dict)
    # By label, or `STOP`, and value. A value that is not listed has no effect.
    label_effects: Mapping[str, Mapping[str, Effect]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.capacity <= 0:
            raise ValueError("capacity should be more than zero.")
        numbers = (self.capacity, self.forget_after, self.reserve, *self.deadlines, *self.ages)
        if not all(0 <= number <= 2**48 for number in numbers):
            raise ValueError(
                "capacity, forget_after, reserve, deadlines and ages should lie within 0 and 2**48."
            )
        if (count := len(self.deadlines)) != (HISTORY_GROUPS if self.kind == "deadline" else 0):
            raise ValueError(f"a table of the kind {self.kind} cannot have {count} deadlines.")
        bands = BANDS if self.kind == "index" else 0
        if not len(self.ages) == len(self.hazards) == bands:
            raise ValueError(f"a table of the kind {self.kind} has {bands} ages and hazards.")
        if any(young >= old for young, old in itertools.pairwise((0, *self.ages))):
            raise ValueError("ages should rise.")
        for name, levels in self.effects.items():
            if name not in SIGNALS or not levels:
                raise ValueError(f"the signal {name} is unknown or empty.")
        by_value = (values.values() for values in self.label_effects.values())
        effects = itertools.chain([self.hazards], *self.effects.values(), *by_value)
        if any(abs(step) >= 2**16 for own in effects for step in own):
            raise ValueError("a hazard or an effect is too large.")

    def timeout(self, count: int) -> int:
        """Of a block that `count` earlier requests named."""
        return self.deadlines[min(count.bit_length(), HISTORY_GROUPS - 1)]

    def settle(self, balance: int, lead: int) -> int:
        """The table's balance after a request in which it hit `lead` more blocks than LRU.

        The balance starts at `reserve`, and while it is below zero the pool follows LRU. It is
        bounded, so that neither old gains nor old losses hide a change in the traffic.
        """
        return max(-self.reserve - 1, min(balance + lead, self.reserve))

    def forecast(self, signals: Mapping[str, int], labels: Mapping[str, str]) -> list[int]:
        effects = [NO_EFFECT]
        for name, levels in self.effects.items():
            level = signals[name].bit_length()
            effects.append(levels[level if level < len(levels) else -1])
        for name, values in self.label_effects.items():
            effects.append(values.get(labels.get(name, ""), NO_EFFECT))
        return list(map(sum, zip(*effects, strict=True)))

    def indices(self, forecast: Sequence[int]) -> list[int]:
        """The logarithm of the index in each band. Past the last, it is `NEVER`."""
        found = [NEVER]
        # The hits and the time held that are expected of each later stretch of ages, from its
        # start. The nearest comes last, and has the best rate.
        later: list[tuple[float, float]] = []
        for width, hazard, (knot, near, far) in self._oldest_bands_first:
            shift = (near * forecast[knot] + far * forecast[knot + 1]) // BETWEEN_KNOTS
            index, hits, held = _band(width, hazard + shift)
            while later and later[-1][0] * held > hits * later[-1][1]:
                (more_hits, more_held), unused = later.pop(), 1 - hits
                hits, held = hits + unused * more_hits, held + unused * more_held
                index = round(STEPS * math.log2(hits / held))
            later.append((hits, held))
            found.append(index)
        return found[::-1]

    @functools.cached_property
    def _oldest_bands_first(self) -> list[tuple[int, int, tuple[int, int, int]]]:
        widths = (end - start for start, end in itertools.pairwise((0, *self.ages)))
        return list(zip(widths, self.hazards, BLENDS, strict=True))[::-1]


@functools.lru_cache(2**14)
def _band(width: int, hazard: int) -> tuple[int, float, float]:
    """Its own index, and the hits and the time held that are expected of it."""
    index = min(max(hazard, NEVER), 0)
    rate = 2 ** (index / STEPS)
    hits = -math.expm1(-width * rate)
    return index, hits, hits / rate
