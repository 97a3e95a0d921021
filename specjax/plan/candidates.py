"""What a plan chooses among: drafters at budgets, from a study or from timings alone."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from specjax.io.errors import require
from specjax.perf.costs import PLAIN, CostModel, MeasuredSpeed, Timings, Work
from specjax.plan.settings import ALL
from specjax.plan.study_results import AcceptanceRow, StudyResults

_LONG_ANSWER = 1e9  # Rounds, beside which prefill is nothing.


@dataclasses.dataclass(frozen=True)
class Workload:
    """What is known of a candidate on one task."""

    work: Work
    # The ends of the 95% interval of its acceptance length. None with too few prompts to tell.
    acceptance_interval: Sequence[float] | None
    measured: Sequence[MeasuredSpeed] = ()

    @property
    def acceptance_length(self) -> float:
        """Prefill's token is not part of it, and takes no round."""
        return (self.work.tokens - 1) / self.work.rounds if self.work.rounds else 1.0


@dataclasses.dataclass(frozen=True)
class Candidate:
    drafter: str
    budget: int
    tasks: Mapping[str, Workload]


def _replayed(row: AcceptanceRow, demand: tuple[float, float, float]) -> Workload:
    """At the row's budget, or a smaller one whose accepted drafts are in proportion as unsure."""
    known = Workload(Work(row.prompt_tokens, row.answer_tokens, *demand, row.context), None)
    if row.interval is None:
        return known
    drafts = row.acceptance_length - 1
    share = (known.acceptance_length - 1) / drafts if drafts > 0 else 0
    return Workload(known.work, [1 + share * max(end - 1, 0) for end in row.interval])


def from_study(results: StudyResults, temperatures: str, model: CostModel) -> list[Candidate]:
    """Plain decoding, then every budget of every drafter that has been both scored and timed."""
    found: dict[tuple[str, int], dict[str, Workload]] = {(PLAIN, 1): {}}
    for row in results.rows(temperatures=temperatures):
        found[PLAIN, 1].setdefault(row.task, _replayed(row, (row.answer_tokens - 1, 1, 0)))
        for budget, demand in row.demand.items():
            if budget <= max(model.budgets(row.drafter), default=0):
                tasks = found.setdefault((row.drafter, budget), {})
                tasks.setdefault(row.task, _replayed(row, demand))
    require(bool(found[PLAIN, 1]), f"The study has no results at temperatures {temperatures}.")
    return [Candidate(*key, tasks) for key, tasks in found.items()]


def _timed(timings: Timings, drafter: str, budget: int, rows: Sequence[MeasuredSpeed]) -> Workload:
    """Its rounds alone, by the acceptance that was counted. `rows` have whole requests."""
    steps = [step for step in timings.steps if (step.drafter, step.budget) == (drafter, budget)]
    counted = [row.acceptance_length for row in rows if row.acceptance_length]
    counted = counted or [step.acceptance_length for step in steps if step.acceptance_length]
    require(
        budget == 1 or bool(counted),
        f"The timings give no acceptance_length for {drafter}. Add --study.",
    )
    length = float(np.mean(counted)) if budget > 1 else 1.0
    width = np.mean([step.tokens / step.concurrency if step.tokens else budget for step in steps])
    context = np.mean([step.context for step in steps])
    work = Work(0, 1 + _LONG_ANSWER * length, _LONG_ANSWER, float(width), 0, float(context))
    return Workload(work, (length, length), rows)


def from_timings(timings: Timings) -> list[Candidate]:
    """Plain decoding, then what was timed, on each task on which all were measured.

    Unless all were on some task, no measured speed is used, since it would not be like the others.
    """
    keys = sorted({(step.drafter, step.budget) for step in timings.steps}, key=lambda k: k[::-1])

    def measured(task: str, drafter: str, budget: int) -> list[MeasuredSpeed]:
        rows = [row for row in timings.measured if row.prompt_set == task]
        if budget > 1:
            return [row for row in rows if (row.drafter, row.budget) == (drafter, budget)]
        # Plain decoding has no row of its own unless asked for, but each speed-up implies one.
        return [
            MeasuredSpeed(PLAIN, task, 1, row.concurrency, row.tokens_per_second / speedup, 1.0)
            for row in rows
            if (speedup := 1 if row.budget == 1 else row.speedup)
        ]

    tasks = dict.fromkeys(row.prompt_set for row in timings.measured)
    whole = [task for task in tasks if all(measured(task, *key) for key in keys)]
    if ALL not in whole:
        return [Candidate(*key, {ALL: _timed(timings, *key, ())}) for key in keys]
    return [
        Candidate(*key, {task: _timed(timings, *key, measured(task, *key)) for task in whole})
        for key in keys
    ]
