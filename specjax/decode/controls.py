"""A request's settings, as arrays with a row for each request."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax.decode.grammar import Matcher, allowed_next
from specjax.ops import sampling as sample
from specjax.ops.penalties import Penalizer
from specjax.ops.sampling import Sampler
from specjax.settings import Decoding
from specjax.target.loading import Target

_HOPELESS = 0.8  # Drafts above this floor are too few to pay for the drafter's own time.
_DEARER = 2.25  # The floor of a draft that is not cheap, over the usual one.


class Stream(enum.IntEnum):
    """A round's three uses of random numbers. If two shared a key, the output would be skewed."""

    DRAFTS = 0
    ACCEPTANCE = 1
    NEXT_TOKEN = 2


class Controls(NamedTuple):
    """Each request's own settings. They are values, so that no change of them compiles anything."""

    seed: Any  # [B]
    number: Any  # [B]: the request's.
    limit: Any  # [B]: the length at which the request ends.
    is_end: Any  # [B,V]: the end tokens.
    sampler: Sampler
    draft_temperature: Any  # [B]
    block_verification: Any  # [B]
    min_confidence: Any  # [B]
    cheap_drafts: Any  # [B]
    walks: Any  # [B]: whether decode/walk.py verifies it. Only that heeds the fields below.
    prompt_length: Any  # [B]
    penalizer: Penalizer
    has_logprobs: Any  # [B]
    openings: Any  # [B,V/8]: the tokens that the answer may begin with.

    def keys(self, position: jax.Array | int) -> jax.Array:
        """[B]. They follow request and position alone, so neighbours cannot change them."""
        return sample.fold(sample.fold(jax.vmap(jax.random.key)(self.seed), self.number), position)

    def ends(self, tokens: jax.Array) -> jax.Array:
        """Which of `tokens` [B,T] end their request."""
        return jnp.take_along_axis(self.is_end, tokens, axis=1, mode="clip")

    def floors(self, drafts: int) -> jax.Array:
        """[B,K]: the confidence that each draft needs. It never falls from one to the next."""
        is_cheap = jnp.arange(drafts) < self.cheap_drafts[:, None]
        return self.min_confidence[:, None] * jnp.where(is_cheap, 1, _DEARER)

    def target_sampler(self, active: jax.Array) -> Sampler:
        """With the cheapest settings in idle rows, since a batch pays for its dearest."""
        plain = Sampler(temperature=1, top_k=0, top_p=1, min_p=0)
        return jax.tree.map(lambda own, idle: jnp.where(active, own, idle), self.sampler, plain)

    def draft_sampler(self, active: jax.Array) -> Sampler:
        temperature = jnp.where(active, self.draft_temperature, 1)
        return self.target_sampler(active)._replace(temperature=temperature)


def min_confidence(decoding: Decoding, target: Target) -> float:
    """The probability below which a draft is not verified."""
    given = decoding.min_confidence
    return target.min_confidence if given is None else given


def floor_at_load(decoding: Decoding, target: Target, concurrency: int) -> float:
    """The default floor for so many requests at a time. At 1, decoding is plain.

    A draft delays every request and helps only its own, so its price rises with their number. This
    is 0 for settings whose floor stays as it is: one that is given, or that of sampled drafts,
    which decide a seed's sample.
    """
    if decoding.min_confidence is not None or not decoding.sampling.for_drafts().greedy:
        return 0.0
    floor = round(concurrency * target.min_confidence, 6)
    return 1.0 if floor >= _HOPELESS else floor


def controls(
    target: Target,
    decoding: Decoding,
    number: int,
    prompt_length: int,
    end_tokens: Sequence[int],
    walks: bool = False,
    grammar: Matcher | None = None,
) -> Controls:
    """Of one row, on the host."""
    row = Controls(
        seed=np.uint32(decoding.seed),
        number=np.uint32(number),
        limit=np.int32(min(prompt_length + decoding.max_new_tokens, target.context)),
        is_end=np.isin(np.arange(target.config.vocabulary), end_tokens),
        sampler=Sampler.of(decoding.sampling),
        draft_temperature=Sampler.of(decoding.sampling.for_drafts()).temperature,
        block_verification=np.bool_(decoding.sampling.block_verification),
        min_confidence=np.float32(min_confidence(decoding, target)),
        cheap_drafts=np.int32(target.backend.tuning.cheap_drafts),
        walks=np.bool_(walks),
        prompt_length=np.int32(prompt_length),
        penalizer=Penalizer.of(decoding.penalties),
        has_logprobs=np.bool_(decoding.logprobs is not None),
        openings=allowed_next(grammar, target.config.vocabulary),
    )
    return jax.tree.map(lambda value: value[None], row)


def stacked(rows: Sequence[Controls]) -> Controls:
    """Of a batch, on the host."""
    return jax.tree.map(lambda *values: np.concatenate(values), *rows)
