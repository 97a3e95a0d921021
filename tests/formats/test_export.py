import dataclasses
import json
import shlex

import numpy as np
import pytest
import safetensors.numpy

import specjax
from launch.specjax_verbs import main
from specjax.drafters.heads import HeadConfig
from specjax.formats import decoder_keys, layouts
from specjax.formats.export import Export, export, export_drafter
from specjax.formats.serving import CALIBRATION, _lora_modules
from specjax.formats.stored import save_drafter
from specjax.ops.rotary import Rotary
from tests import tiny

SCATTERED = np.array([0, 3, 4, 17, 200, 259])
DSPARK = HeadConfig(
    "markov", 8, confidence=True, confidence_reads_token=True, temperatures=(2.0,) * 3
)


@pytest.fixture
def ours(target, tmp_path):
    def save(blueprint):
        save_drafter(
            tmp_path / "ours", blueprint, tiny.drafter(target, blueprint, True), target, {}
        )
        return str(tmp_path / "ours")

    return save


def files(folder):
    config = json.loads((folder / "config.json").read_text())
    return config, safetensors.numpy.load_file(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("name", "to", "layout", "ending"),
    [
        ("zlab_dflash", "sglang", "zlab", "--speculative-num-draft-tokens 8"),
        ("domino", "sglang", "zlab", "--speculative-num-draft-tokens 8"),
        ("dflare", "zlab", "zlab", None),
        ("deepspec_dspark", "vllm", "deepspec", '"num_speculative_tokens": 7}'),
        ("speculators_dflash", "speculators", "speculators", None),
        ("specforge_eagle3", "sglang", "specforge", "--speculative-num-draft-tokens 8"),
        ("speculators_eagle3", "vllm", "speculators", '"num_speculative_tokens": 5}'),
    ],
)
def test_the_authors_checkpoints_come_back_as_they_were(
    reference_data, qwen, tmp_path, name, to, layout, ending
):
    source = reference_data(f"reference_checkpoints/{name}")
    result = export(str(source), qwen, to, tmp_path)
    assert (result.layout, result.largest_difference) == (layout, 0)
    assert " ".join(result.command).endswith(ending) if ending else result.command is None
    (before, tensors), (after, written) = files(source), files(tmp_path)
    assert written.keys() - tensors.keys() <= {"embed_tokens.weight"}
    for key, tensor in tensors.items():
        np.testing.assert_array_equal(written[key], tensor, strict=True)
    for key in ("block_size", "target_layer_ids", "aux_hidden_state_layer_ids", "markov_rank"):
        assert after.get(key) == before.get(key)
    assert (before.get("dflash_config") or {}).items() <= (after.get("dflash_config") or {}).items()


def test_a_scattered_vocabulary_is_written_as_offsets(target, ours, tmp_path):
    """github.com/NVIDIA-NeMo/Automodel/pull/2447: the engine took draft ids for target ids."""
    export(ours(tiny.eagle(target, SCATTERED)), target, "sglang", tmp_path / "out")
    config, tensors = files(tmp_path / "out")
    assert (np.arange(6) + tensors["d2t"]).tolist() == SCATTERED.tolist()
    assert np.flatnonzero(tensors["t2d"]).tolist() == SCATTERED.tolist()
    assert config["eagle_config"]["eagle_aux_hidden_state_layer_ids"] == [0, 1]
    assert config["eagle_aux_hidden_state_layer_ids"] == [1, 2]


def test_a_shifted_block_is_never_served_as_an_unshifted_one(target, ours, tmp_path):
    """github.com/sgl-project/sglang/issues/40144: the server assumed the other layout."""
    name = ours(tiny.block(target, SCATTERED, layers=1, shifted=True))
    result = export(name, target, "vllm", tmp_path / "out")
    config, tensors = files(tmp_path / "out")
    assert (result.method, config["sample_from_anchor"], config["block_size"]) == (
        "dspark",
        True,
        3,
    )
    assert tensors["lm_head.weight"].shape == (6, 32)
    with pytest.raises(specjax.UserError, match=r"shifted=True.*--format=deepspec|speculators"):
        export(name, target, "zlab", tmp_path / "zlab")


