"""The families that are not plain decoders: against transformers, and under speculation."""

import json

import numpy as np
import pytest
import safetensors.numpy

import specjax
from specjax.checks.ties import answer_logits
from specjax.drafters.model import ModelDrafter
from specjax.drafters.tree import Tree
from tests import tiny

HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
HYBRID = {
    **HEADS,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 24,
}
YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 32,
    "rope_theta": 90,
}
ALTERNATING = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA = {**HEADS, **ALTERNATING, "num_hidden_layers": 4, "final_logit_softcapping": 9.0}
GEMMA4 = {**GEMMA, "global_head_dim": 32, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GROUPED = {
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 16,
    "routed_scaling_factor": 1.5,
}
LATENT = {
    "num_key_value_heads": 2,
    "q_lora_rank": 12,
    "kv_lora_rank": 20,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 12,
    "v_head_dim": 10,
    "rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 1.0},
}
FAMILIES = {
    "deepseek_v3": ("DeepseekV3", GROUPED | LATENT),
    "glm4_moe": ("Glm4Moe", HEADS | GROUPED | {"use_qk_norm": True, "attention_bias": True}),
    "ministral": ("Ministral", {**HEADS, **ALTERNATING, "num_hidden_layers": 4}),
    "ministral3": ("Ministral3", HEADS | {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.4}}),
    "smollm3": (
        "SmolLM3",
        {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 9},
    ),
    "qwen3_5_text": ("Qwen3_5", HYBRID | {"rope_parameters": YARN | {"mrope_section": [1, 1, 0]}}),
    # One head's output is nearly zero here. With the default epsilon, its norm magnifies rounding
    # until transformers in float32 is further from its own float64 than the tolerance.
    "qwen3_5_moe_text": ("Qwen3_5Moe", HYBRID | EXPERTS | {"rms_norm_eps": 1e-3}),
    "qwen3_next": (
        "Qwen3Next",
        HYBRID | EXPERTS | {"mlp_only_layers": [0], "norm_topk_prob": False},
    ),
    "gemma3_text": (
        "Gemma3",
        GEMMA
        | {"query_pre_attn_scalar": 20, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma4_text": (
        "Gemma4",
        GEMMA4
        | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 260}
        | {
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 16,
        },
    ),
    "gemma4_unified_text": (
        "Gemma4Unified",
        GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
}
QUICK = ("qwen3_5_text", "gemma4_text")  # Between them they have nearly every kind of sublayer.
EACH = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FAMILIES]


def write(folder, name, **changes):
    random = tiny.random_reader(0)

    def read(tensor, shape):
        if tensor.endswith("A_log"):  # Slow decay, so that the state reaches far.
            return random(tensor, shape) - 2
        if "q_norm" in tensor:  # Gemma 4's scores are unscaled, and would be nearly one-hot.
            return 0.3 * random(tensor, shape)
        return 0.1 * random(tensor, shape) if "embed_tokens" in tensor else random(tensor, shape)

    family, keys = FAMILIES[name]
    named = {"model_type": name, "architectures": [f"{family}ForCausalLM"], "eos_token_id": None}
    untied = {"tie_word_embeddings": False, "pad_token_id": None, "bos_token_id": None}
    return tiny.write_target(folder, read=read, **named | untied | keys | changes)


def by_transformers(folder, tokens):
    """The model, its logits [T,V], and each layer's output [T,L,D]."""
    torch = pytest.importorskip("torch", reason="`make oracle` installs PyTorch")
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    outputs = []
    for layer in model.model.layers:
        layer.register_forward_hook(lambda _, __, output: outputs.append(output[0].numpy().copy()))
    with torch.no_grad():
        logits = model(torch.tensor(tokens)[None], use_cache=False).logits[0]
    return model, logits.numpy(), np.stack(outputs, 1)


