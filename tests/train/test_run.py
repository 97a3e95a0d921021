import dataclasses
import json
import shutil
import signal

import jax
import numpy as np
import pytest
import safetensors.numpy

import specjax
from specjax.data.answering import write_corpus
from specjax.data.corpus import load_corpus
from specjax.data.features import FeatureCache
from specjax.data.hidden_states import FromDecoder, HiddenStateSource, compute
from specjax.decode.runner import Runner
from specjax.drafters.block import BlockDrafter
from specjax.drafters.learned import Forecast
from specjax.drafters.lookup import Mixing
from specjax.drafters.recipes import RECIPES, Recipe
from specjax.drafters.settings import Design, Training
from specjax.formats.stored import StoredDrafter
from specjax.io.errors import Terminated
from specjax.ops import pieces
from specjax.ops.tuning import ACCELERATOR, CPU
from specjax.settings import Decoding
from specjax.train import design, held_out, step
from specjax.train.batches import Batcher, Examples, anchor_positions, with_hidden_states
from specjax.train.mixing import Candidates
from specjax.train.packing import Layout
from specjax.train.run import train
from specjax.train.settings import Bookkeeping
from tests import tiny
from tests.faults import full_after

SHORT = Training(budget=4, steps=12, batch_size=2, design=Design(vocabulary=150, optimizer="adamw"))
EVERY_FOUR = Bookkeeping(evaluate_every=4)
NO_CANDIDATES = Candidates(*np.zeros((3, 0)))


def answer(target, prompts, folder, thinking=False):
    return write_corpus(
        target, prompts, folder, Decoding(21, thinking=thinking), taps=(0, 1), concurrency=4
    )


@pytest.fixture(scope="module")
def corpus(target, tmp_path_factory):
    prompts = [np.random.default_rng(n).integers(250, size=5 + n % 7).tolist() for n in range(40)]
    return answer(target, prompts, tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="module")
