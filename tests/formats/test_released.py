import json
import os
import shutil
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy

import specjax
from specjax.formats import weight_files
from specjax.formats.released import parse_released
from specjax.formats.stored import StoredDrafter

NAMES = [
    *("zlab_dflash", "dflare", "domino", "deepspec_dflash", "deepspec_dspark", "deepspec_eagle3"),
    *("specforge_eagle3", "speculators_dflash", "speculators_eagle3"),
]


@pytest.fixture
def edited(reference_data, tmp_path):
    """A copy of a reference drafter, with keys merged into its config and its tensors edited."""

    def copy(name, keys=(), edit=lambda tensors: tensors):
        folder = tmp_path / f"copy{len(list(tmp_path.iterdir()))}"
        source = reference_data(f"reference_checkpoints/{name}")
        shutil.copytree(source, folder, copy_function=shutil.copyfile).chmod(0o755)
        config = json.loads((folder / "config.json").read_text())
        for key, value in dict(keys).items():
            config[key] = config.get(key, {}) | value if isinstance(value, dict) else value
        (folder / "config.json").write_text(json.dumps(config))
        tensors = edit(safetensors.numpy.load_file(folder / "model.safetensors"))
        safetensors.numpy.save_file(tensors, folder / "model.safetensors")
        return folder

    return copy


@pytest.mark.parametrize("name", NAMES)
def test_proposals_equal_the_authors(reference_data, qwen, target, name):
    """Taps off by one, as in github.com/vllm-project/vllm/pull/40727, move logits by over 1."""
    folder = reference_data(f"reference_checkpoints/{name}")
    drafter = specjax.load_drafter(folder, qwen)
    expected = safetensors.numpy.load_file(folder / "expected.safetensors")
    for i in range(2):
        proposal = specjax.first_proposal(qwen, drafter, expected[f"prompt_{i}"])
        np.testing.assert_array_equal(proposal.tokens, expected[f"draft_tokens_{i}"])
        np.testing.assert_allclose(
            proposal.logits, expected[f"draft_logits_{i}"], atol=2e-4, rtol=0
        )
        if f"confidence_{i}" in expected:
            np.testing.assert_allclose(proposal.confidence, expected[f"confidence_{i}"], atol=2e-4)
    with pytest.raises(specjax.UserError, match="vocab_size is 256, not 260"):
        specjax.load_drafter(folder, target)


SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}


