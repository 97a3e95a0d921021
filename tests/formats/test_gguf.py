"""GGUF exports, as far as they can be judged alone. test_llama_cpp.py serves the same drafters."""

import dataclasses
import json
import shlex

import gguf
import numpy as np
import pytest

import specjax
from benchmarks.gguf_target import write_target as write_gguf
from launch.specjax_verbs import main
from specjax.drafters.heads import HeadConfig
from specjax.formats import gguf_file
from specjax.formats.export import export
from specjax.formats.serving import require_servable
from specjax.formats.stored import StoredDrafter, read_blueprint, save_drafter
from tests import tiny
from tests.formats.gguf_drafters import DFLASH2, DRAFTERS, PRUNED, block, eagle


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """With the three layers before its last that EAGLE-3 needs."""
    folder = tiny.write_target(tmp_path_factory.mktemp("models") / "deeper", num_hidden_layers=4)
    return specjax.load_target(folder, "float32")


@pytest.fixture
def ours(target, tmp_path):
    def save(make):
        blueprint, run = make(target), tmp_path / "run"
        save_drafter(run, blueprint, tiny.drafter(target, blueprint, True), target, {})
        return str(run)

    return save


@pytest.fixture
def unproved(monkeypatch):
    """For the tests of files and folders, which need no drafter compiled."""
    monkeypatch.setattr("specjax.formats.export._compare", lambda *_: 0.0)


def stored(path):
    reader = gguf.GGUFReader(path)
    keys = {key: field.contents() for key, field in reader.fields.items()}
    return keys, {tensor.name: tensor for tensor in reader.tensors}


def names(folder):
    return sorted(path.name for path in folder.glob("[!.]*"))


@pytest.mark.parametrize(
    "kind",
    [pytest.param(k, marks=() if k == "eagle3_rescaled" else pytest.mark.slow) for k in DRAFTERS],
)
def test_a_drafter_comes_back_from_its_file_with_the_same_logits(target, ours, tmp_path, kind):
    result = export(ours(DRAFTERS[kind]), target, "gguf", tmp_path / "out")
    assert result.largest_difference < 1e-4
    ids, found = DRAFTERS[kind](target).ids, StoredDrafter(result.output, target).blueprint
    np.testing.assert_array_equal(found.ids, ids)
    assert found.budget == read_blueprint(result.output).budget == 4


def test_layers_and_tokens_are_numbered_as_llama_cpp_does(target, ours, tmp_path, unproved):
    export(ours(block(ids=PRUNED, taps=(2, 0), **DFLASH2)), target, "gguf", tmp_path / "it.gguf")
    keys, tensors = stored(tmp_path / "it.gguf")
    assert (keys["dflash.target_layers"], keys["dflash.block_size"]) == ([1, 3], 4)
    assert tensors["d2t"].data.tolist() == PRUNED.tolist()
    successors = tensors["selector_successor.weight"].data
    assert np.flatnonzero(successors.any(axis=1)).tolist() == PRUNED.tolist()
    assert "token_embd.weight" not in tensors  # It borrows the target's.


@pytest.mark.slow
def test_int8_rounds_the_layers_but_not_what_reads_hidden_states(target, ours, tmp_path):
    path, name = tmp_path / "it.gguf", ours(eagle(rescaled=True))
    result = specjax.export_drafter(drafter=f"{name}+int8", format="gguf", output=path)
    kinds = {name: tensor.tensor_type.name for name, tensor in stored(path)[1].items()}
    assert kinds["blk.0.attn_q.weight"] == kinds["output.weight"] == "Q8_0"
    assert kinds["fc.weight"] == kinds["blk.0.ffn_down.weight"] == "BF16"  # 48 fills no blocks.
    assert 1e-3 < result.largest_difference < 0.3


def test_the_command_and_the_modelfile_name_both_files(target, ours, tmp_path, capsys, unproved):
    served = write_gguf(target.folder, tmp_path / "my model.gguf")
    output, name = tmp_path / "out", ours(DRAFTERS["dspark"])
    flags = [f"--drafter={name}", f"--output={output}", f"--gguf_target={served}", "--json"]
    assert not main(["export", "--format=llama_cpp", *flags])
    result = json.loads(capsys.readouterr().out)
    assert shlex.split(result["command"]) == [
        *("llama-server", "--model", str(served), "--spec-draft-model", f"{output}/drafter.gguf"),
        *("--spec-type", "draft-dspark", "--spec-draft-n-max", "3"),
    ]
    assert result["modelfile"] == str(output / "Modelfile")
    assert (output / "Modelfile").read_text().splitlines()[1:] == [
        f'FROM "{served}"',
        "DRAFT ./drafter.gguf",
        "PARAMETER draft_num_predict 3",
    ]


