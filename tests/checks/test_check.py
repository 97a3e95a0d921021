import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import specjax
from launch.specjax_verbs import main
from specjax.checks import distribution
from specjax.checks.diagnosis import diagnose
from specjax.checks.equality import greedy_equality
from specjax.data.answering import write_corpus
from specjax.decode import round as rounds
from specjax.decode import runner
from specjax.decode.controls import Controls
from specjax.decode.verify import Verdict
from specjax.drafters.lookup import Lookup
from specjax.drafters.settings import Design, Training
from specjax.formats.export import export
from specjax.formats.stored import StoredDrafter, save_drafter
from specjax.ops.sampling import Sampler, argmax
from specjax.settings import Decoding, Sampling
from specjax.train.run import train
from specjax.train.settings import Bookkeeping
from tests import tiny

TEXTS = ["one", "2 + 2", "three?", "Four."]


@pytest.fixture(scope="module")
def prompts(target):
    return [target.chat.encode(text) for text in TEXTS]


@pytest.fixture(scope="module")
def exported(target, prompts, tmp_path_factory):
    """A drafter that knows the answers to `prompts`, in speculators' layout."""
    folder = tmp_path_factory.mktemp("known")
    corpus = write_corpus(target, prompts * 10, folder / "corpus", Decoding(24), taps=(0, 1))
    corpus.groups[:] = range(40)
    training = Training("dflash", 4, Design(vocabulary=100), steps=400, learning_rate=0.01)
    train(target, corpus, folder / "run", training, Bookkeeping(evaluate_every=400))
    export(str(folder / "run"), target, "vllm", folder / "export")
    return folder / "export"


def plant(exported, folder, fault):
    shutil.copytree(exported, folder)
    config = json.loads((folder / "config.json").read_text())
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    if fault == "taps":
        config["aux_hidden_state_layer_ids"] = [0, 1]
    elif fault == "alignment":
        config["sample_from_anchor"] = True
    elif fault == "rope_base":
        config["transformer_layer_config"]["rope_theta"] = 3
    elif fault == "vocabulary_map":
        tensors["d2t"] = tensors["d2t"] + np.arange(100)
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("fault", [None, "taps", "alignment", "rope_base"])
def test_a_planted_convention_is_named(target, prompts, exported, tmp_path, fault):
    stored = StoredDrafter(str(plant(exported, tmp_path / "planted", fault)), target)
    found = diagnose(stored, target, prompts, 24)
    assert (found.remedy and found.remedy.convention) == fault
    assert (found.remedy or found).acceptance_length > 3


@pytest.mark.slow
def test_the_command_names_a_wrong_vocabulary_map(target_folder, exported, tmp_path, capsys):
    (tmp_path / "prompts.txt").write_text("\n".join(TEXTS))
    flags = ["check", f"--target={target_folder}", f"--prompts={tmp_path / 'prompts.txt'}"]
    flags += ["--limit=4", "--max_new_tokens=24", "--samples=300"]
    assert main([*flags, f"--drafter={exported}"]) == 0
    assert capsys.readouterr().out.count(": pass") == 3
    planted = plant(exported, tmp_path / "planted", "vocabulary_map")
    assert main([*flags, f"--drafter={planted}", "--json"]) == 1
    out, err = capsys.readouterr()
    result = json.loads(out)
    assert (result["lossless"], result["convention"]) == (True, "vocabulary_map")
    assert "holds ids where offsets belong" in err


def test_mismatches_are_ties_in_bf16_and_faults_under_a_wrong_rule(
    target, target_folder, prompts, monkeypatch
):
    monkeypatch.setattr(runner, "_compiled", runner._compiled.__wrapped__)
    coarse = specjax.load_target(target_folder, "bfloat16")

    def kinds(model, noise):
        def noisy(_, logits, count):  # Plain decoding has no drafts, and is left alone.
            return argmax(logits + noise * (jnp.arange(260) % 2) * (logits.shape[1] > 1))

        monkeypatch.setattr(type(model.backend), "best", noisy)
        equality = greedy_equality(model, Lookup(), prompts, Decoding(40))
        return {mismatch.kind for mismatch in equality.mismatches}, equality.passed

    assert kinds(coarse, 0.04) == ({"tie"}, True)
    assert kinds(target, 0.04) == ({"fault"}, False)


@pytest.mark.slow
def test_the_distribution_test_has_the_power_that_it_states(target, prompts, monkeypatch):
    decoding = Decoding(40, Sampling(0.8, top_k=30))
    exact = distribution.fit(target, Lookup(), prompts, decoding, 2000)
    assert exact.passed and 0.03 <= exact.detects <= 0.15
    verify, rate = rounds.verify, 1.5 * exact.detects

    def sometimes_greedy(p, proposal, uniforms, blockwise):
        accepted, weights = verify(p, proposal, uniforms, blockwise)
        best = weights == weights.max(-1, keepdims=True)
        return Verdict(accepted, jnp.where(uniforms[:, -1:] < rate, best, weights))

    monkeypatch.setattr(runner, "_compiled", runner._compiled.__wrapped__)
    monkeypatch.setattr(rounds, "verify", sometimes_greedy)
    assert distribution.fit(target, Lookup(), prompts, decoding, 2000).p_value < distribution.LEVEL
    monkeypatch.setattr(rounds, "verify", verify)
    monkeypatch.setattr(Controls, "target_sampler", lambda *_: Sampler.of(Sampling(0.8)))
    assert distribution.fit(target, Lookup(), prompts, decoding, 200).impossible > 5


def test_a_corpus_with_nothing_to_draft_is_refused(target, prompts, tmp_path):
    corpus = write_corpus(target, prompts, tmp_path / "corpus", Decoding(1), taps=())
    blueprint = tiny.block(target, layers=1)
    save_drafter(tmp_path / "own", blueprint, tiny.drafter(target, blueprint, True), target, {})
    with pytest.raises(specjax.UserError, match="no answer of two or more tokens"):
        specjax.check_drafter(target=target, drafter=str(tmp_path / "own"), data=corpus.folder)
    with pytest.raises(specjax.UserError, match="no answer of two or more tokens"):
        specjax.evaluate(target=target, drafters="ngram", data=corpus.folder)
