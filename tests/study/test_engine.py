"""A study with none of the target's layers, against the mocks of engines."""

import numpy as np
import pytest

import specjax
from launch.specjax_verbs import main
from specjax.plan.study_results import open_study
from tests.drafters.test_mtp import QWEN, with_head
from tests.extractors import extracting, without_layers

TEST = [f"Say {n}" for n in range(4)]
STUDY = {"prompts": TEST, "max_new_tokens": 16, "budgets": 4, "temperatures": "0/0"}


@pytest.fixture(scope="module")
def ends(target_folder, tmp_path_factory):
    return without_layers(target_folder, tmp_path_factory.mktemp("ends") / "tiny")


def lengths(results):
    return {row.drafter: row.acceptance_length for row in results.rows("all")}


def test_without_an_engine_it_says_how_to_start_one(ends, tmp_path):
    own = STUDY | {"target": ends, "output": tmp_path / "study", "train_prompts": "examples"}
    with pytest.raises(specjax.UserError, match=r"Start vLLM(?s:.*)layer_ids.: \[1, 3\]"):
        specjax.run_study(**own, recipes="dflash:taps=0", hidden_states="vllm")
    with pytest.raises(specjax.UserError, match="cannot answer a study's prompts"):
        specjax.run_study(**own, drafters="ngram", hidden_states=str(tmp_path))
    with pytest.raises(specjax.UserError, match="--live_prompts needs the target's layers"):
        specjax.run_study(**own, drafters="ngram", hidden_states="vllm", live_prompts=1)


@pytest.mark.slow
def test_an_engines_hidden_states_score_drafters_as_ours_do(target, ends, tmp_path):
    (tmp_path / "train.txt").write_text("\n".join(f"Tell {n}" for n in range(12)))
    shared, home = tmp_path / "specjax-layers_1_2_3", tmp_path / "study"
    # A random target's answers can only be learnt by heart, and equal lengths near 1 show nothing.
    answers = specjax.build_corpus(
        target=target, prompts=TEST, max_new_tokens=16, output=tmp_path / "answers"
    )
    training = {"recipe": "dflash", "taps": 0, "budget": 4, "steps": 400, "learning_rate": 0.01}
    training |= {"held_out": 1, "evaluate_every": 400}
    specjax.train_drafter(target=target, data=answers, output=tmp_path / "known", **training)
    given = ["ngram", f"{tmp_path / 'known'}:label=known"]
    own = STUDY | {"target": ends, "output": home, "drafters": given, "steps": 4}
    own |= {"train_prompts": tmp_path / "train.txt", "train_new_tokens": 16}
    own |= {"recipes": "dflash:taps=0:layers=1:learning_rate=0.01"}
    with extracting(target, shared) as vllm:
        theirs = specjax.run_study(**own, hidden_states=vllm.url)
    assert not (theirs.unfinished or theirs.timings or theirs.plan or list(shared.glob("*")))
    assert lengths(specjax.run_study(**own, hidden_states="vllm")) == lengths(theirs)  # It is down.

    (name,) = theirs.drafters.keys() - {"ngram", "known"}
    steps = "drafter,budget,concurrency,round_ms\nnone,1,1,10\nngram,4,1,40\n" + f"{name},4,1,10\n"
    (tmp_path / "steps.csv").write_text(steps)
    assert not main(["report", f"--study={home}", f"--timings={tmp_path / 'steps.csv'}"])
    assert name in (home / "report.html").read_text()
    drafters = [*given, f"{home / theirs.drafters[name].path}:label=trained"]
    untimed = {"only": ("drafter", "record", "replay"), "output": tmp_path / "ours"}
    ours = specjax.run_study(**STUDY, **untimed, target=target, drafters=drafters)
    assert lengths(theirs)["ngram"] == lengths(ours)["ngram"]
    assert lengths(theirs)[name] == pytest.approx(lengths(ours)["trained"], rel=0.03)
    assert lengths(theirs)["known"] == pytest.approx(lengths(ours)["known"], rel=0.03)
    assert lengths(theirs)["known"] > 1.5
    entropies = [[task.entropy for task in found.tasks.values()] for found in (theirs, ours)]
    np.testing.assert_allclose(*entropies, rtol=0.01)
    with pytest.raises(specjax.UserError, match="change between our decoder and --hidden_states"):
        specjax.run_study(**own | {"target": target})

    # A newcomer that reads another layer gets it from the engine, for the same answers.
    with extracting(target, shared) as vllm:
        more = own | {"recipes": [own["recipes"], "dflash:taps=1:layers=1:steps=1"]}
        assert lengths(specjax.run_study(**more, hidden_states=vllm.url)).items() > (
            lengths(theirs).items()
        )


@pytest.mark.slow
def test_sglang_gives_acceptance_but_no_entropy(target, ends, tmp_path):
    with extracting(target, ids=(1, 2)) as sglang:
        own = {"target": ends, "drafters": "ngram", "hidden_states": sglang.url}
        specjax.run_study(**STUDY, **own, output=tmp_path)
    results = open_study(str(tmp_path))
    assert [task.entropy for task in results.tasks.values()] == [None]
    assert results.rows("all")[0].entropy_ending is None
    assert lengths(results)["ngram"] >= 1


@pytest.mark.slow
def test_an_mtp_head_is_the_baseline_if_the_engine_gives_what_it_reads(tmp_path):
    with_head(tmp_path / "tiny", QWEN)
    whole, said = specjax.load_target(tmp_path / "tiny"), []
    ends = without_layers(tmp_path / "tiny", tmp_path / "ends" / "tiny")
    own = STUDY | {"prompts": [[3, 1, 4], [1, 5, 9]], "target": ends, "drafters": "ngram"}
    with extracting(whole, tmp_path / "specjax-layers_2", ids=(2,)) as vllm:
        results = specjax.run_study(**own, hidden_states=vllm.url, output=tmp_path / "vllm")
    assert set(lengths(results)) == {"ngram", "mtp"}
    with extracting(whole, ids=(1,)) as sglang:
        own |= {"hidden_states": sglang.url, "output": tmp_path / "sglang"}
        assert set(lengths(specjax.run_study(**own, announce=said.append))) == {"ngram"}
    assert "MTP head is left out" in said[0]