def fuse_experts(folder):
    """Gemma 4's experts are only ever stored as one tensor for each layer."""
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    for home in {name.split(".experts.")[0] for name in tensors if ".experts." in name}:
        gate, up, down = (
            np.stack([tensors.pop(f"{home}.experts.{e}.{part}_proj.weight") for e in range(4)])
            for part in ("gate", "up", "down")
        )
        tensors[f"{home}.experts.gate_up_proj"] = np.concatenate([gate, up], 1)
        tensors[f"{home}.experts.down_proj"] = down
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("name", EACH)
def test_each_layer_equals_transformers(tmp_path, name):
    folder, tokens = write(tmp_path / "ours", name), np.random.default_rng(0).integers(250, size=70)
    if name == "gemma4_text":
        fuse_experts(folder)
    model, logits, hidden_states = by_transformers(folder, tokens)
    model.save_pretrained(tmp_path / "theirs")  # With every default spelt out.
    for path, kernels in ((folder, False), (tmp_path / "theirs", True)):
        target = specjax.load_target(path, "float32", kernels=kernels)
        ours = tiny.forward(target, tokens, tuple(range(target.config.layers)))
        np.testing.assert_allclose(ours[1], hidden_states, atol=3e-4, rtol=1e-4)
        np.testing.assert_allclose(ours[0], logits, atol=3e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_chains_and_trees_are_lossless_in_a_batch_whose_rows_are_reused(tmp_path, name):
    target = specjax.load_target(write(tmp_path, name), "float32")
    rng = np.random.default_rng(1)
    prompts = [rng.integers(250, size=size).tolist() for size in (140, 1, 5, 2, 9)]
    settings = {"max_new_tokens": 20, "concurrency": 2, "min_confidence": 0}
    chains = specjax.generate_many(target, ModelDrafter(target.decoder, 260), prompts, **settings)
    for prompt, answer in zip(prompts, chains, strict=True):
        assert answer.round_lengths == [5, 5, 5, 4]  # The drafter's own state is right too.
        for logits, tokens, count in answer_logits(target, prompt, answer.token_ids):
            np.testing.assert_array_equal(np.argmax(logits, -1)[:count], tokens[:count])

    # Every other right token is only the runner-up, and every seventh is not drafted at all.
    right = np.eye(260)[[*prompts[2], *chains[2].token_ids]]
    place = np.arange(len(right))[:, None]
    script = 20 * right * (place % 7 > 0) + 20.2 * np.roll(right, 1, axis=1) * (place % 2)
    for drafter in (Tree(tiny.Scripted(script), budget=12), tiny.Scripted(script)):
        answers = specjax.generate_many(target, drafter, prompts, **settings)
        assert [own.token_ids for own in answers] == [own.token_ids for own in chains]
        assert min(answers[2].round_lengths) < max(answers[2].round_lengths)


@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model."])
def test_a_multimodal_release_is_read_for_its_text(tmp_path, prefix):
    flat, nested = write(tmp_path / "flat", "qwen3_5_text"), write(tmp_path / "vlm", "qwen3_5_text")
    text = json.loads((flat / "config.json").read_text())
    del text["architectures"]
    outer = {"model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"]}
    (nested / "config.json").write_text(json.dumps(outer | {"text_config": text}))
    tensors = safetensors.numpy.load_file(flat / "model.safetensors")
    tensors = {name.replace("model.", prefix, 1): own for name, own in tensors.items()}
    others = dict.fromkeys(["model.visual.patch.weight", "mtp.fc.weight"], np.ones(2, np.float32))
    safetensors.numpy.save_file(tensors | others, nested / "model.safetensors")
    ours, theirs = specjax.load_target(flat), specjax.load_target(nested)
    assert ours.architecture == theirs.architecture
    assert ours.identity.fingerprint == theirs.identity.fingerprint


@pytest.mark.parametrize("name", ["gemma2", "granite", "gpt2", "cohere"])
def test_the_ends_of_a_family_that_we_cannot_run_give_its_logits(tmp_path, name):
    torch = pytest.importorskip("torch", reason="`make oracle` installs PyTorch")
    import transformers

    sizes = {key: own for key, own in tiny.CONFIG.items() if isinstance(own, int)}
    scales = {"embedding_multiplier": 3.0, "logits_scaling": 5.0} if name == "granite" else {}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **sizes, **scales, bos_token_id=1)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    norm, given = getattr(model.base_model, "norm", None) or model.base_model.ln_f, []
    norm.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0].numpy()))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(0, 0.5)
        theirs = model(torch.arange(9)[None], output_hidden_states=True)
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    is_layer = {name: ".layers." in name or ".h." in name for name in index}
    needless = set(index.values()) - {index[name] for name in index if not is_layer[name]}
    assert needless
    for shard in needless:
        (tmp_path / shard).unlink()

    ends = specjax.load_target(tmp_path, layers=False).ends
    np.testing.assert_allclose(ends.head(ends.norm(given[0])), theirs.logits, atol=1e-4)
    if name != "gpt2":  # It adds positions.
        embedded = ends.embedding(np.arange(9)[None])
        np.testing.assert_allclose(embedded, theirs.hidden_states[0], atol=1e-5)
