"""Draft, verify and commit, as pure functions of fixed slots. Plain decoding is the case K = 0."""

import dataclasses
import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp

from specjax.decode.adaptive import Tally, affordable
from specjax.decode.verify import verify, verify_greedy
from specjax.drafters.interface import Commit, Drafter, Drafting, History, Proposal, State
from specjax.ops import sampling as sample
from specjax.ops import top, trees
from specjax.ops.attention import Cache, chain, compact, tree
from specjax.ops.mesh import DATA, MODEL, constrain, replicate
from specjax.settings import Sampling
from specjax.target.decoder import Decoder


@dataclasses.dataclass(frozen=True)
class Rules:
    """What a compiled loop is specialised to, beside its shapes."""

    drafts: int
    sampling: Sampling
    end_tokens: tuple[int, ...]
    min_confidence: float = 0.0


class Models(NamedTuple):
    decoder: Decoder
    drafter: Drafter


class Slots(NamedTuple):
    """One request in each row. The cache holds every token but the last, the anchor."""

    history: History
    limit: jax.Array  # [B]: the length at which the request ends.
    keys: jax.Array  # [B]: the request's own.
    commits: jax.Array  # [B,S]: at each round's anchor, how many tokens the round added...
    widths: jax.Array  # [B,S]: ...and how many it verified.
    caches: list[Cache]
    drafter: State


class Stream(enum.IntEnum):
    """A round's three uses of chance. If two shared a key, the output would be skewed."""

    DRAFTS = 0
    COINS = 1
    REDRAW = 2


def _keys(slots: Slots, stream: Stream) -> jax.Array:
    """Keys follow request and position alone, so neighbours in the batch cannot change them."""
    return sample.fold(sample.fold(slots.keys, slots.history.length), stream)


def _is_end(tokens: jax.Array, rules: Rules) -> jax.Array:
    return (tokens[..., None] == jnp.array(rules.end_tokens, jnp.int32)).any(-1)


def _arranged(models: Models, slots: Slots) -> Slots:
    """On a mesh: caches are split by row and head, and every host can read the rest."""
    mesh = models.decoder.mesh

    def split(part: Cache | jax.Array) -> Cache | jax.Array:
        axes = (DATA, MODEL, None, None) if isinstance(part, Cache) else (DATA,)
        return jax.tree.map(lambda x: constrain(mesh, x, *axes), part)

    large = (slots.caches, slots.drafter)
    caches, drafter = jax.tree.map(split, large, is_leaf=lambda part: isinstance(part, Cache))
    return replicate(mesh, slots._replace(caches=[], drafter=()))._replace(
        caches=caches, drafter=drafter
    )


def empty(models: Models, batch: int, capacity: int) -> Slots:
    tokens = jnp.zeros((batch, capacity), jnp.int32)
    one = jnp.ones(batch, jnp.int32)
    slots = Slots(
        history=History(tokens, one, jnp.zeros(batch, bool)),
        limit=one,
        keys=jax.random.split(jax.random.key(0), batch),
        commits=tokens,
        widths=tokens,
        caches=models.decoder.new_caches(batch, capacity),
        drafter=models.drafter.start(batch, capacity),
    )
    return _arranged(models, slots)


def reset(
    models: Models,
    slot: Slots,
    tokens: jax.Array,
    limit: jax.Array,
    seed: jax.Array,
    index: jax.Array,
) -> Slots:
    """Gives a single slot a new request, whose prompt leads `tokens` [S]. The cache may stay."""
    slot = slot._replace(
        history=History(tokens[None], jnp.ones(1, jnp.int32), jnp.ones(1, bool)),
        limit=limit[None],
        keys=jax.random.fold_in(jax.random.key(seed), index)[None],
        commits=jnp.zeros_like(slot.commits),
        widths=jnp.zeros_like(slot.widths),
        drafter=models.drafter.start(1, len(tokens)),
    )
    return _arranged(models, slot)


def prefill(
    models: Models, slot: Slots, count: jax.Array, is_last: jax.Array, rules: Rules, chunk: int
) -> Slots:
    """Runs a single slot's next `count` ≤ `chunk` prompt tokens. The last picks the anchor."""
    decoder, drafter = models
    tokens, length, _ = slot.history
    span = chain(length - 1, count[None], chunk)
    new = jnp.take_along_axis(tokens, span.positions, axis=1, mode="clip")
    decoded = decoder(new, span, slot.caches, drafter.taps)
    logits = decoder.head(decoded.hidden[:, count - 1][:, None], is_last[None].astype(jnp.int32))
    if rules.sampling.greedy:
        token = sample.argmax(logits[:, 0])
    else:  # No round draws at position 0, and the answer must not depend on the chunks.
        law = sample.distribution(logits[:, 0], rules.sampling)
        token = sample.draw(sample.fold(slot.keys, 0), law)
    length += count
    tokens = jnp.where(is_last, tokens.at[0, length - 1].set(token), tokens)
    history = History(tokens, length, (length < slot.limit) & ~(is_last & _is_end(token, rules)))
    run = jnp.take_along_axis(tokens, span.start[:, None] + jnp.arange(chunk + 1), 1, mode="clip")
    state = drafter.observe(slot.drafter, Commit(decoded.taps, span.start, span.count, run))
    return _arranged(models, slot._replace(history=history, caches=decoded.caches, drafter=state))


def place(models: Models, slots: Slots, slot: Slots, row: jax.Array) -> Slots:
    """Copies a single slot into one row of the batch."""
    placed = jax.tree.map(
        lambda many, one: jax.lax.dynamic_update_slice_in_dim(many, one, row, 0), slots, slot
    )
    return _arranged(models, placed)