def unbroken(target, corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(target, corpus, folder, SHORT, EVERY_FOUR)
    return folder


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def stored(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize("thinking", [False, True])
def test_the_supervised_tokens_are_those_that_decoding_drafts(
    target, tmp_path, monkeypatch, thinking
):
    """Masks that were off by one, or that lost the reasoning, after several turns.

    github.com/sgl-project/SpecForge/issues/885, github.com/vllm-project/speculators/pull/346
    """
    roles = ("user", "assistant", "user")
    turns = [{"role": role, "content": f"turn {n}"} for n, role in enumerate(roles)]
    prompt = target.chat.encode(turns, thinking)
    generated = specjax.generate(
        target, None, turns, thinking=thinking, max_new_tokens=21
    ).token_ids
    examples = Examples(answer(target, [prompt], tmp_path, thinking), 400, 1)
    batcher = Batcher(examples, target, FromDecoder(target, (0, 1)))
    batch = batcher.gather([0], [anchor_positions(examples.samples[0])], Layout(1, 128, 30))
    drafter = tiny.block_drafter(target, trainable=True)

    def loss(logits):
        monkeypatch.setattr(BlockDrafter, "forecast", lambda *_: Forecast(logits, logits))
        full = with_hidden_states(batch, batcher.forward)
        return step.batch_loss(drafter, full, RECIPES["dflash"], 1)[0]

    gradient = np.asarray(jax.jit(jax.grad(loss))(np.zeros((1, 30, 3, 260), np.float32)))[0]
    taught = {(batch.anchors[0, a], k, token) for a, k, token in np.argwhere(gradient < 0)}
    # Prefill gives the answer's first token, so that is the first anchor.
    drafted = {
        (len(prompt) + a, k, token)
        for a in range(len(generated))
        for k, token in enumerate(generated[a + 1 : a + 4])
    }
    assert taught == drafted


def test_the_teacher_is_the_target_one_position_earlier(target, corpus, monkeypatch):
    examples = Examples(corpus, 400, 1)
    batcher = Batcher(examples, target, FromDecoder(target, (0, 1)))
    logits, _ = tiny.forward(target, examples.samples[0].tokens)
    drafter = tiny.block_drafter(target, trainable=True)
    for count in (2, 40):  # Fewer slots than positions, and more.
        anchors = np.array([8, 11])
        batch = batcher.gather([0], [anchors], Layout(1, 64, count))
        batch = with_hidden_states(batch, batcher.forward)

        def mean_loss(guess, batch=batch):
            monkeypatch.setattr(BlockDrafter, "forecast", lambda *_: Forecast(guess, guess))
            loss, weight = step.batch_loss(drafter, batch, Recipe(loss="kl"), 1)
            return loss / weight

        compiled, places = jax.jit(mean_loss), batch.anchors[..., None] + np.arange(3)
        assert compiled(np.take(logits, places, 0, mode="clip")) < 1e-4
        assert compiled(np.take(logits, places + 1, 0, mode="clip")) > 0.3


@pytest.mark.parametrize("save_seconds", [0, 1000])
def test_a_resumed_run_equals_an_unbroken_one(target, corpus, unbroken, tmp_path, save_seconds):
    def interrupt(task, done, total):
        if (task, done) == ("Training", 7):
            raise KeyboardInterrupt

    bookkeeping = dataclasses.replace(EVERY_FOUR, save_seconds=save_seconds)
    with pytest.raises(KeyboardInterrupt):
        train(target, corpus, tmp_path, SHORT, bookkeeping, progress=interrupt)
    notes = []
    train(target, corpus, tmp_path, SHORT, EVERY_FOUR, announce=notes.append)
    assert f"Resuming after step {4 if save_seconds else 7} of 12." in notes
    assert metrics(tmp_path) == metrics(unbroken)
    assert stored(tmp_path) == stored(unbroken)
    assert stored(tmp_path / "latest") == stored(unbroken / "latest")
    assert list((tmp_path / "tensorboard").glob("events.*"))


def test_saving_memory_and_disk_changes_nothing(target, corpus, unbroken, tmp_path, monkeypatch):
    """Online features (github.com/deepseek-ai/DeepSpec/issues/21), microbatches, and pieces."""
    for module in (pieces, step):
        monkeypatch.setattr(module, "MAX_VALUES", 3000)
    frugal = dataclasses.replace(EVERY_FOUR, features="online", accumulate=2, rematerialize=True)
    train(target, corpus, tmp_path, SHORT, frugal)
    online, cached = ([row["loss"] for row in metrics(run)] for run in (tmp_path, unbroken))
    np.testing.assert_allclose(online, cached, rtol=1e-4)


class Elsewhere(HiddenStateSource):
    """As an engine is: it knows tokens and nothing of the corpus, and answers on the host."""

    def __init__(self, target, taps):
        self.taps, self.target, self.asked = taps, target, 0

    def read(self, passages):
        for _, tokens in passages:
            self.asked += 1
            padded, length = np.resize(tokens, (1, 64)), np.int32([len(tokens)])
            yield np.asarray(compute(self.target.decoder, padded, length, self.taps))[
                0, : length[0]
            ]


def test_another_source_trains_a_target_that_has_no_layers(
    target, target_folder, corpus, unbroken, tmp_path
):
    ends = specjax.load_target(target_folder, "float32", layers=False)
    copy = load_corpus(shutil.copytree(corpus.folder, tmp_path / "corpus"))
    engine, asked = Elsewhere(target, (0, 1)), []
    for run, mode in enumerate(("online", "cached", "cached")):
        bookkeeping = dataclasses.replace(EVERY_FOUR, features=mode)
        train(ends, copy, tmp_path / str(run), SHORT, bookkeeping, hidden_states=lambda _: engine)
        ours, theirs = (
            [row["loss"] for row in metrics(f)] for f in (tmp_path / str(run), unbroken)
        )
        np.testing.assert_allclose(ours, theirs, rtol=1e-4)
        asked.append(engine.asked)
    assert np.diff(asked).tolist() == [len(corpus.samples), 0]  # It fills the cache, once.


def test_python_gets_typed_metrics_and_a_typed_result(target, corpus, unbroken, tmp_path):
    seen, notes = [], []
    trained = specjax.train_drafter(
        target=target,
        data=corpus,
        output=tmp_path,
        budget=np.int64(4),
        steps=12,
        batch_size=2,
        vocabulary=150,
        optimizer="adamw",
        evaluate_every=4,
        on_metrics=seen.append,
        announce=notes.append,
    )
    assert [(m.step, m.loss, m.acceptance_length) for m in seen] == [
        (row["step"], row["loss"], row.get("acceptance_length")) for row in metrics(unbroken)
    ]
    assert trained.acceptance_length == seen[trained.step - 1].acceptance_length
    assert trained.settings.steps == 12 and specjax.load_drafter(trained, target).budget == 4
    record = json.loads((tmp_path / "config.json").read_text())["training"]
    assert trained.throughput.tokens_per_second > 0 and notes[-1] == str(trained.throughput)
    fitted = {"learning_curve": None, "throughput": dataclasses.asdict(trained.throughput)}
    assert trained.as_json() == {"output": str(tmp_path), **fitted, **record}
    assert "40 answers" in notes[0] and "12 steps of 2 sequences (0.7 epochs)" in notes[0]
    with pytest.raises(specjax.UserError, match="Did you mean steps"):
        specjax.train_drafter(target=target, data=corpus, output=tmp_path, step=3)


@pytest.mark.parametrize("recipe", ["kestrel", "dspark"])
def test_shapes_alone_give_the_sizes_of_a_real_run(target, corpus, tmp_path, monkeypatch, recipe):
    def stop(training, outline, *_):
        raise StopIteration(outline)

    monkeypatch.setattr("specjax.train.run._settings", stop)
    training = Training(recipe, design=Design(vocabulary=99))
    with pytest.raises(StopIteration) as real:
        train(target, corpus, tmp_path, training)
    guess = design.outline(training, target.config, CPU, answers=40, answer_tokens=21)
    assert guess.sizes == real.value.value.sizes
    assert guess.blueprint.network == real.value.value.blueprint.network
    large = design.outline(training, target.config, ACCELERATOR, answers=4000, answer_tokens=900)
    assert dataclasses.astuple(large.sizes)[:3] == (369, 32, 512)  # 3 × (4000 − 64) / 32 steps.
    assert large.blueprint.network.decoder.layers == {"kestrel": 1, "dspark": 5}[recipe]


def test_an_unfinished_corpus_gets_a_notice(target, corpus, unbroken, tmp_path):
    copy = shutil.copytree(corpus.folder, tmp_path / "corpus")
    min(copy.glob("answers-*")).unlink()
    with (
        pytest.warns(specjax.UserNotice, match="specjax data"),
        pytest.raises(specjax.UserError, match="corpus_answers was 40 and is now 8"),
    ):
        train(target, load_corpus(copy), unbroken, SHORT)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"steps": "12"}, "run.json: steps is '12'"), ({"design": None}, "run.json: design is None")],
)
def test_a_mistyped_run_json_is_named(target, corpus, unbroken, tmp_path, change, message):
    path = shutil.copytree(unbroken, tmp_path / "run") / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(specjax.UserError, match=message):
        train(target, corpus, path.parent, SHORT)


