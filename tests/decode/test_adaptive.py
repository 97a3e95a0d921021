import dataclasses
import json

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import specjax
from launch.specjax_verbs import main
from specjax.decode.adaptive import AdaptiveBudget, Controller, RoundCounts, affordable
from specjax.decode.requests import numbered
from specjax.decode.scheduler import Scheduler
from specjax.settings import Decoding
from tests import tiny


def costs(draft_ms, padded=False):
    """Eight tokens cost as much as one, and each further one a millisecond."""
    overheads = {size: np.arange(17) * draft_ms * (size > 1) for size in (1, 4)}
    return AdaptiveBudget(np.maximum(np.arange(65.0), 8), overheads, padded)


@given(st.integers(0, 10**6))
def test_drafts_are_admitted_one_by_one_until_one_is_too_dear(seed):
    rng = np.random.default_rng(seed)
    survival = np.cumprod(rng.choice([0.25, 0.5, 1], (3, 4)), axis=1)
    length, prices = rng.integers(5, size=3, dtype=np.int32), np.sort(rng.random(12) ** 2)
    admitted = np.zeros(3, int)
    for price in prices:
        offers = [survival[r, k] if k < length[r] else -1 for r, k in enumerate(admitted)]
        if max(offers) < price:
            break
        admitted[np.argmax(offers)] += 1
    np.testing.assert_array_equal(jax.jit(affordable)(survival, length, prices), admitted)


def sizes_chosen(controller, rows, chance, round_ms=lambda size, turn: 1):
    chosen = []
    for turn in range(400):
        size, rounds, _ = controller.choose(rows)
        drafts = np.arange(1, size)
        each = (1, 1**drafts, chance**drafts, (chance**drafts).sum())
        counts = RoundCounts(*(rows * rounds * x for x in each))
        controller.learn(size, rows, counts, rounds * round_ms(size, turn))
        chosen += [size] * rounds
    return np.array(chosen[-500:])


def test_drafting_stops_where_it_loses_and_comes_back():
    """github.com/vllm-project/vllm/issues/49548: a schedule was never tried on both sides."""
    controller = Controller(costs(0.5))
    assert (sizes_chosen(controller, 1, 0.6) == 4).mean() > 0.9
    assert 0.9 < (sizes_chosen(controller, 16, 0.6) == 1).mean() < 1
    assert (sizes_chosen(controller, 1, 0.01) == 1).mean() > 0.9
    assert (sizes_chosen(controller, 1, 0.6) == 4).mean() > 0.9


def test_a_new_load_is_not_judged_by_the_drafts_that_a_lighter_one_verified():
    controller = Controller(costs(0))
    sizes_chosen(controller, 1, 0.3)  # At four requests, all three drafts would lose.
    controller.rounds.clear()
    first_only = np.array([1, 0, 0])  # But prices then keep only likely ones, which pay.
    for _ in range(40):
        size, rounds, _ = controller.choose(4)
        kept = 4 * rounds * first_only[: size - 1]
        controller.learn(size, 4, RoundCounts(4 * rounds, kept, 0.8 * kept, 0.8 * kept.sum()), 1)
    assert controller.rounds[1] < controller.rounds[4] / 20


@pytest.mark.parametrize(("drafting_ms", "best"), [(12, 4), (30, 1)])
def test_the_clock_corrects_the_table_although_the_machine_drifts(drafting_ms, best):
    def round_ms(size, turn):
        return (drafting_ms if size > 1 else 8) * (2 + np.sin(turn / 20))

    controller = Controller(dataclasses.replace(costs(0.5), corrected=True))
    assert (sizes_chosen(controller, 1, 0.6, round_ms) == best).mean() > 0.9


def test_a_modest_drafter_pays_lower_prices():
    def price(expected):
        controller, all_three = Controller(costs(0)), np.full(3, 400)
        controller.learn(4, 16, RoundCounts(400, all_three, all_three, expected), 1)
        return controller.choose(16).prices[0]

    assert price(600) == pytest.approx(price(1200) / 2, rel=0.01)


def test_padding_is_paid_for_whatever_is_verified():
    assert (sizes_chosen(Controller(costs(0, padded=True)), 1, 0.6) == 1).mean() > 0.9


def test_the_drafter_keeps_up_through_rounds_without_drafts(target):
    drafter, prompts = tiny.drafter(target, tiny.eagle(target)), [[n, 2, 3] for n in range(3)]
    table = AdaptiveBudget(np.ones(13), {1: np.zeros(4), 4: np.ones(4)}, False)
    settings = {"longest_prompt": 3, "concurrency": 3, "keep_drafter_state": True}
    adaptive, fixed = (
        Scheduler(target, drafter, Decoding(90, min_confidence=0), budget=budget, **settings)
        for budget in (table, 4)
    )
    ours, theirs = (own.answer(numbered(prompts)) for own in (adaptive, fixed))
    assert adaptive.controller.rounds[1] > adaptive.controller.rounds[4] > 0
    for a, b in zip(ours, theirs, strict=True):
        assert a.token_ids == b.token_ids
        np.testing.assert_array_equal(a.drafter_state.newest, b.drafter_state.newest)
    with pytest.raises(specjax.UserError, match="for 3 requests at a time, not 4"):
        specjax.generate_many(target, drafter, [[1]] * 4, budget=table)


@pytest.mark.slow
def test_it_is_measured_from_python_and_by_eval(target, target_folder, tmp_path, capsys):
    drafter, prompts = specjax.load_drafter("ngram", target), [[5, 6, 5, 6, 5], [7]]
    budget = specjax.adaptive_budget(target, drafter, concurrency=2, max_new_tokens=12)
    answers = specjax.generate_many(target, drafter, prompts, budget=budget, max_new_tokens=12)
    assert [a.token_ids for a in answers] == [tiny.slow_greedy(target, p, 12) for p in prompts]

    (tmp_path / "p.jsonl").write_text("\n".join(json.dumps({"input_ids": p}) for p in prompts))
    flags = [f"--target={target_folder}", f"--prompts={tmp_path / 'p.jsonl'}", "--concurrency=2"]
    assert not main(["eval", *flags, "--max_new_tokens=12", "--budgets=2,adaptive", "--json"])
    rows = json.loads(capsys.readouterr().out)["results"]
    found = [(row["drafter"], row["budget"], row["same_as_plain"]) for row in rows]
    assert found == [("none", 1, 2), ("ngram", 2, 2), ("ngram", "adaptive", 2)]
