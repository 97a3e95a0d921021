"""LoRA adapters, FP8 weights and mixtures of experts, against transformers and PEFT."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import specjax
from launch.specjax_verbs import main
from specjax.target import fp8
from tests import tiny

ROOT = Path(__file__).parents[2]
TOKENS = np.random.default_rng(0).integers(250, size=70)
QWEN = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "head_dim": 16}
EXPERTS = QWEN | {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "num_key_value_heads": 2,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "norm_topk_prob": True,
    "mlp_only_layers": [1],
}
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="`make oracle` installs PyTorch")


def theirs(folder, **options):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32", **options)


def assert_equal_logits(target, model, torch):
    with torch.no_grad():
        expected = model.eval()(torch.tensor(TOKENS)[None]).logits[0]
    np.testing.assert_allclose(tiny.forward(target, TOKENS)[0], expected, atol=3e-4, rtol=0)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_adapter(folder, base, tensors=None, **changes):
    folder.mkdir()
    read = tiny.random_reader(5)
    shapes = {f"{QUERY}.lora_A.weight": (4, 32), f"{QUERY}.lora_B.weight": (32, 4)} | (
        tensors or {}
    )
    arrays = {name: read(name, shape) for name, shape in shapes.items()}
    safetensors.numpy.save_file(arrays, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "base_model_name_or_path": str(base), "r": 4, "lora_alpha": 2}
    (folder / "adapter_config.json").write_text(json.dumps(config | changes))
    return folder


def quantize(folder, config, block, suffix):
    """Rewrites a model's projections in FP8, and returns them as they then are."""
    stored, exact = {}, safetensors.numpy.load_file(folder / "model.safetensors")
    for name, weight in exact.items():
        stored[name] = weight
        if name.endswith("_proj.weight"):
            rows, columns = (
                range(0, n, step or n) for n, step in zip(weight.shape, block, strict=True)
            )
            stored[name] = np.empty(weight.shape, ml_dtypes.float8_e4m3fn)
            scales = np.empty((len(rows), len(columns)), np.float32)
            for i, j in np.ndindex(scales.shape):
                part = np.s_[rows[i] : rows[i] + rows.step, columns[j] : columns[j] + columns.step]
                scales[i, j] = np.abs(weight[part]).max() / 448
                stored[name][part] = weight[part] / scales[i, j]
                weight[part] = stored[name][part].astype(np.float32) * scales[i, j]
            stored[name + suffix] = scales if any(block) else scales.reshape(())
            if not any(block):
                stored[name.replace("weight", "input_scale")] = np.ones((), np.float32)
    safetensors.numpy.save_file(stored, folder / "model.safetensors")
    edit(folder / "config.json", quantization_config=config)
    return exact