def test_another_models_file_is_refused_as_the_target(target, target_folder, ours, tmp_path):
    other = str(write_gguf(target_folder, tmp_path / "other.gguf"))
    with pytest.raises(specjax.UserError, match=r"another model.*3 layers of width 32, not 4"):
        export(ours(eagle()), target, "gguf", tmp_path / "out", gguf_target=other)
    with pytest.raises(specjax.UserError, match="a drafter's is eagle3 or dflash"):
        StoredDrafter(other, target)


def test_an_export_replaces_an_earlier_one_and_nothing_else(target, ours, tmp_path, unproved):
    out = tmp_path / "out"
    export(ours(block()), target, "vllm", out)
    export(ours(block()), target, "gguf", out)
    assert names(out) == ["Modelfile", "README.md", "drafter.gguf"]
    assert export(ours(eagle()), target, "gguf", tmp_path / "alone.gguf").modelfile is None
    (out / "Modelfile").write_text("FROM mine")
    with pytest.raises(specjax.UserError, match="holds Modelfile"):
        export(ours(block()), target, "gguf", out)
    export(str(out), target, "vllm", tmp_path / "back")
    export(ours(eagle()), target, "vllm", out)
    assert names(out) == ["Modelfile", "README.md", "config.json", "model.safetensors"]

    model = write_gguf(target.folder, tmp_path / "drafter.gguf")
    for output in (model, tmp_path):
        with pytest.raises(specjax.UserError, match=r"holds drafter\.gguf, which this command did"):
            export(ours(eagle()), target, "gguf", output)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (eagle(taps=(0, 1)), "hidden states of 3 layers, and it reads 2"),
        (eagle(taps=(0, 1, 3)), "layers 0 to 2 of this target"),
        (eagle(window=9), r"no place for decoder\.windows.*--format=specforge"),
        (eagle(tap_norms=True), "no place for tap_norms"),
        (eagle(primed=True, standardized=True), "primed or standardized.*--recipe=(eagle3|merlin)"),
        (block({"windows": (9, 0)}), "no place for causal_windows"),
        (block(head=HeadConfig("gru", 8, 8, 1)), "gru head.*--recipe=dspark"),
        (block(head=HeadConfig("selector", 8), convolved=True), "272 wide or more"),
    ],
)
def test_what_llama_cpp_would_run_otherwise_is_refused(target, make, message):
    with pytest.raises(specjax.UserError, match=message):
        require_servable("llama_cpp", make(target), target, "it")


def test_a_family_whose_hidden_states_it_lacks_is_refused(target, tmp_path):
    (tmp_path / "config.json").write_text('{"text_config": {"model_type": "gemma3_text"}}')
    gemma = dataclasses.replace(target, folder=tmp_path)
    with pytest.raises(specjax.UserError, match=r"no hidden states of a gemma3_text model.*vLLM"):
        require_servable("llama_cpp", block()(target), gemma, "it")


def test_a_file_that_we_would_misread_is_refused(target, ours, tmp_path, unproved):
    path, damaged = tmp_path / "it.gguf", tmp_path / "damaged.gguf"
    export(ours(block()), target, "gguf", path)
    whole = path.read_bytes()
    for size in (0, 3, 100, len(whole) // 2, len(whole) - 100):
        damaged.write_bytes(whole[:size])
        with pytest.raises(specjax.UserError, match="truncated or damaged"):
            specjax.load_drafter(damaged, target)
    damaged.write_bytes(whole.replace(b"dflash.attention.causal", b"dflash.attention.newest"))
    with pytest.raises(specjax.UserError, match=r"not supported: dflash\.attention\.newest"):
        specjax.load_drafter(damaged, target)
    factors = gguf_file.read_tensors(path) | {"rope_freqs.weight": np.full(8, 2.0)}
    gguf_file.write(damaged, gguf_file.read_metadata(path), factors)
    with pytest.raises(specjax.UserError, match="scales RoPE"):
        specjax.load_drafter(damaged, target)