@pytest.mark.parametrize(
    ("name", "keys", "expected"),
    [
        ("domino", {"dflash_config": {"shift_label": None}}, {"shifted": False, "drafts": 7}),
        ("domino", {"architectures": ["DFlashDraftModel"]}, {"shifted": True, "drafts": 8}),
        ("zlab_dflash", {"block_size": None, "dflash_config": {"block_size": 16}}, {"drafts": 15}),
        # transformers reports the last block's output after the final norm. −1 is the embedding.
        ("deepspec_dflash", {"target_layer_ids": [-1, 0, 7]}, {"taps": (-1, 0, 8)}),
        ("speculators_dflash", {"aux_hidden_state_layer_ids": [0, 1, 8]}, {"taps": (-1, 0, 7)}),
        ("speculators_dflash", {"sample_from_anchor": True}, {"shifted": True, "drafts": 6}),
        (
            "zlab_dflash",
            SLIDING,
            {"windows": (5, 0), "causal_windows": True, "anchored_windows": False},
        ),
        (
            "speculators_dflash",
            {"transformer_layer_config": SLIDING, "sliding_window_non_causal": True},
            {"windows": (5, 0), "causal_windows": False, "anchored_windows": True},
        ),
        ("specforge_eagle3", {"eagle_aux_hidden_state_layer_ids": [1, 2, 3]}, {"taps": (0, 1, 2)}),
        (
            "specforge_eagle3",
            {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 3]}},
            {"taps": (1, 2, 3)},
        ),
        (
            "specforge_eagle3",
            {"norm_output": False},
            {"output_norm": True, "normed_feedback": False},
        ),
        (
            "specforge_eagle3",
            {"norm_output": True},
            {"output_norm": True, "normed_feedback": True},
        ),
        (
            "speculators_eagle3",
            {"norm_output": True},
            {"output_norm": True, "normed_feedback": True},
        ),
        (
            "speculators_eagle3",
            {"norm_before_fc": True, "fc_norm": True},
            {"joint_norm": True, "tap_norms": True},
        ),
        ("specforge_eagle3", {"use_aux_norm": True}, {"tap_norms": True}),
        # Trainers copy these keys from the target's config, and build a Llama layer all the same.
        ("specforge_eagle3", {"model_type": "qwen3"}, {"head_norms": False}),
        (
            "specforge_eagle3",
            {"model_type": "phi3", "sliding_window": 9, "use_sliding_window": True},
            {"windows": (0,), "qkv_bias": False},
        ),
        (
            "specforge_eagle3",
            {"model_type": "qwen2", "layer_types": ["full_attention"] * 24},
            {"windows": (0,), "qkv_bias": False},
        ),
        ("zlab_dflash", {"architectures": ["QwenDFlashDraftModel"]}, {"drafts": 7}),
        ("zlab_dflash", {"dflash_config": {"attention_mode": "mha"}}, {"drafts": 7}),
        ("zlab_dflash", {"dflash_config": {"sample_from_anchor": True}}, {"drafts": 8}),
        ("zlab_dflash", SLIDING | {"is_causal": False}, {"causal_windows": False}),
        (  # As Model-Optimizer writes a window.
            "zlab_dflash",
            {"dflash_config": {"use_swa": True, "swa_window_size": 6, "causal": False}},
            {"windows": (6, 6), "causal_windows": False},
        ),
        (
            "zlab_dflash",
            SLIDING | {"is_causal": True, "max_position_embeddings": 500},
            {"windows": (5, 500), "causal_windows": True},
        ),
    ],
)
def test_each_layouts_options_are_read(qwen, edited, name, keys, expected):
    network = StoredDrafter(str(edited(name, keys)), qwen).blueprint.network
    found = vars(network) | vars(network.decoder)
    assert {key: found[key] for key in expected} == expected


def test_the_studys_dspark_and_early_domino_files_load(qwen, edited):
    moved = {"target_layer_ids": [1, 3, 6], "markov_rank": 8, "enable_confidence_head": True}
    keys = {
        "architectures": ["DSparkDraftModel"],
        "dflash_config": moved | {"projector_type": "dspark"},
    }
    nested = StoredDrafter(str(edited("deepspec_dspark", dict.fromkeys(moved) | keys)), qwen)
    flat = StoredDrafter(str(edited("deepspec_dspark")), qwen)
    assert nested.blueprint.network == flat.blueprint.network

    def prefixed(tensors):
        return {
            "logit_head." * k.startswith(("prefix", "embed_p")) + k: x for k, x in tensors.items()
        }

    assert specjax.load_drafter(edited("domino", edit=prefixed), qwen).budget == 9


def same_drafters(first, second, target):
    ours, theirs = (StoredDrafter(str(folder), target) for folder in (first, second))
    assert ours.blueprint.network == theirs.blueprint.network
    np.testing.assert_equal(
        *(jax.device_get(own.build(trainable=True).tensors()) for own in (ours, theirs))
    )


def test_model_optimizers_keys_and_names_give_the_same_drafters(qwen, edited):
    moved = ("target_layer_ids", "markov_rank", "enable_confidence_head", "sample_from_anchor")
    own = {"target_layer_ids": [1, 3, 6], "markov_rank": 8, "use_confidence_head": True}
    keys = {
        "architectures": ["DFlashDraftModel"],
        "dflash_config": own | {"projector_type": "dspark", "shift_label": True},
    }

    def renamed(tensors):
        return {
            name.removeprefix("markov_head.").replace("_head.proj", "_proj"): tensor
            for name, tensor in tensors.items()
        }

    theirs = edited("deepspec_dspark", dict.fromkeys(moved) | keys, renamed)
    same_drafters(theirs, edited("deepspec_dspark"), qwen)
    own = {
        "use_last_layernorm": True,
        "parallel_draft_step": 1,
        "parallel_draft_heads_num_layers": 1,
    }
    same_drafters(
        edited("specforge_eagle3", {"eagle_config": own}), edited("specforge_eagle3"), qwen
    )


