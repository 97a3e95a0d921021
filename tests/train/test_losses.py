import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import scipy.special

from specjax.drafters.learned import Forecast
from specjax.drafters.recipes import Recipe
from specjax.train import losses
from specjax.train.losses import Lesson


def mean_loss(recipe, forecast, lesson, mask, progress=1.0):
    loss, weights = losses.objective(recipe, forecast, lesson, mask, progress)
    return loss.sum() / losses.divisor(recipe, weights.sum(), len(mask))


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("exp_ce", Recipe()),
        ("dpace", Recipe(weighting="dpace")),
        ("dspark", Recipe(loss="ce_l1", confidence=True)),
    ],
)
def test_losses_and_gradients_equal_the_authors(reference_data, monkeypatch, name, recipe):
    given = safetensors.numpy.load_file(reference_data("reference_checkpoints/losses.safetensors"))
    assert given["rho"].item() == losses.SMOOTHING
    monkeypatch.setattr(losses, "decay", lambda drafts: given["gamma"].item())
    lesson = Lesson(given["labels"], given["teacher_logits"])

    def loss(logits, confidence):
        forecast = Forecast(logits, logits, confidence if recipe.confidence else None)
        return mean_loss(recipe, forecast, lesson, given["mask"] > 0)

    value, gradients = jax.jit(jax.value_and_grad(loss, (0, 1)))(
        given["logits"], given["confidence_logits"]
    )
    np.testing.assert_allclose(value, given[f"{name}_loss"], atol=2e-4, rtol=0)
    (key,) = (k for k in given if k.startswith(name) and "grad" in k and "confidence" not in k)
    np.testing.assert_allclose(gradients[0], given[key], atol=2e-6, rtol=1e-5)
    if recipe.confidence:
        np.testing.assert_allclose(gradients[1], given["dspark_confidence_grad"], atol=2e-6)


def test_the_curriculum_moves_from_base_to_corrected_logits():
    corrected, base = np.random.default_rng(0).standard_normal((2, 1, 2, 3, 5), np.float32)
    lesson, mask = Lesson(np.ones((1, 2, 3), int), None), np.ones((1, 2, 3), bool)
    end, start = (mean_loss(Recipe(), Forecast(x, x), lesson, mask) for x in (corrected, base))
    quarter = mean_loss(Recipe(curriculum=True), Forecast(corrected, base), lesson, mask, 0.25)
    assert quarter == pytest.approx(0.75 * start + 0.25 * end)


def test_the_mixed_losses_and_geometric_weights_follow_their_formulas():
    p, q = np.array([0.5, 0.5]), np.array([0.9, 0.1])
    kl, alpha = (p * np.log(p / q)).sum(), 0.6
    share = np.exp(-3 * alpha)
    for name, value in {"kl_l1": 0.1 * kl + 0.72, "lk": share * kl + (1 - share) * 0.4}.items():
        assert losses.LOSSES[name](np.log(q), Lesson(None, np.log(p))).loss == pytest.approx(value)
    weights = losses.WEIGHTINGS["geometric"](None, np.array([True, True, True, False]))
    np.testing.assert_allclose(weights, [1, 0.8, 0.64, 0], rtol=1e-6)


def test_kl_gradients_stay_exact_near_the_teacher():
    """github.com/vllm-project/speculators/pull/788: in bf16 they were several percent off."""
    rng = np.random.default_rng(0)
    teacher = rng.standard_normal((8, 500)).astype(jnp.bfloat16)
    logits = (np.float32(teacher) + 0.02 * rng.standard_normal((8, 500))).astype(jnp.bfloat16)
    q, p = (scipy.special.softmax(np.float64(x), axis=-1) for x in (logits, teacher))
    lesson = Lesson(None, teacher)
    gradient = jax.grad(lambda x: losses.soft_labels(x, lesson).loss.sum())(jnp.asarray(logits))

    def error(estimate):
        return np.linalg.norm(np.float64(estimate) - (q - p)) / np.linalg.norm(q - p)

    assert error(gradient) < 0.003  # Only the result is rounded to bf16.
    assert error(jax.nn.softmax(logits) - jax.nn.softmax(teacher)) > 0.03
    np.testing.assert_allclose(
        losses.soft_labels(logits, lesson).loss, (p * np.log(p / q)).sum(-1), atol=2e-6
    )


def test_unsmoothed_dpace_climbs_the_expected_accepted_length():
    rng = np.random.default_rng(0)
    logits, labels = rng.standard_normal((1, 3, 5, 4), np.float32), rng.integers(4, size=(1, 3, 5))

    def dpace(x):
        terms = losses.cross_entropy(x, Lesson(labels, None))
        weights = losses.dpace_weights(terms, labels >= 0, rho=0)
        return (jax.lax.stop_gradient(weights) * terms.loss).sum()

    def expected_length(x):
        return jnp.cumprod(losses.cross_entropy(x, Lesson(labels, None)).chance, axis=-1).sum()

    np.testing.assert_allclose(
        jax.grad(dpace)(logits), -jax.grad(expected_length)(logits), atol=1e-6
    )


def test_a_label_outside_a_pruned_head_has_no_loss_and_no_chance():
    terms = losses.cross_entropy(jnp.zeros((2, 4)), Lesson(jnp.array([-1, 2]), None))
    np.testing.assert_allclose(terms, [[0, np.log(4)], [0, 0.25]], rtol=1e-6)


def test_decay_is_dflashs():
    assert [losses.decay(block - 1) for block in (8, 10, 16)] == [4, 5, 7]


def test_end_to_end_weights_give_the_gradient_of_the_expected_length():
    drafts, teacher = np.random.default_rng(0).standard_normal((2, 1, 1, 5, 9), np.float32)
    lesson, mask = losses.Lesson(None, teacher), np.ones((1, 1, 5), bool)
    recipe = Recipe(loss="overlap", weighting="end_to_end")

    def ours(logits):
        return losses.objective(recipe, Forecast(logits, logits), lesson, mask, 1)[0].sum()

    def direct(logits):
        return -jnp.cumprod(losses.overlap(logits, lesson)).sum()

    np.testing.assert_allclose(*(jax.jit(jax.grad(f))(drafts) for f in (ours, direct)), atol=1e-6)
