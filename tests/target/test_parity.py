"""Our decoder against other implementations."""

import json

import numpy as np
import pytest
import safetensors.numpy

import specjax
from tests import tiny

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 48,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 100}
FAMILIES = {
    "llama": ("Llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama3": ("Llama", {"rope_scaling": LLAMA3, "rope_theta": 5000.0}),
    "linear": ("Llama", {"rope_scaling": {"type": "linear", "factor": 2.0}, "hidden_size": 24}),
    "mistral": ("Mistral", {"sliding_window": 7}),
    "qwen2": ("Qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("Qwen3", {"head_dim": 32, "sliding_window": 9}),
    "yarn": ("Qwen3", {"head_dim": 32, "rope_scaling": YARN, "rope_theta": 300.0}),
}


@pytest.mark.parametrize("kernels", [True, False])
def test_logits_and_taps_equal_the_reference(reference_data, kernels):
    folder = reference_data("reference_checkpoints/target")
    expected = safetensors.numpy.load_file(folder / "expected.safetensors")
    target = specjax.load_target(folder, "float32", kernels=kernels)
    for i in range(2):
        logits, taps = tiny.forward(target, expected[f"prompt_{i}"], tuple(range(8)))
        np.testing.assert_allclose(logits, expected[f"logits_{i}"], atol=2e-4, rtol=0)
        np.testing.assert_allclose(taps.swapaxes(0, 1), expected[f"hidden_{i}"], atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_equals_transformers(tmp_path, name):
    torch = pytest.importorskip("torch", reason="`make oracle` installs PyTorch")
    import transformers

    family, changes = FAMILIES[name]
    keys = {"model_type": family.lower(), "architectures": [f"{family}ForCausalLM"], **changes}
    folder = tiny.write_target(tmp_path / "ours", **keys)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    tokens = np.random.default_rng(0).integers(250, size=70)
    with torch.no_grad():
        theirs = model(torch.tensor(tokens)[None], output_hidden_states=True)
        answer = model.generate(torch.tensor(tokens)[None], max_new_tokens=20, do_sample=False)
    model.save_pretrained(tmp_path / "theirs", max_shard_size="20KB")  # In version 5's spelling.
    assert (tmp_path / "theirs" / "model.safetensors.index.json").exists()

    plain = specjax.load_target(folder, "float32", kernels=False)
    sharded = specjax.load_target(tmp_path / "theirs", "float32")
    assert plain.identity.fingerprint == sharded.identity.fingerprint
    for target in (plain, sharded):
        logits, taps = tiny.forward(target, tokens, (0, 1, 3))
        np.testing.assert_allclose(logits, theirs.logits[0], atol=2e-4, rtol=0)
        np.testing.assert_allclose(
            taps, np.stack(theirs.hidden_states[1:], 2)[0], atol=2e-4, rtol=0
        )
    ours = specjax.generate(sharded, None, tokens, max_new_tokens=20)
    assert ours.token_ids == answer[0, len(tokens) :].tolist()


def test_both_spellings_of_an_unusual_rope_base_are_honoured(tmp_path):
    """github.com/NVIDIA-NeMo/Automodel/pull/2920: the base fell back to 10000."""
    spellings = [{"rope_theta": 77.0}, {"rope_parameters": {"rope_theta": 77.0}}, {}]
    folder, logits = tiny.write_target(tmp_path), []
    for keys in spellings:
        (folder / "config.json").write_text(json.dumps(tiny.CONFIG | keys))
        logits.append(tiny.forward(specjax.load_target(folder), np.arange(384) % 250)[0][-1])
    np.testing.assert_array_equal(logits[0], logits[1])
    assert np.abs(logits[0] - logits[2]).max() > 0.05
