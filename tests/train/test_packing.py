"""Packed rows teach what their sequences would alone, and are nearly full."""

import collections

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specjax.data.corpus import Sample
from specjax.data.hidden_states import FromDecoder
from specjax.drafters.settings import Recipe
from specjax.train import packing, step
from specjax.train.batches import Batcher, Examples, anchor_positions, with_hidden_states
from tests import tiny


@given(st.integers(1, 300), st.integers(1, 12), st.integers(0, 3))
def test_updates_take_every_sample_alike_whatever_the_steps(samples, size, seed):
    pool, loads = np.arange(samples) + 5, np.random.default_rng(seed).random(samples + 5)
    short, long = (packing.updates(pool, loads, size, steps, seed) for steps in (3, 10**9))
    np.testing.assert_array_equal(short, long[: len(short)])
    counts = collections.Counter(long.ravel().tolist())
    assert counts.keys() == set(pool) and max(counts.values()) - min(counts.values()) <= 1


@pytest.mark.parametrize("outliers", [0, 3])
@pytest.mark.parametrize(("size", "most"), [(4, 4), (32, 4), (12, 12)])
def test_rows_of_unlike_sequences_are_nearly_full(size, most, outliers):
    rng = np.random.default_rng(0)
    lengths = rng.integers(30, 90, 5000) + np.minimum(rng.integers(20, 400, 5000), 256)
    lengths[:outliers] = 3000
    own = lengths[packing.updates(np.arange(5000), lengths, size, 3 * 5000 // size, 0)]
    layouts, padding = packing.layouts(own, own // 2, most, 2048)
    assert padding < 0.06 if outliers else padding < 0.04
    assert len(set(layouts)) > 1 if outliers else len(set(layouts)) == 1
    rows = own.reshape(len(own), -1, layouts[0].sequences).sum(-1)
    room = np.array([layout.tokens for layout in layouts])[:, None]
    assert (rows <= room).all() and 1 - rows.mean() / room.mean() == pytest.approx(padding)
    assert min(packing.layouts(own, own, most, 700)[0]).tokens <= 700


@pytest.mark.parametrize("window", [0, 6])
@pytest.mark.parametrize("kind", [tiny.eagle, tiny.block])
def test_packing_changes_no_loss_and_no_gradient(xla_target, kind, window):
    rng, examples = np.random.default_rng(0), Examples.__new__(Examples)
    examples.samples = [Sample(rng.integers(250, size=n, dtype=np.int32), 3) for n in (20, 9, 14)]
    batcher = Batcher(examples, xla_target, FromDecoder(xla_target, (0, 1)))
    drafter = tiny.drafter(xla_target, kind(xla_target, window=window), trainable=True)
    anchors = [anchor_positions(sample)[::-1] for sample in examples.samples]

    @jax.jit
    def lesson(batch):
        def loss(tensors):
            full = with_hidden_states(batch, batcher.forward)
            return step.batch_loss(drafter.with_tensors(tensors), full, Recipe(loss="kl"), 1)

        return jax.value_and_grad(loss, has_aux=True)(drafter.tensors()), batch.sequences

    layouts = (packing.Layout(3, 48, 33), packing.Layout(1, 32, 16))
    packed, apart = (lesson(batcher.gather([0, 1, 2], anchors, own)) for own in layouts)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=2e-3, atol=2e-3), packed, apart)
