"""Hidden states from mocks of the engines, for a target whose folder holds no layers."""

import contextlib
import json
import shlex
import shutil

import numpy as np
import pytest
import safetensors.numpy

import specjax
from launch.specjax_verbs import main
from specjax.data.answering import write_corpus
from specjax.data.corpus import load_corpus
from specjax.data.extraction.opening import open_source
from specjax.data.extraction.settings import Endpoints, Extraction
from specjax.data.extraction.vllm import TidyServer
from specjax.data.features import cached
from specjax.data.hidden_states import FromDecoder, Passage
from specjax.decode.proposal import propose_after
from specjax.decode.requests import acceptance_length
from specjax.drafters.recipes import RECIPES
from specjax.drafters.settings import Design, Training
from specjax.formats.stored import save_drafter
from specjax.io.progress import silent
from specjax.settings import Decoding
from specjax.train.design import without_teacher
from tests import engines, tiny
from tests.extractors import extracting, run, without_layers

PROMPTS = [np.random.default_rng(n).integers(250, size=5 + n % 7).tolist() for n in range(12)]
SHORT = {"budget": 4, "batch_size": 2, "vocabulary": 150, "optimizer": "adamw"}


@pytest.fixture(scope="module")
def ends(target_folder, tmp_path_factory):
    folder = without_layers(target_folder, tmp_path_factory.mktemp("ends") / "tiny")
    return specjax.load_target(folder, "float32", layers=False)


@pytest.fixture(scope="module")
def answered(target, tmp_path_factory):
    return write_corpus(
        target, PROMPTS, tmp_path_factory.mktemp("answered"), Decoding(21), concurrency=4
    )


@pytest.fixture
def corpus(answered, tmp_path):
    return load_corpus(shutil.copytree(answered.folder, tmp_path / "corpus"))


@pytest.fixture
def shared(tmp_path):
    """vLLM's folder, which must end up empty."""
    folder = tmp_path / "specjax-layers_1_2_3"
    yield folder
    assert not list(folder.glob("*"))


def passages(corpus):
    return [Passage(n, sample.tokens[:-1]) for n, sample in enumerate(corpus.samples)]


def read(given, ends, corpus, taps=(0, 1), mode="online", **options):
    options = Extraction(str(given), server=Endpoints(retries=0, timeout=2), **options)
    with contextlib.closing(open_source(options, ends, corpus, taps)) as source:
        source = cached(source, corpus, ends, mode, silent, print)
        return np.concatenate(list(source.read(passages(corpus)))).astype(np.float32)


def ours(target, corpus, taps=(0, 1)):
    states = FromDecoder(target, taps).read(passages(corpus))
    return np.concatenate(list(states)).astype(np.float32)


def write_speculators(target, corpus, folder, ids=(1, 2, 3)):
    folder.mkdir()
    for number, (tokens, _) in enumerate(reversed(corpus.samples)):
        states = np.ascontiguousarray(run(target, tokens)[0][:, list(ids)])
        tensors = {"hidden_states": states, "token_ids": tokens.astype(np.int64)}
        safetensors.numpy.save_file(tensors, folder / f"hs_{number}.safetensors")
    return folder


@pytest.mark.parametrize("taps", [(0, 1), (2, 0), (3,)])
def test_vllms_hidden_states_are_our_decoders(target, ends, corpus, shared, taps):
    with extracting(target, shared) as vllm:
        found = read(vllm.url, ends, corpus, taps)
    np.testing.assert_allclose(found, ours(target, corpus, taps), rtol=0.02)


def test_a_folder_of_speculators_is_matched_by_tokens(target, ends, corpus, tmp_path):
    folder = write_speculators(target, corpus, tmp_path / "states")
    found = read(folder, ends, corpus, layer_ids=(3, 1, 2))
    np.testing.assert_allclose(found, ours(target, corpus), rtol=0.02)
    with pytest.raises(specjax.UserError, match="does not say which layers"):
        read(folder, ends, corpus)
    (folder / "hs_4.safetensors").unlink()
    with pytest.raises(specjax.UserError, match="no file whose token ids"):
        read(folder, ends, corpus, layer_ids=(1, 2, 3))
    early = write_speculators(target, corpus, tmp_path / "early", ids=(0, 0, 0))
    with pytest.raises(specjax.UserError, match=r"predicts \d+ of 128 next tokens"):
        read(early, ends, corpus, layer_ids=(1, 2, 3))


