"""What an evaluation comes to: the drafter to use, where it does poorly, and what it saves."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from specjax.perf.costs import PLAIN

Row = Any  # An `EvaluationRow` or a `ServedLoad`, which name their speeds alike.
_POOR = 0.5  # A task is poor if it has less than this share of the overall gain.
_FREE = (PLAIN, "ngram", "suffix", "bundled", "mtp")


@dataclasses.dataclass(frozen=True)
class Saving:
    """In the price's currency, for a machine that is busy and is paid for only while it is."""

    price_per_hour: float
    plain_cost: float  # Of a million output tokens, decoded plainly...
    saving: float  # ...and what the drafter takes off that.
    training_cost: float
    payback_tokens: float  # The output tokens after which the saving has paid for the training.
    payback_hours: float  # The time that those take, with the drafter.


@dataclasses.dataclass(frozen=True)
class Verdict:
    """For the lowest concurrency that was measured."""

    drafter: str  # none, unless one is clearly faster than plain decoding.
    budget: int | str | None
    concurrency: int
    speedup: float
    speedup_interval: list[float] | None
    advice: list[str]  # Its first sentence says what to do.
    poor_tasks: list[str]
    saving: Saving | None


def pays(row: Row) -> bool:
    """A gain inside its interval, or without one, is no gain."""
    return row.drafter != PLAIN and bool(row.speedup_interval) and row.speedup_interval[0] > 1


def took_training(drafter: str) -> bool:
    return drafter.partition("+")[0] not in _FREE


def saving_of(row: Row, price_per_hour: float, training_seconds: float = 0) -> Saving:
    training_seconds *= took_training(row.drafter)
    plain_seconds, seconds = row.speedup / row.tokens_per_second, 1 / row.tokens_per_second
    price = price_per_hour / 3600
    payback_tokens = training_seconds / (plain_seconds - seconds)
    return Saving(
        price_per_hour,
        plain_cost=1e6 * price * plain_seconds,
        saving=1e6 * price * (plain_seconds - seconds),
        training_cost=price * training_seconds,
        payback_tokens=payback_tokens,
        payback_hours=payback_tokens * seconds / 3600,
    )


def _at(concurrency: int) -> str:
    return f"with {concurrency} request{'s' * (concurrency > 1)} at a time"


def _is_alike(row: Row, other: Row) -> bool:
    return (row.drafter, row.budget) == (other.drafter, other.budget)


def _under_load(chosen: Row, pooled: Sequence[Row]) -> Iterator[str]:
    for row in sorted(pooled, key=lambda row: row.concurrency):
        if row.speedup and _is_alike(row, chosen) and row.concurrency > chosen.concurrency:
            gain = "It still pays" if pays(row) else "It has no clear gain"
            yield f"{gain} {_at(row.concurrency)}: {row.speedup:.2f}×."


def _no_gain(candidates: Sequence[Row]) -> list[str]:
    if not candidates:
        return ["Nothing to choose: no drafter was timed beside plain decoding."]
    nearest = max(candidates, key=lambda row: row.speedup)
    where, figure = _at(nearest.concurrency), f"{nearest.drafter}, with {nearest.speedup:.2f}×"
    if not nearest.speedup_interval:
        return [f"Too few prompts to tell {where}.", f"The fastest was {figure}."]
    return [f"Decode plainly: no drafter is clearly faster {where}.", f"The nearest is {figure}."]


def judge(
    pooled: Sequence[Row],
    by_task: Sequence[Row] = (),
    price_per_hour: float | None = None,
    training_minutes: float = 0,
) -> Verdict:
    """Chooses the fastest of the `pooled` rows that clearly pay."""
    lowest = min(row.concurrency for row in pooled)
    candidates = [
        row for row in pooled if row.concurrency == lowest and row.speedup and row.drafter != PLAIN
    ]
    chosen = max(filter(pays, candidates), key=lambda row: row.speedup, default=None)
    if chosen is None:
        return Verdict(PLAIN, 1, lowest, 1.0, None, _no_gain(candidates), [], None)
    poor = [
        row
        for row in by_task
        if _is_alike(row, chosen) and row.concurrency == lowest
        if row.speedup - 1 < _POOR * (chosen.speedup - 1)
    ]
    advice = [
        f"Use {chosen.drafter}: {chosen.speedup:.2f}× as fast as plain decoding {_at(lowest)}.",
        *_under_load(chosen, pooled),
    ]
    if poor:
        tasks = ", ".join(f"{row.prompt_set} ({row.speedup:.2f}×)" for row in poor)
        advice.append(f"It does poorly on {tasks}.")
    return Verdict(
        chosen.drafter,
        chosen.budget,
        lowest,
        chosen.speedup,
        chosen.speedup_interval,
        advice,
        [row.prompt_set for row in poor],
        saving_of(chosen, price_per_hour, 60 * training_minutes) if price_per_hour else None,
    )
