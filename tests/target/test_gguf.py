"""GGUF files as targets, against the `gguf` package's own widening of their weights."""

import json

import gguf
import jax
import numpy as np
import pytest

import specjax
from launch.specjax_verbs import main
from specjax.target import gguf_blocks
from tests import tiny
from tests.gguf_files import random_blocks, write_pair

TOKENS = np.random.default_rng(0).integers(250, size=40)
K_M = ["Q4_K", "Q4_K", "Q6_K", "Q5_K", "Q8_0"]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1, "high_freq_factor": 4}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
FAMILIES = {
    "llama": {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 8192}},
    "smollm3": {"num_hidden_layers": 4, "tie_word_embeddings": True, "rope_theta": 2e6},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "qwen3moe": {
        "model_type": "qwen3_moe",
        "norm_topk_prob": True,
        "keys": {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 32},
        **EXPERTS,
    },
}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return write_pair(tmp_path_factory.mktemp("gguf"), K_M)


@pytest.mark.parametrize("kind", gguf_blocks.KEPT)
def test_each_type_stands_for_what_the_gguf_package_says(kind):
    data = random_blocks(kind, 5, 768)
    expected = gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
    matrix = gguf_blocks.decode(data, kind)
    np.testing.assert_array_equal(matrix, expected)
    np.testing.assert_array_equal(matrix.take(np.arange(0, 3840, 7)), expected.ravel()[::7])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_file_equals_its_widened_twin(tmp_path, family):
    shape = {"model_type": family, "architectures": []} | FAMILIES[family]
    file, twin = write_pair(tmp_path, ["Q4_0", "Q8_0", "Q5_0"], family, **shape)
    targets = [specjax.load_target(twin), specjax.load_target(file, kernels=False)]
    assert targets[0].identity.fingerprint == targets[1].identity.fingerprint
    expected, plain = (tiny.forward(target, TOKENS)[0] for target in targets)
    np.testing.assert_allclose(plain, expected, atol=2e-4)
    rounded = tiny.forward(specjax.load_target(file), TOKENS)[0]
    assert 0 < np.median(np.abs(rounded - expected)) < 0.04 * np.std(expected)


def test_the_weights_stay_small(tmp_path):
    file, _ = write_pair(tmp_path, ["Q4_K", "Q4_K", "Q4_K", "Q6_K"])
    held = sum(x.nbytes for x in jax.tree.leaves(specjax.load_target(file).decoder))
    assert held < 1.35 * file.stat().st_size


def test_integer_weights_raise_the_floor_on_confidence(pair):
    file, twin = (specjax.load_target(own) for own in pair)
    assert file.min_confidence == 2 * twin.min_confidence > 0


def test_speculation_equals_plain_decoding_of_the_file(pair):
    target, prompts = specjax.load_target(pair[0]), ["ab ab ab ab", "Hello", "x" * 150]
    plain = specjax.generate_many(target, "none", prompts, max_new_tokens=40)
    with_twin = specjax.generate_many(
        target, f"{pair[1]}+ngram", prompts, max_new_tokens=40, concurrency=3, min_confidence=0
    )
    assert [a.token_ids for a in with_twin] == [a.token_ids for a in plain]
    assert max(max(a.round_lengths) for a in with_twin) > 3


def test_a_models_file_drafts_for_another_model(pair):
    file, twin = pair[0], specjax.load_target(pair[1])
    plain, drafted = (
        specjax.generate(twin, own, "Hello", min_confidence=0) for own in (None, file)
    )
    assert drafted.token_ids == plain.token_ids and drafted.acceptance_length > 2


def test_a_drafter_is_trained_on_one_file_and_runs_on_another(pair, tmp_path, recwarn):
    file, _ = pair
    corpus = specjax.build_corpus(target=file, max_new_tokens=8, limit=2, output=tmp_path / "a")
    drafter = specjax.train_drafter(target=file, data=corpus, steps=2, output=tmp_path / "b")
    (tmp_path / "q8").mkdir()
    other, _ = write_pair(tmp_path / "q8", ["Q8_0"])  # Other matrices, and the same norms.
    for target in map(specjax.load_target, (file, other)):
        texts = {
            specjax.generate(target, d, "Hi", max_new_tokens=9).text for d in ("none", drafter)
        }
        assert len(texts) == 1
    assert not [own for own in recwarn if "other weights" in str(own.message)]


def test_the_tokenizer_is_the_files_own_or_is_given(pair, tmp_path, capsys):
    text, twin = "Hé, 123 <think> 猫\n\n", specjax.load_target(pair[1], layers=False)
    own = specjax.load_target(pair[0], layers=False)
    assert own.chat.encode(text) == twin.chat.encode(text) and own.end_tokens == twin.end_tokens
    assert own.chat.decode(own.chat.encode(text)) == twin.chat.decode(twin.chat.encode(text))
    bare, _ = write_pair(tmp_path, K_M, tokenizer=False)
    with pytest.raises(specjax.UserError, match="Give --tokenizer"):
        specjax.generate(specjax.load_target(bare), "none", "Hi")
    texts = []
    for flags in ([f"--target={bare}", f"--tokenizer={pair[1]}"], [f"--target={pair[0]}"]):
        assert main(["generate", *flags, "--prompt=Hi", "--max_new_tokens=6", "--json"]) == 0
        texts.append(json.loads(capsys.readouterr().out)["text"])
    assert texts[0] == texts[1]


def test_another_type_is_widened_and_named(tmp_path):
    file, twin = write_pair(tmp_path, ["Q4_1"])
    with pytest.warns(specjax.UserNotice, match="in Q4_1, which are widened"):
        target = specjax.load_target(file)
    expected = tiny.forward(specjax.load_target(twin), TOKENS)[0]
    np.testing.assert_array_equal(tiny.forward(target, TOKENS)[0], expected)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"architecture": "command-r"}, "has the architecture command-r"),
        ({"keys": {"attention.sliding_window": 8}}, r"llama\.attention\.sliding_window = 8"),
        ({"keys": {"block_count": 3, "embedding_length": 512}}, "but its config implies"),
    ],
)
def test_what_we_cannot_run_is_named(tmp_path, given, message):
    if "architecture" in given:
        writer = gguf.GGUFWriter(file := tmp_path / "model.gguf", given["architecture"])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
    else:
        file, _ = write_pair(tmp_path, ["Q8_0"], **given)
    with pytest.raises(specjax.UserError, match=message):
        specjax.load_target(file)


@pytest.mark.parametrize("kept", [0, 10, 3000, -100])
def test_a_file_that_is_cut_short_says_so(pair, tmp_path, kept):
    (tmp_path / "cut.gguf").write_bytes(pair[0].read_bytes()[:kept])
    with pytest.raises(specjax.UserError, match="truncated or damaged"):
        specjax.load_target(tmp_path / "cut.gguf")