def test_the_cache_passes_over_a_users_copy_and_names_a_short_file(target, corpus, tmp_path):
    copy = load_corpus(shutil.copytree(corpus.folder, tmp_path / "corpus"))
    cache = FeatureCache(copy.folder, target, (0, 1))
    path = cache.index(copy)[0].path
    shutil.copy(path, path.with_stem(f"{path.stem} (1)"))
    np.save(path, np.load(path)[:3])
    with pytest.raises(specjax.UserError, match="too few rows"):
        cache.index(copy)[0].read()


def test_the_best_drafter_is_kept_beside_the_latest(target, corpus, tmp_path, monkeypatch):
    """github.com/deepseek-ai/DeepSpec/issues/84: acceptance fell while the loss still did."""
    scores = (held_out.Rounds(tokens, np.zeros(10), None, NO_CANDIDATES) for tokens in (12, 15, 14))
    monkeypatch.setattr(held_out, "walk", lambda *_: next(scores))
    assert train(target, corpus, tmp_path, SHORT, EVERY_FOUR).step == 8
    steps = [
        json.loads((f / "config.json").read_text())["training"]["step"]
        for f in (tmp_path, tmp_path / "latest")
    ]
    assert steps == [8, 12]
    assert stored(tmp_path) != stored(tmp_path / "latest")


@pytest.mark.slow
def test_held_out_acceptance_equals_live_decoding(target, corpus, tmp_path):
    training = dataclasses.replace(
        SHORT, steps=250, design=Design(lookup=False, branches=0, int8=False), learning_rate=0.01
    )
    result = train(target, corpus, tmp_path, training, Bookkeeping(evaluate_every=250))
    examples = Examples(corpus, 400, training.held_out)
    assert len(examples.held_out) == 4 and not set(examples.held_out) & set(examples.training)
    prompts = [tokens[:n] for tokens, n in (examples.samples[i] for i in examples.held_out)]
    drafter = specjax.load_drafter(tmp_path, target)
    live = specjax.generate_many(target, drafter, prompts, max_new_tokens=21, min_confidence=0)
    rounds = [length for answer in live for length in answer.round_lengths]
    assert max(rounds) > 1
    assert result.acceptance_length == np.mean(rounds)


