"""What more data or more steps would bring, from the run's own held-out measurements.

Acceptance is taken to rise with the logarithm of what has been learnt from (as in arXiv
2505.07858), where an answer counts for less each time that it is seen again. After E epochs over
N answers that is N·R·(1 − exp(−E/R)) answers, so no number of epochs is worth more than R fresh
ones. One run can hardly tell R, so the intervals span all of `_WORTH_OF_EPOCHS`.
"""

import dataclasses
from collections.abc import Mapping

import numpy as np
import scipy.stats

_WORTH_OF_EPOCHS = (2.0, 4.0, 8.0)
_WARMING_UP = 0.25  # Of the steps. Before that the optimiser sets the pace, and the data does not.
_FEWEST_POINTS = 4


@dataclasses.dataclass(frozen=True)
class Outlook:
    """The held-out acceptance length that a new run would reach."""

    acceptance_length: float
    interval: list[float]


@dataclasses.dataclass(frozen=True)
class LearningCurve:
    twice_the_steps: Outlook  # On the same corpus.
    twice_the_data: Outlook  # For as many epochs, and so with twice the steps too.
    four_times_the_data: Outlook


def _learnt(epochs: np.ndarray | float, worth: float) -> np.ndarray:
    """The logarithm of the epochs of fresh answers that would teach as much."""
    return np.log(worth * -np.expm1(-np.divide(epochs, worth)))


def _outlook(
    epochs: np.ndarray, lengths: np.ndarray, budget: int, data: float, steps: float
) -> Outlook:
    """For a run with `data` times the answers and `steps` times the steps."""
    quantile, rows = scipy.stats.t.ppf(0.975, len(epochs) - 2), []
    for worth in _WORTH_OF_EPOCHS:
        line = scipy.stats.linregress(_learnt(epochs, worth), lengths)
        further = np.log(data) + _learnt(epochs[-1] * steps / data, worth)
        margin = quantile * np.nan_to_num(line.stderr)  # SciPy gives none for a level line.
        slopes = np.maximum(0, line.slope + margin * np.array([-1, 0, 1]))
        rows.append(lengths.max() + slopes * (further - _learnt(epochs[-1], worth)))
    low, middle, high = np.minimum(rows, budget).T
    return Outlook(float(np.median(middle)), [float(low.min()), float(high.max())])


def fit_curve(
    measured: Mapping[int, float], epochs_a_step: float, budget: int
) -> LearningCurve | None:
    """From acceptance lengths by step, up to the run's last. None if they are too few."""
    steps = [step for step in sorted(measured) if step > _WARMING_UP * max(measured)]
    if len(steps) < _FEWEST_POINTS:
        return None
    epochs, lengths = epochs_a_step * np.array(steps), np.array([measured[s] for s in steps])
    return LearningCurve(
        twice_the_steps=_outlook(epochs, lengths, budget, data=1, steps=2),
        twice_the_data=_outlook(epochs, lengths, budget, data=2, steps=2),
        four_times_the_data=_outlook(epochs, lengths, budget, data=4, steps=4),
    )
