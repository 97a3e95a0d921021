"""Fits the index's hazards and effects (see `retention.eviction.table`) by penalised likelihood.

The model is piecewise exponential, so the fit is a Poisson regression and is convex. A block that
has not come back by the window's end counts for the time that it was watched. Neighbouring bands,
and neighbouring levels of a signal, are drawn together, so that a thin one follows those around it.
"""

import dataclasses
import math

import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.sparse

from retention.assignment import commonest
from retention.eviction.table import (
    BANDS,
    BETWEEN_KNOTS,
    KNOTS,
    SIGNALS,
    STEPS,
    EvictionTable,
)
from retention.quantities import LONGEST
from retention.signals import KNOT_WEIGHTS, Signals

_MOST_RUNS = 100_000  # Of a longer window, an even sample.
_LABEL_VALUES = 16
_KNOT_QUANTILES = (0.03, 0.97)  # Of the waits, for the first and the last knot.
_LATE_BANDS = (1.2, 1.5, 2, 3, 6, 16, 64)  # Their ends, over the age of the last knot.
# The prior covariance [K,K] of the step from one level's effect to the next, in natural logarithms.
_PRIOR = 0.15 * np.ones((KNOTS, KNOTS)) + 0.075 * np.eye(KNOTS)
_BLEND = np.divide(KNOT_WEIGHTS, BETWEEN_KNOTS)


def fit(signals: Signals, table: EvictionTable) -> EvictionTable:
    """`table` as an index, with the hazards and effects that best explain `signals`."""
    kept = slice(None, None, math.ceil(len(signals.lengths) / _MOST_RUNS))
    levels = {name: signals.levels(name)[kept] for name in SIGNALS}
    levels = {name: own for name, own in levels.items() if own.min() < own.max()}
    common = {
        name: found
        for name, label in signals.labels.items()
        if len(found := commonest(label.codes, _LABEL_VALUES)) > 1
    }
    # A level's effect is the sum of the steps up to it, so the penalty falls on differences.
    codes = list(levels.values())
    bases = [np.tri(own.max() + 1, k=-1)[:, own.min() : -1] for own in codes]
    for name, found in common.items():
        codes.append(signals.labels[name].codes[kept])
        bases.append(np.equal.outer(np.arange(len(signals.labels[name].values)), found) * 1.0)

    # The blocks of a request mostly share one fate, so a long one counts for less than its length.
    weights = signals.lengths[kept] / np.sqrt(signals.values["length"][kept])
    weights *= len(np.unique(signals.requests[kept])) / weights.sum()
    reused, waits = signals.reused[kept], signals.waits[kept]
    ages = _ages(waits[reused & (waits > 0)])
    hazards, effects = _maximise(codes, bases, *_observations(ages, weights, reused, waits))

    def in_steps(logarithms: np.ndarray) -> list:
        return np.round(logarithms * STEPS / math.log(2)).astype(int).tolist()

    by_level = [tuple(map(tuple, in_steps(own))) for own in effects]
    by_label = zip(common.items(), by_level[len(levels) :], strict=True)
    return dataclasses.replace(
        table,
        kind="index",
        ages=tuple(ages.tolist()),
        hazards=tuple(in_steps(hazards - np.log(ages))),
        effects=dict(zip(levels, by_level, strict=False)),
        label_effects={
            name: {signals.labels[name].values[code]: own[code] for code in found}
            for (name, found), own in by_label
        },
    )


def _ages(waits: np.ndarray) -> np.ndarray:
    """Where each band ends [B]. The knots are spread over the usual waits, in equal ratios."""
    first, last = np.quantile(waits, _KNOT_QUANTILES) if len(waits) else (0, 0)
    longest = LONGEST / _LATE_BANDS[-1]
    first = min(max(first, 1000), longest / 2)
    last = min(max(last, 2 * first), longest)
    usual = np.geomspace(first, last, (KNOTS - 1) * BETWEEN_KNOTS + 1)
    return np.r_[first / 2, usual, last * np.array(_LATE_BANDS)].astype(np.int64)


def _observations(
    ages: np.ndarray, weights: np.ndarray, reused: np.ndarray, waits: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each run's reuses [U,B] in each band, and its time there [U,B] over the band's end."""
    waits = np.maximum(waits, reused * ages[0] // 2)  # Tied requests wait no time.
    starts = np.r_[0, ages[:-1]]
    times = np.clip(waits[:, None] - starts, 0, ages - starts) / ages
    reuses = reused[:, None] & (starts < waits[:, None]) & (waits[:, None] <= ages)
    return weights[:, None] * reuses, weights[:, None] * times


def _maximise(
    codes: list[np.ndarray],  # [U] for each signal
    bases: list[np.ndarray],  # For each signal, from its parameters to its levels' effects.
    reuses: np.ndarray,  # [U,B]
    times: np.ndarray,  # [U,B]
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The logarithm of the hazard times the band's end [B], and each signal's effects [L,K]."""
    # Each signal is centred on the mean reuse, so that its effects barely move the hazards.
    seen = reuses.sum(axis=1) + 1e-9
    bases = [own - np.average(own[at], 0, seen) for at, own in zip(codes, bases, strict=True)]
    starts = np.cumsum([0, *map(len, bases)])
    columns = np.reshape(codes, (len(codes), len(seen))).T + starts[:-1]
    design = scipy.sparse.csr_array(
        (np.ones(columns.size), columns.ravel().astype(int), len(codes) * np.arange(len(seen) + 1)),
        shape=(len(seen), starts[-1]),
    )
    basis = scipy.linalg.block_diag(np.empty((0, 0)), *bases)
    counts, smoothing = reuses.sum(axis=0), np.diff(np.eye(BANDS), axis=0)
    smoothing = smoothing.T @ smoothing
    at_knots = design.T @ (reuses @ _BLEND.T)

    # In these coordinates the loss is about equally curved every way, which L-BFGS needs.
    def whitening(curvature: np.ndarray) -> np.ndarray:
        return np.linalg.inv(np.linalg.cholesky(curvature)).T

    stiffness = np.linalg.inv(_PRIOR)
    information = basis.T @ (design.T @ (design * seen[:, None])).toarray() @ basis / KNOTS
    of_steps = whitening(information + np.eye(len(information)) * stiffness[0, 0])
    of_hazards = whitening(np.diag(counts + 0.1) + smoothing)
    guess = np.log((counts + 0.1) / (times.sum(axis=0) + 1))

    def unpacked(flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return guess + of_hazards @ flat[:BANDS], of_steps @ flat[BANDS:].reshape(-1, KNOTS)

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        hazards, steps = unpacked(flat)
        effects = basis @ steps
        logarithms = np.minimum(design @ effects @ _BLEND + hazards, 30)
        expected = times * np.exp(logarithms, dtype=np.float32)
        pull, roughness = steps @ stiffness, smoothing @ hazards
        value = expected.sum() - counts @ hazards - (at_knots * effects).sum()
        in_hazards = expected.sum(axis=0) - counts + roughness
        in_steps = basis.T @ (design.T @ (expected @ _BLEND.T) - at_knots) + pull
        return (
            value + ((steps * pull).sum() + hazards @ roughness) / 2,
            np.r_[of_hazards.T @ in_hazards, (of_steps.T @ in_steps).ravel()],
        )

    start = np.zeros(BANDS + len(of_steps) * KNOTS)
    best = scipy.optimize.minimize(
        loss, start, jac=True, method="L-BFGS-B", tol=1e-5, options={"maxiter": 60}
    )
    hazards, steps = unpacked(best.x)
    return hazards, np.split(basis @ steps, starts[1:-1])[: len(codes)]
