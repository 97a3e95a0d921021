"""Stored drafters, corpora and runs. The fixtures are of format version 1, and must not change."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import specjax
from specjax.data.corpus import load_corpus
from specjax.data.features import FeatureCache
from specjax.drafters.lookup import Lookup
from specjax.drafters.model import ModelDrafter
from specjax.drafters.settings import Design, Training
from specjax.formats.drafter import default_drafter, split_name
from specjax.formats.stored import BUNDLED, read_blueprint
from specjax.settings import DEFAULT_TARGET
from specjax.train.run import train
from specjax.train.settings import Bookkeeping
from tests import tiny

FIXTURES = Path(__file__).parent / "version_1"
SHAPE = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 20, "eos_token_id": 19}
TRAINING = Training("primed", budget=3, design=Design(vocabulary=12), steps=4)
STORED = json.loads((FIXTURES / "run" / "config.json").read_text())
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


@pytest.fixture(scope="module")
def small():
    return specjax.load_target(FIXTURES / "target", "float32")


def test_a_version_1_drafter_proposes_what_it_did(small):
    drafter = specjax.load_drafter(FIXTURES / "run", small)
    assert isinstance(drafter, Lookup) and drafter.budget == 3
    proposal = specjax.first_proposal(small, drafter.learned, [1, 2, 3, 4])
    np.testing.assert_allclose(proposal.logits.max(-1), EXPECTED["best_logits"], atol=1e-4)
    assert np.isfinite(proposal.logits).sum(-1).tolist() == [12, 12]


@pytest.mark.parametrize("recipe", ["eagle3", "dspark"])
def test_version_1_drafters_of_other_kinds_propose_what_they_did(small, recipe):
    drafter = specjax.load_drafter(FIXTURES / recipe, small)
    proposal = specjax.first_proposal(small, drafter, [1, 2, 3, 4])
    found = [*proposal.logits.max(-1), *proposal.confidence]
    np.testing.assert_allclose(found, EXPECTED[recipe], atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*out of order")
@pytest.mark.parametrize("name", ["pruned_dflash", "sliding_unsorted", "eagle3"])
def test_version_1_exports_propose_what_they_did(small, name):
    folder = FIXTURES / "exports" / name
    proposal = specjax.first_proposal(small, specjax.load_drafter(folder, small), range(1, 9))
    expected = json.loads((folder.parent / "expected.json").read_text())[name]
    np.testing.assert_allclose(proposal.logits.max(-1), expected, atol=1e-4)


def test_a_blueprint_is_read_from_a_config_alone(tmp_path):
    for name, drafts in (("dspark", 2), ("exports/pruned_dflash", 3)):
        shutil.copy(FIXTURES / name / "config.json", tmp_path)
        blueprint = read_blueprint(str(tmp_path))
        assert (len(blueprint.ids), blueprint.network.drafts) == (12, drafts)


def test_a_version_1_corpus_opens_and_its_run_resumes(small, tmp_path):
    copy = shutil.copytree(FIXTURES, tmp_path / "copy")
    corpus = load_corpus(copy / "corpus")
    assert [sample.tokens.tolist() for sample in corpus.samples] == EXPECTED["tokens"]
    assert not FeatureCache(corpus.folder, small, (0, 1)).missing(corpus)
    notes = []
    train(small, corpus, copy / "run", TRAINING, Bookkeeping(), announce=notes.append)
    last = json.loads((copy / "run" / "metrics.jsonl").read_text().splitlines()[-1])
    assert notes[0] == "Resuming after step 2 of 4."
    assert last["loss"] == pytest.approx(EXPECTED["last_loss"], rel=1e-3)


def test_a_drafter_for_another_shape_is_refused(target):
    with pytest.raises(
        specjax.UserError, match=r"made for target, not tiny: its hidden_size is 8, not 32"
    ):
        specjax.load_drafter(FIXTURES / "run", target)


def test_a_drafter_for_other_weights_runs_with_a_warning(tmp_path):
    other = specjax.load_target(tiny.write_target(tmp_path, seed=7, **SHAPE), "float32")
    with pytest.warns(specjax.UserNotice, match="other weights"):
        drafter = specjax.load_drafter(FIXTURES / "run", other)
    answer = specjax.generate(other, drafter, [1, 2, 3], max_new_tokens=10)
    assert answer.token_ids == tiny.slow_greedy(other, [1, 2, 3], 10)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "Upgrade specjax"),
        ({"format": None}, "not a specjax-drafter"),
        ({"block": {}}, "lacks the key block.decoder"),
        ({"budget": "3"}, "budget is '3'"),
        ({"target": {"name": "other"}}, "lacks the key target.fingerprint"),
        ({"block": STORED["block"] | {"sinks": True}}, "unknown: sinks"),
        ({"block": STORED["block"] | {"head": {"gain": 2}}}, "unknown: head.gain"),
        ({"block": STORED["block"] | {"drafts": 0}}, "needs drafts"),
    ],
)
def test_a_config_that_is_not_ours_is_refused(small, tmp_path, changes, message):
    folder = shutil.copytree(FIXTURES / "run", tmp_path / "run")
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(specjax.UserError, match=message):
        specjax.load_drafter(folder, small)


def test_the_bundled_drafter_is_small_and_only_the_default_targets_default(target):
    stored = json.loads((BUNDLED / "config.json").read_text())["target"]
    assert stored["name"] == DEFAULT_TARGET
    assert sum(file.stat().st_size for file in BUNDLED.iterdir()) <= 16e6
    assert default_drafter(target) == "ngram"
    identity = dataclasses.replace(target.identity, **stored)
    assert default_drafter(dataclasses.replace(target, identity=identity)) == "bundled"


def test_modifiers_follow_a_name_in_any_order(small, tmp_path):
    assert split_name("a+b+tree12+ngram") == ("a+b", ["tree12", "ngram"])
    (tmp_path / "run+tree").mkdir()
    assert split_name(f"{tmp_path}/run+tree+ngram") == (f"{tmp_path}/run+tree", ["ngram"])
    tree = specjax.load_drafter(f"{FIXTURES / 'run'}+tree3+ngram", small)
    assert (tree.width, type(tree.inner)) == (3, Lookup)
    assert not isinstance(tree.inner.learned, Lookup)


def test_a_drafter_is_a_name_a_path_or_loaded_already(small):
    loaded = specjax.load_drafter(FIXTURES / "dspark", small)
    assert specjax.load_drafter(loaded, small) is loaded
    for wrong in (None, 3, ["ngram"], small):
        with pytest.raises(specjax.UserError, match=r"drafter is .*must be a string"):
            specjax.load_drafter(wrong, small)
    with pytest.raises(specjax.UserError, match="what `load_target` returns"):
        specjax.load_drafter("ngram", str(FIXTURES / "target"))


def test_a_smaller_model_drafts_if_its_tokens_are_the_targets(target, tmp_path):
    smaller = tiny.write_target(tmp_path / "smaller", seed=3, num_hidden_layers=1)
    assert isinstance(specjax.load_drafter(smaller, target), ModelDrafter)
    with pytest.raises(specjax.UserError, match="chains only"):
        specjax.load_drafter(f"{smaller}+tree", target)
    tokenizer = json.loads((smaller / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"a": tokenizer["model"]["vocab"]["b"]}
    (smaller / "tokenizer.json").write_text(json.dumps(tokenizer))
    for other in (smaller, FIXTURES / "target"):
        with pytest.raises(specjax.UserError, match="tokenizer or vocab_size differs"):
            specjax.load_drafter(other, target)
