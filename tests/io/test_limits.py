"""Every reader, past each limit."""

import gzip
import json
import tracemalloc

import pytest

import retention
import specjax
from specjax.data.prompts import read_prompts
from specjax.io import limits
from specjax.io.documents import read_json

REQUEST = json.dumps({"timestamp": 0, "input_length": 512, "hash_ids": [1], "prompt": "a"}) + "\n"
READERS = [read_json, read_prompts, retention.read_trace]
NESTED = '{"prompt": "a", "x": ' + "[" * 10**5 + "]" * 10**5 + "}\n"


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("before", ["", REQUEST * 3000], ids=["first", "late"])
def test_a_long_line_is_refused_without_being_read(tmp_path, monkeypatch, read, before):
    monkeypatch.setattr(limits, "TEXT_CHARACTERS", 10**6)
    (tmp_path / "log.jsonl").write_text(before + "[1," * 2**24)
    tracemalloc.start()
    with pytest.raises(specjax.UserError, match="over 1000000 characters"):
        read(str(tmp_path / "log.jsonl"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**25


@pytest.mark.parametrize("read", READERS)
def test_a_file_that_unpacks_without_end_is_refused(tmp_path, read):
    (tmp_path / "log.jsonl.gz").write_bytes(gzip.compress(b" " * 2**25) * 3)
    with pytest.raises(specjax.UserError, match="over 1000 times its size"):
        read(str(tmp_path / "log.jsonl.gz"))


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize(
    "text", [NESTED, REQUEST * 3000 + NESTED, "[\n" * 10**5], ids=["first", "late", "document"]
)
def test_deep_nesting_is_refused(tmp_path, read, text):
    (tmp_path / "log.json").write_text(text)
    with pytest.raises(specjax.UserError, match=r"log\.json"):
        read(str(tmp_path / "log.json"))


@pytest.mark.parametrize("before", [0, 3000])
def test_a_request_with_too_many_ids_is_named(tmp_path, monkeypatch, before):
    monkeypatch.setattr(limits, "REQUEST_IDS", 2)
    long = {"timestamp": 1, "input_length": 3 * 512, "hash_ids": [1, 2, 3]}
    (tmp_path / "log.jsonl").write_text(REQUEST * before + json.dumps(long) + "\n")
    with pytest.raises(specjax.UserError, match=f"line {before + 1}: the request has over 2"):
        retention.read_trace(str(tmp_path / "log.jsonl"))


def test_a_vast_prompt_is_not_tokenised(target):
    with pytest.raises(specjax.UserError, match="over 8388608 characters"):
        specjax.generate(target, None, "a" * 2**23)
