"""The route through a real vLLM, which VLLM names, from folders that hold no layers.

`pytest -s` shows the figures.
"""

import contextlib
import json
import re
import shlex
import shutil

import numpy as np
import pytest

import specjax
from specjax.data.corpus import load_corpus
from specjax.drafters.kinds import default_taps
from specjax.drafters.recipes import RECIPES
from specjax.settings import DEFAULT_TARGET
from specjax.target.card import open_card
from tests import engines, tiny
from tests.extractors import without_layers
from tests.word_problems import NEW_TOKENS


@contextlib.contextmanager
def extracting(ends, whole, taps, home):
    """Starts vLLM by the command that we print, with its files in a folder of this test's."""
    with pytest.raises(specjax.UserError, match="Start vLLM") as asked:
        specjax.build_corpus(target=ends, output=home / "unused", hidden_states="vllm", taps=taps)
    command = str(asked.value).strip().splitlines()[-1]
    command = command.replace(str(ends), str(whole)).replace("/dev/shm", str(home / "shared"))
    env, variable, program, *arguments = shlex.split(command)
    assert (env, program) == ("env", "vllm")
    arguments.append(f"--served-model-name={ends.name}")
    with engines.vllm(arguments, home / "extracting.log", dict([variable.split("=", 1)])) as url:
        yield url
        assert not [path for path in (home / "shared").rglob("*") if path.is_file()]


def serve(drafter, whole, test, home, max_tokens):
    """vLLM's acceptance length on the prompts of the corpus `test`."""
    export = specjax.export_drafter(drafter=drafter, output=home / "export", format="vllm")
    _, *arguments = export.command
    arguments[1] = str(whole)
    with engines.vllm(arguments, home / "serving.log") as url:
        prompts = [tokens[:start].tolist() for tokens, start in load_corpus(test).samples]
        body = {"prompt": prompts, "max_tokens": max_tokens, "temperature": 0}
        engines.ask(f"{url}/v1/completions", body)
        metrics = engines.ask(f"{url}/metrics")
    accepted, rounds = (
        float(re.search(rf"^vllm:spec_decode_num_{name}_total\S* (\S+)", metrics, re.M)[1])
        for name in ("accepted_tokens", "drafts")
    )
    return 1 + accepted / rounds


@engines.needs_vllm
def test_a_family_that_our_decoder_refuses_is_trained_for_and_served(tmp_path):
    sizes = {"hidden_size": 64, "num_hidden_layers": 4, "rms_norm_eps": 1e-5}

    def read(name, shape):  # It writes only ASCII, so that vLLM's text spells its token ids.
        tensor = tiny.random_reader(0)(name, shape)
        return tensor * (np.arange(260) < 94)[:, None] if name == "lm_head.weight" else tensor

    whole = tiny.write_target(tmp_path / "whole", read=read, **sizes)
    granite = {
        "model_type": "granite",
        "architectures": ["GraniteForCausalLM"],
        "embedding_multiplier": 2.0,
        "residual_multiplier": 0.25,
        "attention_multiplier": 0.1,
        "logits_scaling": 0.5,
        "max_position_embeddings": 1024,
        "tie_word_embeddings": False,
    }
    (whole / "config.json").write_text(json.dumps(tiny.CONFIG | sizes | granite))
    ends = without_layers(whole, tmp_path / "granite")
    with pytest.raises(specjax.UserError, match=r"granite.*--hidden_states=vllm"):
        specjax.load_target(whole)

    rng, train, test = np.random.default_rng(0), tmp_path / "train", tmp_path / "test"
    with extracting(ends, whole, (0, 1, 2), tmp_path) as url:
        engine = {"target": ends, "hidden_states": url}
        for folder, count, features in ((train, 32, "online"), (test, 16, "cached")):
            prompts = rng.integers(94, size=(count, 8)).tolist()
            settings = {"prompts": prompts, "max_new_tokens": 100, "features": features}
            specjax.build_corpus(**engine, **settings, output=folder)
        shape = {"recipe": "eagle3", "engine": "vllm", "budget": 3, "taps": (0, 1, 2)}
        schedule = {"steps": 80, "evaluate_every": 80, "learning_rate": 0.01}
        drafter = specjax.train_drafter(
            **engine, **shape, **schedule, data=train, output=tmp_path / "run", features="online"
        )
        # The same head, but for the scale of its logits.
        config = json.loads((ends / "config.json").read_text())
        other = shutil.copytree(ends, tmp_path / "other" / "granite")
        (other / "config.json").write_text(json.dumps(config | {"logits_scaling": 1.0}))
        with pytest.raises(specjax.UserError, match="log-probabilities are"):
            specjax.build_corpus(target=other, hidden_states=url, output=tmp_path / "unused")
        options = {"prompts": prompts, "max_new_tokens": 100, "temperatures": "0/0", "budgets": 3}
        study = specjax.run_study(
            **engine, **options, drafters=drafter.output, output=tmp_path / "study"
        )
    (row,) = specjax.evaluate(target=ends, data=test, hidden_states="vllm", drafters=drafter).pooled
    replayed = row.acceptance_length
    served = serve(drafter.output, whole, test, tmp_path, 100)
    (studied,) = (row.acceptance_length for row in study.rows("all"))
    print(f"\nGranite: replay {replayed:.3f}, served {served:.3f}; in a study {studied:.3f}")
    assert studied == pytest.approx(served, rel=0.03)
    assert served >= 1.5
    assert replayed == pytest.approx(served, rel=0.03)


@engines.needs_vllm
def test_smollm2_learns_from_vllm_as_from_our_decoder(word_problems, tmp_path):
    whole, test = open_card(DEFAULT_TARGET).folder, word_problems.test
    ends = without_layers(whole, word_problems.home / "SmolLM2-135M-Instruct")
    with extracting(ends, whole, default_taps(RECIPES["merlin"], 30), tmp_path) as url:
        check = specjax.check_drafter(hidden_states=url, served_model=ends.name, limit=1)
        print("\nRelative errors:", {own.layer: own.error for own in check.layers})
        assert check.passed
        engine = (f"--target={ends}", f"--hidden_states={url}")
        theirs = word_problems.drafter("merlin_from_vllm", "--flagfile=vllm", *engine)
        replayed = word_problems.replay(theirs, target=ends, hidden_states=url)
    served = serve(theirs, whole, test, tmp_path, NEW_TOKENS)
    ours = word_problems.replay(word_problems.of_recipe("merlin"))
    print(f"From vLLM: replay {replayed:.3f}, served {served:.3f}. From our decoder: {ours:.3f}")
    assert replayed >= 1.5
    assert replayed == pytest.approx(served, rel=0.03)
    assert replayed == pytest.approx(ours, rel=0.03)