def test_a_warm_start_on_other_data_keeps_the_drafter(target, unbroken, tmp_path):
    """github.com/sgl-project/SpecForge/pull/534: the vocabulary was rebuilt under the head."""
    other = answer(target, [[200, 201], [7, 7, 7]], tmp_path / "corpus")
    training = Training(init=str(unbroken), steps=0)
    train(target, other, tmp_path / "run", training)
    before, after = (
        safetensors.numpy.load_file(f / "model.safetensors") for f in (unbroken, tmp_path / "run")
    )
    jax.tree.map(np.testing.assert_array_equal, before, after)
    with pytest.raises(specjax.UserError, match="--layers is 3, but the drafter of --init has 1"):
        train(
            target, other, tmp_path / "new", dataclasses.replace(training, design=Design(layers=3))
        )


def test_other_settings_are_named_and_overwrite_nothing(target, corpus, unbroken, target_folder):
    before = stored(unbroken)
    with pytest.raises(specjax.UserError, match="seed was 0 and is now 5"):
        train(target, corpus, unbroken, dataclasses.replace(SHORT, seed=5))
    with pytest.raises(specjax.UserError, match="would overwrite"):
        train(target, corpus, target_folder, SHORT)
    assert stored(unbroken) == before


def test_a_damaged_checkpoint_is_named_and_the_one_before_serves(
    target, corpus, unbroken, tmp_path
):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    for file in (folder / "checkpoints" / "12" / "state").rglob("*"):
        if file.is_file():
            file.write_bytes(file.read_bytes()[:10])
    with pytest.raises(specjax.UserError, match="12 cannot be read"):
        train(target, corpus, folder, SHORT, EVERY_FOUR)
    shutil.rmtree(folder / "checkpoints" / "12")
    train(target, corpus, folder, SHORT, EVERY_FOUR)
    assert metrics(folder) == metrics(unbroken)


def test_a_diverging_run_stops(target, corpus, tmp_path):
    with pytest.raises(specjax.UserError, match="not finite"):
        train(target, corpus, tmp_path, dataclasses.replace(SHORT, learning_rate=1e38))
    assert not (tmp_path / "model.safetensors").exists()


def test_sigterm_saves_and_checkpoints_may_outlive_the_output(target, corpus, unbroken, tmp_path):
    def terminate(task, done, total):
        if (task, done) == ("Training", 5):
            signal.raise_signal(signal.SIGTERM)

    elsewhere = dataclasses.replace(EVERY_FOUR, checkpoints=str(tmp_path / "bucket"))
    with pytest.raises(Terminated, match="step 6 is saved"):
        train(target, corpus, tmp_path / "lost", SHORT, elsewhere, progress=terminate)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    with pytest.raises(specjax.UserError, match="bucket holds a run with other settings: seed"):
        train(target, corpus, tmp_path / "other", dataclasses.replace(SHORT, seed=1), elsewhere)
    train(target, corpus, tmp_path / "new", SHORT, elsewhere)
    assert metrics(tmp_path / "new") == metrics(unbroken)[6:]
    assert stored(tmp_path / "new" / "latest") == stored(unbroken / "latest")


@pytest.mark.slow
@pytest.mark.parametrize("writes", [0, 1, 3, 6, 9])
def test_a_disk_that_fills_loses_nothing(target, corpus, unbroken, tmp_path, writes):
    with full_after(writes), pytest.raises(specjax.UserError, match="No space left"):
        train(target, corpus, tmp_path, SHORT, EVERY_FOUR)
    train(target, corpus, tmp_path, SHORT, EVERY_FOUR)
    assert (metrics(tmp_path), stored(tmp_path)) == (metrics(unbroken), stored(unbroken))


def test_a_prompt_far_beyond_the_trained_length_gets_a_warning(target, unbroken):
    """github.com/sgl-project/sglang/issues/6783: past that length, drafting was a loss."""
    drafter = specjax.load_drafter(unbroken, target)
    Runner(target, drafter, Decoding(), longest_prompt=64)
    with pytest.warns(specjax.UserNotice, match="65 tokens.*at most 32"):
        Runner(target, drafter, Decoding(), longest_prompt=65)


@pytest.mark.parametrize(
    "name", ["run.json", "metrics.jsonl", "latest/config.json", "tensorboard/events.out"]
)
def test_a_users_file_in_the_output_is_never_replaced(target, corpus, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"step": 3}\n')
    with pytest.raises(specjax.UserError, match="would overwrite"):
        train(target, corpus, tmp_path, SHORT)
    assert (tmp_path / name).read_text() == '{"step": 3}\n'


