"""Prompt lookup (github.com/apoorvumang/prompt-lookup-decoding), alone or with a learned drafter.

Lookup's candidate is the token that followed the longest, then latest, earlier occurrence of the
text's ending. Unlike the original we look again after every draft, which follows a copy just the
same and also lets lookup take over from a learned drafter in mid-chain.

A match of m tokens multiplies the learned probability q(c) of its candidate c by a boost and
adds odds, which training fits for each m and each drafter. The draft is chosen from the result,
renormalised. With no learned distribution, the candidate is proposed with confidence ALONE[m].
A network that cannot see the match, because that lies beyond its window, underrates the
candidate. The boost and the odds are then multiplied by UNSEEN.

Earlier answers (suffixes.py) give a second candidate, which was right with probability p. It is
mixed in likewise, with odds of p / (1 − p). Beside a learned drafter, which knows the common
phrases already, those odds are multiplied by RECALL · p: that is about how they follow ALONE.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax.drafters.interface import Commit, History, State
from specjax.drafters.stepwise import Cursor, Level, Scores, Stepwise
from specjax.drafters.suffixes import ORDERS, last_tokens, recall
from specjax.io.errors import require
from specjax.ops.weights import Constant

# How often the candidate is right in SmolLM2-135M's answers, by the match's length.
ALONE = (0.0, 0.23, 0.48, 0.58, 0.69, 0.71, 0.76, 0.76, 0.84)
RECALL = 0.36
UNSEEN = 3.0  # From answers about documents and code, where 3 to 6 do about equally well.
LONGEST = len(ALONE) - 1
_STRETCH = 512  # Positions searched at a time, so that the cost follows the text and not its room.
_RANK = 2**24  # Above any position.


@dataclasses.dataclass(frozen=True)
class Mixing:
    """By the match's length, from 1. The defaults suited a small drafter of SmolLM2-135M."""

    boosts: tuple[float, ...] = (1.2,) * LONGEST
    odds: tuple[float, ...] = (0.03, 0.17, 0.28, 0.61, 0.78, 1.12, 1.04, 1.53)

    def __post_init__(self) -> None:
        require(
            all(
                len(own) == LONGEST and all(0 < x < math.inf for x in own)
                for own in (self.boosts, self.odds)
            ),
            f"Lookup's boosts and odds must each be {LONGEST} positive numbers.",
        )


class Match(NamedTuple):
    token: jax.Array  # The candidate.
    length: jax.Array  # 0 if there is no candidate.
    distance: jax.Array  # How many positions back the candidate stands.

    def is_beyond(self, window: int) -> jax.Array:
        return (self.distance > window) & (window > 0)


class _Text(NamedTuple):
    """What each node [B,N] carries."""

    recent: jax.Array  # [B,N,R]: the end of the history, then the drafts down to the node.
    learned: Any


def _best_match(
    text: jax.Array, ending: jax.Array, position: jax.Array, end: jax.Array
) -> jax.Array:
    """[B,N]: of the n `position`s before `end`, the best one's match × _RANK + its position.

    `text` [B,N,LONGEST+n] has the tokens at them, after the LONGEST that come before.
    """
    matched, size = jnp.int32(0), position.shape[-1]
    for i in range(LONGEST):
        matched = jnp.where(text[..., i : i + size] == ending[..., i, None], matched + 1, 0)
    return jnp.where(position < end[..., None], matched * _RANK + position, 0).max(-1)


def candidate(history: History, recent: jax.Array, drafts: jax.Array | int) -> Match:
    """Lookup's next token for each node [B,N].

    Each text is the history and so many `drafts`. `recent` ends with those, after LONGEST or more.
    """
    ending, known, size = recent[..., -LONGEST:], history.length[:, None], recent.shape[-1]
    step = min(_STRETCH, history.tokens.shape[1])
    padded = jnp.pad(history.tokens, ((0, 0), (LONGEST, step)), constant_values=-1)[:, None]

    def search(stretch: jax.Array, best: jax.Array) -> jax.Array:
        text = jax.lax.dynamic_slice_in_dim(padded, stretch * step, LONGEST + step, axis=2)
        return jnp.maximum(
            best, _best_match(text, ending, stretch * step + jnp.arange(step), known)
        )

    length, stretches = known + drafts, ((history.length * history.active).max() + step - 1) // step
    best = _best_match(recent, ending, length[..., None] + jnp.arange(LONGEST - size, 0), length)
    matched, position = jnp.divmod(jax.lax.fori_loop(0, stretches, search, best), _RANK)
    drafted = jnp.take_along_axis(recent, (position - length + size)[..., None], -1, mode="clip")
    told = jnp.take_along_axis(history.tokens, position, axis=1, mode="clip")
    return Match(jnp.where(position < known, told, drafted[..., 0]), matched, length - position)


