"""Verification by walking: decode plainly, and go on for as long as a draft had the same token.

At each node, from the anchor down, the target chooses its token just as it would with no drafts,
with the random numbers of that position in the text. If a child of the node has that token, its
logits are at hand already, and the walk goes on there.

So drafts decide only how far a round gets. Whatever a token's distribution depends on (penalties,
a grammar) is exact, and a seed gives plain decoding's sample with any drafter, budget or batch.
A draft that was not sampled is accepted with probability p, as in rejection sampling. But those
random numbers are known before the round, and a drafter that is shown them does better than that.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from specjax.decode.batch import Batch
from specjax.decode.choice import Logprobs, choose
from specjax.decode.controls import Controls, Stream
from specjax.drafters.interface import Noise, Proposal
from specjax.ops import sampling as sample
from specjax.ops.backend import Backend


class Walk(NamedTuple):
    going: jax.Array  # [B]
    node: jax.Array  # [B]: the last that is accepted.
    token: jax.Array  # [B]: the target's own, after it.
    text: jax.Array  # [B,S]: with the tokens so far...
    length: jax.Array  # [B]: ...which make it this long.
    logprobs: Logprobs


def _keys(controls: Controls, position: jax.Array) -> jax.Array:
    return sample.fold(controls.keys(position), Stream.NEXT_TOKEN)


def noise(batch: Batch) -> Noise:
    controls, length = batch.controls, batch.history.length
    return Noise(
        jnp.where(controls.walks, controls.sampler.temperature, 0),
        lambda depth, tokens: sample.gumbel_at(_keys(controls, length + depth), tokens),
    )


def walk(
    batch: Batch,
    proposal: Proposal,
    logits: jax.Array,  # [B,K+1,V]
    allowed: jax.Array | None,  # [B,K+1,V/8]: by a grammar.
    backend: Backend,
) -> Walk:
    """Of the active rows that walk."""
    size, drafts = proposal.tokens.shape
    draft = jnp.arange(drafts)
    parents = jnp.tile(draft, (size, 1)) if proposal.parents is None else proposal.parents
    parents = jnp.where(draft < proposal.length[:, None], parents, -1)
    at_once = min(size, backend.tuning.walkers or size)

    def step(state: Walk) -> Walk:
        rows = jnp.nonzero(state.going, size=at_once, fill_value=size)[0]
        own = jax.tree.map(lambda x: x[rows], batch.controls)
        node, length, raw = state.node[rows], state.length[rows], logits[rows, state.node[rows]]
        mask = None if allowed is None else allowed[rows, node]
        token = choose(raw, own, state.text[rows], length, _keys(own, length), mask, backend)
        is_next = (parents[rows] == node[:, None]) & (proposal.tokens[rows] == token[:, None])
        child = (is_next * (draft + 1)).max(1, initial=0)
        return Walk(
            state.going.at[rows].set(child > 0),
            state.node.at[rows].max(child),
            state.token.at[rows].set(token),
            state.text.at[rows, length].set(token),
            state.length.at[rows].add(1),
            state.logprobs.record(rows, length, raw, token, own.has_logprobs, backend),
        )

    assert batch.logprobs
    history, anchors = batch.history, jnp.zeros(size, jnp.int32)
    going = history.active & batch.controls.walks
    first = Walk(going, anchors, anchors, history.tokens, history.length, batch.logprobs)
    return jax.lax.while_loop(lambda state: state.going.any(), step, first)
