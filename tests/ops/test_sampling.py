import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specjax.ops.sampling import Sampler, argmax, distribution
from specjax.settings import Sampling
from tests.distributions import sorted_distribution


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(0),
        Sampling(0.7),
        Sampling(1, 5),
        Sampling(1.3, 0, 0.8),
        Sampling(2, 9, 0.5),
        Sampling(1, 199, 1e-9),
        Sampling(1, 64),
        Sampling(3, 65),
        Sampling(3, 149, 0.99),
        Sampling(1e300, 3),
    ],
)
def test_truncation_equals_sorting(sampling):
    logits = 3 * np.random.default_rng(0).standard_normal((200, 150), np.float32)
    expected = [sorted_distribution(row, sampling) for row in logits]
    actual = jax.jit(distribution)(logits, Sampler.of(sampling))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@given(
    st.lists(
        st.tuples(
            st.sampled_from([0, 0.3, 1, 2]),
            st.sampled_from([0, 1, 7, 64, 100, 150]),
            st.sampled_from([0.2, 0.9, 1]),
        ),
        min_size=4,
        max_size=4,
    )
)
def test_a_row_does_not_depend_on_the_others_settings(rows):
    logits = np.round(3 * np.random.default_rng(0).standard_normal((4, 2, 150), np.float32), 1)
    samplers = [Sampler.of(Sampling(*row)) for row in rows]
    together = jax.jit(distribution)(logits, jax.tree.map(lambda *own: np.stack(own), *samplers))
    for row, sampler in enumerate(samplers):
        alone = jax.jit(distribution)(logits, jax.tree.map(lambda x: np.full(4, x), sampler))
        np.testing.assert_array_equal(together[row], alone[row])


def test_a_tiny_temperature_is_greedy():
    np.testing.assert_array_equal(
        distribution(np.float32([1, 30, 2]), Sampler.of(Sampling(1e-20))), [0, 1, 0]
    )


def test_argmax_takes_the_first_of_equals():
    logits = np.random.default_rng(0).integers(4, size=(50, 7)).astype(np.float32)
    np.testing.assert_array_equal(argmax(logits), logits.argmax(-1))