def test_an_export_that_drafts_otherwise_is_not_kept(target, ours, tmp_path, monkeypatch):
    name = ours(tiny.eagle(target, SCATTERED))
    swapped = (("mlp.up", "mlp.x"), ("mlp.gate", "mlp.up"), ("mlp.x", "mlp.gate"))
    wrong = dataclasses.replace(layouts.LAYOUTS["specforge"], renames=swapped)
    monkeypatch.setitem(layouts.LAYOUTS, "specforge", wrong)
    with pytest.raises(RuntimeError, match="logits differ"):
        export(name, target, "sglang", tmp_path / "out")
    assert not list((tmp_path / "out").glob("[!.]*"))


def test_the_command_finds_the_target_widens_with_a_warning_and_quotes(
    target, ours, tmp_path, capsys
):
    name = ours(tiny.block(target, SCATTERED, layers=1, shifted=True, head=DSPARK))
    output = tmp_path / "it's here"
    assert not main(
        ["export", f"--drafter={name}", "--format=sglang", f"--output={output}", "--json"]
    )
    out, err = capsys.readouterr()
    command = shlex.split(json.loads(out)["command"])
    assert {target.origin, str(output), "DSPARK", str(output / CALIBRATION)} <= set(command)
    assert "--vocabulary=0" in err
    assert json.loads((output / CALIBRATION).read_text()) == {"temperatures": [2, 2, 2]}
    assert files(output)[1]["markov_head.markov_w2.weight"].shape == (260, 8)
    export(str(output), target, "vllm", tmp_path / "again")
    assert (tmp_path / "again" / CALIBRATION).read_text() == (output / CALIBRATION).read_text()


def test_an_export_remembers_its_targets_weights(target, ours, tmp_path):
    """github.com/SafeAILab/EAGLE/issues/98: a stock drafter lost its gain on a fine-tune."""
    export(ours(tiny.eagle(target, SCATTERED)), target, "sglang", tmp_path / "out")
    tuned = specjax.load_target(tiny.write_target(tmp_path / "tuned", seed=9), "float32")
    with pytest.warns(specjax.UserNotice, match="trained for other weights"):
        specjax.load_drafter(tmp_path / "out", tuned)


