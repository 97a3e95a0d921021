"""Goodness of fit through the whole loop, against the exact distribution of a five-token model."""

import collections
import itertools

import numpy as np
import pytest
import scipy.stats

import specjax
from specjax.checks.ties import next_logits
from specjax.decode import round as rounds
from specjax.decode import runner
from specjax.decode.adaptive import AdaptiveBudget
from specjax.decode.controls import Stream
from specjax.decode.requests import Request
from specjax.decode.scheduler import Scheduler
from specjax.drafters.interface import Drafter
from specjax.drafters.lookup import Lookup
from specjax.drafters.tree import Tree
from specjax.ops import sampling as sample
from specjax.settings import Decoding, Penalties, Sampling
from tests import tiny
from tests.distributions import slow_allowed, slow_penalties, sorted_distribution, tiny_grammar

V, NEW, SAMPLES = 5, 4, 2500
PROMPT = [1, 2, 3, 1, 2, 0, 4, 1]
NONE, PENALTIES = Penalties(), Penalties(1.3, 0.3, 0.2, ({2: 0.5},))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    shape = {"vocab_size": V, "num_hidden_layers": 1, "eos_token_id": None}
    return specjax.load_target(
        tiny.write_target(tmp_path_factory.mktemp("small"), **shape), "float32"
    )


def poor_drafter():
    return tiny.Scripted(np.random.default_rng(3).standard_normal((16, V)))


def p_value(target, drafter, sampling, min_confidence=0.0, budget=3, penalties=NONE, grammar=None):
    def after(text):
        logits = slow_penalties(next_logits(target, [*PROMPT, *text]), penalties, PROMPT, text)
        allowed = slow_allowed(grammar, text) if grammar else np.ones(V, bool)
        if not allowed.any():
            return np.zeros(V)
        return sorted_distribution(np.where(allowed, logits, -np.inf), sampling)

    prefixes = (p for n in range(NEW) for p in itertools.product(range(V), repeat=n))
    weights = {prefix: after(prefix) for prefix in prefixes}
    decoding = Decoding(NEW, sampling, min_confidence=min_confidence, penalties=penalties)
    scheduler = Scheduler(
        target,
        drafter or Drafter(),
        decoding,
        longest_prompt=len(PROMPT),
        budget=budget,
        concurrency=4,
    )
    answers = scheduler.answer(Request(n, PROMPT, grammar=grammar) for n in range(SAMPLES))
    firsts = collections.Counter(answer.round_lengths[0] for answer in answers)
    assert drafter is None or min(firsts[1], firsts[2]) > 50, "drafts must both fail and pass"
    counts = collections.Counter(tuple(answer.token_ids) for answer in answers)
    texts = list(itertools.product(range(V), repeat=NEW))
    observed = np.array([counts[text] for text in texts])
    expected = SAMPLES * np.array(
        [np.prod([weights[t[:k]][t[k]] for k in range(NEW)]) for t in texts]
    )
    assert not observed[expected == 0].any()
    rare = expected < 8  # These share one cell, with the least likely of the others.
    rare[np.where(rare, np.inf, expected).argmin()] = True
    cells = ([*x[~rare], x[rare].sum()] for x in (observed, expected))
    return scipy.stats.chisquare(*cells).pvalue


@pytest.mark.parametrize(
    ("name", "sampling"),
    [
        pytest.param("none", Sampling(1), marks=pytest.mark.slow),
        ("poor", Sampling(1, draft_temperature=1)),
        pytest.param("lookup", Sampling(1.2, 4, 0.95), marks=pytest.mark.slow),
        ("block", Sampling(1.3, 4, 0.9, draft_temperature=1.5)),
        pytest.param("tree", Sampling(1.1, 4), marks=pytest.mark.slow),
        pytest.param(
            "block",
            Sampling(1, draft_temperature=1, block_verification=True),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_answers_follow_the_targets_distribution(small, name, sampling):
    block = tiny.block_drafter(small, layers=1, taps=(0,))
    drafters = {"poor": poor_drafter(), "lookup": Lookup(), "block": block, "tree": Tree(block)}
    assert p_value(small, drafters.get(name), sampling, budget=7 if name == "tree" else 3) > 1e-3


@pytest.mark.slow
def test_the_distribution_holds_with_lookup_a_pruned_head_and_a_confidence_floor(small):
    block = tiny.block_drafter(small, np.array([0, 1, 3]), layers=1, taps=(0,), drafts=1)
    assert p_value(small, Lookup(block), Sampling(1, draft_temperature=1), 0.2) > 1e-3


@pytest.mark.slow
def test_the_distribution_holds_with_an_adaptive_budget(small):
    """A draft's price lies among the confidences, so which ones are verified varies."""
    costs = AdaptiveBudget(10 + 0.1 * np.arange(13) ** 1.6, {1: np.zeros(5), 3: np.zeros(5)}, False)
    block = tiny.block_drafter(small, layers=1, taps=(0,))
    assert p_value(small, block, Sampling(1, draft_temperature=1), budget=costs) > 1e-3


@pytest.mark.slow
def test_the_distribution_holds_with_penalties_min_p_and_a_grammar(small):
    tree, sampling = Tree(poor_drafter()), Sampling(2, min_p=0.1)
    grammar = tiny_grammar("(ab|c[abd]|db|b[bcd]){9}")
    assert p_value(small, tree, sampling, budget=7, penalties=PENALTIES, grammar=grammar) > 1e-3


def test_a_reused_key_is_caught(small, monkeypatch):
    """github.com/vllm-project/vllm/pull/54282: the redraw reused the noise that chose the draft."""
    keys = rounds.round_keys

    def reused(batch, stream):
        first_drafts = sample.fold(keys(batch, Stream.DRAFTS), 0)
        return first_drafts if stream == Stream.NEXT_TOKEN else keys(batch, stream)

    monkeypatch.setattr(rounds, "round_keys", reused)
    monkeypatch.setattr(runner, "_compiled", runner._compiled.__wrapped__)
    assert p_value(small, poor_drafter(), Sampling(1, draft_temperature=1)) < 1e-6


@pytest.mark.slow
def test_a_lenient_rule_is_caught(small, monkeypatch):
    verify = rounds.verify
    monkeypatch.setattr(rounds, "verify", lambda p, drafts, draws, _: verify(p, drafts, draws / 2))
    monkeypatch.setattr(runner, "_compiled", runner._compiled.__wrapped__)
    assert p_value(small, poor_drafter(), Sampling(1, draft_temperature=1)) < 1e-6
