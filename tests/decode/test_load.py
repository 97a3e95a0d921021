"""By default fewer drafts are verified as more requests run, and no token depends on that."""

import numpy as np
import pytest

import specjax
from specjax.decode.controls import controls, floor_at_load
from specjax.drafters.lookup import Lookup
from specjax.perf.comparison import compare_drafters
from specjax.settings import Decoding, Sampling
from tests import tiny

PROMPT = [1, 2, 3, 1, 2, 0, 4, 1]
CROWD = 8


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    shape = {"vocab_size": 12, "num_hidden_layers": 1, "eos_token_id": None}
    return specjax.load_target(tiny.write_target(tmp_path_factory.mktemp("small"), **shape))


def many(target, drafter, concurrency, **settings):
    return specjax.generate_many(
        target, drafter, [PROMPT] * CROWD, concurrency=concurrency, max_new_tokens=40, **settings
    )


def test_the_floor_rises_with_load_unless_it_is_given_or_drafts_are_sampled(small, xla_target):
    def floors(decoding, target=small):
        return [floor_at_load(decoding, target, requests) for requests in (1, 2, CROWD, 64)]

    base = small.min_confidence
    assert floors(Decoding()) == pytest.approx([base, 2 * base, 1, 1])
    assert not any(floors(Decoding(min_confidence=0.05)))
    assert not any(floors(Decoding(sampling=Sampling(1, draft_temperature=1))))
    assert not any(floors(Decoding(), xla_target))


@pytest.mark.parametrize(("floor", "expected"), [(0.2, [0.2, 0.2, 0.45, 0.45]), (0, [0] * 4)])
def test_drafts_after_the_cheap_ones_need_more_confidence(small, floor, expected):
    own = controls(small, Decoding(min_confidence=floor), 0, 1, ())
    np.testing.assert_allclose(own._replace(cheap_drafts=np.array([2])).floors(4), [expected])


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_load_changes_the_rounds_and_no_token(small, temperature):
    plain = many(small, None, CROWD, temperature=temperature)
    loads = [many(small, "ngram", load, temperature=temperature) for load in (1, 3)]
    with pytest.warns(specjax.UserNotice, match="With 8 requests at a time no draft pays"):
        loads.append(many(small, "ngram", CROWD, temperature=temperature))
    for answers in loads:
        assert [own.token_ids for own in answers] == [own.token_ids for own in plain]
    alone, few, crowded = (sum(len(own.round_lengths) for own in answers) for answers in loads)
    assert alone < few < crowded == 39 * CROWD


@pytest.mark.parametrize(
    "given", [{"budget": 4}, {"min_confidence": 0.1}, {"draft_temperature": 1}], ids=str
)
def test_what_the_user_gives_holds_at_any_load(small, given):
    alone, crowded = (many(small, "ngram", load, temperature=0.7, **given) for load in (1, CROWD))
    assert alone == crowded and max(crowded[0].round_lengths) > 1


def test_eval_times_what_generate_many_would_run(small):
    prompts, drafters = {"own": [PROMPT] * CROWD}, {"ngram": Lookup()}
    found = compare_drafters(small, drafters, prompts, Decoding(12), concurrencies=[2, CROWD])
    paired, crowded = found.pooled
    assert (paired.budget, paired.min_confidence) == (8, pytest.approx(2 * small.min_confidence))
    assert (crowded.drafter, crowded.budget, crowded.speedup) == ("ngram", 1, 1)


def test_eval_takes_no_more_load_than_its_prompts_can_make(small):
    prompts, drafters = {"own": [PROMPT] * 2}, {"ngram": Lookup()}
    with pytest.warns(specjax.UserNotice, match="the batch is never full"):
        found = compare_drafters(small, drafters, prompts, Decoding(12), concurrencies=[CROWD])
    (row,) = found.pooled
    assert (row.budget, row.min_confidence) == (8, pytest.approx(2 * small.min_confidence))
