import itertools

import jax
import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

import specjax
from specjax.drafters.interface import Drafting, History
from specjax.drafters.learned import Learned
from specjax.drafters.tree import Tree
from specjax.ops import trees
from tests import tiny

ancestry, path_to = jax.jit(trees.ancestry), jax.jit(trees.path_to)


def paths(tokens, parents):
    found = [()]
    for token, parent in zip(tokens.tolist(), parents.tolist(), strict=True):
        found.append((*found[parent], token))
    return found[1:]


@given(st.tuples(*(st.integers(0, k) for k in range(9))) | st.just(tuple(range(9))))
def test_ancestry_and_paths_equal_a_walk(parents):
    lines = ancestry(np.int32([parents]))
    for node, walk in enumerate([(), *paths(np.arange(1, 10), np.array(parents))]):
        assert np.flatnonzero(lines[0, node]).tolist() == [0, *walk]
        path, depth = path_to(lines, np.int32([node]))
        assert path[0, 1 : depth[0] + 1].tolist() == list(walk)


@jax.jit
def propose(drafter):
    history = History(np.zeros((1, 16), np.int32), np.ones(1, np.int32), np.ones(1, bool))
    return drafter.propose((), history, Drafting(9, None, np.zeros(1)), None)[0]


@given(st.integers(0, 10**6))
def test_a_wide_tree_of_marginals_holds_the_likeliest_prefixes(seed):
    logits = 2 * np.random.default_rng(seed).standard_normal((16, 4))
    q = scipy.special.softmax(logits[1:], axis=-1)
    prefixes = [p for n in (1, 2, 3) for p in itertools.product(range(4), repeat=n)]
    chance = {p: np.prod(q[range(len(p)), p]) for p in prefixes}
    proposal = propose(Tree(tiny.Scripted(logits), 9))
    found = [chance[path] for path in paths(proposal.tokens[0], proposal.parents[0])]
    np.testing.assert_allclose(found, sorted(chance.values())[:-10:-1], rtol=1e-4)
    np.testing.assert_allclose(proposal.survival[0], found, rtol=1e-4)


@pytest.mark.parametrize("path", ["target", "xla_target"])
def test_each_node_of_an_eagle_tree_is_scored_as_its_own_chain(request, path):
    target, prompt = request.getfixturevalue(path), [5, 6, 7, 8, 9]
    blueprint = tiny.eagle(target, np.arange(4))
    tree = specjax.first_proposal(target, Tree(tiny.drafter(target, blueprint), 3), prompt, 14)
    found = paths(tree.tokens, tree.parents)
    assert len(set(found)) == 13 and len({path[:2] for path in found if len(path) == 3}) > 1
    tokens = np.int32([[*prompt, *path, 0, 0][:8] for path in found])
    taps = np.tile(tiny.forward(target, tokens[0], (0, 1))[1], (13, 1, 1, 1))
    trainable = tiny.drafter(target, blueprint, trainable=True)
    forecast = jax.jit(Learned.teacher_forced)(trainable, tokens, taps, np.full((13, 1), 4))
    q = scipy.special.softmax(forecast.logits[:, 0], axis=-1)
    expected = [q[row, len(path) - 1, path[-1]] for row, path in enumerate(found)]
    np.testing.assert_allclose(tree.confidence, expected, rtol=1e-3)
