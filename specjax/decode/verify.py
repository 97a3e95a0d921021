"""The acceptance rule (arXiv 2211.17192, 2302.01318). It knows no model and draws no numbers.

With p the target's law and q the draft's, draft y is accepted with probability min(1, p(y)/q(y)).
The token after the accepted ones follows (p − q)₊ if a draft was rejected, and p if none was. A
draft that was not sampled has a one-hot q.

In a tree, siblings are tried in order, each against p without the ones before it. That is the
same as sampling the target at every node and following the child that matches.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from specjax.drafters.interface import Proposal
from specjax.ops import sampling as sample
from specjax.ops.trees import ancestry, take
from specjax.settings import Sampling


class Verdict(NamedTuple):
    accepted: jax.Array  # [B]: the last node that stands. In a chain, that is how many drafts do.
    law: jax.Array  # [B,V]: the next token is drawn in proportion to this.


def follow(proposal: Proposal, passed: jax.Array) -> jax.Array:
    """[B]: the last node reached by drafts that `passed` [B,K], no two of them siblings."""
    drafts = jnp.arange(passed.shape[1])
    failed = ~passed | (drafts >= proposal.length[:, None])
    if proposal.parents is None:
        return jnp.where(failed, drafts, len(drafts)).min(1, initial=len(drafts))
    blocked = (ancestry(proposal.parents)[:, 1:, 1:] & failed[:, None]).any(-1)
    return jnp.where(blocked, 0, drafts + 1).max(1)


def verify_greedy(logits: jax.Array, proposal: Proposal) -> tuple[jax.Array, jax.Array]:
    """`verify` at temperature 0, without its distributions: accepted [B] and the next token [B]."""
    best = sample.argmax(logits)
    wanted = best[:, :-1] if proposal.parents is None else take(best, proposal.parents)
    accepted = follow(proposal, proposal.tokens == wanted)
    return accepted, take(best, accepted)


def _verify_tree(p: jax.Array, proposal: Proposal, parents: jax.Array, coins: jax.Array) -> Verdict:
    rows, drafts = jnp.arange(len(p)), parents.shape[1]
    real = jnp.arange(drafts) < proposal.length[:, None]
    chance = p[rows[:, None], parents, proposal.tokens] * real
    elder = (parents[..., None] == parents[:, None]) & jnp.tri(drafts, k=-1, dtype=bool)
    wins = (coins * (1 - (elder * chance[:, None]).sum(-1)) < chance) & (chance > 0)
    accepted = follow(proposal, wins & ~(elder & wins[:, None]).any(-1))
    rejected = jnp.where(real & (parents == accepted[:, None]), proposal.tokens, p.shape[-1])
    p_next = p[rows, accepted]
    residual = p_next.at[rows[:, None], rejected].set(0, mode="drop")
    return Verdict(accepted, jnp.where(residual.sum(-1, keepdims=True) > 0, residual, p_next))


def verify(logits: jax.Array, proposal: Proposal, sampling: Sampling, coins: jax.Array) -> Verdict:
    """Judges K drafts by the target's `logits` [B,K+1,V] and `coins` [B,K], uniform on [0, 1)."""
    batch, _, vocabulary = logits.shape
    p = sample.distribution(logits, sampling)
    if proposal.parents is not None:
        return _verify_tree(p, proposal, proposal.parents, coins)
    q = (
        jax.nn.one_hot(proposal.tokens, vocabulary)
        if proposal.probabilities is None
        else proposal.spread(proposal.probabilities, vocabulary)
    )
    p_draft, q_draft = (
        jnp.take_along_axis(law, proposal.tokens[..., None], axis=-1)[..., 0]
        for law in (p[:, :-1], q)
    )
    accepted = follow(proposal, coins * q_draft < p_draft)
    rows = jnp.arange(batch)
    p_next, q_next = p[rows, accepted], jnp.pad(q, ((0, 0), (0, 1), (0, 0)))[rows, accepted]
    residual = jnp.maximum(p_next - q_next, 0)
    # Rounding can reject a draft although p equals q, and leave no residual. Then p is right.
    rejected = (accepted < proposal.length) & (residual.sum(-1) > 0)
    return Verdict(accepted, jnp.where(rejected[:, None], residual, p_next))
