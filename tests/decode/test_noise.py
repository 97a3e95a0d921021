"""A walk's random numbers are known before the round, and trees are drafted with them."""

import jax
import numpy as np
import pytest

import specjax
from specjax.decode.replay import record, replay
from specjax.decode.requests import Request
from specjax.drafters.tree import Tree
from specjax.ops import sampling
from specjax.settings import Decoding, Sampling
from tests import tiny

PROMPT, TOKENS = [1, 2, 3, 1, 2, 0, 4, 1], 120


def test_a_draw_is_jaxs_and_its_noise_can_be_had_for_any_token():
    keys, rng = jax.random.split(jax.random.key(3), 200), np.random.default_rng(0)
    weights = np.float32(rng.random((200, 50)) ** 4 * (rng.random((200, 50)) < 0.7))
    logits = jax.numpy.log(weights)
    drawn = sampling.draw(keys, weights)
    np.testing.assert_array_equal(drawn, jax.vmap(jax.random.categorical)(keys, logits))
    noise = sampling.gumbel_at(keys, np.tile(np.arange(50), (200, 1)))
    np.testing.assert_array_equal(drawn, (logits + noise).argmax(-1))


@pytest.fixture(scope="module")
def flat(tmp_path_factory):
    """A target that finds its eight tokens equally likely, so that noise alone chooses."""
    read = tiny.random_reader(0)
    folder = tiny.write_target(
        tmp_path_factory.mktemp("flat"),
        read=lambda name, shape: read(name, shape) * (name != "model.norm.weight"),
        vocab_size=8,
        num_hidden_layers=1,
        eos_token_id=None,
    )
    return specjax.load_target(folder)


def test_a_tree_foresees_the_sample_and_replay_agrees(flat):
    drafter = Tree(tiny.Scripted(np.zeros((1, 8))), 4, budget=5)
    settings = {"temperature": 2.0, "max_new_tokens": TOKENS}
    plain, shown = (specjax.generate(flat, own, PROMPT, **settings) for own in (None, drafter))
    blind = specjax.generate(flat, drafter, PROMPT, min_confidence=0, **settings)
    assert shown.token_ids == plain.token_ids
    assert min(shown.round_lengths[:-1]) > 1 and shown.acceptance_length > 2.5
    assert blind.acceptance_length < 1.8  # Four drafts of eight tokens.
    decoding = Decoding(TOKENS, Sampling(2.0))
    records = record(flat, [Request(0, PROMPT)], decoding, ())
    (replayed,) = replay(flat, drafter, records, decoding, walks=True)
    assert replayed.round_lengths() == shown.round_lengths
