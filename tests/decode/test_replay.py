"""Replay against live decoding, its oracle."""

import dataclasses

import numpy as np
import pytest
import scipy.special
import scipy.stats

import specjax
from specjax.decode import replay
from specjax.decode.requests import Request
from specjax.decode.scheduler import Scheduler
from specjax.decode.verify import verify
from specjax.drafters.interface import Proposal
from specjax.drafters.lookup import Lookup
from specjax.drafters.tree import Tree
from specjax.settings import Decoding, Sampling
from specjax.study.acceptance import ReplayedAnswers, walk
from tests import tiny

TAPS = (0, 1)


def requests(*sizes):
    rng = np.random.default_rng(0)
    return [Request(n, rng.integers(6, size=size).tolist()) for n, size in enumerate(sizes)]


def recorded(target, asked, decoding, taps=TAPS):
    return sorted(replay.record(target, asked, decoding, taps), key=lambda own: own.number)


def replayed(target, drafter, records, decoding, budget, cut=None):
    """Each answer's rounds: their lengths and their widths."""
    rounds = []
    for record, own in zip(
        records, replay.replay(target, drafter, records, decoding, budget), strict=True
    ):
        accepted, drafted = (np.append(x, 0)[None] for x in own)
        lengths = walk(
            ReplayedAnswers(accepted, drafted, None, np.array([len(record.answer)]), None, None),
            cut or budget,
        )
        rounds.append(
            (
                lengths[lengths > 0].tolist(),
                np.minimum(drafted + 1, cut or budget)[lengths > 0].tolist(),
            )
        )
    return rounds


def live(target, drafter, asked, decoding, budget):
    scheduler = Scheduler(
        target, drafter, decoding, longest_prompt=100, budget=budget, concurrency=8
    )
    return [(answer.round_lengths, answer.round_widths) for answer in scheduler.answer(asked)]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """So few tokens that random drafts are often right, and answers often end."""
    folder = tmp_path_factory.mktemp("small")
    return specjax.load_target(tiny.write_target(folder, vocab_size=8, eos_token_id=7), "float32")


def drafters(target):
    block = tiny.block_drafter(target, np.arange(6), layers=1)
    return {
        "chain": Lookup(block),
        "tree": Tree(Lookup(tiny.drafter(target, tiny.eagle(target))), 3),
    }


@pytest.mark.parametrize(("name", "floor"), [("chain", 0.2), ("tree", 0)])
def test_greedy_replay_has_the_very_rounds_of_live_decoding(small, name, floor):
    asked, decoding = (
        requests(1, 5, 64, 65, 100, 7, 8, 9, 10, 3),
        Decoding(80, min_confidence=floor),
    )
    drafter, records = drafters(small)[name], recorded(small, asked, decoding)
    expected = live(small, drafter, asked, decoding, 6)
    assert replayed(small, drafter, records, decoding, 6) == expected
    assert len({n for lengths, _ in expected for n in lengths}) > 2
    assert min(sizes := [len(own.answer) for own in records]) < max(sizes) == 80
    if name == "chain":
        cut = replayed(small, drafter, records, decoding, 6, cut=3)
        assert cut == live(small, drafter, asked, decoding, 3)


def test_suffix_lookup_replays_as_it_decodes_after_the_same_answers(small):
    asked = [
        dataclasses.replace(own, salt="ab"[own.number % 2]) for own in requests(5, 6, 7, 8, 9, 10)
    ]
    drafter, decoding = specjax.load_drafter("suffix", small), Decoding(40)
    records = recorded(small, asked, decoding)
    answers = Scheduler(small, drafter, decoding, longest_prompt=100).answer(asked)

    def rounds(seen):
        return [
            next(replay.replay(small, drafter, [own], decoding, earlier=seen(n))).round_lengths()
            for n, own in enumerate(records)
        ]

    assert rounds(lambda n: records[:n]) == [own.round_lengths for own in answers]
    assert rounds(lambda n: records[:n]) != rounds(lambda n: [])
    assert rounds(lambda n: records[1 - n % 2 :: 2]) == rounds(lambda n: [])  # The other salt's.


@pytest.mark.slow
def test_sampled_replay_accepts_as_live_decoding_does(small):
    def acceptance(rounds):
        """With its variance: answers are independent."""
        tokens, counts = np.transpose([(sum(lengths), len(lengths)) for lengths, _ in rounds])
        mean = tokens.sum() / counts.sum()
        return mean, ((tokens - mean * counts) ** 2).sum() / counts.sum() ** 2

    def errors_apart(one, other):
        return abs(one[0] - other[0]) / np.sqrt(one[1] + other[1])

    small = dataclasses.replace(small, end_tokens=())
    asked, drafter, found = requests(*[6] * 64), drafters(small)["chain"], []
    records = recorded(small, asked, Decoding(80, Sampling(1.0)))
    for draft in (0.0, 1.0):
        decoding = Decoding(80, Sampling(1.0, draft_temperature=draft), min_confidence=0.2)
        ours = acceptance(replayed(small, drafter, records, decoding, 6))
        found.append(
            acceptance(live(small, drafter, asked, dataclasses.replace(decoding, seed=1), 6))
        )
        assert errors_apart(ours, found[-1]) < 2.6
    assert errors_apart(ours, found[0]) > 5  # The test can tell the two rules apart.


def test_replay_follows_each_rule_of_verification():
    """Every position has the same p and q, so one round can be drawn many times at once."""
    rng, shape = np.random.default_rng(0), (40_000, 4)
    p, q = np.float32([[0.6, 0.3, 0.1], [0.3, 0.3, 0.4]])
    drafts, text = (rng.choice(3, shape, p=weights) for weights in (q, p))
    length, distributions = np.full(shape[0], 4), np.tile(q, (*shape, 1))
    proposal = Proposal(drafts, length, None, None, np.arange(3), distributions)
    targets, uniforms, shares = np.tile(p, (shape[0], 5, 1)), rng.random(shape), []
    for block in (False, True):
        live = verify(targets, proposal, uniforms, np.full(shape[0], block)).accepted
        ours = replay.accepted_drafts(proposal, text, p[text], uniforms, block)
        shares.append(np.bincount(live) / shape[0])
        assert np.bincount(ours) / shape[0] == pytest.approx(shares[-1], abs=0.01)
    assert shares[1][-1] > shares[0][-1] + 0.05


def test_a_record_holds_what_one_pass_of_the_target_gives(small):
    own = max(
        recorded(small, requests(*[70] * 8), Decoding(80, Sampling(1.0))),
        key=lambda r: len(r.answer),
    )
    logits, taps = tiny.forward(small, own.tokens[:-1], (0, 2))
    distributions = scipy.special.softmax(logits[69:], axis=-1)
    assert own.probability == pytest.approx(
        distributions[range(len(distributions)), own.answer], abs=1e-5
    )
    assert own.entropy == pytest.approx(scipy.stats.entropy(distributions, axis=-1), abs=1e-5)
    found = replay.with_taps(small, own, [2]).taps
    assert np.stack([found[0], found[2]], 1) == pytest.approx(taps, abs=1e-4)
