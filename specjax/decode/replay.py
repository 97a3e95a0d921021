"""Scores any number of drafters on one recorded answer, without running the target again.

A draft that is not sampled stands while it equals the record. A sampled chain, teacher-forced along
the record, accepts recorded token x with probability min(1, q(x)/p(x)): given its output, that is
the law of token-wise verification. In block verification, k drafts stand with probability
min(1, r₁, …, r_k), where r_j is the product of q/p over the first j.

A round is scored from every anchor, so the rounds of any budget up to the given one can be read
off. That takes a drafter whose proposal depends on the text alone, not on where earlier rounds
ended.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax.decode import loop
from specjax.decode.engine import Engine, Request
from specjax.decode.verify import follow
from specjax.drafters.interface import Commit, Drafter, History, Proposal
from specjax.drafters.recorder import Recorder
from specjax.drafters.stepwise import Stepwise
from specjax.ops import sampling as sample
from specjax.ops import trees
from specjax.ops.linear import Linear
from specjax.ops.platform import on_cpu
from specjax.settings import Decoding, Sampling
from specjax.target.loading import Target

_CHUNK = 64  # Positions a call.
_ENTROPY_TOKENS = 64  # The study's entropy is over this many of the likeliest.


class Record(NamedTuple):
    number: int  # The request's.
    tokens: np.ndarray  # [n]: the prompt, then the answer.
    chance: np.ndarray  # [answer]: p of each token.
    entropy: np.ndarray  # [answer]: of the target at temperature 1, where each was chosen.
    taps: Mapping[int, np.ndarray]  # [n − 1,D] by layer, unrounded.

    @property
    def start(self) -> int:
        return len(self.tokens) - len(self.chance)

    @property
    def answer(self) -> np.ndarray:
        return self.tokens[self.start :]


class Replay(NamedTuple):
    """[answer − 1]: of a round whose anchor is each token of the answer but the last."""

    accepted: np.ndarray  # Those past the answer's end mean nothing.
    drafted: np.ndarray


def _window(rows: Sequence[np.ndarray], starts: Iterable[int], size: int) -> np.ndarray:
    """[B,size,...]: each row from its start, then zeros."""
    window = np.zeros((len(rows), size, *rows[0].shape[1:]), rows[0].dtype)
    for own, row, start in zip(window, rows, starts, strict=False):
        piece = row[start : start + size]
        own[: len(piece)] = piece
    return window


@functools.partial(jax.jit, static_argnames="sampling")
def _measure(
    head: Linear, hidden: jax.Array, tokens: jax.Array, count: jax.Array, sampling: Sampling
) -> tuple[jax.Array, jax.Array]:
    logits = head(hidden, count[None])[0].astype(jnp.float32)
    top = jax.lax.top_k(jax.nn.softmax(logits), min(_ENTROPY_TOKENS, logits.shape[-1]))[0]
    chance = trees.take(sample.distribution(logits, sampling), tokens[0])
    return chance, jax.scipy.special.entr(top).sum(-1)


def _by_layer(target: Target, layers: Sequence[int], state: np.ndarray) -> dict[int, np.ndarray]:
    return {layer: state[:, i].astype(target.dtype) for i, layer in enumerate(layers)}


def record(
    target: Target, requests: Sequence[Request], decoding: Decoding, taps: Sequence[int]
) -> Iterator[Record]:
    """Decodes plainly, and yields the records as they finish."""
    layers, width = (*taps, target.config.layers), target.config.width
    longest = max(len(request.prompt) for request in requests)
    rows, memory = (8, 2**30) if on_cpu() else (64, 2**34)
    fitting = memory // (4 * (longest + decoding.max_new_tokens) * len(layers) * width)
    engine = Engine(
        target,
        Recorder(layers, width, exact=True),
        decoding,
        longest_prompt=longest,
        concurrency=max(1, min(rows, fitting)),
    )
    for answer in engine.run(requests, keep_drafter_state=True):
        start, new = len(answer.request.prompt), np.array(answer.token_ids, np.int32)
        found = _by_layer(target, layers, answer.drafter_state[: start + len(new) - 1])
        measured = [
            _measure(
                target.decoder.head,
                _window([found[layers[-1]]], [start - 1 + done], _CHUNK),
                _window([new], [done], _CHUNK),
                np.int32(min(_CHUNK, len(new) - done)),
                decoding.sampling,
            )
            for done in range(0, len(new), _CHUNK)
        ]
        chance, entropy = np.hstack(measured)[:, : len(new)]
        tokens = np.array([*answer.request.prompt, *new], np.int32)
        yield Record(answer.request.number, tokens, chance, entropy, {t: found[t] for t in taps})


def with_taps(target: Target, own: Record, taps: Sequence[int]) -> Record:
    """Adds taps that were not recorded, by one pass of the target."""
    run = own.tokens[:-1].tolist()
    recorder = Recorder(tuple(taps), target.config.width, exact=True)
    engine = Engine(target, recorder, Decoding(1), longest_prompt=len(run))
    state = np.asarray(engine.admit(Request(0, run)).drafter)[0, : len(run)]
    return own._replace(taps={**own.taps, **_by_layer(target, taps, state)})


def accepted_drafts(
    proposal: Proposal, text: jax.Array, p: jax.Array, sampling: Sampling, coins: jax.Array
) -> jax.Array:
    """[B]: the drafts that stand, given the `text` [B,K] to come, and each token's p and coin."""
    if proposal.parents is not None:
        depth = trees.ancestry(proposal.parents).sum(-1) - 1
        passed = proposal.tokens == trees.take(text, depth[:, 1:] - 1)
        return trees.take(depth, follow(proposal, passed))
    if proposal.probabilities is None:
        return follow(proposal, proposal.tokens == text)
    q = (proposal.probabilities * (proposal.ids == text[..., None])).sum(-1)
    if sampling.block_verification:
        return follow(proposal, coins[:, :1] < jnp.cumprod(q / jnp.maximum(p, 1e-30), axis=1))
    return follow(proposal, p * coins < q)


