"""A planner's choice in sentences that a person can act on."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from specjax.plan.forecast import RESOLUTION
from specjax.plan.planner import EQUAL, Planner
from specjax.plan.results import BestChoice
from specjax.plan.settings import ALL


def spans(loads: Sequence[int]) -> str:
    """Ascending numbers as "1 to 3, 16"."""
    runs = itertools.groupby(enumerate(loads), lambda pair: pair[1] - pair[0])
    ends = ((run[0][1], run[-1][1]) for run in (list(run) for _, run in runs))
    return ", ".join(f"{first} to {last}" if first < last else str(first) for first, last in ends)


def _requests(loads: Sequence[int]) -> str:
    return f"{spans(loads)} request{'s' * (loads[-1] > 1)}"


def _interval(choice: BestChoice) -> str:
    return "{:.2f} to {:.2f}".format(*choice.speedup_interval)


def _plainly(planner: Planner, task: str) -> Iterator[str]:
    speedups = planner.forecasts[task].speedups
    timed = np.isin(planner.loads, [*planner.timed])
    speedups = speedups * timed if (speedups * timed).max() > 1 + EQUAL else speedups
    index, at = np.unravel_index(speedups.argmax(), speedups.shape)
    nearest = planner.choice(task, int(at) + 1, int(index))
    lowest = min(planner.timed)
    scope = "at any load" if lowest == 1 else f"from {lowest} requests, the fewest that were timed"
    if nearest.speedup <= 1 + EQUAL:
        yield f"Decode plainly: no drafter is faster {scope}."
        return
    yield f"Decode plainly: no drafter is clearly faster {scope}."
    yield (
        f"The nearest is {nearest.drafter} at budget {nearest.budget}, with {nearest.speedup:.2f}× "
        f"for {_requests([nearest.concurrency])}, but its interval ({_interval(nearest)}) does "
        "not lie above 1."
    )


def headline_choice(planner: Planner, task: str, drafter: str) -> BestChoice:
    """At the lowest load that pays; if it can be, one that was timed."""
    paying = planner.paying_loads(task, drafter)
    load = next((load for load in paying if load in planner.timed), paying[0])
    return planner.best(task, load, drafter)


def _headline(planner: Planner, task: str, drafter: str, end_to_end: bool) -> Iterator[str]:
    best = headline_choice(planner, task, drafter)
    load = best.concurrency
    gain = f"{best.speedup:.2f}× as fast as plain decoding"
    yield f"Use {drafter}: {gain} with {_requests([load])} at a time."
    measured = planner.candidates[planner.choose(task, drafter)[load - 1]].tasks[task].measured
    if any(row.concurrency == load for row in measured):
        yield f"That is as measured, end to end (interval {_interval(best)})."
    elif end_to_end:
        yield f"That is predicted, end to end (interval {_interval(best)})."
    else:
        yield (
            f"That is for decoding alone (interval {_interval(best)}). These timings leave prefill "
            "out, so whole requests will gain less."
        )


def _budgets(planner: Planner, task: str, drafter: str) -> Iterator[str]:
    ranges = [entry for entry in planner.schedule(task, drafter) if entry.budget > 1]
    budgets = (f"{r.budget} for {_requests(range(r.first, r.last + 1))}" for r in ranges)
    yield f"Set its budget to {', '.join(budgets)}."
    paying = planner.paying_loads(task, drafter)
    if gaps := sorted({*range(1, paying[-1])} - {*paying}):
        yield f"It has no clear gain with {_requests(gaps)}."


def _limits(planner: Planner, task: str, drafter: str) -> Iterator[str]:
    """Where it stops paying, where others do better, and where all stop."""
    last, last_of_any = planner.pays_up_to(task, drafter), planner.pays_up_to(task)
    most = len(planner.loads)
    if last == most:
        speedup = planner.best(task, most, drafter).speedup
        yield f"It still pays at {most}, the highest load considered: {speedup:.2f}×."
    else:
        remedy = ": switch speculation off" if last == last_of_any else ""
        yield f"From {last + 1} requests at a time, it stops paying{remedy}."
    others: dict[str, list[int]] = {}
    for entry in planner.schedule(task):
        if entry.budget > 1 and entry.drafter != drafter:
            others.setdefault(entry.drafter, []).extend(range(entry.first, entry.last + 1))
    if others:
        rivals = "; ".join(f"{name} with {_requests(loads)}" for name, loads in others.items())
        yield f"A server loads one drafter, and at some loads another is the choice: {rivals}."
    if last < last_of_any < most:
        yield f"From {last_of_any + 1} requests at a time, none pays: switch speculation off."


def _rivals(planner: Planner, task: str, drafter: str) -> Iterator[str]:
    ranked = planner.rank(task)
    close = [
        name
        for name, gain in ranked.items()
        if name != drafter and gain > ranked[drafter] / (1 + RESOLUTION)
        if planner.pays_up_to(task, name)
    ]
    if close:
        yield (
            f"On average over the loads that pay, these are within {RESOLUTION:.0%} of {drafter}, "
            f"which timings cannot resolve: {', '.join(close)}."
        )


def recommend(planner: Planner, task: str, drafter: str, end_to_end: bool) -> Iterator[str]:
    """`drafter` is the first of the planner's ranking."""
    if last := planner.pays_up_to(task):
        yield from _headline(planner, task, drafter, end_to_end)
        yield from _budgets(planner, task, drafter)
        yield from _limits(planner, task, drafter)
        yield from _rivals(planner, task, drafter)
    else:
        yield from _plainly(planner, task)
    if further := [other for other in planner.forecasts if planner.pays_up_to(other) > last]:
        scope = "all tasks mixed" if task == ALL else task
        yield f"This is for {scope}. Speculation pays at more loads on {', '.join(further)}."
