"""Times contenders on the same work in turns, so that a drifting machine treats them alike."""

import time
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

Work = TypeVar("Work")
Result = TypeVar("Result")
_RESAMPLES = 2000


class Lap(NamedTuple, Generic[Result]):
    result: Result
    seconds: float


def interleave(
    contenders: Sequence[Callable[[Work], Result]],
    work: Sequence[Work],
    on_done: Callable[[Work], None] = lambda item: None,
) -> list[list[Lap[Result]]]:
    """For each contender, a lap for each item of work. Who goes first rotates."""
    laps: list[list[Lap[Result]]] = [[] for _ in contenders]
    for turn, item in enumerate(work):
        for index in np.roll(np.arange(len(contenders)), turn).tolist():
            began = time.perf_counter()
            result = contenders[index](item)
            laps[index].append(Lap(result, time.perf_counter() - began))
        on_done(item)
    return laps


def speedup(ours: np.ndarray, base: np.ndarray) -> tuple[float, list[float] | None]:
    """The ratio of two throughputs, from paired (tokens, seconds) [laps,2], and its 95% interval.

    The interval is a percentile bootstrap over laps, and None for fewer than three.
    """

    def ratio(laps: np.ndarray) -> np.ndarray:
        a, b = ours[laps].sum(-2), base[laps].sum(-2)
        return a[..., 0] / a[..., 1] / (b[..., 0] / b[..., 1])

    count = len(ours)
    resampled = ratio(np.random.default_rng(0).integers(count, size=(_RESAMPLES, count)))
    interval = np.quantile(resampled, [0.025, 0.975]).tolist() if count >= 3 else None
    return float(ratio(np.arange(count))), interval
