"""What an evaluation comes to."""

import pytest

from specjax.perf.verdict import judge, saving_of
from tests.perf.rows import row

PLAIN = row("none", [1, 1, 1, 1])


def test_the_fastest_that_clearly_pays_is_chosen_over_a_luckier_one():
    steady, lucky = row("steady", [1.3, 1.2, 1.3, 1.2]), row("lucky", [0.6, 9, 9, 9, 0.6, 9])
    assert lucky.speedup > steady.speedup
    verdict = judge([PLAIN, lucky, steady, row("steady", [0.9, 0.8, 0.9], concurrency=4)])
    assert (verdict.drafter, verdict.speedup) == ("steady", steady.speedup)
    assert verdict.advice[1] == "It has no clear gain with 4 requests at a time: 0.86×."


@pytest.mark.parametrize(
    ("speedups", "advice"),
    [([0.9, 1.2, 0.9, 1.2], "Decode plainly"), ([3, 3], "Too few prompts to tell")],
)
def test_a_gain_inside_its_interval_or_without_one_is_none(speedups, advice):
    verdict = judge([PLAIN, row("own", speedups)], price_per_hour=1)
    assert (verdict.drafter, verdict.speedup, verdict.saving) == ("none", 1, None)
    assert verdict.advice[0].startswith(advice)


def test_a_task_with_under_half_of_the_gain_is_named():
    tasks = [
        row("own", [gain] * 3, prompt_set=name) for name, gain in (("chat", 1.2), ("sql", 2.4))
    ]
    verdict = judge([PLAIN, row("own", [1.2, 2.4] * 3)], tasks)
    assert verdict.poor_tasks == ["chat"] and "chat (1.20×)" in verdict.advice[-1]


def test_the_saving_pays_for_the_training_after_its_payback():
    saving = saving_of(row("own", [2, 2, 2]), price_per_hour=3.6, training_seconds=1800)
    assert (saving.plain_cost, saving.saving) == pytest.approx((10, 5))  # 100 tokens a second.
    assert saving.saving * saving.payback_tokens / 1e6 == pytest.approx(saving.training_cost)
    assert (saving.training_cost, saving.payback_hours) == pytest.approx((1.8, 0.5))
