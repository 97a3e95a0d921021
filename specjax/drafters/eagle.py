"""EAGLE-3 (arXiv 2503.01840): one layer that drafts a token at a time.

Row t pairs a feature f = W [h_t¹; …; h_tᶠ] of the target's taps with the embedding e of token
t + 1, at position t, and predicts token t + 2:

    u = f + W_O Attention([N(e); N(f)]),   f′ = u + SwiGLU(N(u)),   logits = U N(f′).

The next row takes f′ and the drafted token. Once the target has run a position, its row is
written again from the true taps.

Two options are ours, for small targets and short training. `standardized` centres and scales each
tapped channel. `primed` adds P N(e) to u: otherwise a row learns which token it follows only
through the target's few, narrow value heads.

The paper's training unrolls every row of a sequence. With one layer, a row's keys and values do
not depend on other rows, so unrolling only those before chosen anchors gives the same for them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from specjax.drafters.blueprint import Blueprint, EagleConfig
from specjax.drafters.interface import Commit, History
from specjax.drafters.learned import Learned, Standardizer, fed
from specjax.drafters.stepwise import Cursor, Level, Scores
from specjax.ops.linear import Linear
from specjax.ops.norm import Norm
from specjax.ops.span import chain, tree
from specjax.ops.state import KVCache
from specjax.ops.trees import take
from specjax.ops.weights import Reader, Source
from specjax.target.layers import Layer
from specjax.target.loading import Target


class EagleNetwork(nnx.Module):
    def __init__(self, source: Source, config: EagleConfig) -> None:
        self.config, shape = config, config.decoder
        width, epsilon, taps = shape.width, shape.epsilon, len(config.taps)
        self.standardize = Standardizer(source, taps, width) if config.standardized else None
        self.joint_norm = (
            Norm(source, "input_norm", taps * width, epsilon) if config.joint_norm else None
        )
        self.tap_norms = nnx.List(
            Norm(source, f"fc_norm.{tap}", width, epsilon) for tap in range(taps * config.tap_norms)
        )
        self.fuse = Linear(source, {"fc": width}, taps * width)
        self.layer = Layer(source.scope("layers.0"), shape, shape.windows[0], inputs=2 * width)
        self.primer = Linear(source, {"primer.proj": width}, width) if config.primed else None
        self.feature_norm = Norm(source, "layers.0.hidden_norm", width, epsilon)
        self.norm = Norm(source, "norm", width, epsilon)

    def angles(self, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.config.decoder.rotary(positions, self.config.decoder.head_dim)

    def read(self, taps: jax.Array, count: jax.Array | None = None) -> jax.Array:
        """Features [B,T,D] of taps [B,T,F,D]."""
        taps = self.standardize(taps) if self.standardize else taps
        x = taps.reshape(*taps.shape[:2], -1)
        x = self.joint_norm(x) if self.joint_norm else x
        if self.tap_norms:
            parts = zip(self.tap_norms, jnp.split(x, len(self.tap_norms), axis=-1), strict=True)
            x = jnp.concatenate([norm(part) for norm, part in parts], axis=-1)
        return self.fuse(x, count)

    def project(
        self, feature: jax.Array, embedded: jax.Array, count: jax.Array | None = None, skip: int = 0
    ) -> jax.Array:
        pair = [self.layer.attention_norm(embedded), self.feature_norm(feature)]
        return self.layer.qkv(jnp.concatenate(pair, axis=-1), count, skip=skip)

    def finish(
        self,
        feature: jax.Array,
        embedded: jax.Array,
        mixed: jax.Array,
        count: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """What the next row takes, and what the head reads."""
        residual = self.feature_norm(feature) if self.config.normed_residual else feature
        if self.primer:
            residual = self.primer(
                embedded, count, norm=self.layer.attention_norm, residual=residual
            )
        x = self.layer.finish(residual, mixed, count)
        normed = self.norm(x)
        return (
            normed if self.config.normed_feedback else x,
            normed if self.config.output_norm else x,
        )


class EagleState(NamedTuple):
    cache: KVCache
    newest: jax.Array  # [B,D]: the feature just before the anchor.


class EagleDrafter(Learned):
    max_budget = None

    def __init__(
        self, blueprint: Blueprint, read: Reader, target: Target, trainable: bool = False
    ) -> None:
        super().__init__(blueprint, read, target, trainable)
        assert isinstance(blueprint.network, EagleConfig)
        self.network = EagleNetwork(target.source(read, trainable), blueprint.network)

    def start(self, batch: int, capacity: int) -> EagleState:
        dtype, width = self.embedding.dtype, self.network.config.decoder.width
        cache = self.network.layer.attention.new_cache(batch, capacity, dtype)
        return EagleState(cache, jnp.zeros((batch, width), dtype))

    def observe(self, state: EagleState, commit: Commit) -> EagleState:
        network, count = self.network, commit.count
        features = network.read(commit.hidden_states, count)
        span = chain(commit.start, count, features.shape[1])
        kv = network.project(features, self.embedding(commit.tokens[:, 1:]), count, skip=1)
        _, cache = network.layer.attention(kv, state.cache, span, network.angles(span.positions))
        return EagleState(
            cache, jnp.where(count[:, None] > 0, take(features, count - 1), state.newest)
        )

    def begin(self, state: EagleState, history: History, depth: int, width: int) -> Cursor:
        """A tree's nodes share the projections of all nodes so far."""
        size = (len(history.length), depth * width, sum(self.network.layer.qkv.sizes))
        shared = jnp.zeros(size, state.newest.dtype) if width > 1 else ()
        return Cursor(state, shared, jnp.repeat(state.newest[:, None], width, axis=1))

    def expand(self, cursor: Cursor, history: History, level: Level) -> tuple[Scores, Cursor]:
        network, width, shared = self.network, level.tokens.shape[1], cursor.shared
        embedded = self.embedding(level.tokens)
        qkv = network.project(cursor.nodes, embedded, level.count)
        start, first = history.length - 2, 0 * level.depth  # The anchor's row is the one before it.
        if width == 1 or level.ancestry is None:
            span = chain(start + level.depth, level.count, 1)
        else:  # The KV cache cannot be masked, so the earlier levels go through attention again.
            first = level.depth * width
            qkv = shared = jax.lax.dynamic_update_slice_in_dim(shared, qkv, first, axis=1)
            span = tree(start, (first + level.count) * (level.count > 0), level.ancestry)
        angles = network.angles(span.positions)
        mixed, cache = network.layer.attention(qkv, cursor.state.cache, span, angles)
        mixed = jax.lax.dynamic_slice_in_dim(mixed, first, width, axis=1)
        features, states = network.finish(cursor.nodes, embedded, mixed, level.count)
        scores = self.scores(self.head(states, level.count), level)
        return scores, Cursor(cursor.state._replace(cache=cache), shared, features)

    def unroll(
        self, tokens: jax.Array, taps: jax.Array, anchors: jax.Array, rematerialize: bool = False
    ) -> jax.Array:
        network, attention, steps = self.network, self.network.layer.attention, self.trained_drafts
        features = network.read(taps.astype(self.embedding.dtype))
        kv = network.project(features, self.embedding(jnp.roll(tokens, -1, axis=1)), skip=1)
        context = attention.split(kv, network.angles(jnp.arange(tokens.shape[1])))[1:]

        def advance(carry: tuple, given: tuple[jax.Array, jax.Array]) -> tuple[tuple, jax.Array]:
            (feature, own), (step, token) = carry, given
            position, embedded = anchors[..., None] - 1 + step, self.embedding(token[..., None])
            qkv = network.project(feature, embedded)
            query, *new = attention.split(qkv, network.angles(position))
            own = tuple(x.at[:, :, step].set(y[:, :, 0]) for x, y in zip(own, new, strict=True))
            behind = step - jnp.arange(steps)[None]
            sees = (behind >= 0) & (behind < (attention.window or steps))
            mixed = attention.over_blocks(query, own, sees, context, anchors - 1, position)
            feature, state = network.finish(feature, embedded, mixed)
            return (feature, own), state[:, :, 0]

        empty = jnp.zeros((*anchors.shape, steps, *context[0].shape[2:]), features.dtype)
        first = (take(features, anchors - 1)[:, :, None], (empty, empty))
        given = (jnp.arange(steps), jnp.moveaxis(fed(tokens, anchors, steps), 2, 0))
        _, states = jax.lax.scan(
            jax.checkpoint(advance) if rematerialize else advance, first, given
        )
        return jnp.moveaxis(states, 0, 2)
