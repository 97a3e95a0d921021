"""Prompt lookup (github.com/apoorvumang/prompt-lookup-decoding), alone or with a learned drafter.

Lookup's candidate is the token that followed the longest, then latest, earlier occurrence of the
text's ending. Unlike the original we look again after every draft, which follows a copy just the
same and also lets lookup take over from a learned drafter in mid-chain.

A match of m tokens multiplies the learned probability q(c) of its candidate c by BOOST[m] and
adds ODDS[m]; the draft is chosen from the result, renormalised. Where there is no learned
distribution, the candidate is proposed with confidence ALONE[m].
"""

import jax
import jax.numpy as jnp

from specjax.drafters.interface import Drafter, History, Commit, Proposal, State, choose
from specjax.ops import sampling as sample
from specjax.settings import Sampling

# Indexed by the match's length. benchmarks/fit_lookup.py fits them on held-out training answers.
ALONE = (0.0, 0.2, 0.4, 0.55, 0.65, 0.7, 0.75, 0.8, 0.9)
BOOST = (1.0, 1.5, 2.0, 2.5, 3.0, 3.0, 3.0, 3.0, 3.0)
ODDS = (0.0, 0.05, 0.2, 0.4, 0.7, 1.0, 1.3, 1.6, 5.0)
LONGEST = len(ALONE) - 1


def extend(matches: jax.Array, tokens: jax.Array, token: jax.Array) -> jax.Array:
    """Updates `matches` [B,S], the tokens before each position that equal the text's ending."""
    grown = jnp.where(tokens == token[:, None], jnp.minimum(matches + 1, LONGEST), 0)
    return jnp.pad(grown[:, :-1], ((0, 0), (1, 0)))


def match(tokens: jax.Array, length: jax.Array) -> jax.Array:
    """[B,S]: how many tokens before each position equal the last ones of the first `length`."""
    where = length[:, None] + jnp.arange(-LONGEST, 0)
    ending = jnp.where(where >= 0, jnp.take_along_axis(tokens, where, axis=1, mode="clip"), -1)
    matches = jnp.zeros_like(tokens)
    for token in ending.T:
        matches = extend(matches, tokens, token)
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
    weight = (learned * same).sum(-1) * jnp.array(BOOST)[matched] + jnp.array(ODDS)[matched]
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
        sampling = sampling if mixed else Sampling()
        base_ids = jnp.broadcast_to(base.ids, base.logits.shape)
        batch, _, width = base.logits.shape
        rows = jnp.arange(batch)
        tokens, matches = history.tokens, match(history.tokens, history.length)
        steps = []
        for k in range(drafts):
            token, matched = candidate(matches, tokens, history.length + k)
            if k < mixed:
                weights, ids = _mix(base.logits[:, k], base_ids[:, k], token, matched)
                index, law = choose(jnp.log(weights), sampling, sample.fold(keys, k))
                token, confidence = ids[rows, index], weights.max(-1)
            else:
                weights = jnp.zeros((batch, width + 1)).at[:, -1].set(1)
                ids = jnp.broadcast_to(token[:, None], weights.shape)
                law, confidence = None if sampling.greedy else weights, jnp.array(ALONE)[matched]
            steps.append((token, confidence, jnp.log(weights), ids, law))
            tokens = tokens.at[rows, history.length + k].set(token, mode="drop")
            matches = extend(matches, tokens, token)
        chain, confidence, logits, ids, law = jax.tree.map(lambda *xs: jnp.stack(xs, 1), *steps)
        length = jnp.cumprod(confidence > 0, axis=1).sum(1)
        return Proposal(chain, length, confidence, logits, ids, law), state
