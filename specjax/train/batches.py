"""Batches as a pure function of the seed and the step, so that resuming needs no iterator."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax.data.corpus import Corpus, Sample
from specjax.data.hidden_states import Forward, HiddenStateSource, Passage
from specjax.io.errors import require
from specjax.ops.mesh import DATA, Mesh, to_devices
from specjax.ops.pieces import bucket
from specjax.ops.tuning import Tuning
from specjax.target.architecture import DeltaNetSpec
from specjax.target.loading import Target
from specjax.train.packing import Layout, layouts, updates


@dataclasses.dataclass(frozen=True)
class Sizes:
    steps: int
    batch_size: int
    anchors: int
    learning_rate: float
    unrolled_share: float = 1.0  # Of the anchors. The others are shallow.

    def unrolled(self, anchors: Any) -> Any:
        """Of a sequence's `anchors`, those that teach every draft."""
        return np.ceil(self.unrolled_share * anchors).astype(int)


class TrainingBatch(NamedTuple):
    """Each row is some sequences, one after another."""

    tokens: Any  # [B,T]
    positions: Any  # [B,T]: within each token's own sequence.
    length: Any  # [B]
    hidden_states: Any  # [B,T,F+1,D], as hidden_states.py has them. None: the step computes them.
    anchors: Any  # [B,A]: indices into the row, in rising order.
    ends: Any  # [B,A]: the last token of each anchor's sequence. An unused anchor stands there.
    shallow: Any = ()  # Other `anchors` and their `ends`, which teach only the first draft.

    @property
    def sequences(self) -> jax.Array:
        is_live = jnp.arange(self.tokens.shape[-1]) < self.length[..., None]
        return (is_live & (self.positions == 0)).sum()

    @property
    def taps(self) -> Any:
        return self.hidden_states[:, :, :-1]

    @property
    def final(self) -> Any:
        return self.hidden_states[:, :, -1]


def with_hidden_states(batch: TrainingBatch, forward: Forward | None) -> TrainingBatch:
    if forward is None:
        return batch
    with jax.named_scope("target"):
        return batch._replace(hidden_states=forward(batch.tokens, batch.length, batch.positions))


def targets(batch: TrainingBatch, drafts: int) -> tuple[jax.Array, jax.Array]:
    """The indices [B,A,K] that each block predicts, and which of them are in the answer."""
    positions = batch.anchors[..., None] + 1 + jnp.arange(drafts)
    last = batch.ends[..., None]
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

    def __init__(
        self, corpus: Corpus, max_length: int, held_out: int, answers: int | None = None
    ) -> None:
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
        self.used = self.samples
        if answers:
            require(
                answers <= len(self.training),
                f"--answers is {answers:,}, but {corpus.folder} has only {len(self.training):,} "
                "beside those that are held out.",
            )
            drawn = np.random.default_rng(0).permutation(self.training)[:answers]
            self.training = sorted(drawn.tolist())
            self.used = [self.samples[index] for index in {*self.training, *self.held_out}]


def _placed(
    anchors: Sequence[np.ndarray], spans: np.ndarray, rows: int, room: int
) -> tuple[np.ndarray, np.ndarray]:
    """A batch's anchors and their ends, from each sequence's own and its span in its row."""
    places, ends = np.zeros((2, rows, room), np.int32)
    used = np.zeros(rows, int)
    for number, (chosen, (start, end)) in enumerate(zip(anchors, spans, strict=True)):
        row = number * rows // len(spans)
        places[row, used[row] :] = ends[row, used[row] :] = end - 1
        places[row, used[row] : used[row] + len(chosen)] = start + np.sort(chosen)
        used[row] += len(chosen)
    return places, ends


