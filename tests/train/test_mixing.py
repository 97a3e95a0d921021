"""Lookup's weights are fitted for each drafter."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specjax.drafters.lookup import LONGEST, Lookup, Mixing
from specjax.io.errors import UserError
from specjax.train.mixing import Candidates, along, fit_mixing
from tests import tiny
from tests.drafters.test_lookup import propose, slow_lookup

compiled = jax.jit(along)


@given(st.lists(st.integers(0, 3), min_size=70, max_size=70))
def test_candidates_along_a_text_are_those_of_a_search(text):
    token, matched, distance = (own[0].tolist() for own in compiled(np.int32([text])))
    found = [[token[place]] if matched[place] else [] for place in range(1, len(text))]
    assert found == [slow_lookup(text[:place], 1) for place in range(1, len(text))]
    for place in 1 + np.flatnonzero(matched[1:]):
        source, size = place - distance[place], matched[place]
        assert text[source - size : source + 1] == [*text[place - size : place], token[place]]


def test_the_fit_finds_the_weights_that_made_the_outcomes():
    rng, size = np.random.default_rng(0), 40_000
    boosts, odds = np.array([0.7, 2.5]), np.array([0.1, 0.6])
    matched, q = rng.integers(1, 3, size), rng.random(size) ** 2
    weight = q * boosts[matched - 1] + odds[matched - 1]
    fitted = fit_mixing(Candidates(matched, q, rng.random(size) < weight / (weight + 1 - q)))
    np.testing.assert_allclose([fitted.boosts[:2], fitted.odds[:2]], [boosts, odds], rtol=0.12)
    assert fitted.odds[2:] == Mixing().odds[2:]


def test_a_drafters_own_weights_decide_whether_it_copies():
    scripted = tiny.Scripted(np.tile(3.0 * (np.arange(20) == 19), (48, 1)))
    copying = np.int32([*range(16), *range(10)] + [0] * 22), np.int32(26)
    wary = Mixing(odds=(0.01,) * LONGEST)
    drafts = (propose(Lookup(scripted, mixing=own), *copying).tokens for own in (Mixing(), wary))
    assert [own[0, 0] for own in drafts] == [10, 19]


@pytest.mark.parametrize("odds", [(1.0,), (0.0,) * LONGEST, (np.nan,) * LONGEST])
def test_weights_must_be_a_positive_number_for_each_length(odds):
    with pytest.raises(UserError, match="8 positive numbers"):
        Mixing(odds=odds)
