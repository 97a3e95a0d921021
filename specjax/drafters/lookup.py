"""Prompt lookup (github.com/apoorvumang/prompt-lookup-decoding), alone or with a learned drafter.

Lookup's candidate is the token that followed the longest, then latest, earlier occurrence of the
text's ending. Unlike the original we look again after every draft, which follows a copy just the
same and also lets lookup take over from a learned drafter in mid-chain.

A match of m tokens multiplies the learned probability q(c) of its candidate c by BOOST and
adds ODDS[m]; the draft is chosen from the result, renormalised. Where there is no learned
distribution, the candidate is proposed with confidence ALONE[m].
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from specjax.drafters.interface import Commit, Drafter, History, Proposal, State, choose
from specjax.ops import sampling as sample
from specjax.settings import Sampling

# Fitted on held-out training answers by benchmarks/fit_lookup.py. Tables go by the match's length.
ALONE = (0.0, 0.22, 0.48, 0.62, 0.65, 0.71, 0.74, 0.81, 0.85)
ODDS = (0.0, 0.05, 0.31, 0.81, 1.00, 1.30, 1.78, 3.18, 3.66)
BOOST = 2.6
LONGEST = len(ALONE) - 1

_Text = tuple[jax.Array, jax.Array]  # The tokens [B,S] with the drafts so far, and their matches.


class _Draft(NamedTuple):
    """One position of a `Proposal`."""

    token: jax.Array
    confidence: jax.Array
    logits: jax.Array
    ids: jax.Array
    probabilities: jax.Array | None


def extend(matches: jax.Array, tokens: jax.Array, token: jax.Array) -> jax.Array:
    """Updates `matches` [B,S], the tokens before each position that equal the text's ending."""
    grown = jnp.where(tokens == token[:, None], jnp.minimum(matches + 1, LONGEST), 0)
    return jnp.pad(grown[:, :-1], ((0, 0), (1, 0)))


def match(tokens: jax.Array, length: jax.Array) -> jax.Array:
    """[B,S]: how many tokens before each position equal the last ones of the first `length`."""
    where = length[:, None] + jnp.arange(-LONGEST, 0)
    ending = jnp.where(where >= 0, jnp.take_along_axis(tokens, where, axis=1, mode="clip"), -1)
    padded, slots = jnp.pad(tokens, ((0, 0), (LONGEST, 0)), constant_values=-2), tokens.shape[1]
    matches = jnp.zeros_like(tokens)
    for i in range(LONGEST):
        matches = jnp.where(padded[:, i : i + slots] == ending[:, i, None], matches + 1, 0)
    return matches


def candidate(
    matches: jax.Array, tokens: jax.Array, length: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Lookup's next token [B] and the length of its match [B], which is 0 if there is none."""
    slots = tokens.shape[1]
    position = jnp.arange(slots)
    best = jnp.where(position < length[:, None], matches * slots + position, 0).max(-1)
    return jnp.take_along_axis(tokens, best[:, None] % slots, axis=1)[:, 0], best // slots


def _mix(
    logits: jax.Array, ids: jax.Array, token: jax.Array, matched: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Probabilities and ids [B,W+1]. The candidate, perhaps unknown to the drafter, comes last."""
    learned, same = jax.nn.softmax(logits), ids == token[:, None]
    weight = (learned * same).sum(-1) * jnp.where(matched > 0, BOOST, 1) + jnp.array(ODDS)[matched]
    weights = jnp.concatenate([jnp.where(same, 0, learned), weight[:, None]], axis=-1)
    return weights / weights.sum(-1, keepdims=True), jnp.concatenate([ids, token[:, None]], axis=-1)


class Lookup(Drafter):
    """Lookup, mixed with `learned` for as many drafts as that makes and alone after them."""

    max_budget = None

    def __init__(self, learned: Drafter | None = None, budget: int | None = None) -> None:
        self.learned = Drafter() if learned is None else learned
        self.taps = self.learned.taps
        self.budget = budget or max(8, self.learned.budget)

    def start(self, batch: int, slots: int) -> State:
        return self.learned.start(batch, slots)

    def observe(self, state: State, commit: Commit) -> State:
        return self.learned.observe(state, commit)

    def propose(
        self, state: State, history: History, drafts: int, sampling: Sampling, keys: jax.Array
    ) -> tuple[Proposal, State]:
        mixed = min(drafts, (self.learned.max_budget or drafts + 1) - 1)
        base, state = self.learned.propose(state, history, mixed, Sampling(), keys)
        batch, _, width = base.logits.shape
        rows, base_ids = jnp.arange(batch), jnp.broadcast_to(base.ids, base.logits.shape)
        sampled = mixed > 0 and not sampling.greedy

        def together(k: jax.Array, token: jax.Array, matched: jax.Array) -> _Draft:
            weights, ids = _mix(base.logits[:, k], base_ids[:, k], token, matched)
            index, law = choose(jnp.log(weights), sampling, sample.fold(keys, k))
            return _Draft(ids[rows, index], weights.max(-1), jnp.log(weights), ids, law)

        def alone(k: jax.Array, token: jax.Array, matched: jax.Array) -> _Draft:
            law = jnp.zeros((batch, width + 1)).at[:, -1].set(1)
            ids, confidence = jnp.broadcast_to(token[:, None], law.shape), jnp.array(ALONE)[matched]
            return _Draft(token, confidence, jnp.log(law), ids, law if sampled else None)

        def advance(rule: Callable[..., _Draft], text: _Text, k: jax.Array) -> tuple[_Text, _Draft]:
            tokens, matches = text
            draft = rule(k, *candidate(matches, tokens, history.length + k))
            tokens = tokens.at[rows, history.length + k].set(draft.token, mode="drop")
            return (tokens, extend(matches, tokens, draft.token)), draft

        text, parts = (history.tokens, match(history.tokens, history.length)), []
        for rule, first, end in ((together, 0, mixed), (alone, mixed, drafts)):
            if first < end:
                text, part = jax.lax.scan(partial(advance, rule), text, jnp.arange(first, end))
                parts.append(part)
        chain = jax.tree.map(lambda *xs: jnp.concatenate(xs).swapaxes(0, 1), *parts)
        length = jnp.cumprod(chain.confidence > 0, axis=1).sum(1)
        return Proposal(chain.token, length, *chain[1:]), state
