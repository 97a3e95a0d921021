"""A block backbone, with or without a sequential head, as a drafter."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from specjax.drafters.block_network import Backbone
from specjax.drafters.blueprint import BlockConfig, Blueprint
from specjax.drafters.heads import HeadInput
from specjax.drafters.interface import Commit, Drafting, History, Proposal, choose
from specjax.drafters.learned import Forecast, Learned, fed
from specjax.drafters.stepwise import Cursor, Level, Scores
from specjax.ops.span import Span, chain
from specjax.ops.state import KVCache
from specjax.ops.weights import Reader
from specjax.target.loading import Target


class BlockState(NamedTuple):
    caches: list[KVCache]  # The context's keys and values.
    newest: jax.Array  # [B,D]: the context just before the anchor.


class Unrolled(NamedTuple):
    states: jax.Array  # [B,A,K,D]
    corrections: jax.Array | None  # [B,A,K,R]
    confidence: jax.Array | None  # [B,A,K]


class BlockDrafter(Learned):
    def __init__(
        self, blueprint: Blueprint, read: Reader, target: Target, trainable: bool = False
    ) -> None:
        super().__init__(blueprint, read, target, trainable)
        config = blueprint.network
        assert isinstance(config, BlockConfig)
        self.network = Backbone(target.source(read, trainable), config, sum(self.head.sizes))
        self.budget = self.max_budget = config.drafts + 1
        self.scratch = config.slots

    def _mask(self) -> jax.Array:
        return self.embedding(jnp.int32(self.network.config.mask_token))

    def _memory(self, batch: int, width: int) -> jax.Array:
        size = self.network.head.memory_width if self.network.head else 0
        return jnp.zeros((batch, width, size), self.embedding.dtype)

    def _among_candidates(self, logits: jax.Array, base: jax.Array) -> jax.Array:
        """Rules out the tokens that a head with `candidates` does not rescore."""
        count = self.network.config.head.candidates
        if not 0 < count < base.shape[-1]:
            return logits
        least = jax.lax.top_k(base, count)[0].min(-1, keepdims=True)
        return jnp.where(base >= least, logits, -jnp.inf)

    def start(self, batch: int, capacity: int) -> BlockState:
        dtype = self.embedding.dtype
        caches = [
            layer.attention.new_cache(batch, capacity, dtype) for layer in self.network.layers
        ]
        return BlockState(caches, jnp.zeros((batch, self.network.config.decoder.width), dtype))

    def observe(self, state: BlockState, commit: Commit) -> BlockState:
        context, keys_and_values = self.network.read(commit.hidden_states, commit.count)
        span = chain(commit.start, commit.count, context.shape[1])
        angles = self.network.angles(span.positions)
        layers = zip(self.network.layers, keys_and_values, state.caches, strict=True)
        caches = [layer.attention(kv, cache, span, angles)[1] for layer, kv, cache in layers]
        newest = context[jnp.arange(len(context)), commit.count - 1]
        return BlockState(caches, jnp.where(commit.count[:, None] > 0, newest, state.newest))

    def begin(self, state: BlockState, history: History, depth: int, width: int) -> Cursor:
        """Runs the block. All nodes share its states [B,depth,D] and logits [B,depth,W]."""
        network, slots, batch = self.network, self.network.config.slots, len(history.length)
        anchor = self.embedding(history.anchor[:, None])
        x = network.enter(anchor, self._mask(), state.newest[:, None])[:, 0]
        # The block's keys land after the context, where the next `observe` overwrites them.
        start, count = history.length - 1, history.active * slots
        angles = network.angles(start[:, None] + jnp.arange(slots))
        caches = list(state.caches)

        def attend(index: int, qkv: jax.Array) -> jax.Array:
            layer = network.layers[index]
            sees, positions = network.reach(layer, start)
            span = Span(start, count, positions, jnp.broadcast_to(sees, (batch, slots, slots)))
            mixed, caches[index] = layer.attention(qkv, caches[index], span, angles)
            return mixed

        for index in range(len(caches)):
            x = network.run(index, x, functools.partial(attend, index), count)
        states = network.leave(x)[:, :depth]
        logits = self.head(states, history.active * depth).astype(jnp.float32)
        return Cursor(state._replace(caches=caches), (states, logits), self._memory(batch, width))

    def expand(self, cursor: Cursor, history: History, level: Level) -> tuple[Scores, Cursor]:
        network, memory, confidence = self.network, cursor.nodes, None
        state, logits = (
            jnp.repeat(jax.lax.dynamic_index_in_dim(x, level.depth, 1), memory.shape[1], axis=1)
            for x in cursor.shared
        )
        if network.head:
            embedded = self.embedding(level.tokens)
            given = HeadInput(level.depth, state, level.tokens, embedded, level.count)
            memory, correction = network.head(memory, given)
            logits = self._among_candidates(
                logits + network.head.project(correction, level.count), logits
            )
        if network.confidence:
            temperatures = jnp.array(network.config.head.temperatures or (1.0,))
            raw = network.confidence(network.head, state, level.tokens)
            confidence = jax.nn.sigmoid(raw / jnp.take(temperatures, level.depth, mode="clip"))
        return self.scores(logits, level, confidence), cursor._replace(nodes=memory)

    def propose(
        self,
        state: BlockState,
        history: History,
        drafting: Drafting,
        keys: jax.Array,
        forced: jax.Array | None = None,
    ) -> tuple[Proposal, BlockState]:
        if self.network.head or self.network.confidence:
            return super().propose(state, history, drafting, keys, forced)
        cursor = self.begin(state, history, drafting.drafts, 1)  # The drafts are independent.
        scores = Scores(cursor.shared[1], self.ids[...])
        index, q = choose(scores.logits, drafting, keys)
        length = history.active * drafting.drafts
        proposal = Proposal(scores.ids[index], length, scores.trust, scores.logits, scores.ids, q)
        return proposal, cursor.state

    def unroll(
        self,
        tokens: jax.Array,
        taps: jax.Array,
        anchors: jax.Array,
        positions: jax.Array,
        rematerialize: bool = False,
    ) -> Unrolled:
        network, before = self.network, fed(tokens, anchors, self.trained_drafts)
        taps = taps.astype(self.embedding.dtype)
        states = network.unroll(
            taps, anchors, positions, self.embedding(before[..., 0]), self._mask(), rematerialize
        )

        def correct(memory: jax.Array, draft: tuple) -> tuple[jax.Array, jax.Array]:
            depth, state, token = draft
            return network.head(memory, HeadInput(depth, state, token, self.embedding(token)))

        corrections = None
        if network.head:
            drafts = (
                jnp.arange(self.trained_drafts),
                *(jnp.moveaxis(x, 2, 0) for x in (states, before)),
            )
            corrections = jnp.moveaxis(
                jax.lax.scan(correct, self._memory(*anchors.shape), drafts)[1], 0, 2
            )
        confidence = (
            network.confidence(network.head, states, before) if network.confidence else None
        )
        return Unrolled(states, corrections, confidence)

    def forecast(self, unrolled: Unrolled) -> Forecast:
        logits = base = self.head(unrolled.states)
        if self.network.head:
            logits = base.astype(jnp.float32) + self.network.head.project(unrolled.corrections)
        return Forecast(logits, base, unrolled.confidence)

    def draftable(self, forecast: Forecast) -> jax.Array:
        return self._among_candidates(forecast.logits, forecast.base_logits)