@pytest.mark.parametrize(
    ("options", "to", "message"),
    [
        ({"context": "mixture"}, "vllm", "vLLM cannot serve.*mixture context.*--recipe=dflash"),
        ({"head": HeadConfig("gru", 8, 8, 1)}, "vllm", "gru head.*--recipe=dspark"),
        ({"head": HeadConfig("gru", 8, 8, 0)}, "sglang", "pure_draft_prefix_len=1"),
        ({"primed": True}, "sglang", "primed or standardized"),
        ({}, "specforge", "no place for the block backbone. Use --format=zlab"),
    ],
)
def test_what_cannot_be_served_is_refused_with_the_nearest(
    target, ours, tmp_path, options, to, message
):
    with pytest.raises(specjax.UserError, match=message):
        export(ours(tiny.block(target, layers=1, **options)), target, to, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_taps_are_sorted_with_all_that_belongs_to_them(target, ours, tmp_path):
    """Engines capture in the order of the layers. `export` itself compares the logits."""
    name = ours(tiny.eagle(target, taps=(1, -1, 0), joint_norm=True, tap_norms=True))
    export(name, target, "vllm", tmp_path / "out")
    (config, tensors), (_, before) = files(tmp_path / "out"), files(tmp_path / "ours")
    assert config["eagle_aux_hidden_state_layer_ids"] == [0, 1, 2]
    np.testing.assert_array_equal(tensors["fc.weight"][:, 64:], before["fc.weight"][:, :32])
    np.testing.assert_array_equal(tensors["fc_norm.0.weight"], before["fc_norm.1.weight"])


def test_a_mixtures_shares_follow_its_sorted_taps(target, ours, tmp_path):
    name = ours(tiny.block(target, layers=1, taps=(1, 0), context="mixture"))
    export(name, target, "zlab", tmp_path / "out")
    after, before = (files(tmp_path / own)[1]["layer_fusion_weights"] for own in ("out", "ours"))
    np.testing.assert_array_equal(after, before[:, ::-1])


@pytest.mark.parametrize(
    "file", ["config.json", "model-00001-of-00002.safetensors", "pytorch_model.bin", CALIBRATION]
)
def test_a_file_that_we_did_not_make_is_never_overwritten(target, ours, tmp_path, file):
    name, theirs = ours(tiny.block(target, layers=1)), tmp_path / "out" / file
    theirs.parent.mkdir()
    theirs.write_text("theirs")
    with pytest.raises(specjax.UserError, match=f"holds {file}.*would overwrite"):
        export_drafter(drafter=name, format="vllm", output=theirs.parent, target="no/such-model")
    assert [path.read_text() for path in theirs.parent.iterdir()] == ["theirs"]


def test_only_an_earlier_export_is_overwritten(target, target_folder, ours, tmp_path):
    name, output = ours(tiny.block(target, layers=1)), tmp_path / "out"
    output.mkdir()
    (output / "README.md").write_text("theirs")
    result = export_drafter(drafter=tmp_path / "ours", format="zlab", output=output)
    assert result == Export(str(output), "zlab", "dflash", 3, 0.0, None)
    (output / CALIBRATION).write_text("{}")
    assert export(name, target, "speculators", output).layout == "speculators"
    assert (output / "README.md").exists() and not (output / CALIBRATION).exists()
    for drafter, folder in ((name, target_folder), (name, tmp_path / "ours"), (output, output)):
        with pytest.raises(specjax.UserError, match="would overwrite"):
            export_drafter(drafter=drafter, format="vllm", output=folder)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"format": "tensorrt"}, "format is 'tensorrt', but must be one of vllm"),
        ({"drafter": "ngram"}, "needs no export"),
        ({"output": "gs://bucket/drafter"}, "is a URL"),
        ({"output": __file__}, "is a file"),
        ({"engine": "vllm"}, "no keyword engine"),
    ],
)
def test_a_wrong_keyword_is_the_users_error(tmp_path, keywords, message):
    with pytest.raises(specjax.UserError, match=message):
        export_drafter(**{"drafter": "bundled", "format": "vllm", "output": tmp_path} | keywords)


@pytest.mark.parametrize(
    "rotary",
    [
        Rotary(3e5),
        Rotary(5e5, "llama3", 8.0, 100, 1.0, 4.0),
        Rotary(1e6, "yarn", 4.0, 100, amplitude=1.1),
    ],
)
def test_the_layers_keys_read_back(target, rotary):
    shape = dataclasses.replace(target.config, rotary=rotary, windows=(7, 0), head_norms=True)
    keys = decoder_keys.write_decoder(shape)
    assert decoder_keys.read_decoder(keys, "qwen3") == shape
    if rotary.kind == "yarn":  # SGLang multiplies its own amplitude by this key.
        assert keys["rope_scaling"]["attn_factor"] * (1 + 0.1 * np.log(4)) == pytest.approx(1.1)


def test_vllm_is_told_to_leave_the_embedding_unwrapped_unless_it_is_adapted(tmp_path):
    def flags(*modules):
        tensors = {f"base_model.model.{m}.lora_A.weight": np.zeros((1, 1)) for m in modules}
        safetensors.numpy.save_file(tensors, tmp_path / "adapter_model.safetensors")
        return _lora_modules(str(tmp_path))

    assert "down_proj" in flags("model.layers.0.mlp.down_proj", "model.layers.0.self_attn.q_proj")
    with pytest.warns(specjax.UserNotice, match="merged copy"):
        assert flags("model.layers.0.mlp.down_proj", "lm_head") == []
