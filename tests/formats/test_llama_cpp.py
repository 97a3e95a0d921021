"""Our GGUF exports in a real llama-server, which LLAMA_SERVER names.

`pytest -s` shows the figures.
"""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

import specjax
from benchmarks.gguf_target import write_target as write_gguf
from specjax.formats import gguf_file
from specjax.formats.export import export
from specjax.formats.stored import save_drafter
from specjax.settings import DEFAULT_TARGET
from tests import engines, tiny
from tests.formats.gguf_drafters import DRAFTERS, SPOKEN
from tests.word_problems import NEW_TOKENS


def answers_here(target, name, prompts, count):
    """Each one's tokens, and the rounds that it took after its first."""
    drafter = specjax.load_drafter(name, target)
    answers = specjax.generate_many(
        target, drafter, prompts, max_new_tokens=count, min_confidence=0
    )
    return [(answer.token_ids, len(answer.round_lengths)) for answer in answers]


def answers_there(command, prompts, count, log):
    body = {"n_predict": count, "temperature": 0, "return_tokens": True, "cache_prompt": False}
    with engines.llama_server(command[1:], log) as url:
        replies = [engines.ask(f"{url}/completion", body | {"prompt": own}) for own in prompts]
    return [
        (reply["tokens"], len(reply["tokens"]) - 1 - reply["timings"]["draft_n_accepted"])
        for reply in map(json.loads, replies)
    ]


def acceptance_length(answers):
    return sum(len(tokens) - 1 for tokens, _ in answers) / sum(rounds for _, rounds in answers)


@pytest.fixture(scope="module")
def terse(tmp_path_factory):
    """A tiny target with so few words that random drafts are often right; and its GGUF."""

    def read(name, shape):
        tensor = tiny.random_reader(0)(name, shape)
        if name != "lm_head.weight":
            return tensor
        head = np.zeros_like(tensor)
        head[SPOKEN] = [tensor[0], -tensor[0], tensor[1], -tensor[1]]  # One is always above 0.
        return head

    home = tmp_path_factory.mktemp("terse")
    folder = tiny.write_target(home / "target", read=read, num_hidden_layers=4)
    served = write_gguf(folder, home / "target.gguf", "f32")
    return specjax.load_target(folder, "float32"), str(served)


@pytest.fixture
def float32_files(monkeypatch):
    """The same values. ggml rounds the inputs of bfloat16 matrices, which tips near ties."""
    write = gguf_file.write

    def widened(path, document, tensors):
        floats = {name: own.astype(np.float32) for name, own in tensors.items() if own.ndim == 2}
        write(path, document, tensors | floats)

    monkeypatch.setattr(gguf_file, "write", widened)


@engines.needs_llama_cpp
@pytest.mark.usefixtures("float32_files")
@pytest.mark.parametrize("kind", DRAFTERS)
def test_llama_cpp_takes_the_very_rounds_that_we_do(terse, kind, tmp_path):
    """With random weights, any fault of layout changes most drafts, and so the counts of rounds."""
    target, served = terse
    blueprint = DRAFTERS[kind](target)
    save_drafter(tmp_path / "run", blueprint, tiny.drafter(target, blueprint, True), target, {})
    made_for = target
    if kind == "image_positions":
        made_for = dataclasses.replace(target, folder=tmp_path)
        config = {"text_config": {"rope_parameters": {"mrope_section": [4, 2, 2]}}}
        (tmp_path / "config.json").write_text(json.dumps(config))
    run = str(tmp_path / "run")
    command = export(run, made_for, "gguf", tmp_path / "out", gguf_target=served).command
    for cache in ("-ctk", "-ctv", "-ctkd", "-ctvd"):
        command += [cache, "f32"]
    prompts = np.random.default_rng(0).integers(256, size=(8, 12)).tolist()
    ours = answers_here(target, run, prompts, 80)
    theirs = answers_there([*command, "--flash-attn", "off"], prompts, 80, tmp_path / "log")
    assert len({rounds for _, rounds in ours}) >= 4, "counts that are all alike would show nothing"
    assert theirs == ours


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    served = write_gguf(DEFAULT_TARGET, tmp_path_factory.mktemp("smollm2") / "target.gguf")
    return specjax.load_target(DEFAULT_TARGET), str(served)


@engines.needs_llama_cpp
@pytest.mark.parametrize("recipe", ["merlin", "dflash", "dspark", "dflash2"])
def test_llama_cpp_accepts_as_much_as_we_do(smollm2, word_problems, recipe, tmp_path):
    (target, served), prompts = smollm2, word_problems.prompts
    run = word_problems.of_recipe(recipe)
    command = export(run, target, "gguf", Path(f"{run}.gguf"), gguf_target=served).command
    ours = word_problems.replay(run, target=target)
    theirs = acceptance_length(answers_there(command, prompts, NEW_TOKENS, tmp_path / "log"))
    print(f"\n{recipe}: llama.cpp {theirs:.3f}, ours {ours:.3f}")
    assert ours >= 1.5
    assert theirs == pytest.approx(ours, rel=0.05)
