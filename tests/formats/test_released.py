import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import specjax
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