def test_sglang_gives_the_taps_and_no_teacher(target, ends, corpus):
    with extracting(target, ids=(1, 2)) as sglang:
        found = read(sglang.url, ends, corpus, mode="cached")
        with pytest.raises(specjax.UserError, match="captures only layers 0 to 1"):
            read(sglang.url, ends, corpus, taps=(2,))
    np.testing.assert_array_equal(found[:, :2], ours(target, corpus)[:, :2])
    np.testing.assert_array_equal(read("sglang", ends, corpus), found)
    with pytest.raises(specjax.UserError, match="Start vLLM"):  # Its zeros must teach nobody.
        read("vllm", ends, corpus)

    assert without_teacher(RECIPES["eagle3"], Training()).loss == "ce"
    with pytest.raises(specjax.UserError, match="--loss=kl needs"):
        without_teacher(RECIPES["eagle3"], Training(design=Design(loss="kl")))
    with pytest.raises(specjax.UserError, match="--confidence=false"):
        without_teacher(RECIPES["dspark"], Training())


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("nan", "NaN or infinite, at token 3 of .* after layer 1"),
        ("zeros", "all zeros, at token 3"),
        ("prefix", "rows of hidden states for"),
        ("tokens", "other token ids"),
        ("truncated", "holds no hidden states that we can read"),
        ("crash", "out of memory"),
        ("plain", "extracts no hidden states. Start vLLM"),
    ],
)
def test_a_fault_is_named_and_loses_nothing(target, ends, corpus, shared, fault, message):
    with extracting(target, shared, fault=fault, healthy=6) as vllm:
        with pytest.raises(specjax.UserError, match=f"are kept.*{message}"):
            read(vllm.url, ends, corpus, mode="cached", prefetch=1)
        vllm.fault, vllm.requests = "", 0
        found = read(vllm.url, ends, corpus, mode="cached")
    assert vllm.requests == 1 + len(PROMPTS) - 5  # The probe, and those that were not finished.
    np.testing.assert_allclose(found, ours(target, corpus), rtol=0.02)
    np.testing.assert_array_equal(read(vllm.url, ends, corpus), found)  # It has stopped.


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fault": "unshared"}, "shares no folder with us"),
        ({"ids": (1, 3)}, "of 2 layers, not of the 3"),
        ({"ids": (0, 1, 2)}, "does not agree with the final norm and head"),
    ],
)
def test_an_engine_is_checked_before_it_is_used(target, ends, corpus, shared, settings, message):
    with extracting(target, shared, **settings) as vllm:
        with pytest.raises(specjax.UserError, match=message):
            read(vllm.url, ends, corpus)
        assert vllm.requests == 1


def test_a_wrong_head_norm_or_scale_is_refused(target, ends, corpus, shared, tmp_path):
    tensors = safetensors.numpy.load_file(ends.folder / "model.safetensors")
    changes = {
        "another model": ("lm_head.weight", lambda x: x[::-1].copy(), "greedy token"),
        "a norm that stores 1 + w": ("model.norm.weight", lambda x: x - 1, "greedy token"),
        "scaled logits": ("lm_head.weight", lambda x: 2 * x, "log-probabilities"),
    }
    with extracting(target, shared) as vllm:
        for case, (name, change, evidence) in changes.items():
            folder = shutil.copytree(ends.folder, tmp_path / case / "tiny")
            changed = tensors | {name: change(tensors[name])}
            safetensors.numpy.save_file(changed, folder / "model.safetensors")
            with pytest.raises(specjax.UserError, match=evidence):
                read(vllm.url, specjax.load_target(folder, "float32", layers=False), corpus)


def test_the_layers_of_a_vllm_are_known_or_asked_for(target, ends, corpus, tmp_path):
    with extracting(target, tmp_path / "own", ids=(1, 3)) as vllm:
        with pytest.raises(specjax.UserError, match="does not say which layers"):
            read(vllm.url, ends, corpus)
        with pytest.raises(specjax.UserError, match=r"after \[1\] are needed[^$]*\[1, 2, 3\]"):
            read(vllm.url, ends, corpus, layer_ids=(1, 3))
        with pytest.raises(specjax.UserError, match="highest must be 3"):
            read(vllm.url, ends, corpus, layer_ids=(1, 2))
        assert read(vllm.url, ends, corpus, taps=(0,), layer_ids=(1, 3)).shape[1] == 2


def test_an_engine_that_is_down_gets_its_command(ends, corpus):
    with pytest.raises(specjax.UserError, match="cannot be reached") as raised:
        read(f"127.0.0.1:{engines.free_port()}", ends, corpus, taps=(0,))
    words = shlex.split(str(raised.value).strip().splitlines()[-1])
    speculation, transfer = json.loads(words[-3]), json.loads(words[-1])
    ids = speculation["draft_model_config"]["hf_config"]["eagle_aux_hidden_state_layer_ids"]
    assert ids == [1, 3]
    assert transfer["kv_connector_extra_config"]["shared_storage_path"].endswith("layers_1_3")
    with pytest.raises(specjax.UserError, match="--return-aux-hidden-state-layer-ids 0 1 --"):
        read("sglang", ends, corpus)


def test_requests_that_only_want_an_answer_leave_no_file(target, shared):
    shared.mkdir()
    (theirs := shared / "cmpl-other.safetensors.lock").touch()
    with extracting(target, shared) as vllm:
        server = TidyServer(vllm.url)
        server.folder = shared
        assert server.document("/v1/completions", {"prompt": [1, 2]})["kv_transfer_params"]
    theirs.unlink()


