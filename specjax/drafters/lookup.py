"""Prompt lookup (github.com/apoorvumang/prompt-lookup-decoding), alone or with a learned drafter.

Lookup's candidate is the token that followed the longest, then latest, earlier occurrence of the
text's ending. Unlike the original we look again after every draft, which follows a copy just the
same and also lets lookup take over from a learned drafter in mid-chain.

A match of m tokens multiplies the learned probability q(c) of its candidate c by BOOST and
adds ODDS[m]; the draft is chosen from the result, renormalised. Where there is no learned
distribution, the candidate is proposed with confidence ALONE[m].
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from specjax.drafters.interface import Commit, History, State
from specjax.drafters.stepwise import Cursor, Level, Scores, Stepwise

# Fitted on held-out training answers by benchmarks/fit_lookup.py. Tables go by the match's length.
ALONE = (0.0, 0.23, 0.48, 0.58, 0.69, 0.71, 0.76, 0.76, 0.84)
ODDS = (0.0, 0.03, 0.17, 0.28, 0.61, 0.78, 1.12, 1.04, 1.53)
BOOST = 1.2
LONGEST = len(ALONE) - 1


class _Text(NamedTuple):
    """What each node [B,N] carries."""

    tokens: jax.Array  # [B,N,S]: the history, then the drafts down to the node.
    matches: jax.Array  # [B,N,S]
    learned: Any


def extend(matches: jax.Array, tokens: jax.Array, token: jax.Array) -> jax.Array:
    """Updates `matches` [...,S], the tokens before each position that equal the text's ending."""
    grown = jnp.where(tokens == token[..., None], jnp.minimum(matches + 1, LONGEST), 0)
    return jnp.concatenate([jnp.zeros_like(grown[..., :1]), grown[..., :-1]], axis=-1)


def match(tokens: jax.Array, length: jax.Array) -> jax.Array:
    """[B,S]: how many tokens before each position equal the last ones of the first `length`."""
    where = length[:, None] + jnp.arange(-LONGEST, 0)
    ending = jnp.where(where >= 0, jnp.take_along_axis(tokens, where, axis=1, mode="clip"), -1)
    padded, capacity = jnp.pad(tokens, ((0, 0), (LONGEST, 0)), constant_values=-2), tokens.shape[1]
    matches = jnp.zeros_like(tokens)
    for i in range(LONGEST):
        matches = jnp.where(padded[:, i : i + capacity] == ending[:, i, None], matches + 1, 0)
    return matches


def candidate(
    matches: jax.Array, tokens: jax.Array, length: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Lookup's next token [...] and the length of its match [...], which is 0 if there is none."""
    capacity = tokens.shape[-1]
    position = jnp.arange(capacity)
    best = jnp.where(position < length[..., None], matches * capacity + position, 0).max(-1)
    return jnp.take_along_axis(tokens, best[..., None] % capacity, axis=-1)[
        ..., 0
    ], best // capacity


def _mix(scores: Scores, token: jax.Array, matched: jax.Array) -> Scores:
    """Adds a last column for the candidate, which the drafter's vocabulary may lack."""
    ids = jnp.broadcast_to(scores.ids, scores.logits.shape)
    learned, same = scores.log_acceptance, ids == token[..., None]
    q = jnp.exp(jnp.where(same, learned, -jnp.inf).max(-1))
    weight = q * jnp.where(matched > 0, BOOST, 1) + jnp.array(ODDS)[matched]
    logits = jnp.concatenate([jnp.where(same, -jnp.inf, learned), jnp.log(weight)[..., None]], -1)
    logits -= jnp.log(1 - q + weight)[..., None]
    return Scores(logits, jnp.concatenate([ids, token[..., None]], -1), jnp.exp(logits.max(-1)))


def _alone(token: jax.Array, matched: jax.Array, width: int) -> Scores:
    logits = jnp.full((*token.shape, width), -jnp.inf).at[..., -1].set(0)
    return Scores(
        logits, jnp.broadcast_to(token[..., None], logits.shape), jnp.array(ALONE)[matched]
    )


class Lookup(Stepwise):
    """Lookup, mixed with `learned` for as many drafts as that makes and alone after them."""

    max_budget = None

    def __init__(self, learned: Stepwise | None = None, budget: int | None = None) -> None:
        self.learned = learned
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
        matches = match(history.tokens, history.length - 1)  # Expanding the anchor adds it.
        tokens, matches = (jnp.repeat(x[:, None], width, 1) for x in (history.tokens, matches))
        return cursor._replace(nodes=_Text(tokens, matches, cursor.nodes))

    def expand(self, cursor: Cursor, history: History, level: Level) -> tuple[Scores, Cursor]:
        length = history.length[:, None] + level.depth
        is_newest = jnp.arange(history.tokens.shape[1]) == length[..., None] - 1
        tokens = jnp.where(is_newest, level.tokens[..., None], cursor.nodes.tokens)
        matches = extend(cursor.nodes.matches, tokens, level.tokens)
        found = candidate(matches, tokens, length)
        cursor, learned = cursor._replace(nodes=cursor.nodes.learned), self.learned

        if learned is None:
            scores = _alone(*found, 1)
        else:  # Past its depth the network is told that no node is live, and goes unheard.
            heard = learned.max_budget is None or level.depth < learned.max_budget - 1
            own, cursor = learned.expand(
                cursor, history, dataclasses.replace(level, count=level.count * heard)
            )
            scores = jax.lax.cond(
                heard, lambda: _mix(own, *found), lambda: _alone(*found, own.logits.shape[-1] + 1)
            )
        return scores, cursor._replace(nodes=_Text(tokens, matches, cursor.nodes))
