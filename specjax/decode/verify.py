"""Rejection sampling (arXiv 2211.17192, 2302.01318). It knows no model and draws no numbers.

With p the target's distribution and q the draft's, draft y is accepted with probability
min(1, p(y)/q(y)). The token after the accepted ones follows (p − q)₊ if a draft was rejected, and p
if none was. A draft that was not sampled has a one-hot q.

In a tree, siblings are tried in order, each against p without the ones before it. That is the
same as sampling the target at every node and following the child that matches.

Block verification (arXiv 2403.10444) lets a likely draft make up for an unlikely one before it.
With ω₀ = 1 and ω_k = min(1, ω_{k−1} p(y_k)/q(y_k)), the residual after k drafts is
r_k = (ω_k p − q)₊, of mass R_k. The longest prefix whose uniform draw falls below
R_k/(R_k + 1 − ω_k) is accepted, and the next token follows its residual. After a chain, q is 0.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from specjax.drafters.interface import Proposal
from specjax.ops.trees import ancestry, take


class Verdict(NamedTuple):
    accepted: jax.Array  # [B]: the last node accepted. In a chain, that is how many drafts are.
    weights: jax.Array  # [B,V]: the next token is drawn in proportion to these.


def follow(proposal: Proposal, passed: jax.Array) -> jax.Array:
    """[B]: the last node reached by drafts that `passed` [B,K], no two of them siblings."""
    drafts = jnp.arange(passed.shape[1])
    failed = ~passed | (drafts >= proposal.length[:, None])
    if proposal.parents is None:
        return jnp.where(failed, drafts, len(drafts)).min(1, initial=len(drafts))
    blocked = (ancestry(proposal.parents)[:, 1:, 1:] & failed[:, None]).any(-1)
    return jnp.where(blocked, 0, drafts + 1).max(1)


def verify_greedy(best: jax.Array, proposal: Proposal) -> tuple[jax.Array, jax.Array]:
    """`verify` at temperature 0, from the `best` tokens [B,K+1]: accepted [B] and the next [B]."""
    wanted = best[:, :-1] if proposal.parents is None else take(best, proposal.parents)
    accepted = follow(proposal, proposal.tokens == wanted)
    return accepted, take(best, accepted)


def _verify_tree(
    p: jax.Array, proposal: Proposal, parents: jax.Array, uniforms: jax.Array
) -> Verdict:
    rows, drafts = jnp.arange(len(p)), parents.shape[1]
    real = jnp.arange(drafts) < proposal.length[:, None]
    p_draft = p[rows[:, None], parents, proposal.tokens] * real
    elder = (parents[..., None] == parents[:, None]) & jnp.tri(drafts, k=-1, dtype=bool)
    left = 1 - (elder * p_draft[:, None]).sum(-1)  # The mass that its elder siblings leave.
    wins = (uniforms * left < p_draft) & (p_draft > 0)
    accepted = follow(proposal, wins & ~(elder & wins[:, None]).any(-1))
    rejected = jnp.where(real & (parents == accepted[:, None]), proposal.tokens, p.shape[-1])
    p_next = p[rows, accepted]
    residual = p_next.at[rows[:, None], rejected].set(0, mode="drop")
    return Verdict(accepted, jnp.where(residual.sum(-1, keepdims=True) > 0, residual, p_next))


def _verify_block(
    p: jax.Array, q: jax.Array, ratios: jax.Array, length: jax.Array, uniforms: jax.Array
) -> Verdict:
    node = jnp.arange(p.shape[1])
    weights = [jnp.ones(len(p))]
    for ratio in ratios.T:
        weights.append(jnp.minimum(1, weights[-1] * ratio))
    omega = jnp.stack(weights, axis=1)
    residuals = jnp.maximum(omega[..., None] * p - q * (node < length[:, None])[..., None], 0)
    mass = residuals.sum(-1)
    wins = jnp.pad(uniforms, ((0, 0), (1, 0))) * (mass + (1 - omega)) < mass
    accepted = jnp.where(wins & (node <= length[:, None]), node, 0).max(1)
    has_residual = take(mass, accepted)[:, None] > 0
    return Verdict(accepted, jnp.where(has_residual, take(residuals, accepted), take(p, accepted)))


def verify(
    p: jax.Array,  # [B,K+1,V]: the target's distribution after the anchor and after each draft.
    proposal: Proposal,
    uniforms: jax.Array,  # [B,K]: draws from [0, 1).
    blockwise: jax.Array | None = None,  # [B]: the rows whose chains are judged as a whole.
) -> Verdict:
    if proposal.parents is not None:
        return _verify_tree(p, proposal, proposal.parents, uniforms)
    q = (
        jax.nn.one_hot(proposal.tokens, p.shape[-1])
        if proposal.probabilities is None
        else proposal.spread(proposal.probabilities, p.shape[-1])
    )
    p_draft, q_draft = (
        jnp.take_along_axis(own, proposal.tokens[..., None], axis=-1)[..., 0]
        for own in (p[:, :-1], q)
    )
    q = jnp.pad(q, ((0, 0), (0, 1), (0, 0)))

    accepted = follow(proposal, uniforms * q_draft < p_draft)
    p_next, q_next = take(p, accepted), take(q, accepted)
    residual = jnp.maximum(p_next - q_next, 0)
    # Rounding can reject a draft although p equals q, and leave no residual. Then p is right.
    rejected = (accepted < proposal.length) & (residual.sum(-1) > 0)
    verdict = Verdict(accepted, jnp.where(rejected[:, None], residual, p_next))
    if blockwise is None:
        return verdict
    block = _verify_block(p, q, p_draft / jnp.maximum(q_draft, 1e-30), proposal.length, uniforms)
    return Verdict(
        jnp.where(blockwise, block.accepted, verdict.accepted),
        jnp.where(blockwise[:, None], block.weights, verdict.weights),
    )
