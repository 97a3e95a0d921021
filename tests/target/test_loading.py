import json
import shutil

import huggingface_hub.constants
import numpy as np
import pytest
import safetensors.numpy

import specjax
from tests import tiny


@pytest.fixture
def folder(target_folder, tmp_path):
    return shutil.copytree(target_folder, tmp_path / "my modèl")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "ForSequenceClassification"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers is over 4096"),
        ({"eos_token_id": "</s>"}, "eos_token_id is '</s>'"),
        ({"intermediate_size": 64}, r"gate_proj.weight has shape \[48, 32\]"),
        ({"num_hidden_layers": 4}, "lacks the tensor model.layers.3"),
        ({"num_hidden_layers": 2}, "no use for, such as model.layers.2"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused_by_name(folder, changes, message):
    (folder / "config.json").write_text(json.dumps(tiny.CONFIG | changes))
    with pytest.raises(specjax.UserError, match=message):
        specjax.load_target(folder)


def test_a_truncated_weight_file_is_named(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(specjax.UserError, match=r"model\.safetensors is truncated"):
        specjax.load_target(folder)


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        (None, "safetensors only"),
        ("gone.safetensors", "gone.safetensors is missing"),
        ("../x", "outside"),
    ],
)
def test_missing_weights_are_named(folder, shard, message):
    (folder / "model.safetensors").unlink()
    if shard:
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"weight_map": {"a": shard}})
        )
    with pytest.raises(specjax.UserError, match=message):
        specjax.load_target(folder)


def test_an_unknown_model_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for name in ("nobody/no-such-model", str(tmp_path / "absent")):
        with pytest.raises(specjax.UserError, match="neither a folder nor a model"):
            specjax.load_target(name)


def test_the_tokenizer_is_needed_for_text_alone(folder):
    (folder / "tokenizer.json").unlink()
    target = specjax.load_target(folder)
    assert len(specjax.generate(target, None, [1, 2, 3], max_new_tokens=4).token_ids) == 4
    with pytest.raises(specjax.UserError, match=r"no tokenizer\.json"):
        specjax.generate(target, None, "Hello")


def test_the_generation_config_gives_the_end_tokens(folder, target):
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 259]}')
    assert (target.end_tokens, specjax.load_target(folder).end_tokens) == ((259,), (7, 259))


def test_tuning_one_matrix_changes_the_fingerprint(folder, target):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors["model.layers.1.self_attn.v_proj.weight"] += np.float32(1e-3)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    assert specjax.load_target(folder).identity.fingerprint != target.identity.fingerprint


def test_thinking_is_off_unless_asked_for(target):
    chat = target.chat
    assert chat.decode(chat.encode("hi")) == "uhia<think></think>"
    assert chat.decode(chat.encode("hi", thinking=True)) == "uhia<think>"


def test_a_repetition_penalty_is_not_dropped_in_silence(folder):
    (folder / "generation_config.json").write_text('{"repetition_penalty": 1.1}')
    with pytest.warns(specjax.UserNotice, match=r"repetition_penalty of 1\.1"):
        specjax.load_target(folder)
