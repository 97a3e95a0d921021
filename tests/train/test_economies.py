"""What makes a step cheaper teaches what the plain way would."""

import dataclasses

import jax
import numpy as np
import optax
import pytest

from specjax.data.corpus import Sample
from specjax.data.hidden_states import FromDecoder
from specjax.drafters.recipes import RECIPES
from specjax.drafters.settings import Design, Recipe, Training
from specjax.io.errors import UserError
from specjax.train import design, step
from specjax.train.batches import Batcher, Batches, Examples, Sizes, with_hidden_states
from specjax.train.optimizers import optimizer
from tests import tiny


def drawn(target, share, accumulate=None):
    rng, examples = np.random.default_rng(0), Examples.__new__(Examples)
    examples.samples = [Sample(rng.integers(250, size=n, dtype=np.int32), 3) for n in (20, 9, 14)]
    examples.training = [0, 1, 2]
    batcher = Batcher(examples, target, FromDecoder(target, (0, 1)))
    sizes = Sizes(1, 3, 12, 0.0, share)
    return batcher, Batches(batcher, sizes, 0, accumulate, target.backend.tuning).draw(0)


def live(batch, anchors, ends):
    """Each anchor in use, as its sequence's length and its position there."""
    rows, used = np.nonzero(anchors < ends)
    return sorted(
        zip(*(batch.positions[rows, x[rows, used]] for x in (ends, anchors)), strict=True)
    )


@pytest.mark.parametrize("accumulate", [None, 3])
def test_a_share_of_each_sequences_anchors_is_unrolled(xla_target, accumulate):
    (_, whole), (_, split) = drawn(xla_target, 1.0), drawn(xla_target, 0.25, accumulate)
    deep, shallow = live(split, split.anchors, split.ends), live(split, *split.shallow)
    assert not whole.shallow and sorted(deep + shallow) == live(whole, whole.anchors, whole.ends)
    assert [end + 1 for end, _ in deep] == [9] * 2 + [14] * 3 + [20] * 3


def test_a_shallow_anchor_teaches_what_a_block_cut_after_its_first_draft_would(xla_target):
    batcher, batch = drawn(xla_target, 0.25)
    anchors, ends = batch.shallow
    oracle = batch._replace(
        anchors=np.hstack([batch.anchors, anchors]),
        ends=np.hstack([batch.ends, np.minimum(ends, anchors + 1)]),
        shallow=(),
    )
    drafter = tiny.drafter(xla_target, tiny.eagle(xla_target), trainable=True)

    @jax.jit
    def lesson(batch):
        def loss(tensors):
            full, recipe = with_hidden_states(batch, batcher.forward), RECIPES["kestrel"]
            return step.batch_loss(drafter.with_tensors(tensors), full, recipe, 1)

        return jax.value_and_grad(loss, has_aux=True)(drafter.tensors())

    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=2e-3, atol=2e-3),
        lesson(batch),
        lesson(oracle),
    )


def test_muon_in_bands_is_muon_on_each_band():
    rng = np.random.default_rng(0)
    shapes = {"a.weight": (8, 6), "b.weight": (6, 5), "norm.weight": (8,), "lm_head.weight": (8, 6)}
    whole = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    apart = dict(whole)
    apart["a.weight"], apart["c.weight"] = np.split(whole["a.weight"], 2)

    def updates(gradients, band):
        transform = optimizer("muon", optax.constant_schedule(1.0), band)
        start = transform.init(gradients)
        found, state = jax.jit(transform.update)(gradients, start, gradients)
        assert jax.tree.map(np.shape, state) == jax.tree.map(np.shape, start)
        return found

    expected = updates(apart, 0)
    expected["a.weight"] = np.vstack([expected["a.weight"], expected.pop("c.weight")])
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), updates(whole, 4), expected
    )


def test_a_block_is_always_trained_whole(xla_target):
    shared = Design(unrolled_share=0.5)
    with pytest.raises(UserError, match="--unrolled_share is for drafters that draft a token"):
        design.checked_recipe(Training("dflash", design=shared))
    with pytest.raises(UserError, match="at most 1"):
        dataclasses.replace(shared, unrolled_share=2)
    block = tiny.block(xla_target)
    assert design.inherited(block, Training(), RECIPES["kestrel"])[0].unrolled_share == 1
    with pytest.raises(UserError, match="--unrolled_share"):
        design.inherited(block, Training(design=shared), Recipe())
