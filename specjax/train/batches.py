"""Batches as a pure function of the seed and the step, so that resuming needs no iterator."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax.data.corpus import Corpus, Sample
from specjax.data.hidden_states import Forward, HiddenStateSource, Passage
from specjax.io.errors import require
from specjax.ops.mesh import DATA, Mesh, to_devices
from specjax.ops.pieces import bucket
from specjax.target.loading import Target


class TrainingBatch(NamedTuple):
    tokens: Any  # [B,T]
    length: Any  # [B]
    hidden_states: Any  # [B,T,F+1,D], as hidden_states.py has them. None: the step computes them.
    anchors: Any  # [B,A]. An unused one stands on the last token, where nothing is left to predict.

    @property
    def taps(self) -> Any:
        return self.hidden_states[:, :, :-1]

    @property
    def final(self) -> Any:
        return self.hidden_states[:, :, -1]


def with_hidden_states(batch: TrainingBatch, forward: Forward | None) -> TrainingBatch:
    if forward is None:
        return batch
    return batch._replace(hidden_states=forward(batch.tokens, batch.length - 1))


def targets(batch: TrainingBatch, drafts: int) -> tuple[jax.Array, jax.Array]:
    """The positions [B,A,K] that each block predicts, and which of them are in the answer."""
    positions = batch.anchors[..., None] + 1 + jnp.arange(drafts)
    last = batch.length[:, None, None] - 1
    return jnp.minimum(positions, last), positions <= last


def in_microbatches(batch: TrainingBatch, count: int, mesh: Mesh | None) -> TrainingBatch:
    """Arrays [count,B/count,...], each microbatch shared out among the devices."""

    def send(x: np.ndarray) -> jax.Array:
        x = x.reshape(count, -1, *x.shape[1:])
        return to_devices(x, mesh.sharding(x.shape, (None, DATA)) if mesh else None)

    return jax.tree.map(send, batch)


def anchor_positions(sample: Sample) -> np.ndarray:
    """Where decoding can draft from: every token of the answer but the last."""
    return np.arange(sample.prompt_length, len(sample.tokens) - 1)


def held_out_count(conversations: int, at_most: int) -> int:
    return max(1, min(at_most, conversations // 10))


class Examples:
    """A corpus, cut to length and split by conversation into training and held-out samples."""

    def __init__(self, corpus: Corpus, max_length: int, held_out: int) -> None:
        self.samples = [Sample(tokens[:max_length], n) for tokens, n in corpus.samples]
        self.cut = sum(len(sample.tokens) > max_length for sample in corpus.samples)
        grouped: dict[int, list[int]] = {}
        for index, (sample, group) in enumerate(zip(self.samples, corpus.groups, strict=True)):
            if len(anchor_positions(sample)):
                grouped.setdefault(group, []).append(index)
        require(
            bool(grouped),
            f"{corpus.folder} has no answer of two or more tokens in --max_length={max_length}.",
        )
        groups = [grouped[key] for key in sorted(grouped)]
        count = held_out_count(len(groups), held_out)
        self.held_out = [group[n % len(group)] for n, group in enumerate(groups[:count])]
        # A corpus of one prompt has nothing to spare, and is measured on what it trains on.
        self.training = sorted(index for group in groups[count:] or groups for index in group)


class Batcher:
    def __init__(self, examples: Examples, target: Target, source: HiddenStateSource) -> None:
        self.examples, self.mesh, self.forward = examples, target.mesh, source.forward()
        self._source, self._row = source, (len(source.taps) + 1, target.config.width)

    def _passages(self, indices: Sequence[int]) -> list[Passage]:
        return [Passage(index, self.examples.samples[index].tokens[:-1]) for index in indices]

    def gather(
        self, indices: Sequence[int], anchors: Sequence[np.ndarray], count: int, size: int = 0
    ) -> TrainingBatch:
        """The samples at `indices`, each with its given anchors, padded to `count` of them."""
        samples = [self.examples.samples[index] for index in indices]
        length = np.array([len(sample.tokens) for sample in samples], np.int32)
        size = bucket(max(size, int(length.max())), 64)
        tokens = np.stack([np.pad(s.tokens, (0, size - len(s.tokens))) for s in samples])
        padded = np.repeat(length[:, None] - 1, count, axis=1)
        for row, chosen in zip(padded, anchors, strict=True):
            row[: len(chosen)] = chosen
        if self.forward is not None:
            return TrainingBatch(tokens, length, None, padded)
        passages = self._passages(indices)
        states = np.zeros((*tokens.shape, *self._row), jnp.bfloat16)
        for row, n, own in zip(states, length, self._source.read(passages), strict=True):
            row[: n - 1] = own
        return TrainingBatch(tokens, length, states, padded)

    def _indices(self, seed: int, step: int, size: int) -> list[int]:
        pool = self.examples.training
        epochs, places = np.divmod(np.arange(step * size, (step + 1) * size), len(pool))
        orders = {e: np.random.default_rng([seed, 0, e]).permutation(pool) for e in set(epochs)}
        return [orders[epoch][place] for epoch, place in zip(epochs, places, strict=True)]

    def prefetch(self, seed: int, step: int, size: int) -> None:
        if self.forward is None:
            self._source.expect(self._passages(self._indices(seed, step, size)))

    def draw(self, seed: int, step: int, size: int, anchors: int) -> TrainingBatch:
        """Each epoch takes the training samples in a new order, and new anchors in them."""
        indices = self._indices(seed, step, size)
        rng = np.random.default_rng([seed, 1, step])
        chosen = [
            rng.permutation(anchor_positions(self.examples.samples[i]))[:anchors] for i in indices
        ]
        return self.gather(indices, chosen, anchors)
