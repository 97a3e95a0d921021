"""Fits how far lookup is trusted beside a drafter, on the held-out answers."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

from specjax.drafters.interface import History
from specjax.drafters.lookup import LONGEST, Match, Mixing, candidate
from specjax.drafters.suffixes import last_tokens

_AT_ONCE = 64  # Positions.
_PRIOR = 4.0  # The weight of a logarithm's squared distance from its default, in nats.


class Candidates(NamedTuple):
    """Lookup's candidate for each draft."""

    matched: Any  # The length of its match, or 0 if no round gets there and can see one.
    q: Any  # The drafter's probability of it.
    is_right: Any


def along(tokens: jax.Array) -> Match:
    """Lookup's candidate for each of `tokens` [B,T], from those before it."""

    def at(position: jax.Array) -> Match:
        length = jnp.full(len(tokens), position)
        recent = last_tokens(tokens, length, LONGEST + 1)[:, None]
        return candidate(History(tokens, length, length >= 0), recent, 0)

    matches = jax.lax.map(at, jnp.arange(tokens.shape[1]), batch_size=_AT_ONCE)
    return Match(*(own[..., 0].T for own in matches))


def fit_mixing(candidates: Candidates) -> Mixing:
    """The mixture that best predicts which are right. Few candidates leave it near the default."""
    default = Mixing()

    def fitted(length: int) -> np.ndarray:
        q, is_right = (own[candidates.matched == length] for own in candidates[1:])
        q, start = q.astype(float), np.log([default.boosts[length - 1], default.odds[length - 1]])

        def surprise(logs: np.ndarray) -> float:
            weight, rest = q * np.exp(logs[0]) + np.exp(logs[1]), np.maximum(1 - q, 1e-6)
            likelihood = np.where(is_right, weight, rest) / (weight + rest)
            return -np.log(likelihood).sum() + _PRIOR * np.square(logs - start).sum()

        bounds = [(own - 5, own + 5) for own in start]
        return np.exp(scipy.optimize.minimize(surprise, start, bounds=bounds).x).round(4)

    return Mixing(*map(tuple, np.transpose([*map(fitted, range(1, LONGEST + 1))]).tolist()))
