"""The verifier's output distribution, by enumerating every draft and every outcome of its uniforms.

Reports behind these cases: drafts from top-k probabilities judged by raw ones
(github.com/huggingface/transformers/issues/47932), and drafts from a bf16 softmax judged by a
float32 one (github.com/deepseek-ai/DeepSpec/issues/31).
"""

import collections
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.decode.verify import Verdict, verify_greedy
from specjax.decode.verify import verify as verify_probabilities
from specjax.drafters.interface import Proposal
from specjax.ops import sampling as sample
from specjax.settings import Sampling
from tests.distributions import sorted_distribution

V, K = 4, 2
DRAFTS = np.array(list(itertools.product(range(V), repeat=K)))  # Every chain, as one batch.
PREFIXES = [p for n in range(K + 1) for p in itertools.product(range(V), repeat=n)]


def distribution(logits, sampling):
    return sample.distribution(logits, sample.Sampler.of(sampling))


def verify(logits, proposal, sampling, uniforms):
    blockwise = np.ones(len(logits), bool) if sampling.block_verification else None
    return verify_probabilities(distribution(logits, sampling), proposal, uniforms, blockwise)


def model(seed, dtype):
    """Logits for each prefix."""
    values = 1.5 * np.random.default_rng(seed).standard_normal((len(PREFIXES), V))
    return dict(zip(PREFIXES, values.astype(dtype), strict=True))


def along_drafts(table, count):
    return np.array([[table[tuple(draft[:k])] for k in range(count)] for draft in DRAFTS])


def acceptance_chances(judge):
    """[drafts,K]: for each draw, the share of [0, 1) on which the rule accepts, by bisection."""
    low, high = np.zeros(DRAFTS.shape), np.ones(DRAFTS.shape)
    for k, _ in itertools.product(range(K), range(24)):
        uniforms = np.zeros(DRAFTS.shape)
        uniforms[:, k] = (low[:, k] + high[:, k]) / 2
        passed = np.asarray(judge(uniforms).accepted) > k
        low[passed, k], high[~passed, k] = uniforms[passed, k], uniforms[~passed, k]
    return low


def variation(rounds, p):
    """Total variation between K + 1 tokens of the target's, and a round continued by it."""
    total = 0
    for text in itertools.product(range(V), repeat=K + 1):
        chances = [p[text[:k]][text[k]] for k in range(K + 1)]
        ours = sum(rounds[text[:n]] * np.prod(chances[n:]) for n in range(1, K + 2))
        total += abs(ours - np.prod(chances)) / 2
    return total


def distance(sampling, rule=verify, dtype=np.float32, length=K, misreport=None):
    target, drafter = model(0, dtype), along_drafts(model(1, dtype), K)
    p = {prefix: sorted_distribution(logits, sampling) for prefix, logits in target.items()}
    q = np.asarray(distribution(drafter, sampling.for_drafts()))
    told = misreport(drafter) if misreport else q if sampling.draft_temperature else None
    proposal = Proposal(DRAFTS, np.full(len(DRAFTS), length), None, drafter, np.arange(V), told)
    judge = jax.jit(
        lambda uniforms: rule(
            jnp.asarray(along_drafts(target, K + 1)), proposal, sampling, uniforms
        )
    )

    chances, rounds = acceptance_chances(judge), collections.Counter()
    drafted = np.take_along_axis(q, DRAFTS[..., None], -1).prod((1, 2))
    for n in range(K + 1):  # Exactly n drafts stand.
        distributions = np.asarray(
            judge(np.where(np.arange(K) < n, 0, 1 - 2**-24) + 0 * chances).weights
        )
        reached = chances[:, :n].prod(1) * (1 - chances[:, n] if n < K else 1)
        for draft, weight, weights in zip(DRAFTS, drafted * reached, distributions, strict=True):
            for token in range(V):
                rounds[(*draft[:n], token)] += weight * weights[token] / weights.sum()

    return variation(rounds, p)


@pytest.mark.parametrize("draft_temperature", [0, 1.0])
@pytest.mark.parametrize(
    "target", [(0, 0, 1), (1, 0, 1), (0.6, 0, 1), (1, 2, 1), (1, 0, 0.7), (1.5, 3, 0.8)]
)
def test_the_output_law_is_the_targets(target, draft_temperature):
    assert distance(Sampling(*target, draft_temperature)) < 2e-6


def test_the_distribution_holds_with_min_p():
    assert distance(Sampling(1.2, top_p=0.9, draft_temperature=1, min_p=0.3)) < 2e-6


@pytest.mark.parametrize("length", range(K))
def test_the_distribution_holds_for_a_draft_cut_short(length):
    assert distance(Sampling(1, draft_temperature=1), length=length) < 2e-6


def test_the_distribution_holds_on_bf16_logits():
    assert distance(Sampling(0.8, 3, draft_temperature=0.9), dtype=jnp.bfloat16) < 2e-6


