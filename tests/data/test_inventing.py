"""The target writes prompts of its own."""

import json

import pytest

import specjax
from specjax.data.corpus import load_corpus
from specjax.data.layout import WRITTEN
from tests import tiny

SYSTEM = {"role": "system", "content": "Be brief."}
GIVEN = [[SYSTEM, {"role": "user", "content": "Where is my parcel now?"}]]


@pytest.fixture(scope="module")
def curt(tmp_path_factory):
    """It has many end tokens, so its turns are short."""
    ends = [259, *range(100, 140)]
    return specjax.load_target(
        tiny.write_target(tmp_path_factory.mktemp("curt"), eos_token_id=ends)
    )


def written(folder):
    return [json.loads(line)["messages"] for line in (folder / WRITTEN).read_text().splitlines()]


def test_written_prompts_follow_the_given_ones_and_can_be_extended(curt, tmp_path):
    common = {"target": curt, "prompts": GIVEN, "max_new_tokens": 4, "output": tmp_path}
    assert specjax.build_corpus(write_prompts=5, **common).tasks == {"prompts": 1, "written": 5}
    first, before = written(tmp_path), load_corpus(tmp_path).samples
    assert all(rows[0] == SYSTEM and rows[1]["content"].startswith("Where") for rows in first)
    assert specjax.build_corpus(write_prompts=len(first) + 3, **common).answers == len(first) + 4
    assert written(tmp_path)[: len(first)] == first
    assert len({json.dumps(rows) for rows in written(tmp_path)}) == len(written(tmp_path))
    after = load_corpus(tmp_path).samples
    assert [s.tokens.tolist() for s in after[:6]] == [s.tokens.tolist() for s in before]


def test_without_prompts_the_openings_vary_and_the_examples_stay_out(curt, tmp_path):
    corpus = specjax.build_corpus(target=curt, write_prompts=20, max_new_tokens=2, output=tmp_path)
    assert corpus.tasks == {"written": 20}
    assert len({rows[0]["content"][:3] for rows in written(tmp_path)}) > 10


def test_an_endpoint_cannot_write_them(tmp_path):
    with pytest.raises(specjax.UserError, match="--write_prompts runs the target here"):
        specjax.build_corpus(write_prompts=1, endpoint="127.0.0.1:1", output=tmp_path)