def test_a_model_put_into_a_runs_folder_is_not_replaced(
    target, target_folder, corpus, unbroken, tmp_path
):
    folder = shutil.copytree(target_folder, tmp_path / "run")
    shutil.copy(unbroken / "run.json", folder)
    with pytest.raises(specjax.UserError, match="would overwrite"):
        train(target, corpus, folder, SHORT)
    assert stored(folder) == stored(target_folder)


def test_calibration_finds_the_temperatures_that_were_planted():
    rng = np.random.default_rng(0)
    true = rng.normal(1, 1.5, (40000, 3))
    accepted = np.cumprod(rng.logistic(size=true.shape) < true, axis=1).sum(1)
    found = held_out.calibrate(true * [2, 0.5, 1], accepted)
    np.testing.assert_allclose(found, [2, 0.5, 1], rtol=0.1)


@pytest.mark.parametrize(
    ("training", "message"),
    [
        (Training("dcore", engine="vllm"), "mixture context.*--recipe=dpace"),
        (Training("domino", engine="vllm"), "gru head.*--recipe=dspark"),
        (Training("dflash", design=Design(vocabulary=9), engine="sglang"), "--vocabulary=0"),
        (Training("dflash", design=Design(taps=(0, 2)), engine="sglang"), "other --taps"),
        (Training("eagle3", design=Design(head="gru")), "--head is for block drafters"),
        (Training("absent.module:recipe"), "cannot be imported"),
        (Training("json:dumps"), "not a specjax.Recipe"),
        (Training(batch_size=3), "--batch_size is 3.*--accumulate=2"),
    ],
)
def test_an_impossible_run_is_refused_before_it_writes(target, corpus, tmp_path, training, message):
    with pytest.raises(specjax.UserError, match=message):
        train(target, corpus, tmp_path / "run", training, Bookkeeping(accumulate=2))
    assert not (tmp_path / "run").exists()


def test_lookups_fitted_weights_are_stored_and_used(target, unbroken):
    mixing = StoredDrafter(str(unbroken), target).blueprint.mixing
    assert mixing != Mixing()
    table = specjax.load_drafter(f"{unbroken}+chain", target).mixing[...]
    np.testing.assert_allclose(table[:, 1:], [mixing.boosts, mixing.odds], rtol=1e-6)


def test_a_drafter_that_borrows_the_head_may_start_with_another_vocabulary(
    target, corpus, unbroken, tmp_path
):
    training = Training(init=str(unbroken), steps=0, design=Design(vocabulary=200))
    train(target, corpus, tmp_path, training)
    old, new = (StoredDrafter(str(own), target) for own in (unbroken, tmp_path))
    assert len(new.blueprint.ids) == 200 and set(old.blueprint.ids) < set(new.blueprint.ids)
    weights = (own.build(trainable=True).tensors() for own in (old, new))
    jax.tree.map(np.testing.assert_array_equal, *weights)


def test_a_run_of_the_first_release_goes_on_unrolling_every_anchor(target, corpus, tmp_path):
    def trained(folder):
        training = Training(steps=0, design=Design(vocabulary=150))
        return train(target, corpus, folder, training).settings.design

    assert trained(tmp_path)["unrolled_share"] == 0.5
    assert StoredDrafter(str(tmp_path), target).blueprint.network.drafts == 3
    document = json.loads((tmp_path / "run.json").read_text())
    for newer in ("unrolled_share", "unrolled_steps", "quiet_start"):
        del document["design"][newer]
    (tmp_path / "run.json").write_text(json.dumps(document))
    assert trained(tmp_path)["unrolled_share"] == 1
    assert StoredDrafter(str(tmp_path), target).blueprint.network.drafts == 7


def test_fewer_answers_are_among_more_and_the_same_are_held_out(corpus):
    whole, more, fewer = (Examples(corpus, 400, 4, answers) for answers in (None, 20, 5))
    assert (len(more.training), len(fewer.training)) == (20, 5)
    assert {*fewer.training} < {*more.training} < {*whole.training}
    assert fewer.training != whole.training[:5]
    assert whole.held_out == more.held_out == fewer.held_out
    with pytest.raises(specjax.UserError, match=r"--answers is 37, but .* has only 36"):
        Examples(corpus, 400, 4, 37)


def test_epochs_are_counted_over_the_answers_that_are_trained_on(target, corpus, tmp_path):
    training = dataclasses.replace(SHORT, steps=None, answers=6, epochs=1.5, held_out=2)
    settings = train(target, corpus, tmp_path, training).settings
    assert (settings.steps, settings.answers, settings.corpus_answers) == (5, 6, 8)
