"""The walk's output distribution, by enumerating every tree of drafts and every draw."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import specjax
from specjax.checks.ties import next_logits
from specjax.decode import choice
from specjax.decode.batch import Batch
from specjax.decode.controls import controls
from specjax.decode.walk import walk
from specjax.drafters.interface import History, Proposal
from specjax.drafters.lookup import Lookup
from specjax.ops.backend import XLA
from specjax.settings import Decoding, Penalties, Sampling
from tests import tiny
from tests.distributions import slow_allowed, slow_penalties, sorted_distribution, tiny_grammar

V, K, PROMPT = 4, 2, [1, 3]
PREFIXES = [p for n in range(K + 1) for p in itertools.product(range(V), repeat=n)]
LOGITS = dict(zip(PREFIXES, np.random.default_rng(0).normal(size=(len(PREFIXES), V)), strict=True))
DECODING = Decoding(
    9, Sampling(1.3, top_p=0.95, min_p=0.15), penalties=Penalties(1.4, 0.3, 0.4, ({0: 0.7},))
)
GRAMMAR = tiny_grammar("(ab|c[ad]|d|b[bc]){9}")
# Each proposal as its parents, its tokens, and the text at each of its nodes.
CHAINS = [((0, 1), (a, b), [(), (a,), (a, b)]) for a, b in itertools.product(range(V), repeat=2)]
FORKS = [((0, 0), (a, b), [(), (a,), (b,)]) for a, b in itertools.permutations(range(V), 2)]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    shape = {"vocab_size": V, "num_hidden_layers": 1, "eos_token_id": None}
    return specjax.load_target(tiny.write_target(tmp_path_factory.mktemp("small"), **shape))


def allowed(text):
    """A text that the grammar forbids has no probability, so any token may follow it."""
    own = slow_allowed(GRAMMAR, text, V)
    return own if own.any() else ~own


def expected(text):
    logits = slow_penalties(LOGITS[text], DECODING.penalties, PROMPT, text)
    return sorted_distribution(np.where(allowed(text), logits, -np.inf), DECODING.sampling)


def test_every_draw_is_from_the_targets_distribution_given_the_text_before_it(small, monkeypatch):
    """Draws are scripted and their distributions noted. A text's probability is their product."""
    script, noted = [], []

    def scripted(weights):
        noted.append(np.array(weights[0]))
        return np.int32([script[len(noted) - 1]])

    def draw(keys, weights):
        return jax.experimental.io_callback(scripted, jnp.zeros(1, jnp.int32), weights)

    @jax.jit
    def run(parents, tokens, length, logits, masks):
        history = History(jnp.int32([[*PROMPT, 0, 0, 0]]), jnp.int32([2]), jnp.ones(1, bool))
        own = jax.tree.map(jnp.asarray, controls(small, DECODING, 0, len(PROMPT), (), walks=True))
        batch = Batch(history, own, None, None, [], (), choice.Logprobs.none(1, 5, V))
        proposal = Proposal(tokens[None], length[None], None, None, None, None, parents[None])
        return walk(batch, proposal, logits[None], masks[None], XLA)

    monkeypatch.setattr(choice.sample, "draw", draw)
    for (parents, tokens, texts), length in itertools.product(CHAINS + FORKS, range(1, K + 1)):
        known, logits = texts[: length + 1], np.float32([LOGITS[text] for text in texts])
        masks = np.packbits([*map(allowed, texts)], axis=1, bitorder="little")
        for text in ((*before, last) for before in known for last in range(V)):
            if text not in known:  # Then a round ends with it.
                script[:], noted[:] = text, []
                walked = jax.device_get(
                    run(np.int32(parents), np.int32(tokens), np.int32(length), logits, masks)
                )
                assert (*texts[walked.node[0]], walked.token[0]) == text
                np.testing.assert_allclose(
                    noted, [expected(text[:n]) for n in range(len(text))], atol=1e-6
                )


def test_greedy_penalties_and_logprobs_equal_a_slow_loop(small):
    penalties, answer, logprobs = Penalties(1.2, 0.1, 0.15, ("2:0.3",)), [], []
    for _ in range(24):
        logits = next_logits(small, PROMPT + answer)
        answer.append(int(slow_penalties(logits, penalties, PROMPT, answer).argmax()))
        logprobs.append(scipy.special.log_softmax(logits))
    ours = specjax.generate(
        small, Lookup(), PROMPT, max_new_tokens=24, penalties=penalties, logprobs=2
    )
    assert ours.token_ids == answer != tiny.slow_greedy(small, PROMPT, 24)
    assert max(ours.round_lengths) > 2
    for token, own, slow in zip(answer, ours.logprobs, logprobs, strict=True):
        assert own.logprob == pytest.approx(slow[token], abs=1e-4)
        assert own.top == pytest.approx({i: slow[i] for i in np.argsort(-slow)[:2]}, abs=1e-4)


@pytest.mark.parametrize(
    "wrong",
    [
        {"logit_bias": "1"},
        {"logit_bias": {V: 1}},
        {"min_p": 2},
        {"presence_penalty": 9},
        {"stop": ""},
    ],
)
def test_a_wrong_setting_is_named(small, wrong):
    with pytest.raises(specjax.UserError, match=next(iter(wrong))):
        specjax.generate(small, None, PROMPT, **wrong)
