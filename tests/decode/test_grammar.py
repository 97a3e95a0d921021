"""The host's work on a round's drafts, against a new matcher for each node."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from specjax.decode.grammar import Guide, fill
from specjax.drafters.interface import Proposal
from tests.distributions import slow_allowed, tiny_grammar

K, V = 5, 5
GRAMMAR = tiny_grammar("(abb|c[ad]|d){1,3}")


def paths(tokens, parents, length):
    found = [[]]
    for token, parent in zip(tokens[:length], parents, strict=False):
        found.append([*found[parent], token])
    return found


def guided(tokens, parents, before=()):
    matcher, guide = GRAMMAR.deep_copy(), Guide.none(1, K, V)
    matcher.consume_tokens(list(before))
    above = None if parents is None else np.int32([parents])
    fill(
        guide,
        0,
        matcher,
        Proposal(np.int32([tokens]), [K], np.full((1, K), 0.5), 0, 0, 0, above),
        [4],
    )
    assert not matcher.get_error()
    return guide, paths(guide.tokens[0].tolist(), guide.parents[0], guide.length[0])


@settings(max_examples=100)
@given(
    st.lists(st.integers(0, 4), min_size=K, max_size=K),
    st.none() | st.tuples(*(st.integers(0, k) for k in range(K))),
    st.sampled_from([[], [0], [3, 3], [3, 3, 3]]),
)
def test_each_node_is_grammatical_and_has_its_own_mask(tokens, parents, before):
    guide, found = guided(tokens, parents, before)
    assert len({*map(tuple, found)}) == len(found)
    for path, bits in zip(found, guide.allowed[0], strict=False):
        allowed = np.unpackbits(bits, count=V, bitorder="little")
        np.testing.assert_array_equal(allowed, slow_allowed(GRAMMAR, before + path))
        assert not path or slow_allowed(GRAMMAR, before + path[:-1])[path[-1]]
    assert parents or guide.parents[0].tolist() == list(range(K))


def test_forced_tokens_are_drafts_and_the_drafters_go_on_after_them():
    assert guided([0, 3, 3, 3, 3], None)[1][-1] == [0, 1, 1]
    guide, found = guided([0, 1, 1, 2, 1], None)
    assert found[-1] == [0, 1, 1, 2] and guide.confidence[0, :4].tolist() == [0.5, 1, 1, 0.5]
