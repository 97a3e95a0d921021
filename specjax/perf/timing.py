"""Times contenders on the same work in turns, so that a drifting machine treats them alike."""

import time
from collections.abc import Callable, Generator, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import scipy.stats

from specjax.decode.engine import Answer, Engine, Request

Work = TypeVar("Work")
Result = TypeVar("Result")
Steps = Generator[float, None, Result]  # Yields the share of its work that is done.
_RESAMPLES = 2000
_TURN = 16  # Rounds. Fewer would make the host's visits count on an accelerator.


class Lap(NamedTuple, Generic[Result]):
    result: Result
    seconds: float


def answer_in_steps(engine: Engine, requests: Sequence[Request]) -> Steps[list[Answer]]:
    """`engine.answer`, for `interleave`."""
    answers: list[Answer] = []
    for visit in engine.visits(requests, _TURN):
        answers += visit.finished
        running = sum(len(new) for _, new in visit.so_far)
        running -= sum(len(answer.token_ids) for answer in visit.finished)
        yield (len(answers) + running / engine.decoding.max_new_tokens) / len(requests)
    return sorted(answers, key=lambda answer: answer.request.number)


def _steps(contender: Callable[[Work], Result | Steps[Result]], item: Work) -> Steps[Result]:
    result = contender(item)
    return (yield from result) if isinstance(result, Generator) else result


def interleave(
    contenders: Sequence[Callable[[Work], Result | Steps[Result]]],
    work: Sequence[Work],
    between: Callable[[float], None] = lambda _: None,
) -> list[list[Lap[Result]]]:
    """For each contender, a lap for each item of work. Who goes first rotates.

    Contenders that work in steps share a lap's time, as whoever is furthest behind goes next.
    After each step, and off the clock, `between` is told how many items are done.
    """
    laps: list[list[Lap[Result]]] = [[] for _ in contenders]
    for turn, item in enumerate(work):
        order = np.roll(np.arange(len(contenders)), turn).tolist()
        running = {index: _steps(contenders[index], item) for index in order}
        shares, seconds = np.zeros((2, len(contenders)))
        while running:
            index, began = min(running, key=shares.__getitem__), time.perf_counter()
            try:
                shares[index] = next(running[index])
                seconds[index] += time.perf_counter() - began
            except StopIteration as end:
                seconds[index] += time.perf_counter() - began
                laps[index].append(Lap(end.value, float(seconds[index])))
                shares[index] = 1
                del running[index]
            between(turn + float(shares.mean()))
    return laps


def speedup(ours: np.ndarray, base: np.ndarray) -> tuple[float, list[float] | None]:
    """The ratio of two throughputs, from paired (tokens, seconds) [laps,2], and its 95% interval.

    The interval is a percentile bootstrap over laps, and None for fewer than three.
    """

    def ratio(*columns: np.ndarray, axis: int = -1) -> np.ndarray:
        tokens, seconds, base_tokens, base_seconds = (column.sum(axis) for column in columns)
        return tokens / seconds / (base_tokens / base_seconds)

    columns = (*ours.T, *base.T)
    if len(ours) < 3:
        return float(ratio(*columns)), None
    resampled = scipy.stats.bootstrap(
        columns, ratio, n_resamples=_RESAMPLES, paired=True, method="percentile", rng=0
    )
    return float(ratio(*columns)), [*map(float, resampled.confidence_interval)]
