"""The learning curve's arithmetic. benchmarks/forecasts.py holds it against real runs."""

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

from specjax.train.curve import fit_curve

STEPS = np.arange(10, 101, 10)


def law(answers, epochs):
    return 1 + 0.3 * np.log(answers * 4 * (1 - np.exp(-epochs / 4)))


def test_a_run_that_follows_the_law_is_extended_along_it():
    curve = fit_curve(dict(zip(STEPS, law(50, 0.03 * STEPS), strict=True)), 0.03, budget=8)
    outlooks = (curve.twice_the_steps, curve.twice_the_data, curve.four_times_the_data)
    expected = [law(50, 6), law(100, 3), law(200, 3)]
    assert [own.acceptance_length for own in outlooks] == pytest.approx(expected)


@hypothesis.given(st.lists(st.floats(1, 4), min_size=10, max_size=10), st.floats(1e-3, 0.5))
def test_any_measurements_give_an_ordered_outlook_within_the_budget(lengths, epochs_a_step):
    curve = fit_curve(dict(zip(STEPS, lengths, strict=True)), epochs_a_step, budget=4)
    for own in vars(curve).values():
        assert 1 <= own.interval[0] <= own.acceptance_length <= own.interval[1] <= 4
    assert curve.twice_the_steps.acceptance_length <= curve.twice_the_data.acceptance_length + 1e-9


@pytest.mark.parametrize("measured", [{}, {0: 1.0}, {1: 1.1, 2: 1.2, 10: 1.5, 20: 1.6, 30: 1.7}])
def test_too_few_measurements_give_no_curve(measured):
    assert fit_curve(measured, 0.1, budget=8) is None
