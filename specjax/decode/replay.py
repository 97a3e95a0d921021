"""Scores any number of drafters on one recorded answer, without running the target again.

A draft that is not sampled is accepted while it equals the record. A sampled chain, teacher-forced
along the record, accepts recorded token x with probability min(1, q(x)/p(x)): given its output,
that is what rejection sampling does. In block verification, k drafts are accepted with probability
min(1, r₁, …, r_k), where r_j is the product of q/p over the first j.

A round is scored from every anchor, so the rounds of any budget up to the given one can be read
off. That takes a drafter whose proposal depends on the text alone, not on where earlier rounds
ended.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax.decode.batch import Batch, Program
from specjax.decode.controls import Controls, Stream, controls, stacked
from specjax.decode.requests import Request
from specjax.decode.round import Hints, draft, round_keys
from specjax.decode.rows import paging_for
from specjax.decode.runner import Runner, choose_budget
from specjax.decode.scheduler import Scheduler
from specjax.decode.verify import follow
from specjax.drafters.interface import Commit, Drafter, History, Proposal
from specjax.drafters.recorder import Recorder
from specjax.drafters.stepwise import Stepwise
from specjax.drafters.suffixes import Earlier, hashed, new_table, remember
from specjax.io.errors import require
from specjax.ops import sampling as sample
from specjax.ops import trees
from specjax.ops.linear import Linear
from specjax.ops.sampling import Sampler
from specjax.settings import Decoding
from specjax.target.loading import Target

_CHUNK = 64  # Positions a call.
_ENTROPY_TOKENS = 64  # The study's entropy is over this many of the likeliest.


class Record(NamedTuple):
    number: int  # The request's.
    tokens: np.ndarray  # [n]: the prompt, then the answer.
    probability: np.ndarray  # [answer]: the target's, of each token.
    entropy: np.ndarray  # [answer]: of the target at temperature 1, where each was chosen.
    taps: Mapping[int, np.ndarray]  # [n − 1,D] by layer, unrounded.
    salt: str = ""  # The request's.

    @property
    def start(self) -> int:
        return len(self.tokens) - len(self.probability)

    @property
    def answer(self) -> np.ndarray:
        return self.tokens[self.start :]


class Replay(NamedTuple):
    """[answer − 1]: of a round whose anchor is each token of the answer but the last."""

    accepted: np.ndarray  # Those past the answer's end mean nothing.
    drafted: np.ndarray

    def round_lengths(self) -> list[int]:
        """The tokens that each round of decoding would add."""
        lengths, anchor = [], 0
        while left := len(self.accepted) - anchor:
            lengths.append(min(int(self.accepted[anchor]) + 1, left))
            anchor += lengths[-1]
        return lengths


def _window(rows: Sequence[np.ndarray], starts: Iterable[int], size: int) -> np.ndarray:
    """[B,size,...]: each row from its start, then zeros."""
    window = np.zeros((len(rows), size, *rows[0].shape[1:]), rows[0].dtype)
    for own, row, start in zip(window, rows, starts, strict=False):
        piece = row[start : start + size]
        own[: len(piece)] = piece
    return window


@jax.jit
def _measure(
    head: Linear, hidden: jax.Array, tokens: jax.Array, count: jax.Array, sampler: Sampler
) -> tuple[jax.Array, jax.Array]:
    logits = head(hidden, count[None])[0].astype(jnp.float32)
    top = jax.lax.top_k(jax.nn.softmax(logits), min(_ENTROPY_TOKENS, logits.shape[-1]))[0]
    probability = trees.take(sample.distribution(logits, sampler), tokens[0])
    return probability, jax.scipy.special.entr(top).sum(-1)


def _by_layer(target: Target, layers: Sequence[int], state: np.ndarray) -> dict[int, np.ndarray]:
    return {layer: state[:, i].astype(target.dtype) for i, layer in enumerate(layers)}


def recorded(
    target: Target,  # Its layers are not needed.
    number: int,
    tokens: np.ndarray,  # [n]
    start: int,  # Of the answer.
    layers: Sequence[int],  # The last is the final hidden state's.
    states: np.ndarray,  # [n − 1,layers,D]
    decoding: Decoding,
    measure: bool = True,  # False leaves p and the entropy NaN. Only sampled drafts need p.
) -> Record:
    found, answer = _by_layer(target, layers, states), tokens[start:]
    measured = [
        _measure(
            target.ends.head,
            _window([found[layers[-1]]], [start - 1 + done], _CHUNK),
            _window([answer], [done], _CHUNK),
            np.int32(min(_CHUNK, len(answer) - done)),
            Sampler.of(decoding.sampling),
        )
        if measure
        else np.full((2, _CHUNK), np.nan, np.float32)
        for done in range(0, len(answer), _CHUNK)
    ]
    probability, entropy = np.hstack(measured)[:, : len(answer)]
    return Record(number, tokens, probability, entropy, found)


def record(
    target: Target,
    requests: Sequence[Request],
    decoding: Decoding,
    taps: Sequence[int],
    enough: Callable[[int], bool] = lambda begun: False,  # Asked before each request begins.
) -> Iterator[Record]:
    """Decodes plainly, and yields the records as they finish."""
    layers, width = (*taps, target.config.layers), target.config.width
    longest = max(len(request.prompt) for request in requests)
    tuning = target.backend.tuning
    row_bytes = 4 * (longest + decoding.max_new_tokens) * len(layers) * width
    scheduler = Scheduler(
        target,
        Recorder(layers, width, exact=True),
        decoding,
        longest_prompt=longest,
        concurrency=max(1, min(tuning.record_concurrency, tuning.record_memory // row_bytes)),
        keep_drafter_state=True,
        paging=paging_for([request.prompt for request in requests], target),
    )
    begun = itertools.takewhile(lambda index: not enough(index), range(len(requests)))
    for answer in scheduler.run(requests[index] for index in begun):
        number, prompt = answer.request.number, answer.request.prompt
        tokens = np.array([*prompt, *answer.token_ids], np.int32)
        states = answer.drafter_state[: len(tokens) - 1]
        own = recorded(target, number, tokens, len(prompt), layers, states, decoding)
        yield own._replace(taps={tap: own.taps[tap] for tap in taps}, salt=answer.request.salt)


def with_taps(target: Target, own: Record, taps: Sequence[int]) -> Record:
    """Adds hidden states that were not recorded, by one forward pass of the target."""
    run = own.tokens[:-1].tolist()
    recorder = Recorder(tuple(taps), target.config.width, exact=True)
    runner = Runner(target, recorder, Decoding(1), longest_prompt=len(run))
    state = np.asarray(runner.prefill(Request(0, run)).drafter)[0, : len(run)]
    return own._replace(taps={**own.taps, **_by_layer(target, taps, state)})


def accepted_drafts(
    proposal: Proposal,
    text: jax.Array,  # [B,K]: the tokens to come...
    p: jax.Array,  # [B,K]: ...and the target's probability of each.
    uniforms: jax.Array,  # [B,K]
    blockwise: bool,
) -> jax.Array:
    """[B]: how many drafts are accepted."""
    if proposal.parents is not None:
        depth = trees.ancestry(proposal.parents).sum(-1) - 1
        passed = proposal.tokens == trees.take(text, depth[:, 1:] - 1)
        return trees.take(depth, follow(proposal, passed))
    if proposal.probabilities is None:
        return follow(proposal, proposal.tokens == text)
    q = (proposal.probabilities * (proposal.ids == text[..., None])).sum(-1)
    if blockwise:
        return follow(proposal, uniforms[:, :1] < jnp.cumprod(q / jnp.maximum(p, 1e-30), axis=1))
    return follow(proposal, p * uniforms < q)


@functools.partial(jax.jit, donate_argnums=1)
def _observe(
    drafter: Drafter, batch: Batch, hidden_states: jax.Array, start: jax.Array, count: jax.Array
) -> Batch:
    where = start[:, None] + jnp.arange(hidden_states.shape[1] + 1)
    tokens = jnp.take_along_axis(batch.history.tokens, where, axis=1, mode="clip")
    commit = Commit(hidden_states, start, count, tokens)
    return batch._replace(drafter=drafter.observe(batch.drafter, commit))


@functools.partial(jax.jit, static_argnames="program", donate_argnums=1)
def _score(
    drafter: Drafter,
    batch: Batch,
    hidden_states: jax.Array,  # [B,T,F,D], from the anchor on.
    text: jax.Array,  # [B,T+K]: the tokens after the anchor...
    probabilities: jax.Array,  # [B,T+K]: ...and their p.
    count: jax.Array,  # [B]: anchors among the T.
    hints: Hints,
    program: Program,
) -> Batch:
    """Leaves each anchor's accepted drafts in `round_lengths`, and its drafts in `round_widths`."""
    rows = jnp.arange(len(text))
    forces = isinstance(drafter, Stepwise) and program.samples_drafts

    def advance(t: jax.Array, batch: Batch) -> Batch:
        (tokens, length, _), active = batch.history, t < count
        batch = batch._replace(history=History(tokens, length, active))
        coming = jax.lax.dynamic_slice_in_dim(text, t, program.drafts, 1)
        p = jax.lax.dynamic_slice_in_dim(probabilities, t, program.drafts, 1)
        proposal, state = draft(drafter, batch, program, hints, coming if forces else None)
        assert forces or proposal.probabilities is None, "sampled drafts must be stepwise"
        uniforms = sample.uniforms(round_keys(batch, Stream.ACCEPTANCE), program.drafts)
        accepted = accepted_drafts(proposal, coming, p, uniforms, program.verifies_blocks)
        # The drafter is shown the record a token at a time, so that it cannot read ahead.
        tokens = tokens.at[rows, length].set(coming[:, 0])
        batch = batch._replace(
            history=History(tokens, length + active, active),
            round_lengths=batch.round_lengths.at[rows, length - 1].set(accepted),
            round_widths=batch.round_widths.at[rows, length - 1].set(proposal.length),
            drafter=state,
        )
        shown = hidden_states[:, t, None]
        return _observe(drafter, batch, shown, length - 1, active.astype(jnp.int32))

    return jax.lax.fori_loop(0, count.max(), advance, batch)