def draft(
    models: Models,
    slots: Slots,
    rules: Rules,
    forced: jax.Array | None = None,
    prices: jax.Array | None = None,
) -> tuple[Proposal, State]:
    """The drafter's proposal, less the drafts that are too unlikely or would pass the limit.

    A stepwise drafter's chain can be made to go on from the `forced` tokens [B,K]. `prices`
    [B·K] are an adaptive budget's.
    """
    floor: jax.Array | float = rules.min_confidence
    if prices is not None and rules.drafts:
        floor = jnp.maximum(floor, prices[0])
    drafting = Drafting(rules.drafts, rules.sampling.for_drafts(), floor)
    # With no drafts to make, the drafter only observes.
    propose = type(models.drafter).propose if rules.drafts else Drafter.propose
    given: tuple = (drafting, _keys(slots, Stream.DRAFTS), *(() if forced is None else (forced,)))
    proposal, state = propose(models.drafter, slots.drafter, slots.history, *given)
    likely = (proposal.survival >= rules.min_confidence).sum(1)
    room = slots.limit - slots.history.length - 1
    length = jnp.clip(jnp.minimum(proposal.length, likely), 0, jnp.maximum(room, 0))
    if prices is not None and rules.drafts:
        length = affordable(proposal.survival, length * slots.history.active, prices)
    return proposal._replace(length=length), state


def _judge(
    decoder: Decoder, hidden: jax.Array, proposal: Proposal, slots: Slots, sampling: Sampling
) -> tuple[jax.Array, jax.Array]:
    width = jnp.where(slots.history.active, proposal.length + 1, 0)
    logits = decoder.head(hidden, width)
    if sampling.greedy:
        return verify_greedy(top.best(logits, width, decoder.kernels), proposal)
    toss = jax.vmap(lambda key: jax.random.uniform(key, proposal.tokens.shape[1:]))
    verdict = verify(logits, proposal, sampling, toss(_keys(slots, Stream.COINS)))
    return verdict.accepted, sample.draw(_keys(slots, Stream.REDRAW), verdict.law)


def step(
    models: Models, slots: Slots, prices: jax.Array | None, rules: Rules
) -> tuple[Slots, Tally]:
    """One round: every active slot gains between 1 and K + 1 tokens."""
    decoder, drafter = models
    tokens, length, active = slots.history
    proposal, state = draft(models, slots, rules, prices=prices)

    block = jnp.concatenate([slots.history.anchor[:, None], proposal.tokens], axis=1)
    width = jnp.where(active, proposal.length + 1, 0)
    lines = None if proposal.parents is None else trees.ancestry(proposal.parents)
    start = length - 1
    span = chain(start, width, rules.drafts + 1) if lines is None else tree(start, width, lines)
    hidden, taps, caches = decoder(block, span, slots.caches, drafter.taps)
    accepted, token = _judge(decoder, hidden, proposal, slots, rules.sampling)
    k = jnp.arange(rules.drafts + 1)
    stand = k <= accepted[:, None] if lines is None else trees.take(lines, accepted)
    verified = k < width[:, None]
    counts = (x[:, 1:].sum(0) for x in (verified, verified & stand))
    expected = jnp.where(verified[:, 1:], proposal.survival, 0).sum(dtype=jnp.float32)
    tally = Tally._make([active.sum(), *counts, expected])
    if lines is not None:  # From here on, the accepted path is a chain.
        path, accepted = trees.path_to(lines, accepted)
        block, taps = trees.take(block, path), trees.take(taps, path)
        caches = [compact(cache, start, path, accepted, decoder.kernels) for cache in caches]

    new = jnp.where(k == accepted[:, None], token[:, None], jnp.roll(block, -1, axis=1))
    ends = _is_end(new, rules) & (k <= accepted[:, None])
    count = jnp.where(active, jnp.where(ends, k, accepted[:, None]).min(1) + 1, 0)
    # Rejected drafts stay in the cache, beyond the row's length, until they are overwritten.
    rows, void = jnp.arange(len(tokens)), tokens.shape[1]
    where = jnp.where(k < count[:, None], length[:, None] + k, void)
    slots = slots._replace(
        history=History(
            tokens.at[rows[:, None], where].set(new, mode="drop"),
            length + count,
            active & ~ends.any(1) & (length + count < slots.limit),
        ),
        commits=slots.commits.at[rows, start].add(count),
        widths=slots.widths.at[rows, start].add(width),
        caches=caches,
        drafter=drafter.observe(state, Commit(taps, start, count, jnp.hstack([block[:, :1], new]))),
    )
    return slots, tally


def run(
    models: Models, slots: Slots, rounds: jax.Array, prices: jax.Array | None, rules: Rules
) -> tuple[Slots, Tally]:
    """Up to `rounds` rounds, stopping when a request finishes so that its slot is refilled."""
    began = slots.history.active
    Carry = tuple[jax.Array, Slots, Tally]

    def going(carry: Carry) -> jax.Array:
        return (carry[0] < rounds) & began.any() & (carry[1].history.active == began).all()

    def body(carry: Carry) -> Carry:
        slots, tally = step(models, carry[1], prices, rules)
        return carry[0] + 1, _arranged(models, slots), jax.tree.map(jnp.add, carry[2], tally)

    nothing = Tally._make([jnp.int32(0), *jnp.zeros((2, rules.drafts), jnp.int32), jnp.float32(0)])
    _, slots, tally = jax.lax.while_loop(going, body, (jnp.int32(0), slots, nothing))
    return _arranged(models, slots), replicate(models.decoder.mesh, tally)
