"""Drafters that score the next token of any draft so far. Chains and trees are grown from that."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from specjax.drafters.interface import Drafter, Drafting, History, Proposal, State, choose
from specjax.drafters.suffixes import Earlier
from specjax.ops import sampling as sample
from specjax.ops.backend import XLA, Backend


@dataclasses.dataclass(frozen=True)
class Level:
    """N nodes of one depth. Those at depth 0 are copies of the anchor."""

    depth: jax.Array  # []
    tokens: jax.Array  # [B,N]
    count: jax.Array  # [B]: the scores of later nodes will not be used.
    # [B,M,M], for the M = depth × N nodes of the whole round, level after level. None in a chain.
    ancestry: jax.Array | None = None
    keep: int = 0  # Unless 0, only so many of each node's best tokens are needed.
    earlier: Earlier | None = None


class Scores(NamedTuple):
    """Of the token after each node."""

    logits: jax.Array  # [B,N,W], in float32.
    ids: jax.Array  # [B,N,W], or broadcast to that: the token that each logit scores.
    # [B,N]: the probability that the best token is accepted. None: the one that it is given.
    confidence: jax.Array | None = None

    @property
    def trust(self) -> jax.Array:
        return jax.nn.softmax(self.logits).max(-1) if self.confidence is None else self.confidence

    @property
    def log_acceptance(self) -> jax.Array:
        """[B,N,W]: the logarithm of each token's probability of acceptance."""
        return self.logits - self.logits.max(-1, keepdims=True) + jnp.log(self.trust)[..., None]

    def best(self, keep: int, count: jax.Array, backend: Backend = XLA) -> "Scores":
        """Only the `keep` best columns, the best first."""
        logits, columns, total = backend.top(self.logits, count, keep)
        ids = self.ids
        ids = ids[columns] if ids.ndim == 1 else jnp.take_along_axis(ids, columns, axis=-1)
        trust = jnp.exp(logits[..., 0] - total) if self.confidence is None else self.confidence
        return Scores(logits, ids, trust)


class Cursor(NamedTuple):
    """A round in progress."""

    state: State
    shared: Any  # What all nodes read.
    nodes: Any  # Leaves [B,N,...]: what each node inherits from its parent.


class Stepwise(Drafter):
    branches: bool = True  # Whether it can expand several nodes at once.
    window: int = 0  # How many positions back it can see; 0 is all.

    def begin(self, state: State, history: History, depth: int, width: int) -> Cursor:
        """Prepares to expand `depth` levels of `width` nodes."""
        return Cursor(state, (), ())

    def expand(self, cursor: Cursor, history: History, level: Level) -> tuple[Scores, Cursor]:
        raise NotImplementedError

    def propose(
        self,
        state: State,
        history: History,
        drafting: Drafting,
        keys: jax.Array,
        forced: jax.Array | None = None,
    ) -> tuple[Proposal, State]:
        def advance(carry: tuple, depth: jax.Array) -> tuple[tuple, tuple]:
            cursor, token, survival = carry
            live = (survival > 0) & (survival >= drafting.floor)
            level = Level(depth, token[:, None], live.astype(jnp.int32), earlier=drafting.earlier)
            scores, cursor = self.expand(cursor, history, level)
            logits = scores.logits[:, 0]
            ids = jnp.broadcast_to(scores.ids, scores.logits.shape)[:, 0]
            index, q = choose(logits, drafting, sample.fold(keys, depth))
            draft, confidence = ids[jnp.arange(len(ids)), index], scores.trust[:, 0] * live
            token = draft if forced is None else forced[:, depth]
            return (cursor, token, survival * confidence), (draft, confidence, logits, ids, q)

        cursor = self.begin(state, history, drafting.drafts, 1)
        first = (cursor, history.anchor, history.active.astype(jnp.float32))
        (cursor, *_), drafts = jax.lax.scan(advance, first, jnp.arange(drafting.drafts))
        tokens, confidence, *rest = jax.tree.map(lambda x: x.swapaxes(0, 1), drafts)
        return Proposal(tokens, (confidence > 0).sum(1), confidence, *rest), cursor.state