@jax.jit
def _start(drafter: Drafter, history: History, each: Controls) -> Batch:
    zeros = jnp.zeros_like(history.tokens)
    return Batch(history, each, zeros, zeros, [], drafter.start(*zeros.shape))


@functools.partial(jax.jit, static_argnames="program")
def _propose(drafter: Drafter, batch: Batch, program: Program) -> Proposal:
    return draft(drafter, batch, program)[0]


def propose_on(
    target: Target,  # Its layers are not needed.
    drafter: Drafter,
    tokens: Sequence[int],  # [n]: the last is the anchor.
    hidden_states: np.ndarray,  # [n − 1,F,D]: of the drafter's taps.
    budget: int,
) -> Proposal:
    """The greedy proposal of a batch of one."""
    size, first = len(tokens), np.zeros(1, np.int32)
    capacity = _capacity(target, size + max(budget, drafter.scratch))
    known = _window([np.array(tokens, np.int32)], [0], capacity)
    each = controls(target, Decoding(budget + 1, min_confidence=0), 0, size, ())
    batch = _start(drafter, History._make([known, first + size, np.ones(1, bool)]), each)
    for done in range(0, size - 1, _CHUNK):
        shown = _window([hidden_states.astype(target.dtype)], [done], _CHUNK)
        batch = _observe(drafter, batch, shown, first + done, first + min(_CHUNK, size - 1 - done))
    return _propose(drafter, batch, Program.serving(budget - 1, [Decoding().sampling]))


