"""The verbs that need no forward pass, on models that our decoder cannot run."""

import json

import pytest

from launch.specjax_verbs import main
from specjax.data.corpus import load_corpus
from tests import tiny
from tests.servers import END, answer, serving
from tests.templates import with_template

TEXT = {
    "vocab_size": 260,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 128,
    "max_position_embeddings": 200,
    "eos_token_id": END,
}
CONFIGS = {
    "qwen3_5": {
        "model_type": "qwen3_5",
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "text_config": TEXT
        | {"model_type": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"]},
        "vision_config": {"model_type": "qwen3_5", "hidden_size": 16},
    },
    "gemma4": {
        "model_type": "gemma4",
        "architectures": ["Gemma4ForConditionalGeneration"],
        "eos_token_id": [258, END],
        "text_config": TEXT
        | {"model_type": "gemma4_text", "eos_token_id": 258, "num_kv_shared_layers": 1},
        "audio_config": None,
    },
    "awq": TEXT
    | {
        "model_type": "qwen2",
        "architectures": ["Qwen2ForCausalLM"],
        "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128},
    },
}
SAID = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
ROWS = [{"messages": SAID}, {"messages": [{"role": "user", "content": "long " * 45}, SAID[1]]}]


@pytest.fixture(params=CONFIGS)
def run(request, tmp_path, capsys):
    """Runs a verb on a folder that holds only a config and a tokenizer."""
    folder = with_template(tiny.write_target(tmp_path / "tiny"))
    for path in folder.iterdir():
        if not path.name.startswith(("tokenizer", "chat_template")):
            path.unlink()
    (folder / "config.json").write_text(json.dumps(CONFIGS[request.param]))
    (tmp_path / "log.json").write_text(json.dumps(ROWS))

    def call(verb, *flags):
        given = (f"--target={folder}", f"--prompts={tmp_path / 'log.json'}", "--json")
        status = main([verb, *given, *flags])
        out, err = capsys.readouterr()
        assert status == 0 and "fills the context of 200 tokens" in err, err
        return json.loads(out), err

    return call


def test_logged_answers_are_kept(run, tmp_path):
    result, _ = run("data", "--answers=logged", f"--output={tmp_path / 'out'}")
    assert result["sample"].endswith("⟦Hello</s>⟧") and result["answers_cut"] == 0


def test_a_server_answers_and_is_timed(run, tmp_path):
    with serving(engine="sglang", accepted=2) as mock:
        run("data", f"--endpoint={mock.url}", f"--output={tmp_path / 'out'}")
        result, err = run("eval", f"--endpoint={mock.url}", "--drafters=mine")
    ((tokens, n),) = load_corpus(tmp_path / "out").samples
    assert tokens[n:].tolist() == answer(tokens[:n].tolist())[0]
    assert result["results"][0]["acceptance_length"] == 2
    assert "Acceptance is not compared with ours" in err
