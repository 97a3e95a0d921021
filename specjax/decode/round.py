"""A round of speculative decoding, as pure functions. Plain decoding is the case of no drafts."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from specjax.decode.adaptive import RoundCounts, affordable
from specjax.decode.batch import Batch, Models, Program, sharded
from specjax.decode.controls import Stream
from specjax.decode.grammar import Guide
from specjax.decode.verify import verify, verify_greedy
from specjax.decode.walk import noise, walk
from specjax.drafters.interface import (
    Commit,
    Drafter,
    Drafting,
    History,
    Proposal,
    State,
    no_proposal,
)
from specjax.drafters.suffixes import Earlier
from specjax.ops import sampling as sample
from specjax.ops import trees
from specjax.ops.backend import XLA, Backend
from specjax.ops.mesh import replicate
from specjax.ops.span import Kept, Span, chain, tree
from specjax.target.decoder import Decoded, Decoder


class Hints(NamedTuple):
    """What the host adds to a round."""

    prices: Any = None  # [B·K]: an adaptive budget's.
    earlier: Earlier | None = None
    guide: Guide | None = None  # It holds for one round, unless it guides no row.


class Forward(NamedTuple):
    """The target's forward pass over each row's anchor and drafts."""

    tokens: jax.Array  # [B,K+1]
    span: Span
    decoded: Decoded
    logits: jax.Array  # [B,K+1,V]


class Accepted(NamedTuple):
    node: jax.Array  # [B]: the last that is accepted. Node 0 is the anchor.
    next_token: jax.Array  # [B]: the target's own, after it.


def round_keys(batch: Batch, stream: Stream) -> jax.Array:
    return sample.fold(batch.controls.keys(batch.history.length), stream)


def draft(
    drafter: Drafter,
    batch: Batch,
    program: Program,
    hints: Hints = Hints(),
    forced: jax.Array | None = None,  # [B,K]: for replay, the tokens that a chain goes on from.
    backend: Backend = XLA,
) -> tuple[Proposal, State]:
    """The drafter's proposal, less the drafts that are too unlikely or would pass the limit."""
    history, controls, (prices, earlier, guide) = batch.history, batch.controls, hints
    if program.drafts == 0:
        return no_proposal(history), batch.drafter
    floor = controls.min_confidence
    drafting = Drafting(
        program.drafts,
        controls.draft_sampler(history.active) if program.samples_drafts else None,
        floor if prices is None else jnp.maximum(floor, prices[0]),
        earlier,
        backend,
        noise(batch) if program.walks else None,
    )
    keys = round_keys(batch, Stream.DRAFTS)
    shown = history._replace(active=history.active & ~guide.rows) if guide else history
    proposal, state = drafter.propose(batch.drafter, shown, drafting, keys, forced)
    proposal = guide.over(proposal) if guide else proposal
    likely = (proposal.survival >= controls.floors(proposal.survival.shape[1])).sum(1)
    room = jnp.maximum(controls.limit - history.length - 1, 0)
    length = jnp.clip(jnp.minimum(proposal.length, likely), 0, room)
    if prices is not None:
        length = affordable(proposal.survival, length * history.active, prices)
    return proposal._replace(length=length), state


def forward(models: Models, batch: Batch, proposal: Proposal) -> Forward:
    history = batch.history
    tokens = jnp.concatenate([history.anchor[:, None], proposal.tokens], axis=1)
    start, width = history.length - 1, jnp.where(history.active, proposal.length + 1, 0)
    if proposal.parents is None:
        span = chain(start, width, tokens.shape[1])
    else:
        span = tree(start, width, trees.ancestry(proposal.parents))
    decoded = models.decoder(tokens, span, batch.layers, models.drafter.taps)
    return Forward(tokens, span, decoded, models.decoder.head(decoded.final, width))


def accept(
    decoder: Decoder, batch: Batch, proposal: Proposal, passed: Forward, program: Program
) -> Accepted:
    if not program.samples:
        best = decoder.backend.best(passed.logits, passed.span.count)
        return Accepted(*verify_greedy(best, proposal))
    controls = batch.controls
    verdict = verify(
        decoder.backend.distribution(passed.logits, controls.target_sampler(batch.history.active)),
        proposal,
        sample.uniforms(round_keys(batch, Stream.ACCEPTANCE), program.drafts),
        controls.block_verification if program.verifies_blocks else None,
    )
    token = sample.draw(round_keys(batch, Stream.NEXT_TOKEN), verdict.weights)
    return Accepted(verdict.accepted, token)


