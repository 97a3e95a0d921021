"""What a round asks of a drafter."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from specjax.drafters.suffixes import Earlier
from specjax.ops import sampling as sample
from specjax.ops.backend import XLA, Backend
from specjax.ops.sampling import Sampler
from specjax.ops.trees import ancestry

# A pytree whose leaves all lead with B, so that the scheduler can replace one row.
State = Any


class History(NamedTuple):
    tokens: jax.Array  # [B,S]
    length: jax.Array  # [B]. The last token is the anchor: chosen, but not yet run by the target.
    active: jax.Array  # [B]

    @property
    def anchor(self) -> jax.Array:
        return jnp.take_along_axis(self.tokens, self.length[:, None] - 1, axis=1)[:, 0]


@dataclasses.dataclass(frozen=True)
class Commit:
    """Positions that the target has run and that stay."""

    hidden_states: jax.Array  # [B,T,F,D]: of the layers that the drafter taps.
    start: jax.Array  # [B]: the first one's position.
    count: jax.Array  # [B]: how many of the T count.
    tokens: jax.Array  # [B,T+1]: theirs, and then the one that follows them.


class Proposal(NamedTuple):
    """A chain or a tree of drafts after the anchor."""

    tokens: jax.Array  # [B,K]
    length: jax.Array  # [B]: drafts after the first `length` are void.
    # [B,K]: the estimated probability that a draft is accepted if those above it are. It decides
    # whether the draft is verified, so it must not depend on how that draft was sampled.
    confidence: jax.Array
    logits: jax.Array  # [B,K,W]
    ids: jax.Array  # [B,K,W], or broadcast to that: the token that each logit scores.
    # [B,K,W]: the very array that the drafts were sampled from. None if they were not sampled.
    probabilities: jax.Array | None = None
    # [B,K]: each draft's parent, as ops/trees.py numbers them. None for a chain. A tree is never
    # sampled, no siblings are the same token, and likelier drafts come first.
    parents: jax.Array | None = None

    @property
    def survival(self) -> jax.Array:
        """[B,K]: the estimated probability that each draft is accepted."""
        if self.parents is None:
            return jnp.cumprod(self.confidence, axis=1)
        return jnp.where(ancestry(self.parents)[:, 1:, 1:], self.confidence[:, None], 1).prod(-1)

    def spread(self, values: jax.Array, vocabulary: int) -> jax.Array:
        """Adds up `values` [B,K,W] by token, into [B,K,V]."""
        batch, drafts, _ = values.shape
        where = (jnp.arange(batch)[:, None, None], jnp.arange(drafts)[:, None], self.ids)
        return jnp.zeros((batch, drafts, vocabulary), values.dtype).at[where].add(values)


class Noise(NamedTuple):
    """What sampling will add to the target's logits is the product of these."""

    temperature: jax.Array  # [B]: 0 where the noise is not known beforehand.
    gumbel: Callable[[jax.Array, jax.Array], jax.Array]  # Of tokens [B,N], after so many drafts.


@dataclasses.dataclass(frozen=True)
class Drafting:
    """What a drafter is asked for."""

    drafts: int
    sampling: Sampler | None  # None if no row samples its drafts.
    floor: jax.Array  # [B]: less likely drafts will be void, so need not be made.
    earlier: Earlier | None = None  # Only for a drafter that `remembers`.
    backend: Backend = XLA
    noise: Noise | None = None


def choose(
    logits: jax.Array, drafting: Drafting, keys: jax.Array
) -> tuple[jax.Array, jax.Array | None]:
    """Indices into the last axis and, if they were sampled, what they were sampled from."""
    if drafting.sampling is None:
        return sample.argmax(logits), None
    probabilities = drafting.backend.distribution(logits, drafting.sampling)
    return sample.draw(keys, probabilities), probabilities


def no_proposal(history: History) -> Proposal:
    tokens = jnp.zeros((len(history.length), 0), jnp.int32)
    scores = tokens.astype(jnp.float32)
    length = jnp.zeros_like(history.length)
    return Proposal(tokens, length, scores, scores[..., None], tokens[..., None])


class Drafter(nnx.Module):
    """Three pure functions over explicit state. This base drafts nothing: it is plain decoding."""

    taps: tuple[int, ...] = ()  # The target's layers whose hidden states `observe` is shown.
    budget: int = 1  # Tokens verified in a round, anchor included, unless the user says otherwise.
    max_budget: int | None = 1  # The most that it can fill; None for any number.
    scratch: int = 0  # KV cache positions past the anchor that `propose` may need, at any budget.
    reach: int | None = None  # The most positions that it learnt to attend over, if that is known.
    for_engine: bool = False  # It was made or exported for an engine, which verifies every draft.
    looks_up: bool = False  # It has prompt lookup...
    remembers: bool = False  # ...which is to be shown earlier answers too.

    def start(self, batch: int, capacity: int) -> State:
        return ()

    def observe(self, state: State, commit: Commit) -> State:
        """Called for the prompt and after every round."""
        return state

    def propose(
        self,
        state: State,
        history: History,
        drafting: Drafting,
        keys: jax.Array,  # [B]: all the randomness that it may draw on.
        forced: jax.Array | None = None,  # [B,K]: a chain goes on from these, not from its drafts.
    ) -> tuple[Proposal, State]:
        """Proposes the drafts, which are fewer than `max_budget`."""
        return no_proposal(history), state
