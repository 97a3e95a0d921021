"""Seeded, made-up traffic for demonstrations and tests. It is not a measurement of anything."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from retention.traces.build import make_trace
from retention.traces.trace import Source, Trace
from specjax.io.errors import require
from specjax.io.keywords import checked

_BLOCK_SIZE = 256


class _Habit(NamedTuple):
    """How one type of session behaves."""

    share: float  # Of all sessions.
    prompts: int  # Distinct system prompts; the first are the most popular.
    prompt_blocks: int
    opening_blocks: float  # The mean length of the first turn, and of each later one.
    turn_blocks: float
    goes_on: tuple[float, float]  # The probability of a second turn, and of each after that.
    pause: float  # The median pause in seconds. Pauses are log-normal.


_HABITS = {
    "chat": _Habit(0.55, 6, 2, 4, 3, (0.45, 0.7), 70),
    "agent": _Habit(0.1, 3, 12, 10, 4, (0.95, 0.9), 8),
    "document": _Habit(0.35, 2, 1, 40, 1, (0.08, 0.5), 200),
}


def _requests(seed: int, seconds: float, rate: float) -> Iterator[tuple[float, list[int], str]]:
    random, fresh = np.random.default_rng(seed), itertools.count()

    def blocks(count: int) -> list[int]:
        return list(itertools.islice(fresh, count))

    for kind, habit in _HABITS.items():
        prompts = [blocks(habit.prompt_blocks) for _ in range(habit.prompts)]
        popularity = 1 / np.arange(1, habit.prompts + 1) ** 2
        sessions = random.poisson(rate * habit.share * seconds)
        chosen = random.choice(habit.prompts, sessions, p=popularity / popularity.sum())
        for prompt, time in zip(chosen, random.uniform(0, seconds, sessions), strict=True):
            context = prompts[prompt] + blocks(random.geometric(1 / habit.opening_blocks))
            for turn in itertools.count():
                yield round(time, 3), context, kind
                time += random.lognormal(np.log(habit.pause), 0.9)
                if time > seconds or random.random() > habit.goes_on[min(turn, 1)]:
                    break
                context = context + blocks(random.geometric(1 / habit.turn_blocks))


@checked
def synthetic_trace(
    seed: int = 0, *, seconds: float = 7200, sessions_per_second: float = 0.3
) -> Trace:
    """Chats, tool-calling agents and questions about documents, labelled by `type`."""
    require(
        seed >= 0 and 0 < seconds < math.inf and 0 < sessions_per_second < math.inf,
        "seed should be zero or more, and seconds and sessions_per_second more than zero.",
    )
    requests = list(_requests(seed, seconds, sessions_per_second))
    trace = make_trace(
        [(time, ids) for time, ids, _ in requests], labels={"type": [kind for *_, kind in requests]}
    )
    source = Source("synthetic chat and agent traffic", "synthetic", block_size=_BLOCK_SIZE)
    return dataclasses.replace(trace, source=source)
