import numpy as np
import pytest

from specjax.study.statistics import Bootstrap, RoundsTaken

TOKENS, TASKS = np.full(12, 100), np.repeat(["a", "b"], 6)


def test_pairing_resolves_a_gap_far_smaller_than_the_spread_of_prompts():
    rounds = np.random.default_rng(0).uniform(20, 90, (1, 12))
    samples = {"a": RoundsTaken(rounds, False), "b": RoundsTaken(rounds * 1.01, False)}
    bootstrap = Bootstrap(TOKENS, TASKS, samples)
    value, (low, high) = bootstrap.acceptance("a")
    assert value == pytest.approx(1200 / rounds.sum()) and low < 0.9 * value < 1.1 * value < high
    assert bootstrap.ratio("a", "b").value == pytest.approx(1.01)
    assert not bootstrap.ratio("a", "b").is_tie


def test_seeds_of_one_recipe_widen_the_intervals_of_all_that_were_retrained():
    rounds = np.random.default_rng(0).uniform(20, 90, (1, 12))
    samples = {
        "seeded": RoundsTaken(rounds * [[0.98], [1], [1.02]], True),
        **{
            name: RoundsTaken(rounds * 1.01, name == "retrained") for name in ("retrained", "ready")
        },
        "other": RoundsTaken(rounds, False),
    }
    bootstrap = Bootstrap(TOKENS, TASKS, samples)
    assert bootstrap.noise == pytest.approx(0.02, rel=0.01)
    assert bootstrap.ratio("retrained", "other").is_tie
    assert not bootstrap.ratio("ready", "other").is_tie


@pytest.mark.parametrize("luck", [0, 0.05])
def test_equal_recipes_are_called_a_tie_nineteen_times_in_twenty(luck):
    rng = np.random.default_rng(1)

    def is_tie():
        prompts, seeds = rng.uniform(30, 70, 12), 3 if luck else 1
        samples = {
            name: RoundsTaken(
                prompts * rng.lognormal(0, 0.05, 12) * rng.lognormal(0, luck, (seeds, 1)), True
            )
            for name in "ab"
        }
        return Bootstrap(TOKENS, TASKS, samples).ratio("a", "b").is_tie

    assert 0.92 <= np.mean([is_tie() for _ in range(400)]) <= 0.985


def test_two_prompts_give_no_interval_and_so_no_winner():
    samples = {
        "a": RoundsTaken(np.array([[9, 9]]), False),
        "b": RoundsTaken(np.array([[90, 90]]), False),
    }
    ratio = Bootstrap(TOKENS[:2], TASKS[:2], samples).ratio("a", "b")
    assert ratio.interval is None and ratio.is_tie