BLOCKWISE = ({"quant_method": "fp8", "weight_block_size": [8, 8]}, (8, 8), "_scale_inv")
TIED = {"tie_word_embeddings": True}
ADAPTERS = {
    "plain": (QWEN, {"target_modules": "all-linear"}),
    "patterns": (
        QWEN,
        {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\..*q_proj": 3}},
    ),
    "dora": (QWEN, {"use_dora": True, "target_modules": ["o_proj", "embed_tokens", "lm_head"]}),
    "tied": (QWEN | TIED, {"target_modules": ["embed_tokens", "up_proj"]}),
    "tied head": (QWEN | TIED, {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "kept tied": (QWEN | TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "biases": (QWEN | {"attention_bias": True}, {"bias": "all"}),
    "experts": (
        EXPERTS,
        {"target_modules": ["q_proj", "gate", "gate_proj", "up_proj", "down_proj"]},
    ),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_equals_peft(tmp_path, torch, name):
    peft = pytest.importorskip("peft", reason="`make oracle` installs PEFT")
    shape, options = ADAPTERS[name]
    base = tiny.write_target(tmp_path / "base", **shape)
    torch.manual_seed(0)
    model = peft.get_peft_model(theirs(base), peft.LoraConfig(r=4, lora_alpha=6, **options))
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(tmp_path / "tuned")
    assert_equal_logits(specjax.load_target(tmp_path / "tuned"), model, torch)


def test_an_adapter_may_bring_new_tokens(target_folder, tmp_path):
    names = ("model.embed_tokens", "lm_head")
    tensors = {f"base_model.model.{name}.weight": (264, 32) for name in names}
    target = specjax.load_target(write_adapter(tmp_path / "tuned", target_folder, tensors))
    assert target.identity.vocabulary == 264


def test_an_adapter_is_part_of_the_targets_identity(target, target_folder, tmp_path):
    one = write_adapter(tmp_path / "one", "/gone/tiny")
    other = write_adapter(tmp_path / "other", "us/another", lora_alpha=3)
    with pytest.raises(specjax.UserError, match=r"its base, /gone/tiny.*--adapter="):
        specjax.load_target(one)
    first = specjax.load_target(target_folder, adapter=one)
    with pytest.warns(specjax.UserNotice, match="was trained on us/another"):
        second = specjax.load_target(target_folder, adapter=other)
    assert len({t.identity.fingerprint for t in (target, first, second)}) == 3
    assert first.identity.name == "one" and first.chat.encode("a") == target.chat.encode("a")


@pytest.mark.parametrize(
    ("tensors", "changes", "message"),
    [
        ({f"{QUERY}.lora_A.weight": (4, 64)}, {}, r"another base.*shape \[4, 64\], not \[4, 32\]"),
        ({QUERY.replace("0", "9") + ".lora_A.weight": (4, 32)}, {}, "another base.*layers.9"),
        ({}, {"peft_type": "IA3"}, "peft_type is IA3"),
        ({}, {"init_lora_weights": "pissa_niter_4"}, "changed the base's weights"),
        ({}, {"alora_invocation_tokens": [1]}, "alora_invocation_tokens cannot be merged"),
        ({}, {"lora_alpha": None}, "lora_alpha"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(
    target_folder, tmp_path, tensors, changes, message
):
    with pytest.raises(specjax.UserError, match=message):
        specjax.load_target(write_adapter(tmp_path / "tuned", target_folder, tensors, **changes))


@pytest.mark.parametrize("shape", [QWEN, EXPERTS], ids=["dense", "experts"])
def test_fp8_equals_transformers(tmp_path, torch, shape):
    import transformers

    folder = tiny.write_target(tmp_path, **shape)
    quantize(folder, *BLOCKWISE)
    model = theirs(folder, quantization_config=transformers.FineGrainedFP8Config(dequantize=True))
    assert_equal_logits(specjax.load_target(folder), model, torch)


def compressed(kind="float", bits=8, **weights):
    groups = {"group_0": {"weights": {"type": kind, "num_bits": bits, **weights}}}
    return {
        "quant_method": "compressed-tensors",
        "format": f"{kind}-quantized",
        "config_groups": groups,
    }


@pytest.mark.parametrize(
    ("config", "block", "suffix"),
    [
        ({"quant_method": "fp8", "weight_block_size": [20, 28]}, (20, 28), "_scale_inv"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, (0, 0), "_scale"),
        (compressed(strategy="channel"), (1, 0), "_scale"),
        (compressed(block_structure=[20, 28]), (20, 28), "_scale"),
    ],
    ids=["short blocks", "tensor", "rows", "compressed blocks"],
)
def test_each_layout_of_fp8_scales(target_folder, tmp_path, config, block, suffix):
    packed, plain = (shutil.copytree(target_folder, tmp_path / name) for name in "ab")
    safetensors.numpy.save_file(
        quantize(packed, config, block, suffix), plain / "model.safetensors"
    )
    ours, expected = (tiny.forward(specjax.load_target(f), TOKENS)[0] for f in (packed, plain))
    np.testing.assert_array_equal(ours, expected)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "gptq"}, "is gptq, which we do not read"),
        ({"load_in_4bit": True}, "is bitsandbytes"),
        (compressed("int"), r"compressed-tensors \(int-quantized\)"),
        (compressed(bits=4), "which we do not read"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
    ],
)
def test_another_quantisation_is_refused_by_name(config, message):
    with pytest.raises(specjax.UserError, match=message):
        fp8.scale_block({"quantization_config": config})


def test_scales_that_do_not_fit_are_refused(target_folder, tmp_path):
    folder = shutil.copytree(target_folder, tmp_path / "packed")
    quantize(folder, {"quant_method": "fp8", "weight_block_size": [16, 16]}, (8, 8), "_scale_inv")
    with pytest.raises(specjax.UserError, match="weight_block_size"):
        specjax.load_target(folder)


@pytest.mark.parametrize(
    "changes", [{}, {"norm_topk_prob": False, "decoder_sparse_step": 3, "num_experts_per_tok": 5}]
)
def test_experts_equal_transformers(tmp_path, torch, changes):
    folder = tiny.write_target(tmp_path / "ours", **EXPERTS | changes)
    model = theirs(folder)
    model.save_pretrained(tmp_path / "fused", save_original_format=False)
    assert_equal_logits(specjax.load_target(folder, kernels=False), model, torch)
    assert_equal_logits(specjax.load_target(tmp_path / "fused"), model, torch)


@pytest.mark.slow
def test_an_adapted_fp8_mixture_decodes_losslessly_with_a_trained_drafter(tmp_path, capsys):
    quantize(tiny.write_target(tmp_path / "base", **EXPERTS | {"num_hidden_layers": 2}), *BLOCKWISE)
    tuned = write_adapter(tmp_path / "tuned", tmp_path / "base")
    (tmp_path / "p.txt").write_text("One\nTwo\nThree")
    prompts = (f"--prompts={tmp_path / 'p.txt'}", "--max_new_tokens=16")
    corpus, drafter = tmp_path / "corpus", tmp_path / "drafter"
    for verb, *flags in (
        ("data", *prompts, f"--output={corpus}"),
        (
            "train",
            f"--data={corpus}",
            f"--output={drafter}",
            "--recipe=dflash",
            "--budget=3",
            "--steps=60",
            "--learning_rate=0.01",
        ),
        ("eval", *prompts, f"--drafters={drafter}", "--concurrency=3", "--min_confidence=0"),
    ):
        capsys.readouterr()
        assert main([verb, f"--target={tuned}", "--json", *flags]) == 0
    (row,) = json.loads(capsys.readouterr().out)["results"]
    assert row["same_as_plain"] == 3 and row["acceptance_length"] > 1.3


MESH_SCRIPT = """
import sys, jax, numpy as np, specjax
from tests import tiny
jax.config.update("jax_num_cpu_devices", 4)
prompts = np.random.default_rng(0).integers(250, size=(2, 30)).tolist()
one, four = (specjax.load_target(sys.argv[1], mesh=m, fully_sharded=True) for m in ((1, 1), (2, 2)))
stacked = four.decoder.layers[0].feed_forward.experts.stack.down.weight.parts[0][...]
assert stacked.addressable_shards[0].data.shape == (3, 16, 24)
np.testing.assert_allclose(*(tiny.forward(t, prompts[0])[0] for t in (one, four)), atol=1e-4)
answers = [
    specjax.generate_many(target, specjax.load_drafter(name, target), prompts, max_new_tokens=12)
    for target, name in ((one, "none"), (four, "ngram"))
]
assert all(a.token_ids == b.token_ids for a, b in zip(*answers))
"""


@pytest.mark.slow
def test_experts_are_shared_out_over_a_mesh(tmp_path):
    folder = tiny.write_target(tmp_path, **EXPERTS | {"num_hidden_layers": 1})
    subprocess.run([sys.executable, "-c", MESH_SCRIPT, folder], check=True, cwd=ROOT)
