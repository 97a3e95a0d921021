"""The running requests as arrays, one in each row, and how a request comes into a row."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax.drafters.interface import Commit, Drafter, History, State
from specjax.ops import sampling as sample
from specjax.ops.mesh import replicate
from specjax.ops.sampling import Sampler
from specjax.ops.span import Kept, chain
from specjax.ops.state import LayerState, shard_rows
from specjax.settings import Decoding
from specjax.target.decoder import Decoder
from specjax.target.loading import Target


class Models(NamedTuple):
    decoder: Decoder
    drafter: Drafter


class Stream(enum.IntEnum):
    """A round's three uses of random numbers. If two shared a key, the output would be skewed."""

    DRAFTS = 0
    ACCEPTANCE = 1
    NEXT_TOKEN = 2


class Controls(NamedTuple):
    """Each request's own settings. They are values, so that no change of them compiles anything."""

    seed: Any  # [B]
    number: Any  # [B]: the request's.
    limit: Any  # [B]: the length at which the request ends.
    is_end: Any  # [B,V]: the end tokens.
    sampler: Sampler
    draft_temperature: Any  # [B]
    block_verification: Any  # [B]
    min_confidence: Any  # [B]

    def keys(self, position: jax.Array | int) -> jax.Array:
        """[B]. They follow request and position alone, so neighbours cannot change them."""
        return sample.fold(sample.fold(jax.vmap(jax.random.key)(self.seed), self.number), position)

    def ends(self, tokens: jax.Array) -> jax.Array:
        """Which of `tokens` [B,T] end their request."""
        return jnp.take_along_axis(self.is_end, tokens, axis=1, mode="clip")

    def target_sampler(self, active: jax.Array) -> Sampler:
        """With the cheapest settings in idle rows, since a batch pays for its dearest."""
        plain = Sampler(temperature=1, top_k=0, top_p=1)
        return jax.tree.map(lambda own, idle: jnp.where(active, own, idle), self.sampler, plain)

    def draft_sampler(self, active: jax.Array) -> Sampler:
        temperature = jnp.where(active, self.draft_temperature, 1)
        return self.target_sampler(active)._replace(temperature=temperature)


def min_confidence(decoding: Decoding, target: Target) -> float:
    """The probability below which a draft is not verified."""
    given = decoding.min_confidence
    return target.backend.tuning.min_confidence if given is None else given


def controls(
    target: Target, decoding: Decoding, number: int, prompt_length: int, end_tokens: Sequence[int]
) -> Controls:
    """Of one row, on the host."""
    row = Controls(
        seed=np.uint32(decoding.seed),
        number=np.uint32(number),
        limit=np.int32(min(prompt_length + decoding.max_new_tokens, target.context)),
        is_end=np.isin(np.arange(target.config.vocabulary), end_tokens),
        sampler=Sampler.of(decoding.sampling),
        draft_temperature=Sampler.of(decoding.sampling.for_drafts()).temperature,
        block_verification=np.bool_(decoding.sampling.block_verification),
        min_confidence=np.float32(min_confidence(decoding, target)),
    )
    return jax.tree.map(lambda value: value[None], row)


class Batch(NamedTuple):
    """The layers' states hold every token of a row but the last, the anchor."""

    history: History
    controls: Controls
    round_lengths: jax.Array  # [B,S]: at each round's anchor, how many tokens the round added...
    round_widths: jax.Array  # [B,S]: ...and how many it verified.
    layers: list[LayerState]
    drafter: State


def sharded(models: Models, batch: Batch) -> Batch:
    """On a mesh, the states are split and every host can read the rest."""
    mesh = models.decoder.mesh
    layers, drafter = shard_rows(mesh, (batch.layers, batch.drafter))
    rest = replicate(mesh, batch._replace(layers=[], drafter=()))
    return rest._replace(layers=layers, drafter=drafter)


def empty(models: Models, one: Controls, rows: int, capacity: int) -> Batch:
    """A batch of idle rows, each with room for `capacity` positions."""
    zeros = jnp.zeros((rows, capacity), jnp.int32)
    batch = Batch(
        history=History(zeros, jnp.ones(rows, jnp.int32), jnp.zeros(rows, bool)),
        controls=jax.tree.map(lambda x: jnp.repeat(x, rows, axis=0), one),
        round_lengths=zeros,
        round_widths=zeros,
        layers=models.decoder.new_states(rows, capacity),
        drafter=models.drafter.start(rows, capacity),
    )
    return sharded(models, batch)


def reset(models: Models, row: Batch, tokens: jax.Array, controls: Controls) -> Batch:
    """Gives a batch of one row a new request, whose prompt leads `tokens` [S]."""
    row = Batch(
        history=History(tokens[None], jnp.ones(1, jnp.int32), jnp.ones(1, bool)),
        controls=controls,
        round_lengths=jnp.zeros_like(row.round_lengths),
        round_widths=jnp.zeros_like(row.round_widths),
        layers=[state.reset() for state in row.layers],
        drafter=models.drafter.start(1, len(tokens)),
    )
    return sharded(models, row)


def prefill(
    models: Models, row: Batch, count: jax.Array, is_last: jax.Array, samples: bool, chunk: int
) -> Batch:
    """Runs one row's next `count` ≤ `chunk` prompt tokens. The last chunk picks the anchor."""
    decoder, drafter = models
    tokens, length, _ = row.history
    span = chain(length - 1, count[None], chunk)
    new = jnp.take_along_axis(tokens, span.positions, axis=1, mode="clip")
    decoded = decoder(new, span, row.layers, drafter.taps)
    logits = decoder.head(decoded.final[:, count - 1][:, None], is_last[None].astype(jnp.int32))
    if samples:  # No round draws at position 0, and the answer must not depend on the chunks.
        probabilities = sample.distribution(logits[:, 0], row.controls.sampler)
        token = sample.draw(row.controls.keys(0), probabilities)
    else:
        token = sample.argmax(logits[:, 0])

    length += count
    tokens = jnp.where(is_last, tokens.at[0, length - 1].set(token), tokens)
    has_ended = is_last & row.controls.ends(token[:, None])[:, 0]
    text = jnp.take_along_axis(tokens, span.start[:, None] + jnp.arange(chunk + 1), 1, mode="clip")
    row = row._replace(
        history=History(tokens, length, (length < row.controls.limit) & ~has_ended),
        layers=decoder.commit(decoded.states, Kept(span.start, span.count)),
        drafter=drafter.observe(
            row.drafter, Commit(decoded.hidden_states, span.start, span.count, text)
        ),
    )
    return sharded(models, row)


def place(models: Models, batch: Batch, row: Batch, index: jax.Array) -> Batch:
    """Copies a batch of one row into the batch."""
    placed = jax.tree.map(
        lambda many, one: jax.lax.dynamic_update_slice_in_dim(many, one, index, 0), batch, row
    )
    return sharded(models, placed)


def halt(models: Models, batch: Batch, index: jax.Array) -> Batch:
    """Makes one row idle."""
    history = batch.history._replace(active=batch.history.active.at[index].set(False))
    return sharded(models, batch._replace(history=history))
