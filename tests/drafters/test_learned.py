import itertools

import jax
import numpy as np
import pytest
import scipy.special

import specjax
from specjax.decode.requests import Request
from specjax.decode.runner import Runner
from specjax.drafters.convolutions import _Pair
from specjax.drafters.heads import HeadConfig
from specjax.drafters.kinds import default_taps
from specjax.drafters.learned import Learned
from specjax.drafters.recipes import RECIPES, spread_taps
from specjax.ops.weights import Source, named
from specjax.settings import Decoding
from tests import tiny

SOME = np.arange(3, 260, 3)
GRU = HeadConfig("gru", 8, 12, plain_drafts=1, normed_memory=True, gated=True)
CONFIDENT = {"confidence": True, "confidence_reads_token": True}
# The options that no recipe has. The recipes themselves go through the conformance tests.
VARIANTS = {
    "gru": lambda t: tiny.block(t, SOME, window=6, head=GRU),
    "gated": lambda t: tiny.block(
        t, window=9, anchored_windows=True, head=HeadConfig("gated_markov", 8, **CONFIDENT)
    ),
    "recurrent": lambda t: tiny.block(
        t, window=2, causal_windows=False, taps=(-1, 3), head=HeadConfig("recurrent_markov", 8)
    ),
    "candidates": lambda t: tiny.block(t, layers=1, head=HeadConfig("selector", 8, candidates=5)),
    "eagle": lambda t: tiny.eagle(
        t, SOME, 7, joint_norm=True, tap_norms=True, normed_residual=True, normed_feedback=True
    ),
}
teacher_forced = jax.jit(Learned.teacher_forced)


def random_inputs():
    rng = np.random.default_rng(0)
    return rng.integers(260, size=(1, 48)), rng.standard_normal((1, 48, 2, 32), np.float32)


@pytest.mark.parametrize("name", VARIANTS)
def test_training_sees_what_decoding_sees_in_a_later_round(target, name):
    """github.com/sgl-project/SpecForge/issues/533. Rejected drafts have been through the caches."""
    blueprint, prompt = VARIANTS[name](target), list(range(20))
    drafter = tiny.drafter(target, blueprint)
    runner = Runner(target, drafter, Decoding(50, min_confidence=0), longest_prompt=20)
    batch, _ = runner.run(runner.prefill(Request(0, prompt)), rounds=9)
    proposal, length = runner.propose(batch), int(batch.history.length[0])
    tokens = np.int32([*batch.history.tokens[0, :length], *proposal.tokens[0], *[0] * 48][:48])
    _, taps = tiny.forward(target, tokens, drafter.taps)
    trainable = tiny.drafter(target, blueprint, trainable=True)
    forecast = teacher_forced(trainable, tokens[None], taps[None], np.int32([[length - 1] * 3]))
    assert 30 <= length < 44
    np.testing.assert_allclose(proposal.logits[0], trainable.draftable(forecast)[0, 0], atol=2e-4)
    if name == "candidates":
        best = np.sort(np.argsort(forecast.base_logits[0, 0])[:, -5:])
        np.testing.assert_array_equal(np.nonzero(np.isfinite(proposal.logits[0]))[1], best.ravel())
    if forecast.confidence is not None:
        chances = scipy.special.expit(forecast.confidence[0, 0])
        np.testing.assert_allclose(proposal.confidence[0], chances, atol=1e-5)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_draft_cannot_see_its_own_token_or_later_taps(target, name):
    """github.com/sgl-project/SpecForge/issues/470: overlapping blocks saw future features."""
    drafter = tiny.drafter(target, VARIANTS[name](target), trainable=True)
    (tokens, taps), anchors = random_inputs(), np.int32([[10, 9, 11]])
    before = teacher_forced(drafter, np.int32(tokens), taps, anchors).logits[0]
    taps = taps.copy()  # JAX may still be reading the original.
    tokens[:, 12:], taps[:, 10:] = (tokens[:, 12:] + 1) % 260, -taps[:, 10:]
    after = teacher_forced(drafter, np.int32(tokens), taps, anchors).logits[0]
    np.testing.assert_array_equal(after[1], before[1])
    np.testing.assert_array_equal(after[0, :2], before[0, :2])
    assert np.abs(after[0, 2] - before[0, 2]).max() > 0.01
    assert np.abs(after[2, 0] - before[2, 0]).max() > 0.01