def test_data_fills_the_cache_for_a_log(target, ends, shared, tmp_path):
    rows = [{"prompt": text, "response": "an answer"} for text in ("one", "two")]
    with extracting(target, shared) as vllm:
        settings = {"prompts": rows, "answers": "logged", "hidden_states": vllm.url}
        corpus = load_corpus(specjax.build_corpus(target=ends, output=tmp_path / "c", **settings))
    np.testing.assert_allclose(read("vllm", ends, corpus), ours(target, corpus), rtol=0.02)


def test_check_names_a_layer_that_is_off_by_one(target, shared):
    for ids, failures in (((1, 2, 3), 0), ((0, 2, 3), 1)):
        with extracting(target, shared, ids=ids) as vllm:
            check = specjax.check_drafter(target=target, prompts=PROMPTS, hidden_states=vllm.url)
        assert len(check.failures) == failures
    assert "after layer 0 are ours after layer -1, so its id is off by one" in check.failures[0]


@pytest.mark.parametrize("make", [tiny.block, tiny.eagle])
def test_a_drafter_proposes_and_is_exported_without_layers(target, ends, tmp_path, make):
    blueprint, tokens = make(ends), PROMPTS[6]
    drafter = tiny.drafter(ends, blueprint)
    states = dict(enumerate(tiny.forward(target, tokens[:-1], (0, 1))[1].swapaxes(0, 1)))
    given = propose_after(ends, drafter, tokens, hidden_states=states)
    np.testing.assert_allclose(
        given.logits, propose_after(target, drafter, tokens).logits, atol=1e-3
    )
    save_drafter(tmp_path / "drafter", blueprint, tiny.drafter(ends, blueprint, True), ends, {})
    export = specjax.export_drafter(
        drafter=tmp_path / "drafter", output=tmp_path / "export", format="vllm"
    )
    assert export.command[:2] == ["vllm", "serve"]


def test_eval_by_replay_is_live_decoding(target, ends, corpus, capsys):
    flags = ["eval", f"--target={ends.folder}", f"--data={corpus.folder}", "--hidden_states=vllm"]
    assert main([*flags, "--drafters=none,ngram", "--budgets=4", "--json"]) == 0
    plain, lookup = json.loads(capsys.readouterr().out)["pooled"]
    live = specjax.generate_many(
        target, "ngram", PROMPTS, max_new_tokens=21, budget=4, min_confidence=0
    )
    rounds = [length for answer in live for length in answer.round_lengths]
    assert (lookup["rounds"], plain["rounds"]) == (len(rounds), sum(rounds))
    assert lookup["acceptance_length"] == acceptance_length(rounds) > 1
    for flag, message in (("--temperature=1", "was answered with 0"), ("--concurrency=2", "Drop")):
        assert main([*flags, flag]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.slow
def test_training_eval_and_check_need_no_layers(target, ends, corpus, shared, tmp_path, capsys):
    def train(name, **settings):
        own = SHORT | {"recipe": "dflash", "taps": (0, 1), "learning_rate": 0.01}
        own |= {"steps": 150, "evaluate_every": 150}
        return specjax.train_drafter(data=corpus, output=tmp_path / name, **own | settings)

    def weights(trained):
        return (tmp_path / trained.output / "model.safetensors").read_bytes()

    with extracting(target, ids=(1, 2)) as sglang:
        own = train("own", target=target, features="cached")
        other = train("sglang", target=ends, hidden_states=sglang.url, features="online")
        assert weights(other) == weights(own)  # Cross-entropy reads only the taps.
    with extracting(target, shared) as vllm:
        streamed = train("streamed", target=ends, hidden_states=vllm.url, features="online")
        assert weights(train("cached", target=ends, hidden_states=vllm.url)) == weights(streamed)

    replaying = {"target": ends, "data": corpus, "hidden_states": "vllm"}
    (row,) = specjax.evaluate(**replaying, drafters=streamed.output).pooled
    live = specjax.generate_many(
        target, streamed.output, PROMPTS, max_new_tokens=21, min_confidence=0
    )
    lengths = [length for answer in live for length in answer.round_lengths]
    assert row.acceptance_length == pytest.approx(acceptance_length(lengths), rel=0.03)
    assert row.acceptance_length > 1.5
    flags = [f"--target={ends.folder}", f"--data={corpus.folder}", "--hidden_states=vllm"]
    assert main(["eval", *flags, f"--drafters={streamed.output}"]) == 0
    assert f"{row.acceptance_length:.2f}" in capsys.readouterr().out
    assert main(["check", *flags, f"--drafter={streamed.output}"]) == 0
    assert "off by one were not tried" in capsys.readouterr().err

    export = specjax.export_drafter(
        drafter=streamed, output=tmp_path / "export", format="vllm"
    ).output
    config = json.loads((tmp_path / "export" / "config.json").read_text())
    config["aux_hidden_state_layer_ids"] = [2, 3]
    (tmp_path / "export" / "config.json").write_text(json.dumps(config))
    with extracting(target, tmp_path / "specjax-layers_0_1_2_3", ids=(0, 1, 2, 3)) as vllm:
        settings = replaying | {"hidden_states": vllm.url, "drafter": export, "limit": 12}
        assert specjax.check_drafter(**settings).convention == "taps"
