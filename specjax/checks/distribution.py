"""Whether sampled answers follow the target's distribution, on any vocabulary and prompts.

Order each position's tokens by the target's probability. A token's rank is the mass ahead of it
plus a uniform share of its own. If sampling is exact the ranks are independent and uniform,
however much the positions differ, and one Kolmogorov-Smirnov test judges them all.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats

from specjax.checks.ties import answer_logits, tie_margin
from specjax.decode.requests import Request
from specjax.decode.scheduler import Scheduler
from specjax.drafters.interface import Drafter
from specjax.ops.sampling import Sampler, distribution
from specjax.settings import Decoding
from specjax.target.loading import Target

LEVEL = 0.001  # How often an exact sampler fails the test.
POWER = 0.8
_FAULT_RATES = (0.01, 0.02, 0.03, 0.05, 0.07, 0.1, 0.15, 0.2, 0.3, 0.5, 0.7, 1.0)
_TRIALS = 200


@dataclasses.dataclass(frozen=True)
class GoodnessOfFit:
    temperature: float
    tokens: int
    p_value: float
    impossible: int  # Tokens that top-k or top-p rules out by more than rounding.
    # The test's power: the smallest share of tokens that it would notice, POWER of the time, being
    # replaced by the likeliest one. None if not even all of them.
    detects: float | None

    @property
    def passed(self) -> bool:
        return self.p_value >= LEVEL and not self.impossible


@jax.jit
def _masses(logits: jax.Array, tokens: jax.Array, sampler: Sampler) -> jax.Array:
    """[4,T]: the mass ahead of each token, its own, the likeliest's, and its own given a nudge."""
    ids = jnp.arange(logits.shape[-1])
    is_token = ids == tokens[:, None]
    p = distribution(logits, sampler)
    own = (p * is_token).sum(-1, keepdims=True)
    ahead = (p > own) | ((p == own) & (ids < tokens[:, None]))
    nudged = distribution(logits + is_token * tie_margin(logits)[:, None], sampler)
    return jnp.stack([(p * ahead).sum(-1), own[:, 0], p.max(-1), (nudged * is_token).sum(-1)])


def _detects(likeliest: np.ndarray, rng: np.random.Generator) -> float | None:
    size = len(likeliest)
    critical, steps = scipy.stats.kstwo.isf(LEVEL, size), (np.arange(size) + 0.5) / size
    for rate in _FAULT_RATES:
        ranks, uniforms = rng.random((2, _TRIALS, size))
        ranks = np.sort(np.where(uniforms < rate, ranks * likeliest, ranks))
        if np.mean(np.abs(ranks - steps).max(1) + 0.5 / size > critical) >= POWER:
            return rate
    return None


def fit(
    target: Target,
    drafter: Drafter,
    prompts: Sequence[Sequence[int]],
    decoding: Decoding,
    tokens: int,
    budget: int | None = None,
) -> GoodnessOfFit:
    """Samples answers through the real loop until they hold `tokens`, and scores them anew."""
    longest = max(map(len, prompts))
    scheduler = Scheduler(
        target, drafter, decoding, longest_prompt=longest, budget=budget, concurrency=4
    )
    masses, asked = np.zeros((4, 0)), 0
    while (missing := tokens - masses.shape[1]) > 0:
        # Whole groups, since dropping the answers that are still running would favour short ones.
        numbers = range(asked, asked + math.ceil(missing / decoding.max_new_tokens))
        for answer in scheduler.run(Request(n, prompts[n % len(prompts)]) for n in numbers):
            for logits, new, count in answer_logits(
                target, answer.request.prompt, answer.token_ids
            ):
                found = np.asarray(_masses(logits, new, Sampler.of(decoding.sampling)))
                masses = np.hstack([masses, found[:, :count]])
        asked = numbers.stop
    ahead, own, likeliest, nudged = masses
    rng = np.random.default_rng(decoding.seed)
    p_value = scipy.stats.kstest(ahead + rng.random(len(own)) * own, "uniform").pvalue
    impossible = int((nudged == 0).sum())
    temperature = decoding.sampling.temperature
    return GoodnessOfFit(
        temperature, len(own), float(p_value), impossible, _detects(likeliest, rng)
    )