def block_rounds(sampling, lengths):
    """The chance of each round's tokens under block verification, and the target's distribution."""
    target, drafter = model(0, np.float32), along_drafts(model(1, np.float32), K)
    q = np.asarray(distribution(drafter, sampling.for_drafts()))
    proposal = Proposal(DRAFTS, lengths, None, drafter, np.arange(V), q)
    logits = jnp.asarray(along_drafts(target, K + 1))
    judge = jax.jit(lambda uniforms: verify(logits, proposal, sampling, uniforms))

    def tossed(k, draw):  # Every other draw loses.
        return judge(np.where(np.arange(K) == k, draw[:, None], 2.0))

    low, high = np.zeros((K, len(DRAFTS))), np.ones((K, len(DRAFTS)))
    for k, _ in itertools.product(range(K), range(24)):
        middle = (low[k] + high[k]) / 2
        won = np.asarray(tossed(k, middle).accepted) == k + 1
        low[k, won], high[k, ~won] = middle[won], middle[~won]
    drafted = np.take_along_axis(q, DRAFTS[..., None], -1).prod((1, 2))
    rounds = collections.Counter()
    for n in range(K + 1):  # Draw n is the last that wins.
        reached = (low[n - 1] if n else 1) * (1 - low[n:]).prod(0)
        distributions = np.asarray(tossed(n - 1, np.zeros(len(DRAFTS))).weights)
        for draft, weight, weights in zip(DRAFTS, drafted * reached, distributions, strict=True):
            rounds.update({(*draft[:n], t): weight * weights[t] / weights.sum() for t in range(V)})
    return rounds, {prefix: sorted_distribution(x, sampling) for prefix, x in target.items()}


@pytest.mark.parametrize("lengths", [K + 0 * DRAFTS[:, 0], 1 + DRAFTS[:, 0] % 2, 0 * DRAFTS[:, 0]])
@pytest.mark.parametrize("target", [(1, 0, 1), (1.5, 3, 0.8)])
def test_block_verification_is_exact_even_if_a_chains_length_depends_on_it(target, lengths):
    assert variation(*block_rounds(Sampling(*target, 1.0, True), lengths)) < 2e-6


def test_block_verification_accepts_more():
    rounds, p = block_rounds(Sampling(1, 0, 1, 1.0, True), np.full(len(DRAFTS), K))
    q = {prefix: sorted_distribution(x, Sampling(1)) for prefix, x in model(1, np.float32).items()}
    one_by_one = sum(
        np.prod([min(p[text[:k]][token], q[text[:k]][token]) for k, token in enumerate(text)])
        for text in PREFIXES
    )
    assert sum(len(text) * chance for text, chance in rounds.items()) > one_by_one + 0.01


def test_redrawing_from_the_target_after_a_rejection_is_caught():
    def wrong(logits, proposal, sampling, uniforms):
        accepted = verify(logits, proposal, sampling, uniforms).accepted
        return Verdict(accepted, distribution(logits, sampling)[jnp.arange(len(logits)), accepted])

    assert distance(Sampling(1, draft_temperature=1), wrong) > 0.05


def test_judging_truncated_drafts_by_raw_probabilities_is_caught():
    assert distance(Sampling(1, 3, draft_temperature=1), misreport=jax.nn.softmax) > 0.005


def test_judging_by_another_precision_is_caught():
    sampling = Sampling(1, draft_temperature=1)
    rounded = distance(
        sampling, dtype=jnp.bfloat16, misreport=lambda x: np.float32(jax.nn.softmax(x))
    )
    assert rounded > 1e-4


@pytest.mark.parametrize("length", range(K + 1))
def test_the_greedy_path_equals_the_general_one(length):
    logits = jnp.asarray(along_drafts(model(0, np.float32), K + 1))
    proposal = Proposal(DRAFTS, np.full(len(DRAFTS), length), None, None, None)
    verdict = verify(logits, proposal, Sampling(), np.full(DRAFTS.shape, 0.5))
    accepted, token = verify_greedy(logits.argmax(-1), proposal)
    assert accepted.max() == length
    np.testing.assert_array_equal(accepted, verdict.accepted)
    np.testing.assert_array_equal(token, verdict.weights.argmax(-1))


def test_the_distribution_holds_for_a_tree():
    """Every outcome of the uniforms, for two children of the anchor and two below the second."""
    tokens, parents, paths = [2, 0, 1, 3], [0, 0, 2, 2], [(), (2,), (0,), (0, 1), (0, 3)]
    sampling, target = Sampling(1.2, 3), model(0, np.float32)
    p = {prefix: sorted_distribution(logits, sampling) for prefix, logits in target.items()}
    # Each draw is compared with one threshold, so it is enough to try each side of that.
    shares = [p[()][2], p[()][0] / (1 - p[()][2]), p[(0,)][1], p[(0,)][3] / (1 - p[(0,)][1])]
    sides = np.array(list(itertools.product([-1e-5, 1e-5], repeat=4)))
    weights = np.where(sides < 0, shares, 1 - np.array(shares)).prod(1)
    tile = functools.partial(np.tile, reps=(len(sides), 1))
    proposal = Proposal(tile(tokens), np.full(len(sides), 4), *[None] * 4, tile(parents))
    logits = np.tile([target[path] for path in paths], (len(sides), 1, 1))
    accepted, distributions = jax.device_get(
        verify(logits, proposal, sampling, np.float32(shares + sides))
    )
    rounds = collections.Counter()
    for weight, node, then in zip(weights, accepted, distributions, strict=True):
        rounds.update({(*paths[node], t): weight * then[t] / then.sum() for t in range(V)})
    assert len(set(accepted[weights > 0.001])) >= 4
    assert variation(rounds, p) < 2e-6
