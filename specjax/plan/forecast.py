"""Each candidate's speed at each concurrency, and how far its speed-up may be trusted.

Where `eval` measured whole requests, the forecast passes through its figures and keeps their
intervals; the cost model only carries them to other concurrencies.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from specjax.perf.costs import CostModel, MeasuredSpeed
from specjax.plan.candidates import Candidate

RESOLUTION = 0.03  # Speeds this close cannot be told apart by timed rounds.
UNTOLD = 0.1  # The doubt in a figure that had too few prompts for an interval.


class SpeedForecast(NamedTuple):
    """For C candidates, plain decoding first, at the concurrencies 1 to L."""

    tokens_per_second: np.ndarray  # [C,L]
    speedups: np.ndarray  # [C,L]
    intervals: np.ndarray  # [C,L,2]: the speed-ups' lower and upper ends.


def _by_concurrency(rows: Sequence[MeasuredSpeed]) -> dict[int, list[MeasuredSpeed]]:
    loads = sorted({row.concurrency for row in rows})
    return {load: [row for row in rows if row.concurrency == load] for load in loads}


def _through(
    measured: Mapping[int, float], predict: Callable[[np.ndarray], np.ndarray], loads: np.ndarray
) -> np.ndarray:
    """Predicted tokens a second, corrected so as to equal those `measured` at their concurrencies.

    Time that the rounds do not explain is mostly prefill, of which a token's share does not fall
    with the concurrency, so it is added. Rounds that were overestimated are scaled.
    """
    at, seconds = np.array([*measured]), 1 / np.array([*measured.values()])
    expected = 1 / predict(at)
    added = np.interp(loads, at, np.maximum(seconds - expected, 0))
    scale = np.interp(loads, at, np.minimum(seconds / expected, 1))
    return 1 / (scale / predict(loads) + added)


def _speedup(rows: Sequence[MeasuredSpeed], plain: float) -> tuple[float, float, float]:
    """Of repeated measurements, the mean and the outermost ends of their intervals."""
    values = [row.speedup or row.tokens_per_second / plain for row in rows]
    ends = [
        row.speedup_interval or [value / (1 + UNTOLD), value * (1 + UNTOLD)]
        for row, value in zip(rows, values, strict=True)
    ]
    return float(np.mean(values)), float(np.min(ends)), float(np.max(ends))


class Forecaster:
    def __init__(self, plain: Candidate, model: CostModel, task: str) -> None:
        self._plain, self._model, self._task = plain, model, task

    def _predicted(self, candidate: Candidate, loads: np.ndarray, faster: Any = 1) -> np.ndarray:
        """By the cost model alone, with `faster` times its acceptance length: a number or [N,1]."""
        work = candidate.tasks[self._task].work
        work = work._replace(rounds=work.rounds / faster)
        return self._model.throughput(candidate.drafter, candidate.budget, loads, work)

    def plain(self, loads: np.ndarray) -> np.ndarray:
        rows = _by_concurrency(self._plain.tasks[self._task].measured)
        if not rows:
            return self._predicted(self._plain, loads)
        speeds = {n: float(np.mean([r.tokens_per_second for r in own])) for n, own in rows.items()}
        return _through(speeds, lambda at: self._predicted(self._plain, at), loads)

    def _measured(self, candidate: Candidate, loads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = _by_concurrency(candidate.tasks[self._task].measured)
        at = np.array([*rows])
        plain = self.plain(at)
        speedup, *ends = np.transpose([*map(_speedup, rows.values(), plain)])
        measured = dict(zip(rows, plain * speedup, strict=True))
        speeds = _through(measured, lambda at: self._predicted(candidate, at), loads)
        # A round costs no less than a plain step, whatever lines through few timings say.
        most = max(candidate.tasks[self._task].acceptance_length, *speedup)
        speeds = np.minimum(speeds, most * self.plain(loads))
        return speeds, np.stack([np.interp(loads, at, end / speedup) for end in ends], -1)

    def _modelled(self, candidate: Candidate, loads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The errors of acceptance and of timing are independent, so they add in squares."""
        known = candidate.tasks[self._task]
        factors = [1 / (1 + UNTOLD), 1 + UNTOLD]
        if known.acceptance_interval:
            factors = [end / known.acceptance_length for end in known.acceptance_interval]
        speeds, *ends = self._predicted(candidate, loads, np.array([1, *factors])[:, None])
        doubt = np.hypot(np.log(ends / speeds).T, np.log1p(RESOLUTION))
        return speeds, np.exp(doubt * [-1, 1])

    def drafting(self, candidate: Candidate, loads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Tokens a second [L], and the ends of their interval as factors [L,2]."""
        is_measured = candidate.tasks[self._task].measured
        return (self._measured if is_measured else self._modelled)(candidate, loads)


def forecast(
    candidates: Sequence[Candidate], model: CostModel, task: str, loads: np.ndarray
) -> SpeedForecast:
    plain, *others = candidates
    forecaster = Forecaster(plain, model, task)
    rows = [(forecaster.plain(loads), np.ones((len(loads), 2)))]
    rows += [forecaster.drafting(candidate, loads) for candidate in others]
    speeds, factors = map(np.array, zip(*rows, strict=True))
    speedups = speeds / speeds[0]
    return SpeedForecast(speeds, speedups, speedups[..., None] * factors)
