"""The running requests as arrays, one in each row, and how a request comes into a row."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax.decode.choice import Logprobs, choose
from specjax.decode.controls import Controls
from specjax.drafters.interface import Commit, Drafter, History, State
from specjax.ops import sampling as sample
from specjax.ops.mesh import replicate
from specjax.ops.span import Kept, chain
from specjax.ops.state import LayerState, shard_rows
from specjax.ops.trees import take
from specjax.settings import Sampling
from specjax.target.decoder import Decoder


class Models(NamedTuple):
    decoder: Decoder
    drafter: Drafter


@dataclasses.dataclass(frozen=True)
class Program:
    """What a round is compiled for: the number of drafts, and the work that no row needs."""

    drafts: int
    samples: bool = False  # Otherwise every row is greedy, and no distribution is computed.
    samples_drafts: bool = False
    verifies_blocks: bool = False
    walks: bool = False  # Some rows are verified by walking. The other fields are not about them.

    @classmethod
    def serving(cls, drafts: int, rows: Iterable[Sampling], walks: bool = False) -> "Program":
        """The cheapest one for rows with these settings."""
        rows = list(rows)
        sampled = [row for row in rows if not row.greedy]
        return cls(
            drafts,
            samples=bool(sampled),
            samples_drafts=drafts > 0 and any(not row.for_drafts().greedy for row in rows),
            verifies_blocks=drafts > 0 and any(row.block_verification for row in sampled),
            walks=walks,
        )


class Batch(NamedTuple):
    """The layers' states hold every token of a row but the last, the anchor."""

    history: History
    controls: Controls
    round_lengths: jax.Array  # [B,S]: at each round's anchor, how many tokens the round added...
    round_widths: jax.Array  # [B,S]: ...and how many it verified.
    layers: list[LayerState]
    drafter: State
    logprobs: Logprobs | None = None


class Chunk(NamedTuple):
    """Each row's next prompt tokens."""

    count: Any  # [B]
    is_last: Any  # [B]: the row decodes after it.
    chooses: Any  # [B]: it picks the anchor, which the text does not have already.

    @classmethod
    def of(cls, rows: Iterable[tuple[int, bool, bool]]) -> "Chunk":
        """From each row's count, whether it is the last, and whether the text has its anchor."""
        count, is_last, anchored = np.array(list(rows), np.int32).T
        return cls(count, is_last > 0, (is_last > 0) & (anchored == 0))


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
        logprobs=Logprobs.none(rows, capacity, models.decoder.config.vocabulary),
    )
    return sharded(models, batch)


def reset(models: Models, row: Batch, tokens: jax.Array, controls: Controls) -> Batch:
    """Gives every row a new request, whose prompt leads `tokens` [B,S]."""
    row = Batch(
        history=History(tokens, jnp.ones(len(tokens), jnp.int32), jnp.ones(len(tokens), bool)),
        controls=controls,
        round_lengths=jnp.zeros_like(row.round_lengths),
        round_widths=jnp.zeros_like(row.round_widths),
        layers=[state.reset() for state in row.layers],
        drafter=models.drafter.start(*tokens.shape),
        logprobs=row.logprobs,
    )
    return sharded(models, row)


def _first_token(
    decoder: Decoder, row: Batch, logits: jax.Array, length: jax.Array, program: Program
) -> tuple[jax.Array, Batch]:
    """No round draws at position 0, and the answer must not depend on the chunks."""
    controls, keys = row.controls, row.controls.keys(0)
    if program.walks:
        assert row.logprobs
        token = choose(
            logits, controls, row.history.tokens, length, keys, controls.openings, decoder.backend
        )
        given = (jnp.arange(len(length)), length, logits, token, controls.has_logprobs)
        return token, row._replace(logprobs=row.logprobs.record(*given, decoder.backend))
    if program.samples:
        return sample.draw(keys, decoder.backend.distribution(logits, controls.sampler)), row
    return sample.argmax(logits), row


@jax.named_scope("prefill")
def prefill(models: Models, row: Batch, chunk: Chunk, program: Program, size: int) -> Batch:
    """Runs a chunk of at most `size` tokens in each row."""
    decoder, drafter = models
    tokens, length = row.history.tokens, row.history.length
    span = chain(length - 1, chunk.count, size)
    new = jnp.take_along_axis(tokens, span.positions, axis=1, mode="clip")
    decoded = decoder(new, span, row.layers, drafter.taps)
    last = take(decoded.final, chunk.count[:, None] - 1)
    logits = decoder.head(last, chunk.chooses.astype(jnp.int32))[:, 0]
    length += chunk.count
    token, row = _first_token(decoder, row, logits, length - 1, program)

    tokens = jnp.where(
        chunk.chooses[:, None], tokens.at[jnp.arange(len(token)), length - 1].set(token), tokens
    )
    has_ended = chunk.chooses & row.controls.ends(token[:, None])[:, 0]
    text = jnp.take_along_axis(tokens, span.start[:, None] + jnp.arange(size + 1), 1, mode="clip")
    row = row._replace(
        history=History(tokens, length, chunk.is_last & (length < row.controls.limit) & ~has_ended),
        layers=decoder.commit(decoded.states, Kept(span.start, span.count)),
        drafter=drafter.observe(
            row.drafter, Commit(decoded.hidden_states, span.start, span.count, text)
        ),
    )
    return sharded(models, row)


def place(models: Models, batch: Batch, other: Batch, index: jax.Array, source: jax.Array) -> Batch:
    """Copies row `source` of the other batch to row `index`."""

    def copy(many: jax.Array, few: jax.Array) -> jax.Array:
        one = jax.lax.dynamic_slice_in_dim(few, source, 1)
        return jax.lax.dynamic_update_slice_in_dim(many, one, index, 0)

    return sharded(models, jax.tree.map(copy, batch, other))


def halt(models: Models, batch: Batch, index: jax.Array) -> Batch:
    """Makes one row idle."""
    history = batch.history._replace(active=batch.history.active.at[index].set(False))
    return sharded(models, batch._replace(history=history))
