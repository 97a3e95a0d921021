"""Drafters of one layer that draft a token at a time: EAGLE-3, and MTP heads.

Row t pairs a feature of the target's hidden states at t with the embedding of token t + 1, at
position t, and predicts token t + 2. The next row takes its output and the drafted token. Once the
target has run a position, its row is written again from the true hidden states.

EAGLE-3's training unrolls every row of a sequence. With one layer, a row's keys and values do not
depend on other rows, so unrolling only those before chosen anchors gives the same for them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from specjax.drafters.interface import Commit, History
from specjax.drafters.learned import Learned, fed
from specjax.drafters.stepwise import Cursor, Level, Scores
from specjax.ops.span import Span, chain, tree
from specjax.ops.state import KVCache
from specjax.ops.trees import take
from specjax.target.layers import DecoderLayer

Count = jax.Array | None


class RowNetwork(nnx.Module):
    """A row's work before attention, and after it. Features and embeddings are [...,D]."""

    config: Any
    layer: DecoderLayer

    def read(self, hidden_states: jax.Array, count: Count = None) -> jax.Array:
        """Features [B,T,D] of hidden states [B,T,F,D]."""
        raise NotImplementedError

    def project(
        self, feature: jax.Array, embedded: jax.Array, positions: jax.Array, count: Count = None
    ) -> tuple[jax.Array, Any]:
        """Queries, keys and values, and whatever `finish` needs."""
        raise NotImplementedError

    def keys_and_values(
        self, feature: jax.Array, embedded: jax.Array, positions: jax.Array, count: Count = None
    ) -> jax.Array:
        spec = self.layer.mixer.spec
        qkv, _ = self.project(feature, embedded, positions, count)
        return qkv[..., spec.heads * spec.head_dim :]

    def finish(
        self, carried: Any, mixed: jax.Array, count: Count = None
    ) -> tuple[jax.Array, jax.Array]:
        """What the next row takes, and what the head reads."""
        raise NotImplementedError


class RowState(NamedTuple):
    cache: KVCache
    newest: jax.Array  # [B,D]: the feature just before the anchor.


class Autoregressive(Learned):
    max_budget = None
    network: RowNetwork

    def _attend(self, qkv: jax.Array, cache: KVCache, span: Span) -> tuple[jax.Array, KVCache]:
        mixer = self.network.layer.mixer
        return mixer.attention(qkv, cache, span, mixer.angles(span.positions), mixer.heads)

    def start(self, batch: int, capacity: int) -> RowState:
        dtype, width = self.embedding.dtype, self.network.config.decoder.width
        cache = self.network.layer.mixer.new_state(batch, capacity, dtype)
        return RowState(cache, jnp.zeros((batch, width), dtype))

    def observe(self, state: RowState, commit: Commit) -> RowState:
        network, count = self.network, commit.count
        features = network.read(commit.hidden_states, count)
        span = chain(commit.start, count, features.shape[1])
        embedded = self.embedding(commit.tokens[:, 1:])
        kv = network.keys_and_values(features, embedded, span.positions, count)
        _, cache = self._attend(kv, state.cache, span)
        return RowState(
            cache, jnp.where(count[:, None] > 0, take(features, count - 1), state.newest)
        )

    def begin(self, state: RowState, history: History, depth: int, width: int) -> Cursor:
        """A tree's nodes share the projections of all nodes so far."""
        spec = self.network.layer.mixer.spec
        qkv_width = (spec.heads + 2 * spec.kv_heads) * spec.head_dim
        size = (len(history.length), depth * width, qkv_width)
        shared = jnp.zeros(size, state.newest.dtype) if width > 1 else ()
        return Cursor(state, shared, jnp.repeat(state.newest[:, None], width, axis=1))

    def expand(self, cursor: Cursor, history: History, level: Level) -> tuple[Scores, Cursor]:
        network, width, shared = self.network, level.tokens.shape[1], cursor.shared
        embedded = self.embedding(level.tokens)
        start, first = history.length - 2, 0 * level.depth  # The anchor's row is the one before it.
        position = (start + level.depth)[:, None]
        qkv, carried = network.project(cursor.nodes, embedded, position, level.count)
        if width == 1 or level.ancestry is None:
            span = chain(start + level.depth, level.count, 1)
        else:  # The KV cache cannot be masked, so the earlier levels go through attention again.
            first = level.depth * width
            qkv = shared = jax.lax.dynamic_update_slice_in_dim(shared, qkv, first, axis=1)
            span = tree(start, (first + level.count) * (level.count > 0), level.ancestry)
        mixed, cache = self._attend(qkv, cursor.state.cache, span)
        mixed = jax.lax.dynamic_slice_in_dim(mixed, first, width, axis=1)
        features, states = network.finish(carried, mixed, level.count)
        scores = self.scores(self.head(states, level.count), level)
        return scores, Cursor(cursor.state._replace(cache=cache), shared, features)

    def unroll(
        self,
        tokens: jax.Array,
        taps: jax.Array,
        anchors: jax.Array,
        positions: jax.Array,
        rematerialize: bool = False,
    ) -> jax.Array:
        network, mixer, steps = self.network, self.network.layer.mixer, self.trained_drafts
        features = network.read(taps.astype(self.embedding.dtype))
        start, following = anchors - take(positions, anchors), jnp.roll(tokens, -1, axis=1)
        kv = network.keys_and_values(features, self.embedding(following), positions)
        context = mixer.heads.split(kv, mixer.angles(positions))[1:]

        def advance(carry: tuple, given: tuple[jax.Array, jax.Array]) -> tuple[tuple, jax.Array]:
            (feature, own), (step, token) = carry, given
            place, embedded = anchors[..., None] - 1 + step, self.embedding(token[..., None])
            position = place - start[..., None]
            qkv, carried = network.project(feature, embedded, position)
            query, *new = mixer.heads.split(qkv, mixer.angles(position))
            own = tuple(x.at[:, :, step].set(y[:, :, 0]) for x, y in zip(own, new, strict=True))
            behind = step - jnp.arange(steps)[None]
            sees = (behind >= 0) & (behind < (mixer.spec.window or steps))
            mixed = mixer.attention.over_blocks(
                query, own, sees, context, start, anchors - 1, place
            )
            feature, state = network.finish(carried, mixed)
            return (feature, own), state[:, :, 0]

        empty = jnp.zeros((*anchors.shape, steps, *context[0].shape[2:]), features.dtype)
        first = (take(features, anchors - 1)[:, :, None], (empty, empty))
        given = (jnp.arange(steps), jnp.moveaxis(fed(tokens, anchors, steps), 2, 0))
        body = jax.checkpoint(advance) if rematerialize else advance
        # A loop copies what the backward pass needs, and saves compiling only if it is long.
        _, states = jax.lax.scan(body, first, given, unroll=steps <= 4 and not rematerialize)
        return jnp.moveaxis(states, 0, 2)
