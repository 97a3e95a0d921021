import numpy as np
import pytest
import safetensors.numpy

import specjax


@pytest.fixture(scope="module")
def qwen(reference_data):
    return specjax.load_target(reference_data("reference_checkpoints/target"), "float32")


@pytest.mark.parametrize("name", ["zlab_dflash", "dflare"])
def test_proposals_equal_the_authors(reference_data, qwen, target, name):
    folder = reference_data(f"reference_checkpoints/{name}")
    drafter = specjax.load_drafter(folder, qwen)
    expected = safetensors.numpy.load_file(folder / "expected.safetensors")
    for i in range(2):
        tokens, logits = specjax.first_proposal(qwen, drafter, expected[f"prompt_{i}"], budget=8)
        np.testing.assert_array_equal(tokens, expected[f"draft_tokens_{i}"])
        np.testing.assert_allclose(logits, expected[f"draft_logits_{i}"], atol=2e-4, rtol=0)
    with pytest.raises(specjax.UserError, match="with 8 layers"):
        specjax.load_drafter(folder, target)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("deepspec_dflash", "layout is Qwen3DSparkModel"),
        ("speculators_dflash", "layout is speculators"),
        ("domino", "Domino|projector_type"),
        ("target", "layout is Qwen3ForCausalLM"),
    ],
)
def test_other_layouts_are_refused_rather_than_misread(reference_data, qwen, name, message):
    with pytest.raises(specjax.UserError, match=message):
        specjax.load_drafter(reference_data(f"reference_checkpoints/{name}"), qwen)