class Batcher:
    def __init__(self, examples: Examples, target: Target, source: HiddenStateSource) -> None:
        self.examples, self.mesh, self.forward = examples, target.mesh, source.forward()
        self._source, self._row = source, (len(source.taps) + 1, target.config.width)
        # Recurrent layers would carry their state from one sequence into the next.
        is_recurrent = any(
            isinstance(own.mixer, DeltaNetSpec) for own in target.architecture.layers
        )
        self.can_pack = not (is_recurrent and self.forward)

    def _passages(self, indices: Iterable[int]) -> list[Passage]:
        return [Passage(index, self.examples.samples[index].tokens[:-1]) for index in indices]

    def expect(self, indices: Iterable[int]) -> None:
        if self.forward is None:
            self._source.expect(self._passages(indices))

    def gather(
        self,
        indices: Sequence[int],
        anchors: Sequence[np.ndarray],  # For each sample, positions within it.
        layout: Layout,
        shallow: Sequence[np.ndarray] = (),  # Likewise, if the layout has room for them.
    ) -> TrainingBatch:
        """The samples at `indices`, which fill the rows in order."""
        rows = len(indices) // layout.sequences
        tokens, positions = np.zeros((2, rows, layout.tokens), np.int32)
        length, spans = np.zeros(rows, np.int32), np.zeros((len(indices), 2), np.int32)
        states, read = (
            None,
            iter(() if self.forward else self._source.read(self._passages(indices))),
        )
        if self.forward is None:
            states = np.zeros((*tokens.shape, *self._row), jnp.bfloat16)
        for number, index in enumerate(indices):
            row, own = number // layout.sequences, self.examples.samples[index].tokens
            start, end = length[row], length[row] + len(own)
            tokens[row, start:end], positions[row, start:end] = own, np.arange(len(own))
            length[row], spans[number] = end, (start, end)
            if states is not None:
                states[row, start : end - 1] = next(read)
        deep = _placed(anchors, spans, rows, layout.anchors)
        others = _placed(shallow, spans, rows, layout.shallow) if layout.shallow else ()
        return TrainingBatch(tokens, positions, length, states, *deep, others)

    def unpacked(self, indices: Sequence[int]) -> Layout:
        """One shape for any of those samples, with an anchor at every token of its answer."""
        samples = [self.examples.samples[index] for index in indices]
        longest = bucket(max(len(sample.tokens) for sample in samples), 64)
        return Layout(1, longest, max(len(anchor_positions(sample)) for sample in samples))


class Batches:
    """A run's. They have one shape, but for any with a sequence far longer than the rest."""

    def __init__(
        self, batcher: Batcher, sizes: Sizes, seed: int, accumulate: int | None, tuning: Tuning
    ) -> None:
        samples, devices = batcher.examples.samples, batcher.mesh.size(DATA) if batcher.mesh else 1
        lengths = np.array([len(sample.tokens) for sample in samples])
        anchors = np.minimum([len(anchor_positions(sample)) for sample in samples], sizes.anchors)
        pool = np.array(batcher.examples.training)
        self.batcher, self._seed, self.sizes = batcher, seed, sizes
        self._updates = updates(pool, lengths, sizes.batch_size, sizes.steps, seed)
        most = sizes.batch_size // devices // (accumulate or 1) if batcher.can_pack else 1
        deep = sizes.unrolled(anchors)
        shapes, self.padding = layouts(
            lengths[self._updates], deep[self._updates], most, tuning.row_tokens
        )
        shallow = (anchors - deep)[self._updates].reshape(-1, shapes[0].sequences).sum(1).max()
        self.layouts = [own._replace(shallow=int(shallow)) for own in shapes]
        rows = sizes.batch_size // self.layouts[0].sequences
        self.microbatches = accumulate or (rows // devices if tuning.saves_memory else 1)
        # In the mean update, without padding.
        self.tokens, self.anchors = (x[self._updates].sum(1).mean() for x in (lengths, anchors))

    def _indices(self, step: int) -> list[int]:
        return self._updates[step % len(self._updates)].tolist()

    def prefetch(self, step: int) -> None:
        self.batcher.expect(self._indices(step))

    def draw(self, step: int) -> TrainingBatch:
        """Steps count from 0. Each has new anchors."""
        indices, rng = self._indices(step), np.random.default_rng([self._seed, 1, step])
        samples = (self.batcher.examples.samples[index] for index in indices)
        chosen = (rng.permutation(anchor_positions(own))[: self.sizes.anchors] for own in samples)
        split = (np.split(own, [self.sizes.unrolled(len(own))]) for own in chosen)
        deep, shallow = zip(*split, strict=True)
        return self.batcher.gather(indices, deep, self.layouts[step % len(self.layouts)], shallow)

    def on_devices(self, step: int) -> TrainingBatch:
        return in_microbatches(self.draw(step), self.microbatches, self.batcher.mesh)
