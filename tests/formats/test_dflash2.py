"""DFlash2's released layout.

`EXPECTED` was computed by z-lab's own `DFlash2DraftModel` (dflash 0.1.0), from the folder that
`write_released` makes and transformers' hidden states of the tiny target.
"""

import json

import numpy as np
import pytest
import safetensors.numpy

import specjax
from specjax.drafters.heads import HeadConfig
from specjax.formats.export import export
from specjax.formats.stored import save_drafter
from tests import tiny

PROMPT = [5, 80, 17, 230, 41, 9, 144, 61, 3, 199]
EXPECTED = {
    "tokens": [115, 84, 56, 184],
    "candidates": [
        [105, 115, 196, 230],
        [84, 105, 201, 241],
        [56, 125, 158, 201],
        [25, 84, 105, 184],
    ],
    "best_logits": [4.42968, 6.85215, 3.51256, 4.895],
}
OWN = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 6, "selector_top_k": 4}
CONFIG = tiny.CONFIG | {
    "architectures": ["DFlash2DraftModel"],
    "model_type": "qwen3",
    "head_dim": 16,
    "num_hidden_layers": 2,
    "num_target_layers": 3,
    "layer_types": ["sliding_attention", "full_attention"],
    "use_sliding_window": True,
    "sliding_window": 6,
    "is_causal": False,
    "dflash_config": {"block_size": 5, "mask_token_id": 7, "target_layer_ids": [0, 1], **OWN},
}
LAYER = {
    **dict.fromkeys(("input_layernorm.weight", "post_attention_layernorm.weight"), (32,)),
    **dict.fromkeys(("self_attn.q_proj.weight", "self_attn.o_proj.weight"), (32, 32)),
    **dict.fromkeys(("self_attn.k_proj.weight", "self_attn.v_proj.weight"), (16, 32)),
    **dict.fromkeys(("self_attn.q_norm.weight", "self_attn.k_norm.weight"), (16,)),
    **dict.fromkeys(("mlp.gate_proj.weight", "mlp.up_proj.weight"), (48, 32)),
    "mlp.down_proj.weight": (32, 48),
    **{f"{part}_conv.base_kernel": (2, 2, 32) for part in ("attention", "mlp")},
    **{f"{part}_conv.kernel_projection.weight": (8, 32) for part in ("attention", "mlp")},
}
SHAPES = {
    "fc.weight": (32, 64),
    "hidden_norm.weight": (32,),
    "norm.weight": (32,),
    "candidate_selector.predecessor_codebook": (260, 6),
    "candidate_selector.successor_codebook": (260, 6),
    "candidate_selector.hidden_projection.weight": (6, 32),
    **{f"layers.{index}.{name}": shape for index in range(2) for name, shape in LAYER.items()},
}


def write_released(folder):
    folder.mkdir()
    tensors = {name: tiny.random_reader(4)(name, shape) for name, shape in SHAPES.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return tensors


def test_proposals_equal_the_authors(target, tmp_path):
    write_released(tmp_path / "released")
    drafter = specjax.load_drafter(tmp_path / "released", target)
    proposal = specjax.first_proposal(target, drafter, PROMPT)
    candidates = [np.flatnonzero(np.isfinite(row)).tolist() for row in proposal.logits]
    assert (proposal.tokens.tolist(), candidates) == (EXPECTED["tokens"], EXPECTED["candidates"])
    np.testing.assert_allclose(proposal.logits.max(-1), EXPECTED["best_logits"], atol=2e-4)


@pytest.mark.parametrize("to", ["sglang", "speculators"])
def test_a_released_one_comes_back_as_it_was(target, tmp_path, to):
    tensors = write_released(tmp_path / "released")
    full = {"layer_types": ["full_attention"] * 2}  # speculators has other windows.
    (tmp_path / "released" / "config.json").write_text(json.dumps(CONFIG | full))
    assert export(str(tmp_path / "released"), target, to, tmp_path / "out").method == "dflash"
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert config["architectures"] == ["DFlash2DraftModel"]
    assert OWN.items() <= config.get("dflash_config", config).items()
    written = safetensors.numpy.load_file(tmp_path / "out" / "model.safetensors")
    for name, tensor in tensors.items():
        np.testing.assert_allclose(written[name], tensor, atol=2e-7)


def test_ours_is_widened_and_given_its_candidates_with_a_notice_of_each(target, tmp_path):
    ids, head = np.arange(0, 260, 5), HeadConfig("selector", 8)
    blueprint = tiny.block(target, ids, layers=1, head=head, convolved=True)
    save_drafter(tmp_path / "ours", blueprint, tiny.drafter(target, blueprint, True), target, {})
    with pytest.warns(specjax.UserNotice) as notices:
        export(str(tmp_path / "ours"), target, "vllm", tmp_path / "out")
    said = " ".join(str(notice.message) for notice in notices)
    assert "no reduced vocabulary" in said and "best 16 tokens" in said
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert config["dflash_config"]["selector_top_k"] == 16