def _mix(scores: Scores, token: jax.Array, boost: jax.Array | float, odds: jax.Array) -> Scores:
    """Adds a last column for the candidate, which the drafter's vocabulary may lack."""
    ids = jnp.broadcast_to(scores.ids, scores.logits.shape)
    learned, same = scores.log_acceptance, ids == token[..., None]
    q = jnp.exp(jnp.where(same, learned, -jnp.inf).max(-1))
    weight = q * boost + odds
    logits = jnp.concatenate([jnp.where(same, -jnp.inf, learned), jnp.log(weight)[..., None]], -1)
    logits -= jnp.log(1 - q + weight)[..., None]
    return Scores(logits, jnp.concatenate([ids, token[..., None]], -1), jnp.exp(logits.max(-1)))


def _with_match(scores: Scores, match: Match, table: jax.Array, window: int) -> Scores:
    is_unseen = match.is_beyond(window) & (match.length > 0)
    return _mix(scores, match.token, *table[:, match.length] * jnp.where(is_unseen, UNSEEN, 1))


def _with_recalled(scores: Scores, token: jax.Array, p: jax.Array, is_learned: bool) -> Scores:
    """A trace of odds keeps a logit finite where there is no candidate of any kind."""
    odds = p / (1 - jnp.minimum(p, 0.99)) * (RECALL * p if is_learned else 1)
    mixed = _mix(scores, token, 1.0, odds + 1e-12)
    return mixed._replace(confidence=jnp.where(mixed.trust > 1e-9, mixed.trust, 0))


def _alone(match: Match, width: int) -> Scores:
    logits = jnp.full((*match.token.shape, width), -jnp.inf).at[..., -1].set(0)
    ids = jnp.broadcast_to(match.token[..., None], logits.shape)
    return Scores(logits, ids, jnp.array(ALONE)[match.length])


class Lookup(Stepwise):
    """Lookup, mixed with `learned` for as many drafts as that makes and alone after them."""

    max_budget, looks_up = None, True

    def __init__(
        self, learned: Stepwise | None = None, budget: int | None = None, mixing: Mixing = Mixing()
    ) -> None:
        self.learned = learned
        # An array, so that drafters of one shape share their compiled programs.
        self.mixing = Constant(np.array([(1, *mixing.boosts), (0, *mixing.odds)], np.float32))
        self.budget = budget or max(8, learned.budget if learned else 0)
        if learned:
            self.taps, self.scratch, self.branches = learned.taps, learned.scratch, learned.branches

    def start(self, batch: int, capacity: int) -> State:
        return self.learned.start(batch, capacity) if self.learned else ()

    def observe(self, state: State, commit: Commit) -> State:
        return self.learned.observe(state, commit) if self.learned else state

    def begin(self, state: State, history: History, depth: int, width: int) -> Cursor:
        cursor = Cursor(state, (), ())
        if self.learned:
            most = (self.learned.max_budget or depth + 1) - 1
            cursor = self.learned.begin(state, history, min(depth, most), width)
        size = max(LONGEST + depth, ORDERS[-1])
        recent = last_tokens(history.tokens, history.length - 1, size)  # Expanding adds the anchor.
        return cursor._replace(nodes=_Text(jnp.repeat(recent[:, None], width, 1), cursor.nodes))

    def expand(self, cursor: Cursor, history: History, level: Level) -> tuple[Scores, Cursor]:
        recent = jnp.concatenate([cursor.nodes.recent[..., 1:], level.tokens[..., None]], -1)
        found = candidate(history, recent, level.depth)
        cursor, learned = cursor._replace(nodes=cursor.nodes.learned), self.learned

        if learned is None:
            scores = _alone(found, 1)
        else:  # Past its depth the network is told that no node is live, and goes unheard.
            heard = learned.max_budget is None or level.depth < learned.max_budget - 1
            own, cursor = learned.expand(
                cursor, history, dataclasses.replace(level, count=level.count * heard)
            )
            scores = jax.lax.cond(
                heard,
                lambda: _with_match(own, found, jnp.asarray(self.mixing[...]), learned.window),
                lambda: _alone(found, own.logits.shape[-1] + 1),
            )
        if level.earlier:
            scores = _with_recalled(scores, *recall(level.earlier, recent), bool(learned))
        return scores, cursor._replace(nodes=_Text(recent, cursor.nodes))
