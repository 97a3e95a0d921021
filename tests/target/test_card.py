import json
import shutil

import numpy as np
import pytest

import specjax
from specjax.target import loading
from specjax.target.card import open_card
from tests import tiny

SIZES = {"vocab_size": 300, "hidden_size": 64, "num_hidden_layers": 6, "num_attention_heads": 4}
TEXT = SIZES | {"max_position_embeddings": 512, "eos_token_id": 259}
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 128}


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "kimi_k9", "auto_map": {"AutoConfig": "remote.Config"}, **TEXT},
        {"model_type": "a_new_vlm", "text_config": TEXT, "vision_config": {"hidden_size": 9}},
        {"model_type": "llama", "quantization_config": {"quant_method": "gptq"}, **TEXT},
        {"model_type": "new", **TEXT, "max_position_embeddings": 128, "rope_scaling": YARN},
        {"model_type": "gpt2", "vocab_size": 300, "n_embd": 64, "n_layer": 6, "n_head": 4,
         "n_positions": 512, "eos_token_id": 259},
    ],
)  # fmt: skip
def test_a_model_that_we_cannot_run_has_a_card(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    tiny.write_tokenizer(tmp_path)
    card = open_card(tmp_path)
    identity = card.identity
    assert (identity.vocabulary, identity.width, identity.layers) == (300, 64, 6)
    assert (card.context, card.end_tokens, card.turn_end) == (512, (259,), [259])
    with pytest.raises(specjax.UserError, match="--endpoint") as refusal:
        specjax.load_target(tmp_path)
    assert card.refusal in str(refusal.value)


def test_no_weights_are_fetched_for_a_model_that_is_refused(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIG | {"hidden_act": "relu2"}))
    monkeypatch.setattr(loading, "locate", lambda *_: pytest.fail("the weights were asked for"))
    with pytest.raises(specjax.UserError, match="hidden_act"):
        specjax.load_target(tmp_path)


def test_the_tokenizers_end_token_ends_an_answer_too(target_folder, tmp_path):
    """github.com/huggingface/open-r1/pull/663: tuning for chat changed only the tokenizer's."""
    folder = shutil.copytree(target_folder, tmp_path / "tuned")
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"eos_token": "<s>"}))
    assert open_card(folder).end_tokens == (259, 258)


def test_the_ends_load_without_the_layers(target_folder, target):
    ends = specjax.load_target(target_folder, layers=False)
    np.testing.assert_array_equal(ends.ends.head.matrix(), target.decoder.head.matrix())
    with pytest.raises(specjax.UserError, match="without its layers"):
        specjax.generate(ends, None, [1, 2])
