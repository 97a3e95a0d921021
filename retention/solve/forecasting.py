"""Fits the index's effects (see `retention.eviction.table`) by penalised maximum likelihood.

It is a mixture cure model (Farewell, 1982): a block that has not come back by the window's end
either never will, or has not yet. Neighbouring levels of a signal are drawn together, so that a
thin level follows those around it.
"""

import dataclasses
import math

import numpy as np
import scipy.optimize
import scipy.sparse
from scipy.special import expit, log_expit

from retention.assignment import commonest
from retention.eviction.table import SIGNALS, STEPS, Effect, EvictionTable
from retention.signals import Signals

_MOST_RUNS = 100_000  # Of a longer window, an even sample.
_LABEL_VALUES = 16
_STIFFNESS = np.array([6.0, 8.0, 400.0])  # The penalty on a squared step in each kind of effect.
_LN2 = math.log(2)


def fit(signals: Signals, table: EvictionTable) -> EvictionTable:
    """`table` as an index, with the effects that best explain the waits in `signals`."""
    kept = slice(None, None, -(-len(signals.lengths) // _MOST_RUNS))
    levels = {name: signals.levels(name)[kept] for name in SIGNALS}
    levels = {name: own for name, own in levels.items() if own.min() < own.max()}
    common = {
        name: found
        for name, label in signals.labels.items()
        if len(found := commonest(label.codes, _LABEL_VALUES)) > 1
    }
    # A level's effect is the sum of the steps up to it, so the penalty falls on differences.
    everything = np.zeros(len(signals.lengths), int)[kept]
    codes, bases = [everything], [np.ones((1, 1))]
    for own in levels.values():
        codes.append(own)
        bases.append(np.tri(own.max() + 1, k=-1)[:, own.min() : -1])
    for name, found in common.items():
        codes.append(signals.labels[name].codes[kept])
        bases.append(np.equal.outer(np.arange(len(signals.labels[name].values)), found) * 1.0)

    # The blocks of a request mostly share one fate, so a long one counts for less than its length.
    weights = signals.lengths[kept] / np.sqrt(signals.values["length"][kept])
    weights *= len(np.unique(signals.requests[kept])) / weights.sum()
    base, *effects = _maximise(codes, bases, weights, signals.reused[kept], signals.waits[kept])
    by_label = zip(common.items(), effects[len(levels) :], strict=True)
    return dataclasses.replace(
        table,
        kind="index",
        base=base[0],
        effects=dict(zip(levels, effects, strict=False)),
        label_effects={
            name: {signals.labels[name].values[code]: own[code] for code in found}
            for (name, found), own in by_label
        },
    )


def _maximise(
    codes: list[np.ndarray],  # [U] for each signal, the first being the same for all runs
    bases: list[np.ndarray],  # For each signal, from its parameters to its levels' effects.
    weights: np.ndarray,  # [U]
    reused: np.ndarray,  # [U]
    waits: np.ndarray,  # [U]
) -> list[tuple[Effect, ...]]:
    starts = np.cumsum([0, *map(len, bases)])
    columns = np.column_stack(codes) + starts[:-1]
    design = scipy.sparse.csr_array(
        (np.ones(columns.size), columns.ravel(), np.arange(0, columns.size + 1, len(codes))),
        shape=(len(weights), starts[-1]),
    )
    basis = scipy.sparse.block_diag(bases).toarray()
    observed = waits[reused & (waits > 0)]
    shortest, typical = np.quantile(observed, [0.02, 0.5]) if len(observed) else (1, 1)
    log_waits = np.log2(np.maximum(waits, shortest / 2) / typical)  # Tied requests wait no time.
    stiffness = np.tile(_STIFFNESS, (basis.shape[1], 1))
    stiffness[0] /= 100
    # In these coordinates the loss is about equally curved every way, which L-BFGS needs.
    curvature = basis.T @ (design.T @ (design * weights[:, None])).toarray() @ basis / 10
    whitening = np.linalg.inv(np.linalg.cholesky(curvature + np.diag(stiffness[:, 0]))).T

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = whitening @ flat.reshape(-1, 3)
        likelihoods, slopes = _likelihoods(design @ (basis @ parameters), reused, log_waits)
        gradient = stiffness * parameters - basis.T @ (design.T @ (weights[:, None] * slopes))
        penalty = (stiffness * parameters**2).sum() / 2
        return penalty - (weights * likelihoods).sum(), (whitening.T @ gradient).ravel()

    best = scipy.optimize.minimize(
        loss,
        np.zeros(stiffness.size),
        jac=True,
        method="L-BFGS-B",
        tol=1e-5,
        options={"maxiter": 60},
    )
    effects = basis @ whitening @ best.x.reshape(-1, 3)
    effects[0, 1] += math.log2(typical)
    steps = np.round(effects * STEPS).astype(int)
    return [tuple(map(tuple, own.tolist())) for own in np.split(steps, starts[1:-1])]


def _likelihoods(
    forecasts: np.ndarray, reused: np.ndarray, log_waits: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each run's log-likelihood [U], and its slopes [U,3] in the `forecasts`, all in doublings."""
    odds, delay, spread = forecasts.T
    free = np.abs(spread) < 2  # Past that, equal waits would be explained without limit.
    spread = np.clip(spread, -2, 2)
    scale, logit = np.exp2(spread), odds * _LN2
    late = (log_waits - delay) * _LN2 / scale
    log_reuse, log_pending = log_expit(logit), log_expit(-late)
    # The logit of "it will still come", for a block that has not come yet.
    still = logit + log_pending
    come, will = expit(late), np.where(reused, 1, expit(still))
    likelihoods = log_reuse + np.where(
        reused, 2 * log_pending + late - spread * _LN2, -logit - log_expit(-still)
    )
    in_late = np.where(reused, 1 - 2 * come, -will * come)
    slopes = [will - expit(logit), -in_late / scale, -(in_late * late + reused) * free]
    return likelihoods, np.column_stack(slopes) * _LN2
