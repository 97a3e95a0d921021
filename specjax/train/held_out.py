"""The acceptance length of a drafter on held-out answers, without decoding.

A greedy draft is accepted while it equals the recorded answer, so walking from round to round
through the teacher-forced drafts gives what live greedy decoding would. A falling loss does not
promise a longer acceptance, which is why checkpoints are chosen by this.
"""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from specjax.data.hidden_states import Forward
from specjax.drafters.learned import Learned
from specjax.drafters.lookup import Match
from specjax.ops.mesh import DATA, replicate
from specjax.ops.pieces import piecewise
from specjax.ops.sampling import argmax
from specjax.ops.trees import take
from specjax.train.batches import (
    Batcher,
    TrainingBatch,
    anchor_positions,
    in_microbatches,
    targets,
    with_hidden_states,
)
from specjax.train.mixing import Candidates, along

_TEMPERATURES = np.geomspace(1 / 4, 4, 33)
_BINS = 10


class Rounds(NamedTuple):
    """The R rounds that greedy decoding of the answers would take."""

    tokens: int
    accepted: np.ndarray  # [R]
    confidence: np.ndarray | None  # [R,K]: the logits of a confidence head.
    candidates: Candidates  # Lookup's, if they were asked for.

    @property
    def acceptance_length(self) -> float:
        return self.tokens / len(self.accepted)


@functools.partial(jax.jit, static_argnames="looks_up")
def _blocks(
    drafter: Learned, forward: Forward | None, microbatch: TrainingBatch, looks_up: bool
) -> tuple[jax.Array, jax.Array | None, Candidates]:
    """How many of each block's drafts are right [B,A], their confidence and candidates [B,A,K]."""
    batch = with_hidden_states(jax.tree.map(lambda x: x[0], microbatch), forward)
    positions, mask = targets(batch, drafter.trained_drafts)
    ids = drafter.ids[...]

    looked_up = along(batch.tokens) if looks_up else (0 * batch.tokens,) * 3
    match = Match(*(take(own, positions) for own in looked_up))
    text = take(batch.tokens, positions)

    def best(some: tuple) -> tuple[jax.Array, jax.Array | None, jax.Array]:
        unrolled, token = some
        forecast = drafter.forecast(unrolled)
        logits = drafter.draftable(forecast).astype(jnp.float32)
        q = (jax.nn.softmax(logits) * (ids == token[..., None])).sum(-1)
        return ids[argmax(logits)], forecast.confidence, q

    unrolled = drafter.unroll(batch.tokens, batch.taps, batch.anchors, batch.positions)
    drafts, confidence, q = piecewise(best, (unrolled, match.token), mask.shape[-1] * len(ids))
    right, is_found = mask & (drafts == text), (match.length > 0) & (match.token == text)
    misses = ~(right | is_found)
    is_reached = mask & (jnp.cumsum(misses, axis=-1) == misses)  # With the better of both so far.
    is_fitted = is_reached & ~match.is_beyond(drafter.window)
    candidates = Candidates(match.length * is_fitted, q, is_found)
    return replicate(drafter.mesh, (jnp.cumprod(right, axis=-1).sum(-1), confidence, candidates))


def walk(drafter: Learned, batcher: Batcher, looks_up: bool = False) -> Rounds:
    examples, mesh = batcher.examples, batcher.mesh
    anchors = {index: anchor_positions(examples.samples[index]) for index in examples.held_out}
    layout = batcher.unpacked(examples.held_out)
    size, rounds = mesh.size(DATA) if mesh else 1, []
    seen = []
    for first in range(0, len(anchors), size):
        some = examples.held_out[first : first + size]
        padded = list(itertools.islice(itertools.cycle(some), size))
        batch = batcher.gather(padded, [anchors[index] for index in padded], layout)
        accepted, confidence, candidates = jax.device_get(
            _blocks(drafter, batcher.forward, in_microbatches(batch, 1, mesh), looks_up)
        )
        seen.append([own[: len(some)][candidates.matched[: len(some)] > 0] for own in candidates])
        for row, index in enumerate(some):
            place = 0
            while place < len(anchors[index]):
                rounds.append(
                    (accepted[row, place], None if confidence is None else confidence[row, place])
                )
                place += accepted[row, place] + 1
    lengths, logits = zip(*rounds, strict=True)
    tokens = sum(map(len, anchors.values()))
    confidence = None if logits[0] is None else np.array(logits)
    candidates = Candidates(*map(np.concatenate, zip(*seen, strict=True)))
    return Rounds(tokens, np.array(lengths), confidence, candidates)


def calibration_error(probabilities: np.ndarray, outcomes: np.ndarray) -> float:
    """The mean gap between promise and outcome, over equal bins of the probabilities."""
    bins = np.minimum((probabilities * _BINS).astype(int), _BINS - 1)
    return float(np.abs(np.bincount(bins, probabilities - outcomes)).sum() / len(probabilities))


def calibrate(logits: np.ndarray, accepted: np.ndarray) -> tuple[float, ...]:
    """DSpark's temperatures: each in turn makes the survival to its draft best calibrated."""
    survival, chosen = np.ones(len(accepted)), []
    for k, column in enumerate(logits.T):
        trials = survival * scipy.special.expit(column / _TEMPERATURES[:, None])
        best = np.argmin([calibration_error(trial, accepted > k) for trial in trials])
        survival = trials[best]
        chosen.append(round(float(_TEMPERATURES[best]), 3))
    return tuple(chosen)
