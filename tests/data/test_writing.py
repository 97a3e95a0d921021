"""A corpus on disk: stopped, damaged, dated, or written beside a user's files."""

import datetime
import json
import os
import pathlib

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import specjax
from specjax.data.corpus import digest, load_corpus, token_key
from specjax.data.layout import JOURNAL, MANIFEST, SHARDS
from specjax.data.turns import Turn
from specjax.data.writing import Answered, Answerer, spare_users_files, write_turns
from specjax.io.errors import UserError
from tests import tiny
from tests.templates import with_template

PROVENANCE = {
    "target": {"name": "m", "fingerprint": "", "vocabulary": 999, "width": 8, "layers": 1}
}


def write(folder, prompts, stop_after=None, size=3):
    """As in sampling, an answer depends on its turn's number. Prompt 0 has a second turn."""

    def answer(pending):
        for count, number in enumerate(pending):
            if count == stop_after:
                raise KeyboardInterrupt
            yield Answered(number, [100 + number])

    def turn(tokens):
        follow = (lambda said: [turn([0, *said, 1])]) if tokens == [0] else None
        return Turn(np.array(tokens, np.int32), token_key(tokens[:1]), follow=follow)

    turns = [turn([prompt]) for prompt in prompts]
    return write_turns(folder, turns, Answerer(answer, {}, size), PROVENANCE)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=14), st.sets(st.integers(0, 7)))
def test_deleted_shards_are_missed_and_written_again_in_place(tmp_path_factory, prompts, lost):
    whole = write(folder := tmp_path_factory.mktemp("corpus"), prompts)
    shards = sorted(folder.glob(SHARDS))
    lost = [number for number in lost if number < len(shards)]
    for number in lost:
        shards[number].unlink()
    if len(lost) < len(shards):
        assert load_corpus(folder).unanswered == sum(len(whole.shards[number]) for number in lost)
    again = write(folder, prompts)
    assert list(map(digest, again.shards)) == list(map(digest, whole.shards))
    assert not again.unfinished


def test_a_stopped_corpus_says_so_and_its_journal_was_opened_once(tmp_path, monkeypatch):
    opened, plain_open = [], pathlib.Path.open
    monkeypatch.setattr(
        pathlib.Path, "open", lambda p, *a, **k: opened.append(p.name) or plain_open(p, *a, **k)
    )
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path, range(1, 11), stop_after=8)
    assert opened.count(JOURNAL) == 1
    assert "lacks at least 4 answers" in load_corpus(tmp_path).unfinished
    as_released(tmp_path)
    assert load_corpus(tmp_path).unfinished
    finished = write(tmp_path, range(1, 11), stop_after=2)
    assert (len(finished.samples), finished.unfinished) == (10, "")


def as_released(folder, written=None):
    """Takes out what version 1 did not store."""
    manifest = json.loads((folder / MANIFEST).read_text())
    kept = {key: manifest[key] for key in manifest if key not in ("reader", "date", "samples")}
    (folder / MANIFEST).write_text(json.dumps(kept))
    os.utime(folder / MANIFEST, written and (written, written))
    for shard in folder.glob(SHARDS):
        arrays = safetensors.numpy.load_file(shard)
        safetensors.numpy.save_file({k: v.copy() for k, v in arrays.items() if k != "turns"}, shard)


@pytest.fixture(scope="module")
def dated(tmp_path_factory):
    """Only a card, of an architecture that we cannot run, whose template prints the date."""
    folder = tmp_path_factory.mktemp("dated")
    config = tiny.CONFIG | {"model_type": "future", "quantization_config": {"quant_method": "awq"}}
    (folder / "config.json").write_text(json.dumps(config))
    tiny.write_tokenizer(folder)
    template = "{{ strftime_now('%F') }}{% for m in messages %} {{ m.content }}</s>{% endfor %}"
    return with_template(folder, template)


def build(target, prompts, output):
    return specjax.build_corpus(target=target, prompts=prompts, output=output, answers="logged")


class LongAgo(datetime.date):
    @classmethod
    def today(cls):
        return cls(2020, 2, 29)


def begun_long_ago(target, rows, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("specjax.data.corpus.datetime", type("datetime", (), {"date": LongAgo}))
        return build(target, rows, folder)


def test_a_corpus_keeps_its_date_and_a_request_its_own(dated, tmp_path):
    rows = [{"prompt": "a", "response": "b"}]
    assert begun_long_ago(dated, rows, tmp_path).sample == "2020-02-29 a</s>⟦ b</s>⟧"
    rows.append({"prompt": "cc", "response": "d", "timestamp": "2025-01-02 03:04:05"})
    summary = build(dated, iter(rows), tmp_path)
    assert (summary.answers, summary.sample) == (2, "2025-01-02 cc</s>⟦ d</s>⟧")
    assert load_corpus(summary).folder == tmp_path


def test_a_released_corpus_resumes_with_its_date_and_its_endings(dated, tmp_path):
    begun = begun_long_ago(dated, [{"prompt": "a", "response": "b"}], tmp_path)
    as_released(tmp_path, datetime.datetime(2020, 2, 29, 12).timestamp())
    row = {"prompt": "a", "response": "b", "finish_reason": "length", "created": 1_700_000_000}
    for _ in range(2):
        summary = build(dated, [row, {"prompt": "c", "response": "d"}], tmp_path)
        assert (summary.answers, summary.sample) == (2, begun.sample)


@pytest.mark.parametrize("name", [MANIFEST, JOURNAL, "dropped.csv", "answers-mine.safetensors"])
def test_a_users_files_are_spared(dated, tmp_path, name):
    (tmp_path / name).write_text('{"prompt": "a", "response": "b"}')
    with pytest.raises(specjax.UserError, match="did not make"):
        build(dated, [{"prompt": "a", "response": "b"}], tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_corpus_may_lie_in_the_folder_of_its_log(dated, tmp_path):
    (tmp_path / "log.jsonl").write_text('{"prompt": "a", "response": "b"}\n{"prompt": " "}\n')
    (mine := tmp_path / ".notes.partial.txt").write_text("Mine")
    assert build(dated, tmp_path, tmp_path) == build(dated, tmp_path, tmp_path)
    assert mine.read_text() == "Mine"
    (tmp_path / "dropped.csv").write_text("Now mine")
    with pytest.raises(specjax.UserError, match="not made by this command"):
        build(dated, tmp_path, tmp_path)


def test_a_corpus_is_not_written_among_a_models_weights(tmp_path):
    (tmp_path / "config.json").write_text('{"theme": "dark"}')
    spare_users_files(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "qwen3"}')
    with pytest.raises(UserError, match="holds a model"):
        spare_users_files(tmp_path)
