import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import specjax
from specjax.drafters import lookup
from specjax.drafters.interface import Drafting, History
from tests import tiny


def slow_lookup(text, drafts):
    text, start = list(text), len(text)
    for _ in range(drafts):
        matches = [
            (size, place)
            for place in range(len(text))
            for size in range(1, min(place, lookup.LONGEST) + 1)
            if text[place - size : place] == text[-size:]
        ]
        if not matches:
            break
        text.append(text[max(matches)[1]])
    return text[start:]


@jax.jit
def propose(drafter, tokens, length):
    history = History(tokens[None], length[None], np.ones(1, bool))
    return drafter.propose((), history, Drafting(5, None, np.zeros(1)), jax.random.key(0)[None])[0]


@given(st.lists(st.integers(0, 3), min_size=1, max_size=40), st.integers(0, 3))
def test_lookup_equals_a_search(text, padding):
    tokens = np.int32(text + [padding] * (48 - len(text)))
    proposal = propose(lookup.Lookup(), tokens, np.int32(len(text)))
    assert proposal.tokens[0, : proposal.length[0]].tolist() == slow_lookup(text, 5)


@pytest.mark.parametrize("place", [3, 508, 511, 512, 1021, 1030])
def test_a_match_is_found_across_the_stretches_of_a_long_text(place):
    text = np.arange(1100, dtype=np.int32)
    text[1045:1050] = text[place : place + 5]
    drafts = propose(lookup.Lookup(), text, np.int32(1050)).tokens[0]
    assert drafts.tolist() == list(range(place + 5, place + 10))


def test_a_long_match_overrules_a_drafter_and_no_match_does_not():
    drafter = lookup.Lookup(tiny.Scripted(np.tile(3.0 * (np.arange(20) == 19), (48, 1))))
    copying = np.int32([*range(16), *range(10)] + [0] * 22)
    assert propose(drafter, copying, np.int32(26)).tokens.tolist() == [[10, 11, 12, 13, 14]]
    assert propose(drafter, copying, np.int32(12)).tokens[0, 0] == 19


@pytest.mark.parametrize(("window", "factor"), [(0, 1), (16, 1), (15, lookup.UNSEEN)])
def test_a_match_beyond_the_networks_window_counts_for_more(window, factor):
    network = tiny.Scripted(np.zeros((48, 20)))
    network.window, mixing = window, lookup.Mixing()
    copying = np.int32([*range(16), *range(10)] + [0] * 22), np.int32(26)
    confidence = propose(lookup.Lookup(network), *copying).confidence[0, 0]
    weight = factor * (mixing.boosts[-1] / 20 + mixing.odds[-1])
    assert confidence == pytest.approx(weight / (weight + 19 / 20))


def test_a_trained_drafter_knows_its_window(target):
    windows = [tiny.drafter(target, tiny.eagle(target, window=own)).window for own in (0, 12)]
    assert windows == [0, 12]


def test_lookup_proposes_tokens_that_a_pruned_head_lacks(target):
    drafter = lookup.Lookup(tiny.block_drafter(target, np.arange(100, 200)))
    proposal = specjax.first_proposal(target, drafter, [*range(30), *range(12)], budget=8)
    assert proposal.tokens.tolist() == list(range(12, 19))
    np.testing.assert_array_equal(proposal.logits.argmax(-1), proposal.tokens)
    np.testing.assert_allclose(np.exp(proposal.logits).sum(-1), 1, rtol=1e-5)