@pytest.mark.parametrize(("name", "oldest"), [("gru", 20 + 1 - 6 + 1), ("gated", 20 - 9)])
def test_windows_begin_where_specforges_and_speculators_do(target, name, oldest):
    """Slot k sees from a + k − W + 1 in the one, and from a − W in the other."""
    blueprint = VARIANTS[name](target)
    shape = blueprint.network.decoder
    shallow = blueprint.with_network(
        decoder=type(shape)(**vars(shape) | {"windows": shape.windows[:1]})
    )
    drafter, (tokens, taps) = tiny.drafter(target, shallow, trainable=True), random_inputs()

    def first_draft(changed):
        given = np.where(np.arange(48)[:, None, None] < changed, -taps, taps)
        return teacher_forced(drafter, np.int32(tokens), given, np.int32([[20] * 3])).logits[
            0, 0, 0
        ]

    np.testing.assert_array_equal(first_draft(oldest), first_draft(0))
    assert np.abs(first_draft(oldest + 1) - first_draft(0)).max() > 1e-3


@pytest.mark.parametrize("kind", ["gated_markov", "recurrent_markov"])
def test_markov_variants_follow_dsparks_equations(target, kind):
    drafter = tiny.block_drafter(target, trainable=True, head=HeadConfig(kind, 8))
    (tokens, taps), anchors = random_inputs(), np.int32([[10]])
    unrolled = jax.jit(type(drafter).unroll)(
        drafter, tokens, taps, anchors, np.arange(tokens.shape[1])[None]
    )
    w = {k.removeprefix("markov_head."): np.asarray(x) for k, x in drafter.tensors().items()}
    s, sigmoid = np.zeros(8), scipy.special.expit
    for k, z in enumerate(np.asarray(unrolled.states[0, 0])):
        m = w["markov_w1.weight"][tokens[0, 10 + k]]
        if kind == "gated_markov":
            r = sigmoid(w["gate_proj.weight"] @ [*z, *m] + w["gate_proj.bias"]) * m
        else:
            g, c, o = np.split(w["joint_proj.weight"] @ [*s, *m, *z] + w["joint_proj.bias"], 3)
            s, r = sigmoid(g) * s + (1 - sigmoid(g)) * np.tanh(c), np.tanh(o)
        np.testing.assert_allclose(unrolled.corrections[0, 0, k], r, atol=1e-5)


def test_convolutions_follow_dflash2s_equation():
    pair = _Pair(Source(tiny.random_reader(0)), 32)
    x, y = np.random.default_rng(0).standard_normal((2, 1, 4, 32), np.float32)
    inputs, convolve = pair(x)
    w = named(pair)
    taps = (x[0] @ w["dynamic_taps.weight"].T).reshape(4, 4, 2).repeat(16, -1) + w["static_taps"]
    for k, (v, found, first) in itertools.product(range(4), [(x, inputs, 0), (y, convolve(y), 2)]):
        expected = (1 + taps[k, first]) * v[0, k] + taps[k, first + 1] * v[0, k - 1] * (k > 0)
        np.testing.assert_allclose(found[0, k], expected, atol=1e-5)


def test_temperatures_scale_the_confidence(target):
    def logits(*temperatures):
        head = HeadConfig("markov", 8, temperatures=temperatures, **CONFIDENT)
        drafter = tiny.block_drafter(target, layers=1, head=head)
        return scipy.special.logit(specjax.first_proposal(target, drafter, [1, 2, 3]).confidence)

    np.testing.assert_allclose(logits(2.0, 1.0, 4.0), logits() / [2, 1, 4], rtol=1e-3)


def test_default_taps_are_the_papers_and_avoid_the_last_block():
    assert spread_taps(5, 36) == (1, 9, 17, 25, 33)
    assert spread_taps(9, 36) == tuple(range(1, 34, 4))
    assert default_taps(RECIPES["eagle3"], 36) == (1, 17, 32)
    assert all(max(spread_taps(9, layers)) < layers - 1 for layers in range(2, 12))