@functools.partial(jax.jit, donate_argnums=1)
def _observe(
    drafter: Drafter, slots: loop.Slots, taps: jax.Array, start: jax.Array, count: jax.Array
) -> loop.Slots:
    where = start[:, None] + jnp.arange(taps.shape[1] + 1)
    tokens = jnp.take_along_axis(slots.history.tokens, where, axis=1, mode="clip")
    return slots._replace(
        drafter=drafter.observe(slots.drafter, Commit(taps, start, count, tokens))
    )


@functools.partial(jax.jit, static_argnames="rules", donate_argnums=1)
def _score(
    drafter: Drafter,
    slots: loop.Slots,
    taps: jax.Array,  # [B,T,F,D], from the anchor on.
    text: jax.Array,  # [B,T+K]: the tokens after the anchor...
    chance: jax.Array,  # [B,T+K]: ...and their p.
    count: jax.Array,  # [B]: anchors among the T.
    rules: loop.Rules,
) -> loop.Slots:
    """Leaves each anchor's accepted drafts in `commits`, and its verified ones in `widths`."""
    rows = jnp.arange(len(text))
    forces = isinstance(drafter, Stepwise) and not rules.sampling.for_drafts().greedy

    def advance(t: jax.Array, slots: loop.Slots) -> loop.Slots:
        (tokens, length, _), active = slots.history, t < count
        slots = slots._replace(history=History(tokens, length, active))
        coming, p = (jax.lax.dynamic_slice_in_dim(x, t, rules.drafts, 1) for x in (text, chance))
        models = loop.Models(None, drafter)  # type: ignore[arg-type]
        proposal, state = loop.draft(models, slots, rules, coming if forces else None)
        assert forces or proposal.probabilities is None, "sampled drafts must be stepwise"
        keys = sample.fold(sample.fold(slots.keys, length), loop.Stream.COINS)
        coins = jax.vmap(lambda key: jax.random.uniform(key, (rules.drafts,)))(keys)
        accepted = accepted_drafts(proposal, coming, p, rules.sampling, coins)
        # The drafter is shown the record a token at a time, so that it cannot read ahead.
        tokens = tokens.at[rows, length].set(coming[:, 0])
        slots = slots._replace(
            history=History(tokens, length + active, active),
            commits=slots.commits.at[rows, length - 1].set(accepted),
            widths=slots.widths.at[rows, length - 1].set(proposal.length),
            drafter=state,
        )
        return _observe(drafter, slots, taps[:, t, None], length - 1, active.astype(jnp.int32))

    return jax.lax.fori_loop(0, count.max(), advance, slots)


