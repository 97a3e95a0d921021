"""A block backbone between the target's frozen embedding and head, as a drafter."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax.drafters.backbone import Backbone
from specjax.drafters.interface import Commit, Drafter, History, Proposal, choose
from specjax.ops.attention import Cache, chain
from specjax.ops.linear import Linear
from specjax.ops.weights import Constant
from specjax.settings import Sampling
from specjax.target.loading import Target


class BlockState(NamedTuple):
    caches: list[Cache]  # The context's keys and values.
    newest: jax.Array  # [B,D]: the context just before the anchor.


class BlockDrafter(Drafter):
    def __init__(
        self, backbone: Backbone, target: Target, ids: np.ndarray | None, trainable: bool = False
    ) -> None:
        """`ids` [W], ascending, prunes the head to those tokens (FR-Spec, arXiv 2502.14856)."""
        self.backbone = backbone
        self.taps = backbone.config.taps
        self.budget = self.max_budget = backbone.config.drafts + 1
        self.embedding = target.decoder.embedding
        rows = np.arange(target.config.vocabulary) if ids is None else ids
        self.ids = Constant(jnp.asarray(rows, jnp.int32))
        head = target.decoder.head
        if ids is not None or (trainable and head.kernels):  # The kernels have no gradient.
            source = target.source(lambda *_: target.decoder.head.matrix()[rows])
            source = dataclasses.replace(source, kernels=None) if trainable else source
            head = Linear(source, {"lm_head": len(rows)}, target.config.width)
        self.head = head

    def _mask(self) -> jax.Array:
        return self.embedding(jnp.int32(self.backbone.config.mask_token))

    def start(self, batch: int, slots: int) -> BlockState:
        dtype = self.embedding.dtype
        caches = [layer.attention.new_cache(batch, slots, dtype) for layer in self.backbone.layers]
        return BlockState(caches, jnp.zeros((batch, self.backbone.config.decoder.width), dtype))

    def observe(self, state: BlockState, commit: Commit) -> BlockState:
        context, keys_and_values = self.backbone.read(commit.taps, commit.count)
        span = chain(commit.start, commit.count, context.shape[1])
        angles = self.backbone.angles(span.positions)
        layers = zip(self.backbone.layers, keys_and_values, state.caches, strict=True)
        caches = [layer.attention(kv, cache, span, angles)[1] for layer, kv, cache in layers]
        newest = context[jnp.arange(len(context)), commit.count - 1]
        return BlockState(caches, jnp.where(commit.count[:, None] > 0, newest, state.newest))

    def propose(
        self, state: BlockState, history: History, drafts: int, sampling: Sampling, keys: jax.Array
    ) -> tuple[Proposal, BlockState]:
        backbone, slots = self.backbone, self.backbone.config.slots
        anchor = self.embedding(history.anchor[:, None])
        x = backbone.enter(anchor, self._mask(), state.newest[:, None])[:, 0]
        # The block's keys land after the context, where the next `observe` overwrites them.
        span = chain(history.length - 1, history.active * slots, slots, causal=False)
        angles = backbone.angles(span.positions)
        caches = []
        for layer, cache in zip(backbone.layers, state.caches, strict=True):
            mixed, cache = layer.attention(layer.project(x, span.count), cache, span, angles)
            x = layer.finish(x, mixed, span.count)
            caches.append(cache)
        length = history.active * drafts
        logits = self.head(backbone.leave(x)[:, :drafts], length).astype(jnp.float32)
        index, law = choose(logits, sampling, keys)
        ids, confidence = self.ids[...], jax.nn.softmax(logits).max(-1)
        proposal = Proposal(ids[index], length, confidence, logits, ids, law)
        return proposal, state._replace(caches=caches)

    def teacher_forced(self, tokens: jax.Array, taps: jax.Array, anchors: jax.Array) -> jax.Array:
        """Logits [B,A,K,W] for the K tokens after each of `anchors` [B,A] in `tokens` [B,T]."""
        embedded = self.embedding(jnp.take_along_axis(tokens, anchors, axis=1))
        taps = taps.astype(embedded.dtype)
        return self.head(self.backbone.teacher_forced(taps, anchors, embedded, self._mask()))
