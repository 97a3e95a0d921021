import jax
import numpy as np
import pytest

from specjax.decode.engine import Engine, Request
from specjax.drafters.block import BlockDrafter
from specjax.drafters.recipes import spread_taps
from specjax.settings import Decoding
from tests import tiny

VARIANTS = [
    {},
    {"context": "mixture"},
    {"shifted": True, "primed": True, "standardized": True, "ids": np.arange(3, 260, 3)},
]
teacher_forced = jax.jit(BlockDrafter.teacher_forced)


@pytest.mark.parametrize("options", VARIANTS)
def test_training_sees_what_decoding_sees_in_a_later_round(target, options):
    """After many rounds, whose rejected drafts and blocks all passed through the caches."""
    drafter, prompt = tiny.block_drafter(target, **options), list(range(20))
    engine = Engine(target, drafter, Decoding(50, min_confidence=0), longest_prompt=20)
    slot = engine._run(engine._admit(Request(0, prompt)), np.int32(9))
    tokens = np.asarray(slot.history.tokens)[:, : int(slot.history.length[0])]
    _, taps = tiny.forward(target, tokens[0], drafter.taps)
    trainable = tiny.block_drafter(target, trainable=True, **options)
    logits = teacher_forced(trainable, tokens, taps[None], np.int32([[tokens.shape[1] - 1]]))
    assert tokens.shape[1] >= 30
    np.testing.assert_allclose(engine._draft(slot)[0].logits, logits[0], atol=2e-4)


@pytest.mark.parametrize("options", VARIANTS)
def test_a_block_cannot_see_past_its_anchor(target, options):
    """github.com/sgl-project/SpecForge/issues/470: overlapping blocks saw future features."""
    drafter = tiny.block_drafter(target, trainable=True, **options)
    rng = np.random.default_rng(0)
    tokens, taps = rng.integers(260, size=(1, 24)), rng.standard_normal((1, 24, 2, 32), np.float32)
    anchors = np.int32([[10, 9, 11, 12]])
    before = teacher_forced(drafter, tokens, taps, anchors)
    tokens, taps = tokens.copy(), taps.copy()
    tokens[:, 11:], taps[:, 10:] = tokens[:, :10:-1] + 1, -taps[:, 10:]
    after = teacher_forced(drafter, tokens, taps, anchors)
    np.testing.assert_array_equal(after[0, :2], before[0, :2])
    assert np.abs(after[0, 2] - before[0, 2]).max() > 0.01


def test_default_taps_are_the_papers_and_avoid_the_last_block():
    assert spread_taps(5, 36) == (1, 9, 17, 25, 33)
    assert spread_taps(9, 36) == tuple(range(1, 34, 4))
    assert all(max(spread_taps(9, layers)) < layers - 1 for layers in range(2, 12))
