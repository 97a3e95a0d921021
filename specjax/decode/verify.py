"""The acceptance rule (arXiv 2211.17192, 2302.01318). It knows no model and draws no numbers.

With p the target's law and q the draft's, draft y is accepted with probability min(1, p(y)/q(y)).
The token after the accepted ones follows (p − q)₊ if a draft was rejected, and p if none was. A
draft that was not sampled has a one-hot q.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from specjax.drafters.interface import Proposal
from specjax.ops import sampling as sample
from specjax.settings import Sampling


class Verdict(NamedTuple):
    accepted: jax.Array  # [B]: how many drafts stand.
    law: jax.Array  # [B,V]: the next token is drawn in proportion to this.


def _leading(passed: jax.Array, length: jax.Array) -> jax.Array:
    """[B]: the drafts before the first that failed or is void."""
    drafts = passed.shape[1]
    return jnp.minimum(jnp.where(passed, drafts, jnp.arange(drafts)).min(1, initial=drafts), length)


def verify_greedy(logits: jax.Array, proposal: Proposal) -> tuple[jax.Array, jax.Array]:
    """`verify` at temperature 0, without its distributions: accepted [B] and the next token [B]."""
    best = sample.argmax(logits)
    accepted = _leading(proposal.tokens == best[:, :-1], proposal.length)
    return accepted, best[jnp.arange(len(best)), accepted]


def verify(logits: jax.Array, proposal: Proposal, sampling: Sampling, coins: jax.Array) -> Verdict:
    """Judges K drafts by the target's `logits` [B,K+1,V] and `coins` [B,K], uniform on [0, 1)."""
    batch, _, vocabulary = logits.shape
    p = sample.distribution(logits, sampling)
    q = (
        jax.nn.one_hot(proposal.tokens, vocabulary)
        if proposal.probabilities is None
        else proposal.spread(proposal.probabilities, vocabulary)
    )
    p_draft, q_draft = (
        jnp.take_along_axis(law, proposal.tokens[..., None], axis=-1)[..., 0]
        for law in (p[:, :-1], q)
    )
    accepted = _leading(coins * q_draft < p_draft, proposal.length)
    rows = jnp.arange(batch)
    p_next, q_next = p[rows, accepted], jnp.pad(q, ((0, 0), (0, 1), (0, 0)))[rows, accepted]
    residual = jnp.maximum(p_next - q_next, 0)
    # Rounding can reject a draft although p equals q, and leave no residual. Then p is right.
    rejected = (accepted < proposal.length) & (residual.sum(-1) > 0)
    return Verdict(accepted, jnp.where(rejected[:, None], residual, p_next))