def test_an_eagle_without_a_head_borrows_the_targets(qwen, edited):
    def headless(tensors):
        return {k: x for k, x in tensors.items() if k not in ("lm_head.weight", "d2t", "t2d")}

    stored = StoredDrafter(
        str(edited("specforge_eagle3", {"draft_vocab_size": None}, headless)), qwen
    )
    assert stored.build().own_head is None


def test_layers_listed_out_of_order_are_followed_with_a_notice(qwen, edited):
    folder = edited("zlab_dflash", {"dflash_config": {"target_layer_ids": [5, 1]}})
    with pytest.warns(specjax.UserNotice, match="engines sort them"):
        assert StoredDrafter(str(folder), qwen).blueprint.network.taps == (5, 1)


def test_a_separate_mask_embedding_is_refused(qwen, edited):
    folder = edited("zlab_dflash")
    (folder / "mask_embedding.pt").touch()
    with pytest.raises(specjax.UserError, match=r"mask_embedding\.pt"):
        specjax.load_drafter(folder, qwen)


class Payload:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


def test_pytorchs_file_is_read_by_its_weights_only_loader_alone(qwen, edited, monkeypatch):
    """As EAGLE-3's authors release it."""
    torch = pytest.importorskip("torch", reason="`make oracle` installs PyTorch")
    folder = edited("specforge_eagle3", {"architectures": ["LlamaForCausalLM"]})
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    torch.save({k: torch.tensor(x) for k, x in tensors.items()}, folder / "pytorch_model.bin")
    same_drafters(folder, edited("specforge_eagle3"), qwen)

    torch.save({"fc.weight": Payload(folder / "ran")}, folder / "pytorch_model.bin")
    with pytest.raises(specjax.UserError, match="holds more than named tensors"):
        specjax.load_drafter(folder, qwen)
    assert not (folder / "ran").exists()
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(specjax.UserError, match="pip install torch"):
        specjax.load_drafter(folder, qwen)


def test_the_hub_is_asked_for_a_pickle_only_where_it_has_no_safetensors(tmp_path, monkeypatch):
    import huggingface_hub

    asked = []
    monkeypatch.setattr(weight_files, "locate", lambda *_: tmp_path)
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda _, file: asked.append(file) or tmp_path / file
    )
    assert (weight_files._download("some/drafter"), asked) == (tmp_path, ["pytorch_model.bin"])
    (tmp_path / "model.safetensors").touch()
    assert (weight_files._download("some/drafter"), len(asked)) == (tmp_path, 1)


def test_a_stored_table_is_used_unless_it_is_the_targets(qwen, edited):
    def with_tables(scale):
        tables = {"lm_head": qwen.decoder.head, "embed_tokens": qwen.decoder.embedding}
        own = {f"{name}.weight": scale * table.matrix() for name, table in tables.items()}
        blueprint = StoredDrafter(
            str(edited("deepspec_dflash", edit=lambda t: t | own)), qwen
        ).blueprint
        return blueprint.own_head, blueprint.own_embedding

    assert (with_tables(1), with_tables(2)) == ((False, False), (True, True))


def without(name):
    return lambda tensors: {key: x for key, x in tensors.items() if key != name}