@jax.named_scope("commit")
def commit(models: Models, batch: Batch, passed: Forward, accepted: Accepted) -> Batch:
    """Adds the accepted drafts and the next token to each row, as far as its first end token."""
    (tokens, length, active), span = batch.history, passed.span
    text, hidden_states = passed.tokens, passed.decoded.hidden_states
    path, depth = None, accepted.node
    if span.mask is not None:  # A tree's accepted path becomes a chain.
        path, depth = trees.path_to(span.mask, accepted.node)
        text, hidden_states = trees.take(text, path), trees.take(hidden_states, path)

    k, depth = jnp.arange(text.shape[1]), depth[:, None]
    new = jnp.where(k == depth, accepted.next_token[:, None], jnp.roll(text, -1, axis=1))
    ends = batch.controls.ends(new) & (k <= depth)
    count = jnp.where(active, jnp.where(ends, k, depth).min(1) + 1, 0)

    rows, nowhere = jnp.arange(len(tokens)), tokens.shape[1]
    where = jnp.where(k < count[:, None], length[:, None] + k, nowhere)
    observed = Commit(hidden_states, span.start, count, jnp.hstack([text[:, :1], new]))
    return batch._replace(
        history=History(
            tokens.at[rows[:, None], where].set(new, mode="drop"),
            length + count,
            active & ~ends.any(1) & (length + count < batch.controls.limit),
        ),
        round_lengths=batch.round_lengths.at[rows, span.start].add(count),
        round_widths=batch.round_widths.at[rows, span.start].add(span.count),
        layers=models.decoder.commit(passed.decoded.states, Kept(span.start, count, path)),
        drafter=models.drafter.observe(batch.drafter, observed),
    )


def _counts(proposal: Proposal, span: Span, accepted: Accepted) -> RoundCounts:
    node = jnp.arange(span.positions.shape[1])
    verified = node < span.count[:, None]
    if span.mask is None:
        on_path = node <= accepted.node[:, None]
    else:
        on_path = trees.take(span.mask, accepted.node)
    return RoundCounts(
        rounds=verified[:, 0].sum(),
        verified=verified[:, 1:].sum(0),
        accepted=(verified & on_path)[:, 1:].sum(0),
        expected=jnp.where(verified[:, 1:], proposal.survival, 0).sum(dtype=jnp.float32),
    )


def one_round(
    models: Models, batch: Batch, hints: Hints, program: Program
) -> tuple[Batch, RoundCounts]:
    """Every active row gains between 1 and K + 1 tokens."""
    backend = models.decoder.backend
    with jax.named_scope("draft"):
        proposal, drafter_state = draft(models.drafter, batch, program, hints, backend=backend)
    with jax.named_scope("target"):
        passed = forward(models, batch, proposal)
    with jax.named_scope("verify"):
        accepted = accept(models.decoder, batch, proposal, passed, program)
    if program.walks:
        walks, allowed = batch.controls.walks, hints.guide.allowed if hints.guide else None
        walked = walk(batch, proposal, passed.logits, allowed, backend)
        accepted = Accepted(
            jnp.where(walks, walked.node, accepted.node),
            jnp.where(walks, walked.token, accepted.next_token),
        )
        batch = batch._replace(logprobs=walked.logprobs)
    batch = commit(models, batch._replace(drafter=drafter_state), passed, accepted)
    return batch, _counts(proposal, passed.span, accepted)


class _Loop(NamedTuple):
    done: jax.Array  # []
    batch: Batch
    counts: RoundCounts


def run(
    models: Models, batch: Batch, rounds: jax.Array, hints: Hints, program: Program
) -> tuple[Batch, RoundCounts]:
    """Up to `rounds` rounds. It stops when a request finishes, so that its row can be refilled."""
    began = batch.history.active

    def going(loop: _Loop) -> jax.Array:
        return (loop.done < rounds) & began.any() & (loop.batch.history.active == began).all()

    def body(loop: _Loop) -> _Loop:
        batch, counts = one_round(models, loop.batch, hints, program)
        counts = jax.tree.map(jnp.add, loop.counts, counts)
        return _Loop(loop.done + 1, sharded(models, batch), counts)

    first = _Loop(jnp.int32(0), batch, RoundCounts.none(program.drafts))
    last = jax.lax.while_loop(going, body, first)
    return sharded(models, last.batch), replicate(models.decoder.mesh, last.counts)
