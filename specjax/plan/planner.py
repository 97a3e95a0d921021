"""Which drafter and budget are fastest for each task and load, by acceptance and a cost model."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from specjax.io.documents import Json
from specjax.perf.costs import PLAIN, CostModel, Work

# Speeds this close are equal to the model, and the smaller budget is then the safer.
_EQUAL = 0.01


class Candidate(NamedTuple):
    drafter: str
    budget: int
    work: Mapping[str, Work]  # By task.

    def acceptance_length(self, task: str) -> float:
        """Prefill's token is not part of it, and takes no round."""
        work = self.work[task]
        return (work.tokens - 1) / work.rounds if work.rounds else 1.0


class Range(NamedTuple):
    """Loads, both ends included, with one choice."""

    first: int
    last: int
    drafter: str
    budget: int


class Planner:
    def __init__(self, candidates: Sequence[Candidate], model: CostModel, most: int) -> None:
        """Plans for loads from 1 to `most`. The first candidate is plain decoding."""
        self.candidates, self.model, self.loads = candidates, model, np.arange(1, most + 1)
        timed = {step.concurrency for step in model.timings.steps if step.concurrency <= most}
        self.marks = sorted({1, *timed, most})  # The loads that tables show.
        self._budgets = np.array([candidate.budget for candidate in candidates])
        self.speeds = {  # [candidates,loads] for each task.
            task: np.array([model.throughput(*c[:2], self.loads, c.work[task]) for c in candidates])
            for task in candidates[0].work
        }

    def _choose(self, task: str, drafters: Collection[str] | None) -> np.ndarray:
        """[loads]: the index of the best candidate."""
        allowed = [drafters is None or c.drafter in (PLAIN, *drafters) for c in self.candidates]
        speeds = self.speeds[task] * np.array(allowed)[:, None]
        share = speeds / speeds.max(0)
        return np.where(share >= 1 - _EQUAL, share - self._budgets[:, None], -np.inf).argmax(0)

    def speedups(self, task: str, drafters: Collection[str] | None = None) -> np.ndarray:
        """[loads], with the best budget of `drafters` at each."""
        speeds = self.speeds[task]
        return speeds[self._choose(task, drafters), self.loads - 1] / speeds[0]

    def schedule(self, task: str, drafters: Collection[str] | None = None) -> list[Range]:
        ranges, first = [], 1
        for index, run in itertools.groupby(self._choose(task, drafters)):
            last = first + len(list(run)) - 1
            ranges.append(Range(first, last, *self.candidates[index][:2]))
            first = last + 1
        return ranges

    def rank(self, task: str) -> dict[str, float]:
        """A server loads one drafter: each one's mean speed-up over the marks, the best first."""
        at = np.array(self.marks) - 1
        means = {
            name: float(np.exp(np.log(self.speedups(task, [name])[at]).mean()))
            for name in dict.fromkeys(candidate.drafter for candidate in self.candidates[1:])
        }
        return dict(sorted(means.items(), key=lambda item: -item[1]))

    def fixed_budget(self, task: str, drafter: str, last: int) -> int:
        """For an engine that takes no schedule: the best single budget for loads up to `last`."""
        gains = np.log(self.speeds[task][:, :last]).mean(1)
        own = [candidate.drafter == drafter for candidate in self.candidates]
        return int(self._budgets[np.where(own, gains, -np.inf).argmax()])

    def choices(self) -> list[Json]:
        return [
            {
                "task": task,
                "concurrency": load,
                "drafter": self.candidates[index].drafter,
                "budget": self.candidates[index].budget,
                "acceptance_length": self.candidates[index].acceptance_length(task),
                "tokens_per_second": float(speeds[index, load - 1]),
                "speedup": float(speeds[index, load - 1] / speeds[0, load - 1]),
            }
            for task, speeds in self.speeds.items()
            for load in self.marks
            for index in [self._choose(task, None)[load - 1]]
        ]

    def pays_up_to(self, task: str, drafters: Collection[str] | None = None) -> int:
        """The highest load at which speculation wins, or 0."""
        return max((r.last for r in self.schedule(task, drafters) if r.budget > 1), default=0)

    def break_even(self, task: str) -> list[Json]:
        """What each timed drafter must accept to match plain decoding, and the quickest drafter."""

        def cost(candidate: Candidate, load: int) -> float:
            return float(self.model.mean_round_ms(*candidate[:2], load, candidate.work[task]))

        timed = [c for c in self.candidates[1:] if c.budget in self.model.budgets(c.drafter)]
        rows = []
        for load, candidate in itertools.product(self.marks, timed):
            peers = (other for other in timed if other.budget == candidate.budget)
            quickest = min(peers, key=lambda other: cost(other, load))
            length = candidate.acceptance_length(task)
            rows.append(
                {
                    "drafter": candidate.drafter,
                    "budget": candidate.budget,
                    "concurrency": load,
                    "round_ms": cost(candidate, load),
                    "acceptance_length": length,
                    "to_match_plain": cost(candidate, load) / cost(self.candidates[0], load),
                    "quickest": quickest.drafter,
                    "gain_needed": cost(candidate, load) / cost(quickest, load) - 1,
                    "gain": length / quickest.acceptance_length(task) - 1,
                }
            )
        return rows
