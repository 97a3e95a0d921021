"""Which sequences each update takes, and how they share rows of one shape with little padding.

Each epoch's sequences are shuffled and then dealt out, long ones with short ones, so that each
update, and each half and quarter of it, has nearly the same size. Those left over begin the next
epoch. The mesh and the microbatches decide only where an update is cut into rows.
"""

import math
from typing import Any, NamedTuple

import numpy as np

_EPOCHS = 16  # After so many, the updates repeat, with new anchors.
_ENOUGH = 0.04  # A share of padding at which longer rows are not worth their attention.
_ANOTHER_SHAPE = 0.03  # The share of padding that one more compilation is worth.
_SHARES = (1, 0.999, 0.99, 0.97, 0.9, 0.75)  # Of the updates, that the usual shape may hold.
_TRADES = 24
_UNIT = 16  # Of a row's length, which the CPU kernels need.


class Layout(NamedTuple):
    sequences: int  # In each row.
    tokens: int  # T
    anchors: int  # A
    shallow: int = 0  # Further anchors, which teach only their first draft.


def _prime_factors(number: int) -> list[int]:
    first = next((factor for factor in range(2, number + 1) if number % factor == 0), None)
    return [first, *_prime_factors(number // first)] if first else []


def _dealt(groups: np.ndarray, lengths: np.ndarray, factor: int) -> np.ndarray:
    """From `groups` [stretches,n,k] of sequences, n / `factor` of about equal length."""

    def longest_first(some: np.ndarray) -> np.ndarray:
        order = np.argsort(-lengths[some].sum(-1), axis=1, kind="stable")
        return np.take_along_axis(some, order[..., None], axis=1)

    joined, *shorter = np.split(longest_first(groups), factor, axis=1)
    for stratum in shorter:
        joined = np.concatenate([longest_first(joined), stratum[:, ::-1]], axis=-1)
    return joined


def _evened(groups: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Long groups trade one sequence at a time with short ones, wherever that evens them."""
    stretches, count, size = groups.shape
    half, stretch = count // 2, np.arange(stretches)[:, None]
    for turn in range(_TRADES if half else 0):
        order = np.argsort(-lengths[groups].sum(-1), axis=1, kind="stable")
        long, short = order[:, :half], np.roll(order[:, : -half - 1 : -1], turn * half // 7, 1)
        ours, theirs = lengths[groups[stretch, long]], lengths[groups[stretch, short]]
        gap = (ours.sum(-1) - theirs.sum(-1))[..., None]
        left = np.abs(gap - 2 * (ours[..., None] - theirs[:, :, None]).reshape(stretches, half, -1))
        given, taken = np.divmod(left.argmin(-1), size)
        one, other = groups[stretch, long, given], groups[stretch, short, taken]
        helps = left.min(-1) < gap[..., 0]
        groups[stretch, long, given] = np.where(helps, other, one)
        groups[stretch, short, taken] = np.where(helps, one, other)
    return groups


def updates(pool: np.ndarray, lengths: np.ndarray, size: int, steps: int, seed: int) -> np.ndarray:
    """[U,size]: step s takes row s mod U. `lengths` is by sample. `pool` is those to train on."""
    stretch = max(1, len(pool) // size)  # Updates that are dealt out together.
    stretches = math.ceil(max(1, min(steps, _EPOCHS * len(pool) / size)) / stretch)
    count = stretches * stretch * size
    orders = (np.random.default_rng([seed, 0, epoch]) for epoch in range(-(-count // len(pool))))
    stream = np.concatenate([order.permutation(pool) for order in orders])[:count]
    groups = stream.reshape(stretches, -1, 1)
    for factor in _prime_factors(size):
        was_small, groups = groups.shape[2] < 3, _dealt(groups, lengths, factor)
        if was_small and 3 <= groups.shape[2] <= 16:  # Larger groups are made of these.
            groups = _evened(groups, lengths)
    shuffles = (np.random.default_rng([seed, 2, number]) for number in range(stretches))
    return np.concatenate([rng.permutation(own) for rng, own in zip(shuffles, groups, strict=True)])


def _rounded(tokens: Any) -> Any:
    return -(-tokens // _UNIT) * _UNIT


def _row_lengths(needed: np.ndarray, usual: int) -> np.ndarray:
    """For each update: the usual length, doubled until it holds what is `needed`."""
    doublings = np.ceil(np.log2(np.maximum(needed / usual, 1))).astype(int)
    return np.minimum(usual << doublings, _rounded(needed.max()))


def layouts(
    lengths: np.ndarray, anchors: np.ndarray, most: int, row_tokens: int
) -> tuple[list[Layout], float]:
    """For updates whose sequences have these [U,size]: each one's layout, and the share of padding.

    Rows are the shortest that pad little, and their sequences divide `most`. All updates have one
    layout, unless a few sequences are so long that it pays to compile again for those.
    """
    best = (math.inf, 0.0, 0, np.zeros(0, int))
    for count in (count for count in range(1, most + 1) if most % count == 0):
        needed = lengths.reshape(len(lengths), -1, count).sum(-1).max(-1)
        for usual in _rounded(np.quantile(needed, _SHARES, method="higher")):
            sizes = _row_lengths(needed, usual)
            padding = float(1 - count * lengths.mean() / sizes.mean())
            cost = max(padding, _ENOUGH) + _ANOTHER_SHAPE * (len(set(sizes)) - 1)
            if cost < best[0] and (count == 1 or usual <= row_tokens):
                best = (cost, padding, count, sizes)
    _, padding, count, sizes = best
    blocks = int(anchors.reshape(-1, count).sum(1).max())
    return [Layout(count, size, blocks) for size in sizes.tolist()], padding
