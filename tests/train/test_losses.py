import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import scipy.special

from specjax.train import losses


@pytest.mark.parametrize("name", ["exp_ce", "dpace"])
def test_losses_and_gradients_equal_the_authors(reference_data, name):
    given = safetensors.numpy.load_file(reference_data("reference_checkpoints/losses.safetensors"))
    mask = given["mask"] > 0

    def loss(logits):
        terms = losses.cross_entropy(logits, given["labels"])
        weights = (
            losses.dpace_weights(terms, mask, given["rho"].item())
            if name == "dpace"
            else losses.exponential_weights(terms, mask, given["gamma"].item())
        )
        return losses.total(terms, weights, per_sequence=name == "dpace")

    value, gradient = jax.jit(jax.value_and_grad(loss))(given["logits"])
    np.testing.assert_allclose(value, given[f"{name}_loss"], atol=2e-4, rtol=0)
    (expected,) = (v for k, v in given.items() if k.startswith(name) and k.endswith("_grad"))
    np.testing.assert_allclose(gradient, expected, atol=2e-6, rtol=1e-5)


def test_kl_gradients_stay_exact_near_the_teacher():
    """github.com/vllm-project/speculators/pull/788: in bf16 they were several percent off."""
    rng = np.random.default_rng(0)
    teacher = rng.standard_normal((8, 500)).astype(jnp.bfloat16)
    logits = (np.float32(teacher) + 0.02 * rng.standard_normal((8, 500))).astype(jnp.bfloat16)
    q, p = (scipy.special.softmax(np.float64(x), axis=-1) for x in (logits, teacher))
    gradient = jax.grad(lambda x: losses.soft_labels(x, teacher).loss.sum())(jnp.asarray(logits))

    def error(estimate):
        return np.linalg.norm(np.float64(estimate) - (q - p)) / np.linalg.norm(q - p)

    assert error(gradient) < 0.003  # Only the result is rounded to bf16.
    assert error(jax.nn.softmax(logits) - jax.nn.softmax(teacher)) > 0.03
    np.testing.assert_allclose(
        losses.soft_labels(logits, teacher).loss, (p * np.log(p / q)).sum(-1), atol=2e-6
    )


def test_unsmoothed_dpace_climbs_the_expected_accepted_length():
    rng = np.random.default_rng(0)
    logits, labels = rng.standard_normal((1, 3, 5, 4), np.float32), rng.integers(4, size=(1, 3, 5))

    def dpace(x):
        terms = losses.cross_entropy(x, labels)
        return losses.total(terms, losses.dpace_weights(terms, labels >= 0, rho=0), True)

    def expected_length(x):
        return jnp.cumprod(losses.cross_entropy(x, labels).chance, axis=-1).sum()

    np.testing.assert_allclose(
        jax.grad(dpace)(logits), -jax.grad(expected_length)(logits), atol=1e-6
    )


def test_a_label_outside_a_pruned_head_has_no_loss_and_no_chance():
    terms = losses.cross_entropy(jnp.zeros((2, 4)), jnp.array([-1, 2]))
    np.testing.assert_allclose(terms, [[0, np.log(4)], [0, 0.25]], rtol=1e-6)


def test_decay_is_dflashs():
    assert [losses.decay(block - 1) for block in (8, 10, 16)] == [4, 5, 7]