def _capacity(target: Target, needed: int) -> int:
    """Of few sizes, since each is compiled. They are far apart where padding is skipped."""
    size, growth = (1024, 4) if target.backend.tuning.skips_padding else (64, 2)
    while size <= needed:
        size *= growth
    return size


def _suffix_table(target: Target, earlier: Iterable[Record]) -> jax.Array:
    table = new_table()
    for own in earlier:
        tokens = _window([own.tokens], [0], _capacity(target, len(own.tokens)))[0]
        table = remember(table, hashed(own.salt), tokens, own.start, len(own.tokens))
    return table


def _replay_batch(
    target: Target,
    drafter: Drafter,
    records: Sequence[Record],
    decoding: Decoding,
    program: Program,
    suffixes: jax.Array | None,
) -> Iterator[Replay]:
    rows = target.backend.tuning.replay_concurrency
    live = np.arange(rows) < len(records)
    padded = [*records, *[records[0]] * (rows - len(records))]
    start = np.array([own.start for own in padded], np.int32)
    anchors = np.array([len(own.answer) - 1 for own in padded], np.int32) * live
    longest = max(len(own.tokens) for own in records)
    capacity = _capacity(target, longest + max(program.drafts + 1, drafter.scratch))
    none = np.zeros((0, 0, target.config.width), target.dtype)
    hidden_states = [
        np.stack([own.taps[t] for t in drafter.taps], 1) if drafter.taps else none for own in padded
    ]
    known = _window([own.tokens[: own.start + 1] for own in padded], [0] * rows, capacity)
    each = [controls(target, decoding, own.number, own.start, (), program.walks) for own in padded]
    salts = np.stack([hashed(own.salt) for own in padded])
    hints = Hints(earlier=None if suffixes is None else Earlier(suffixes, salts))
    batch = _start(drafter, History._make([known, start + 1, live]), stacked(each))
    for done in range(0, start.max(), _CHUNK):
        first, count = np.minimum(start, done), np.clip(start * live - done, 0, _CHUNK)
        batch = _observe(drafter, batch, _window(hidden_states, first, _CHUNK), first, count)
    for done in range(0, anchors.max(), _CHUNK):
        after, size = [done + 1] * rows, _CHUNK + program.drafts
        batch = _score(
            drafter,
            batch,
            _window(hidden_states, start + done, _CHUNK),
            _window([own.answer for own in padded], after, size),
            _window([own.probability for own in padded], after, size),
            np.clip(anchors - done, 0, _CHUNK),
            hints,
            program,
        )
    accepted, drafted = np.array(batch.round_lengths), np.array(batch.round_widths)
    for row, own in enumerate(records):
        yield Replay(*(x[row, own.start : len(own.tokens) - 1] for x in (accepted, drafted)))


def replay(
    target: Target,  # Its layers are not needed.
    drafter: Drafter,
    records: Iterable[Record],
    decoding: Decoding,  # That of the records, but for how drafts are chosen.
    budget: int | None = None,
    walks: bool = False,  # Drafts may foresee the noise of records that `record` sampled.
    earlier: Iterable[Record] | None = None,  # What suffix lookup has seen before each record.
) -> Iterator[Replay]:
    require(
        earlier is not None or not drafter.remembers,
        "Suffix lookup draws on earlier answers, which this replay does not show it. Measure it "
        "with `specjax eval --prompts`, or use ngram.",
    )
    suffixes = _suffix_table(target, earlier or ()) if drafter.remembers else None
    program = Program(
        choose_budget(drafter, budget) - 1,
        samples_drafts=not decoding.sampling.for_drafts().greedy,
        verifies_blocks=decoding.sampling.block_verification,
        walks=walks and not decoding.sampling.greedy,
    )
    waiting = iter(records)
    while some := list(itertools.islice(waiting, target.backend.tuning.replay_concurrency)):
        yield from _replay_batch(target, drafter, some, decoding, program, suffixes)