@pytest.mark.parametrize(
    ("name", "keys", "edit", "message"),
    [
        # github.com/sgl-project/sglang/pull/32334: a norm's weight was ignored.
        (
            "specforge_eagle3",
            {},
            lambda t: t | {"fc_norm.0.weight": t["norm.weight"]},
            "no use for.*fc_norm.0",
        ),
        (
            "speculators_eagle3",
            {"norm_before_fc": True},
            dict,
            "lacks the tensor input_norm.weight",
        ),
        (
            "deepspec_dspark",
            {},
            without("confidence_head.proj.bias"),
            "lacks the tensor confidence",
        ),
        ("deepspec_dspark", {}, without("lm_head.weight"), "lacks the tensor lm_head"),
        (
            "zlab_dflash",
            {"dflash_config": {"transfer_dim": 16}},
            dict,
            "not supported: transfer_dim",
        ),
        ("zlab_dflash", {"dflash_config": {"attention_mode": "mla"}}, dict, "attention_mode is"),
        ("zlab_dflash", {"dflash_config": {"attention_sink_bias": True}}, dict, "attention_sink"),
        ("zlab_dflash", {"use_gemma_norm": True}, dict, "use_gemma_norm is True"),
        ("zlab_dflash", {"rope_is_neox_style": False}, dict, "rope_is_neox_style is False"),
        ("zlab_dflash", {"eagle_aux_hidden_state_layer_ids": [1, 2]}, dict, "ids plus 1"),
        ("zlab_dflash", {"has_own_lm_head": True}, dict, "lacks the tensor lm_head"),
        ("zlab_dflash", {"conv_kernel_size": 3}, dict, "conv_kernel_size is 3"),
        ("zlab_dflash", {"conv_kernel_size": 2, "conv_group_size": 4}, dict, "group_size is 4"),
        ("specforge_eagle3", {"eagle_config": {"parallel_draft_step": 3}}, dict, "step is 3"),
        ("specforge_eagle3", {"eagle_config": {"use_mtp_layernorm": True}}, dict, "use_mtp"),
        ("specforge_eagle3", {"target_hidden_size": 4096}, dict, "target_hidden_size"),
        ("zlab_dflash", {"logit_scale": 0.5}, dict, "logit_scale is 0.5"),
        ("zlab_dflash", {"architectures": ["Medusa"]}, dict, "architectures is Medusa"),
        ("zlab_dflash", {"block_size": None}, dict, "lacks the key block_size"),
        ("zlab_dflash", {"num_target_layers": 36}, dict, "num_target_layers is 36, not 8"),
        (
            "speculators_dflash",
            {"aux_hidden_state_layer_ids": [2, 9, 30]},
            dict,
            r"layers \[1, 8, 29\]",
        ),
        (
            "speculators_eagle3",
            {"speculators_model_type": "peagle"},
            dict,
            "peagle is not supported",
        ),
        # github.com/NVIDIA-NeMo/Automodel/pull/2447: the map was not among the weights.
        ("specforge_eagle3", {}, without("d2t"), "lacks the tensor d2t"),
        ("specforge_eagle3", {}, lambda t: t | {"d2t": 0 * t["d2t"]}, "true entries of t2d"),
    ],
)
def test_what_would_be_misread_is_refused_by_name(qwen, edited, name, keys, edit, message):
    with pytest.raises(specjax.UserError, match=message):
        specjax.load_drafter(edited(name, keys, edit), qwen)


def test_a_seven_slot_dcore_warns_that_its_alignment_is_unstated(qwen, edited):
    with pytest.warns(specjax.UserNotice, match="shift_label"):
        assert specjax.load_drafter(edited("dflare", {"block_size": 7}), qwen).budget == 7
    stated = edited("dflare", {"block_size": 7, "shift_label": True})
    assert specjax.load_drafter(stated, qwen).budget == 8


@pytest.mark.parametrize("spelling", [{"rope_theta": 77}, {"rope_parameters": {"rope_theta": 77}}])
def test_a_drafters_rope_base_is_read_in_both_spellings(reference_data, spelling):
    paths = sorted(reference_data("reference_checkpoints").glob("*/config.json"))
    drafters = [path for path in paths if path.parent.name != "target"]
    for path in drafters:
        document = json.loads(path.read_text())
        layer = document.get("transformer_layer_config", document)
        for key in ("rope_theta", "rope_parameters", "rope_scaling"):
            layer.pop(key, None)
        layer.update(spelling)
        assert parse_released(document, 8, str(path)).network.decoder.rotary.base == 77
    assert len(drafters) == 9
