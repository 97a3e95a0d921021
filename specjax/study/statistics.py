"""Intervals for acceptance lengths and their ratios, over prompts and training seeds.

Every drafter is scored on the same answers, so one set of resamples serves them all and a
comparison is paired. Prompts are resampled within their task.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

_RESAMPLES = 2000


class RoundsTaken(NamedTuple):
    rounds: np.ndarray  # [seeds,N]: what each answer took.
    retrained: bool  # It stands for a recipe, not for these weights, so its seed is noise.


class Estimate(NamedTuple):
    value: float
    interval: list[float] | None  # 95%; None with too few prompts to tell.

    @property
    def is_tie(self) -> bool:
        """Of a ratio: whether it may be 1."""
        return self.interval is None or self.interval[0] <= 1 <= self.interval[1]


def seed_noise(samples: Sequence[RoundsTaken]) -> tuple[float, int]:
    """The deviation of log τ between seeds, pooled over recipes, and its degrees of freedom."""
    logs = [np.log(sample.rounds.sum(1).clip(1)) for sample in samples]
    freedom = sum(len(own) - 1 for own in logs)
    squares = sum(((own - own.mean()) ** 2).sum() for own in logs)
    return float(np.sqrt(squares / max(freedom, 1))), freedom


class Bootstrap:
    def __init__(self, tokens: np.ndarray, tasks: np.ndarray, samples: Mapping) -> None:
        """For N answers of `tokens` [N] after the first, and a `RoundsTaken` of each drafter."""
        rng = np.random.default_rng(0)
        weights = np.ones((1 + _RESAMPLES, len(tokens)))  # The first is the sample itself.
        sizes = []
        for task in np.unique(tasks):
            sizes.append(size := int((tasks == task).sum()))
            counts = rng.multinomial(size, np.full(size, 1 / size), _RESAMPLES)
            weights[1:, tasks == task] = counts
        # The plain bootstrap's variance is too small by this factor, which matters for few prompts.
        freedom = len(tokens) - len(sizes)
        self._enough = freedom >= 2
        widening = np.sqrt(len(tokens) / rng.chisquare(max(freedom, 1), _RESAMPLES))
        self.noise, known = seed_noise(list(samples.values()))
        # The seeds' deviation is itself an estimate, which makes its share Student's t.
        deviation = self.noise * np.sqrt(known / rng.chisquare(max(known, 1), _RESAMPLES))
        self._logs = {}
        for name, (rounds, retrained) in samples.items():
            logs = np.log((weights @ tokens).clip(1) / (weights @ rounds.mean(0)).clip(1))
            luck = retrained * deviation / np.sqrt(len(rounds)) * rng.normal(size=_RESAMPLES)
            logs[1:] = logs[0] + widening * (logs[1:] - logs[0]) + luck
            self._logs[name] = logs

    def _estimate(self, logs: np.ndarray) -> Estimate:
        interval = np.exp(np.quantile(logs[1:], [0.025, 0.975])).tolist()
        return Estimate(float(np.exp(logs[0])), interval if self._enough else None)

    def acceptance(self, name: object) -> Estimate:
        return self._estimate(self._logs[name])

    def ratio(self, name: object, other: object) -> Estimate:
        return self._estimate(self._logs[name] - self._logs[other])
