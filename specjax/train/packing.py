"""Which sequences each update takes, and how they share rows of one shape with little padding.

Updates take the corpus in shuffled epochs. Within a stretch of updates the sequences are then dealt
out again, long ones with short ones, so that each update, and each half and quarter of it, has
nearly the same size. The mesh and the microbatches decide only where an update is cut into rows.
"""

import math
from typing import NamedTuple

import numpy as np

_STRETCH = 64  # Updates.
_EPOCHS = 16  # After so many, the updates repeat, with new anchors.
_ENOUGH = 0.04  # A share of padding at which longer rows are not worth their attention.
_UNIT = 16  # Of a row's length, which the CPU kernels need.


class Layout(NamedTuple):
    sequences: int  # In each row.
    tokens: int  # T
    anchors: int  # A
    padding: float  # The share of a run's tokens.


def _prime_factors(number: int) -> list[int]:
    first = next((factor for factor in range(2, number + 1) if number % factor == 0), None)
    return [first, *_prime_factors(number // first)] if first else []


def _dealt(groups: np.ndarray, loads: np.ndarray, factor: int) -> np.ndarray:
    """From `groups` [stretches,n,k] of sequences, n / `factor` of about equal load."""

    def heaviest_first(some: np.ndarray) -> np.ndarray:
        order = np.argsort(-loads[some].sum(-1), axis=1, kind="stable")
        return np.take_along_axis(some, order[..., None], axis=1)

    joined, *lighter = np.split(heaviest_first(groups), factor, axis=1)
    for stratum in lighter:
        joined = np.concatenate([heaviest_first(joined), stratum[:, ::-1]], axis=-1)
    return joined


def updates(pool: np.ndarray, loads: np.ndarray, size: int, steps: int, seed: int) -> np.ndarray:
    """[U,size]: step s takes row s mod U. `loads` is by sample, and `pool` is those to train on."""
    stretch = max(1, min(_STRETCH, len(pool) // size))
    stretches = math.ceil(max(1, min(steps, _EPOCHS * len(pool) / size)) / stretch)
    count = stretches * stretch * size
    orders = (np.random.default_rng([seed, 0, epoch]) for epoch in range(-(-count // len(pool))))
    stream = np.concatenate([order.permutation(pool) for order in orders])[:count]
    groups = stream.reshape(stretches, -1, 1)
    for factor in _prime_factors(size):
        groups = _dealt(groups, loads, factor)
    shuffles = (np.random.default_rng([seed, 2, number]) for number in range(stretches))
    return np.concatenate([rng.permutation(own) for rng, own in zip(shuffles, groups, strict=True)])


def layout(lengths: np.ndarray, anchors: np.ndarray, most: int, row_tokens: int) -> Layout:
    """The shortest rows that pad little, for updates whose sequences have these [U,size].

    A row's sequences divide `most`.
    """
    found = []
    for count in (count for count in range(1, most + 1) if most % count == 0):
        tokens, blocks = (own.reshape(-1, count).sum(1) for own in (lengths, anchors))
        longest = _UNIT * math.ceil(tokens.max() / _UNIT)
        if count == 1 or longest <= row_tokens:
            found.append(Layout(count, longest, int(blocks.max()), 1 - tokens.mean() / longest))
    return min(found, key=lambda own: max(own.padding, _ENOUGH))
