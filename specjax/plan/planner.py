"""Which drafter and budget are fastest for each task and load, a load being a concurrency."""

import itertools
from collections.abc import Sequence

import numpy as np

from specjax.perf.costs import PLAIN, CostModel
from specjax.plan.candidates import Candidate
from specjax.plan.forecast import forecast
from specjax.plan.results import BestChoice, BreakEven, LoadRange

EQUAL = 0.01  # Speeds this close are equal, and the smaller budget is then the safer.


class Planner:
    def __init__(self, candidates: Sequence[Candidate], model: CostModel, most: int) -> None:
        """Plans for loads from 1 to `most`. The first candidate is plain decoding."""
        self.candidates, self.model, self.loads = candidates, model, np.arange(1, most + 1)
        self.timed = {step.concurrency for step in model.timings.steps}
        self.marks = sorted({1, most, *(n for n in self.timed if n <= most)})  # Those in tables.
        self._budgets = np.array([candidate.budget for candidate in candidates])
        self.forecasts = {
            task: forecast(candidates, model, task, self.loads) for task in candidates[0].tasks
        }

    def choose(self, task: str, drafter: str | None = None) -> np.ndarray:
        """[L]: the index of the best candidate, of `drafter` or of any.

        A gain inside its interval is no gain, so such a candidate never replaces plain decoding.
        """
        _, speedups, intervals = self.forecasts[task]
        allowed = np.array([drafter in (None, c.drafter) for c in self.candidates])
        pays = allowed[:, None] & (intervals[..., 0] > 1) & (speedups > 1 + EQUAL)
        gains = np.where(pays, speedups, 0)
        is_top = pays & (gains >= (1 - EQUAL) * gains.max(0))
        smallest = np.where(is_top, self._budgets[:, None], np.inf).min(0)
        return np.where(is_top & (self._budgets[:, None] == smallest), gains, 0).argmax(0)

    def choice(self, task: str, load: int, index: int) -> BestChoice:
        """The candidate `index` at one load."""
        candidate = self.candidates[index]
        speed, speedup, interval = (values[index, load - 1] for values in self.forecasts[task])
        length = candidate.tasks[task].acceptance_length
        figures = (float(speed), float(speedup), interval.tolist())
        return BestChoice(task, load, candidate.drafter, candidate.budget, length, *figures)

    def best(self, task: str, load: int, drafter: str | None = None) -> BestChoice:
        return self.choice(task, load, self.choose(task, drafter)[load - 1])

    def choices(self) -> list[BestChoice]:
        return [self.best(task, load) for task in self.forecasts for load in self.marks]

    def schedule(self, task: str, drafter: str | None = None) -> list[LoadRange]:
        ranges, first = [], 1
        for index, run in itertools.groupby(self.choose(task, drafter)):
            last, chosen = first + len(list(run)) - 1, self.candidates[index]
            ranges.append(LoadRange(first, last, chosen.drafter, chosen.budget))
            first = last + 1
        return ranges

    def paying_loads(self, task: str, drafter: str | None = None) -> list[int]:
        return self.loads[self.choose(task, drafter) > 0].tolist()

    def pays_up_to(self, task: str, drafter: str | None = None) -> int:
        """The highest load at which speculation wins, or 0."""
        return max(self.paying_loads(task, drafter), default=0)

    def rank(self, task: str) -> dict[str, float]:
        """A server loads one drafter: each one's mean speed-up over the marks, the best first.

        Only marks at which some drafter pays count. If none does, the loads between them decide.
        """
        paying = self.paying_loads(task)
        at = np.array([load for load in self.marks if load in paying] or paying or [1]) - 1
        speedups, means = self.forecasts[task].speedups, {}
        for name in dict.fromkeys(c.drafter for c in self.candidates if c.drafter != PLAIN):
            logs = np.log(speedups[self.choose(task, name), self.loads - 1])
            means[name] = float(np.exp(logs[at].mean()))
        return dict(sorted(means.items(), key=lambda item: -item[1]))

    def fixed_budget(self, task: str, drafter: str) -> int:
        """For an engine that takes no schedule: the best single budget for the loads that pay."""
        at = np.array(self.paying_loads(task, drafter)) - 1
        gains = np.log(self.forecasts[task].speedups[:, at]).mean(1)
        own = [candidate.drafter == drafter for candidate in self.candidates]
        return int(self._budgets[np.where(own, gains, -np.inf).argmax()])

    def round_ms(self, task: str, load: int, index: int) -> float:
        candidate = self.candidates[index]
        work = candidate.tasks[task].work
        return float(self.model.mean_round_ms(candidate.drafter, candidate.budget, load, work))

    def break_even(self, task: str) -> list[BreakEven]:
        """Of each candidate at a budget at which it was timed."""
        timed = [
            index
            for index, candidate in enumerate(self.candidates)
            if index and candidate.budget in self.model.budgets(candidate.drafter)
        ]
        rows = []
        for load in self.marks:
            ms = {index: self.round_ms(task, load, index) for index in (0, *timed)}
            for index in timed:
                peers = (other for other in timed if self._budgets[other] == self._budgets[index])
                quickest = min(peers, key=ms.__getitem__)
                own, rival = self.choice(task, load, index), self.choice(task, load, quickest)
                row = BreakEven(
                    drafter=own.drafter,
                    budget=own.budget,
                    concurrency=load,
                    round_ms=ms[index],
                    acceptance_length=own.acceptance_length,
                    to_match_plain=ms[index] / ms[0],
                    quickest=rival.drafter,
                    gain_needed=ms[index] / ms[quickest] - 1,
                    gain=own.acceptance_length / rival.acceptance_length - 1,
                    speedup=own.speedup,
                    speedup_interval=own.speedup_interval,
                )
                rows.append(row)
        return rows
