"""Times contenders on the same work in turns, so that a drifting machine treats them alike."""

import dataclasses
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import scipy.stats

from specjax.decode.requests import Answer, Request
from specjax.decode.scheduler import Scheduler

Item = TypeVar("Item")
Result = TypeVar("Result")
Steps = Generator[float, None, Result]  # Yields the share of its work that is done.
FEWEST_LAPS = 3  # For an interval.
_RESAMPLES = 2000
_TURN = 16  # Rounds. Fewer would make the host's visits count on an accelerator.


class Lap(NamedTuple, Generic[Result]):
    result: Result
    seconds: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class TimedAnswer(Answer):
    first_token_seconds: float  # TTFT, from when a row of the batch was free for it...
    seconds: float  # ...and to its last token.


def answer_in_steps(scheduler: Scheduler, requests: Sequence[Request]) -> Steps[list[TimedAnswer]]:
    """`scheduler.answer`, for `interleave`. The answers' clocks stop while others take turns."""
    answers: list[TimedAnswer] = []
    first_steps: dict[Request, tuple[float, float]] = {}  # When each one's prefill began and ended.
    clock, resumed = 0.0, time.perf_counter()
    for updates in scheduler.steps(requests, _TURN):
        before, clock = clock, clock + time.perf_counter() - resumed
        for request, _, answer, _ in updates:
            began, first_token = first_steps.setdefault(request, (before, clock))
            if answer:
                ttft, whole = first_token - began, clock - began
                answers.append(TimedAnswer(**vars(answer), first_token_seconds=ttft, seconds=whole))
        running = sum(len(update.token_ids) for update in updates if not update.answer)
        yield (len(answers) + running / scheduler.decoding.max_new_tokens) / len(requests)
        resumed = time.perf_counter()
    return sorted(answers, key=lambda answer: answer.request.number)


def _steps(contender: Callable[[Item], Result | Steps[Result]], item: Item) -> Steps[Result]:
    result = contender(item)
    return (yield from result) if isinstance(result, Generator) else result


def interleave(
    contenders: Sequence[Callable[[Item], Result | Steps[Result]]],
    work: Iterable[Item],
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

    The interval is a percentile bootstrap over laps, and None for too few.
    """

    def ratio(*columns: np.ndarray, axis: int = -1) -> np.ndarray:
        tokens, seconds, base_tokens, base_seconds = (column.sum(axis) for column in columns)
        return tokens / seconds / (base_tokens / base_seconds)

    columns = (*ours.T, *base.T)
    if len(ours) < FEWEST_LAPS:
        return float(ratio(*columns)), None
    resampled = scipy.stats.bootstrap(
        columns, ratio, n_resamples=_RESAMPLES, paired=True, method="percentile", rng=0
    )
    return float(ratio(*columns)), [*map(float, resampled.confidence_interval)]
