"""Decoding from shared pages, against decoding with a cache for each request."""

import numpy as np
import pytest

import specjax
from specjax.data.corpus import load_corpus
from specjax.decode.pool import Paging
from specjax.decode.requests import Request, numbered
from specjax.decode.scheduler import Scheduler
from specjax.drafters.interface import Drafter
from specjax.drafters.lookup import Lookup
from specjax.drafters.model import ModelDrafter
from specjax.drafters.recorder import Recorder
from specjax.drafters.tree import Tree
from specjax.settings import Decoding, Sampling
from tests import tiny

SHARED = np.random.default_rng(0).integers(12, size=150).tolist()
# They part inside a page, at its end, and not at all.
PROMPTS = [[*SHARED[:size], *[n % 3] * 3] for n, size in enumerate([70, 64, 64, 150, 70, 150, 5])]
SHAPE = {"vocab_size": 12, "num_hidden_layers": 1, "eos_token_id": None}
SAMPLED = Decoding(40, Sampling(1), min_confidence=0)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return specjax.load_target(tiny.write_target(tmp_path_factory.mktemp("small"), **SHAPE))


@pytest.fixture(scope="module")
def eagle(small):
    return Tree(Lookup(tiny.drafter(small, tiny.eagle(small, taps=(0,))), 4), 2)


def scheduler(target, drafter, decoding=SAMPLED, **options):
    return Scheduler(target, drafter, decoding, longest_prompt=153, concurrency=3, **options)


def rounds(answers):
    return [(answer.token_ids, answer.round_lengths) for answer in answers]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["eagle", "xla"])
def test_reuse_changes_neither_the_sample_nor_the_drafts(small, eagle, kind):
    target = specjax.load_target(small.folder, kernels=False) if kind == "xla" else small
    drafter = ModelDrafter(target.decoder, 12) if kind == "xla" else eagle
    reused = scheduler(target, drafter, paging=Paging()).answer(numbered(PROMPTS))
    assert rounds(reused) == rounds(scheduler(target, drafter).answer(numbered(PROMPTS)))
    assert reused[0].cached_tokens == 0 and reused[5].cached_tokens == 144


@pytest.fixture
def tight(small, eagle):
    return scheduler(small, eagle, paging=Paging(14), interactive=True)


def test_an_evicting_and_preempting_pool_gives_plain_decodings_tokens(small, tight):
    requests = [
        Request(n, prompt, Decoding(40, Sampling(n % 2), logprobs=0), salt=str(n % 3))
        for n, prompt in enumerate([SHARED[:30]] * 3 + PROMPTS * 2)
    ]
    answers = [u.answer for updates in tight.steps(requests, 1) for u in updates if u.answer]
    answers.sort(key=lambda answer: answer.request.number)
    plain = [Request(r.number, r.prompt, Decoding(40, r.decoding.sampling)) for r in requests]
    expected = scheduler(small, Drafter()).answer(plain)
    assert [answer.token_ids for answer in answers] == [answer.token_ids for answer in expected]
    assert any(answer.preemptions for answer in answers)
    assert all(sum(own.round_lengths) + 1 == len(own.logprobs) == 40 for own in answers)
    assert tight.rows.usage == 0


def test_a_long_prefill_takes_turns_with_decoding_and_can_be_left(tight):
    short, long = Request(0, [1, 2]), Request(1, SHARED)
    tight.add(short)
    tight.step(1)
    tight.add(long)
    (update,) = tight.step(1)
    assert update.request is short and len(update.token_ids) > 1
    assert tight.abort(long).token_ids == []
    tight.abort(short)
    assert tight.answer([long])[0].cached_tokens == 128


def test_a_few_requests_in_a_wide_batch_get_plain_decodings_tokens(small, eagle):
    """The last row's request is the longest, and ends alone beside a row of padding."""
    sizes = [3, 30, 5, 4, 6, 3, 20, 40]
    requests = [Request(n, SHARED[n:20], Decoding(k, Sampling(1))) for n, k in enumerate(sizes)]
    options = {"concurrency": 8, "paging": Paging(), "interactive": True}
    wide = Scheduler(small, eagle, SAMPLED, longest_prompt=153, **options)
    assert wide.driver.widths == [2, 8]
    answers = [u.answer for updates in wide.steps(requests, 1) for u in updates if u.answer]
    expected = scheduler(small, Drafter()).answer(requests)
    assert {a.request.number: a.token_ids for a in answers} == {
        a.request.number: a.token_ids for a in expected
    }


def test_a_pool_too_small_for_one_request_is_refused(small):
    with pytest.raises(specjax.UserError, match="has 3 pages"):
        scheduler(small, Drafter(), paging=Paging(3))


def test_recorded_hidden_states_come_with_a_reused_prefix(small):
    def record(**options):
        own = scheduler(small, Recorder((0,), 32), Decoding(4), keep_drafter_state=True, **options)
        return own.answer(numbered(PROMPTS))

    reused = record(paging=Paging())
    assert reused[5].cached_tokens == 144
    for ours, theirs in zip(reused, record(), strict=True):
        size = len(ours.request.prompt) + 3
        np.testing.assert_array_equal(ours.drafter_state[:size], theirs.drafter_state[:size])


@pytest.mark.slow
def test_recurrent_layers_resume_where_a_state_was_kept(tmp_path):
    hybrid = {"model_type": "qwen3_5_text", "architectures": ["Qwen3_5ForCausalLM"], "head_dim": 16}
    hybrid |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    hybrid |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    hybrid |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    target = specjax.load_target(tiny.write_target(tmp_path, **SHAPE | hybrid))
    prompts = [[*SHARED[:70], *[n] * 20] for n in (0, 1, 2, 0)]
    reused = specjax.generate_many(target, None, prompts, max_new_tokens=6, concurrency=2)
    assert [answer.cached_tokens for answer in reused] == [0, 0, 64, 80]
    assert [own.token_ids for own in reused] == [tiny.slow_greedy(target, p, 6) for p in prompts]


@pytest.mark.slow
def test_data_and_eval_reuse_prefixes(small, tmp_path):
    asked = {"target": small, "prompts": PROMPTS, "max_new_tokens": 4}
    plain, lookup = specjax.evaluate(drafters="none,ngram", **asked).pooled
    assert lookup.same_as_plain == len(PROMPTS)
    assert plain.prompt_tokens > plain.cached_tokens == lookup.cached_tokens > 300
    for tokens, start in load_corpus(specjax.build_corpus(output=tmp_path / "c", **asked)).samples:
        assert tokens[start:].tolist() == tiny.slow_greedy(small, tokens[:start].tolist(), 4)