@functools.partial(jax.jit, static_argnames="capacity")
def _start(
    drafter: Drafter,
    history: History,
    limit: jax.Array,
    seed: jax.Array,
    numbers: jax.Array,
    capacity: int,
) -> loop.Slots:
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), numbers)
    zeros = jnp.zeros_like(history.tokens)
    return loop.Slots(history, limit, keys, zeros, zeros, [], drafter.start(len(limit), capacity))


def _replay_batch(engine: Engine, records: Sequence[Record], rows: int) -> Iterator[Replay]:
    target, drafter, rules = engine.target, engine.drafter, engine.rules
    live = np.arange(rows) < len(records)
    padded = [*records, *[records[0]] * (rows - len(records))]
    start = np.array([own.start for own in padded], np.int32)
    anchors = np.array([len(own.answer) - 1 for own in padded], np.int32) * live
    needed = max(len(own.tokens) for own in records) + max(engine.budget, drafter.scratch)
    # Few sizes, since each is compiled. The kernels skip what is not filled.
    sizes = (1024 * 4**n if target.kernels else 64 * 2**n for n in itertools.count())
    capacity = next(size for size in sizes if size > needed)
    no_taps = np.zeros((0, 0, target.config.width), target.dtype)
    features = [
        np.stack([own.taps[t] for t in drafter.taps], 1) if drafter.taps else no_taps
        for own in padded
    ]
    known = _window([own.tokens[: own.start + 1] for own in padded], [0] * rows, capacity)
    slots = _start(
        drafter,
        History._make([known, start + 1, live]),
        np.minimum(start + engine.decoding.max_new_tokens, target.config.context),
        np.uint32(engine.decoding.seed),
        np.array([own.number for own in padded], np.uint32),
        capacity,
    )
    for done in range(0, start.max(), _CHUNK):
        first, count = np.minimum(start, done), np.clip(start * live - done, 0, _CHUNK)
        slots = _observe(drafter, slots, _window(features, first, _CHUNK), first, count)
    for done in range(0, anchors.max(), _CHUNK):
        text, chance = (
            _window(part, [done + 1] * rows, _CHUNK + rules.drafts)
            for part in ([own.answer for own in padded], [own.chance for own in padded])
        )
        taps, count = _window(features, start + done, _CHUNK), np.clip(anchors - done, 0, _CHUNK)
        slots = _score(drafter, slots, taps, text, chance, count, rules)
    accepted, drafted = np.array(slots.commits), np.array(slots.widths)
    for row, own in enumerate(records):
        yield Replay(*(x[row, own.start : len(own.tokens) - 1] for x in (accepted, drafted)))


def replay(
    target: Target,
    drafter: Drafter,
    records: Iterable[Record],
    decoding: Decoding,  # That of the records, but for how drafts are chosen.
    budget: int | None = None,
) -> Iterator[Replay]:
    engine = Engine(target, drafter, decoding, longest_prompt=1, budget=budget)
    # The target chooses nothing here, so all its settings share one compilation.
    sampling = dataclasses.replace(decoding.sampling, temperature=0.0)
    engine.rules = dataclasses.replace(engine.rules, sampling=sampling, end_tokens=())
    rows, waiting = 8 if on_cpu() else 32, iter(records)
    while batch := list(itertools.islice(waiting, rows)):
        yield from _replay_batch(engine, batch, rows)
