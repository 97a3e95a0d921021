import jax
import numpy as np
import pytest

from specjax.ops.sampling import argmax, distribution
from specjax.settings import Sampling
from tests.laws import sorted_distribution


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(0),
        Sampling(0.7),
        Sampling(1, 5),
        Sampling(1.3, 0, 0.8),
        Sampling(2, 9, 0.5),
        Sampling(1, 99, 1e-9),
    ],
)
def test_truncation_equals_sorting(sampling):
    logits = 3 * np.random.default_rng(0).standard_normal((200, 50), np.float32)
    expected = [sorted_distribution(row, sampling) for row in logits]
    actual = jax.jit(distribution, static_argnums=1)(logits, sampling)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_a_tiny_temperature_is_greedy():
    np.testing.assert_array_equal(distribution(np.float32([1, 30, 2]), Sampling(1e-20)), [0, 1, 0])


def test_argmax_takes_the_first_of_equals():
    logits = np.random.default_rng(0).integers(4, size=(50, 7)).astype(np.float32)
    np.testing.assert_array_equal(argmax(logits), logits.argmax(-1))
