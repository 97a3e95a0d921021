"""What trained drafters share: a network between an embedding and an output head."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from specjax.drafters.blueprint import BlockConfig, Blueprint, EagleConfig
from specjax.drafters.stepwise import Level, Scores, Stepwise
from specjax.ops import weights
from specjax.ops.linear import Embedding, Linear
from specjax.ops.matrices import Dense
from specjax.ops.weights import Constant, Reader, Source
from specjax.target.architecture import Conventions
from specjax.target.loading import Target


class Standardizer(nnx.Module):
    """Centres and scales each tapped channel by constants, since a few dwarf the others."""

    def __init__(self, source: Source, taps: int, width: int) -> None:
        self.mean = source.variable("tap_mean", taps, width, kind=Constant)
        self.scale = source.variable("tap_scale", taps, width, kind=Constant)

    def __call__(self, taps: jax.Array) -> jax.Array:
        return ((taps - self.mean[...]) * self.scale[...]).astype(taps.dtype)


class Rescaler(Standardizer):
    """The same without a bias, for which no engine's layout has a place.

    Each tap is scaled, and loses its part along its scaled mean. That centres it too, at the price
    of one dimension, and is linear: an export multiplies it into the next matrix.
    """

    def __call__(self, taps: jax.Array) -> jax.Array:
        scale = self.scale[...].astype(jnp.float32)
        return _without(taps * scale, self.mean[...] * scale).astype(taps.dtype)

    @staticmethod
    def fold(matrix: np.ndarray, mean: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """From a `matrix` [outputs,F·D] that reads rescaled taps, one that reads raw ones."""
        by_tap, scale = matrix.reshape(-1, *scale.shape), scale.astype(np.float32)
        return (_without(by_tap.astype(np.float32), mean * scale) * scale).reshape(matrix.shape)


def _without(x: Any, direction: Any) -> Any:
    """`x` [...,F,D] less its projection on each tap's `direction` [F,D]."""
    square = (direction**2).sum(-1, keepdims=True) + np.finfo(np.float32).tiny
    return x - direction * ((x * direction).sum(-1, keepdims=True) / square)


def new_standardizer(source: Source, config: BlockConfig | EagleConfig) -> Standardizer | None:
    if not (config.standardized or config.rescaled):
        return None
    kind = Rescaler if config.rescaled else Standardizer
    return kind(source, len(config.taps), config.decoder.width)


class Forecast(NamedTuple):
    logits: jax.Array  # [B,A,K,W]
    base_logits: jax.Array  # The same before a sequential head corrects them.
    confidence: jax.Array | None = None  # [B,A,K]: a confidence head's logits.


def _changed(module: Any, **attributes: Any) -> Any:
    """A copy that shares its arrays."""
    copy = jax.tree.map(lambda x: x, module)
    for name, value in attributes.items():
        setattr(copy, name, value)
    return copy


class Learned(Stepwise):
    """It borrows the target's two tables bare, as engines lend them: with no scale or soft cap."""

    network: Any

    def __init__(self, blueprint: Blueprint, read: Reader, target: Target, trainable: bool) -> None:
        shape, ids = target.config, blueprint.ids
        source, frozen = target.source(read, trainable), target.source(read)
        self.taps, self.budget = blueprint.network.taps, blueprint.budget
        self.trained_drafts, self.mesh = blueprint.network.drafts, target.mesh
        windows = blueprint.network.decoder.windows
        self.window = max(windows) if all(windows) else 0
        self.embedding = (
            Embedding(frozen, shape.vocabulary, shape.width)
            if blueprint.own_embedding
            else _changed(target.ends.embedding, scale=1.0)
        )
        rows = np.arange(shape.vocabulary) if ids is None else ids
        self.ids = Constant(frozen.place("ids", rows, jnp.int32))
        self.own_head = (
            Linear(source, {"lm_head": len(rows)}, shape.width) if blueprint.own_head else None
        )
        head: Any = None if blueprint.own_head and not trainable else target.ends.head
        # The CPU kernels have no gradients, so training may need the target's head in another form.
        if head and (ids is not None or (trainable and not isinstance(head.weight, Dense))):
            head = head.over(rows, dataclasses.replace(source, dtype=target.dtype))
        self.target_head = head  # Over the drafter's vocabulary. In training it is the teacher.

    @property
    def head(self) -> Linear:
        return self.own_head or _changed(self.target_head, conventions=Conventions())

    def scores(
        self, logits: jax.Array, level: Level, confidence: jax.Array | None = None
    ) -> Scores:
        scores = Scores(logits.astype(jnp.float32), self.ids[...], confidence)
        return scores.best(level.keep, level.count, self.head.backend) if level.keep else scores

    def tensors(self, kind: type[nnx.Variable] = nnx.Variable) -> dict[str, Any]:
        """The arrays of a trainable drafter that are its own, by their stored names."""
        return weights.named((self.network, self.own_head), kind)

    def with_tensors(self, arrays: dict[str, Any]) -> "Learned":
        copy = jax.tree.map(lambda x: x, self)
        copy.network, copy.own_head = weights.replaced((self.network, self.own_head), arrays)
        return copy

    def for_first_draft(self) -> "Learned":
        """A copy that `unroll`s one draft. Only for drafters that make one at a time."""
        return _changed(self, trained_drafts=1)

    def unroll(
        self,
        tokens: jax.Array,
        taps: jax.Array,
        anchors: jax.Array,
        positions: jax.Array,
        rematerialize: bool = False,
    ) -> Any:
        """Teacher-forces drafts after `anchors` [B,A] in `tokens` [B,T], with `taps` [B,T,F,D].

        A row may hold several sequences: `positions` [B,T] begin again at 0 in each.
        Returns narrow arrays [B,A,K,...] for `forecast`. With `rematerialize`, the backward pass
        recomputes each layer.
        """
        raise NotImplementedError

    def forecast(self, unrolled: Any) -> Forecast:
        """Of any of the anchors that `unroll` was given."""
        logits = self.head(unrolled)
        return Forecast(logits, logits)

    def draftable(self, forecast: Forecast) -> jax.Array:
        """The logits that decoding drafts from. The loss sees them before any is ruled out."""
        return forecast.logits

    def teacher_forced(self, tokens: jax.Array, taps: jax.Array, anchors: jax.Array) -> Forecast:
        """Of one sequence in each row."""
        positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        return self.forecast(self.unroll(tokens, taps, anchors, positions))


def fed(tokens: jax.Array, anchors: jax.Array, drafts: int) -> jax.Array:
    """[B,A,K]: the true token before each draft, from the anchor on."""
    positions = jnp.minimum(anchors[..., None] + jnp.arange(drafts), tokens.shape[1] - 1)
    return jnp.take_along_axis(tokens[:, None], positions, axis=2)
