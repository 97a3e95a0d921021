import contextlib
import itertools

import jax.monitoring
import numpy as np
import pytest

import specjax
from specjax.decode.requests import Request
from specjax.decode.scheduler import Scheduler
from specjax.drafters.lookup import Lookup
from specjax.settings import Decoding, Sampling
from tests import tiny

PROMPT = [1, 2, 3, 1, 2, 0, 4, 1]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """So few tokens that random drafts are often accepted."""
    shape = {"vocab_size": 12, "num_hidden_layers": 1, "eos_token_id": None}
    return specjax.load_target(tiny.write_target(tmp_path_factory.mktemp("small"), **shape))


@pytest.fixture(scope="module")
def new_scheduler(small):
    drafter = Lookup(tiny.block_drafter(small, layers=1, taps=(0,)))
    return lambda: Scheduler(
        small, drafter, Decoding(40), longest_prompt=8, budget=4, concurrency=4
    )


@contextlib.contextmanager
def compilations():
    """Lists every program that is traced, whether or not a cache then holds its code."""
    traced = []

    def listen(event, _, **named):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            traced.append(named.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield traced
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def finish(scheduler):
    answers = {}
    while scheduler.unfinished:
        answers |= {u.request: u.answer for u in scheduler.step() if u.answer}
    return answers


def test_a_request_added_in_mid_run_starts_at_the_next_visit(new_scheduler):
    scheduler, early, late = new_scheduler(), Request(0, PROMPT), Request(1, PROMPT[::-1])
    scheduler.add(early)
    scheduler.step()
    (update,) = scheduler.step(rounds=2)
    assert update.answer is None
    scheduler.add(late)
    started = {update.request: len(update.token_ids) for update in scheduler.step(rounds=2)}
    assert started == {early: len(update.token_ids), late: 1}
    answers = finish(scheduler)
    for request in (early, late):
        assert [answers[request]] == new_scheduler().answer([request])


def test_an_abort_frees_its_row_and_touches_no_other(new_scheduler):
    scheduler, requests = new_scheduler(), [Request(n, PROMPT[n:]) for n in range(6)]
    for request in requests:
        scheduler.add(request)
    scheduler.step()
    scheduler.step(rounds=1)
    for dropped in (requests[1], requests[2], requests[5], requests[5]):
        scheduler.abort(dropped)
    assert {update.request.number for update in scheduler.step()} == {0, 3, 4}
    assert np.sum(scheduler.rows.batch.history.active) == 3
    answers = finish(scheduler)
    assert list(map(answers.get, requests)) == [
        new_scheduler().answer([own])[0] if own.number in (0, 3, 4) else None for own in requests
    ]


def test_a_mixed_batch_gives_each_request_what_it_gets_alone(new_scheduler):
    settings = [
        Decoding(30),
        Decoding(9, Sampling(0.7), seed=3),
        Decoding(40, Sampling(1.3, top_k=5), min_confidence=0.0),
        Decoding(25, Sampling(1, top_p=0.8, draft_temperature=1), min_confidence=0.05),
        Decoding(33, Sampling(2, 9, 0.9, 0.5, block_verification=True), min_confidence=0.0),
        Decoding(1, Sampling(5)),
    ]
    requests = [
        Request(number, PROMPT[number % 5 :], decoding, ends)
        for number, (ends, decoding) in enumerate(itertools.product([None, (5, 7)], settings))
    ]
    together = new_scheduler().answer(requests)
    assert together == [new_scheduler().answer([request])[0] for request in requests]
    assert [len(answer.token_ids) for answer in together[:6]] == [30, 9, 40, 25, 33, 1]
    stopped = [answer for answer in together[6:] if answer.finish_reason == "stop"]
    assert stopped and all(answer.token_ids[-1] in (5, 7) for answer in stopped)
    assert all(max(answer.round_lengths) > 1 for answer in together[2:5])


def test_new_settings_compile_nothing(small):
    def sample(step):
        settings = {"top_k": step % 70, "top_p": 1 - step / 400, "max_new_tokens": 2 + step % 5}
        temperature = 0.5 + step / 100
        return specjax.generate(small, None, PROMPT, temperature=temperature, seed=step, **settings)

    with compilations() as traced:
        sample(0)
        assert traced, "the listener must be able to hear a compilation"
        traced.clear()
        answers = {tuple(sample(step).token_ids) for step in range(1, 200)}
    assert not traced
    assert len(answers) > 100


def test_a_request_that_cannot_fit_is_refused_and_the_others_go_on(small):
    plain = specjax.load_target(small.folder, kernels=False)
    scheduler = Scheduler(plain, Lookup(), Decoding(8), longest_prompt=8)
    scheduler.add(Request(0, PROMPT))
    with pytest.raises(specjax.UserError, match="come to 108 tokens, but the KV cache has room"):
        scheduler.add(Request(1, PROMPT, Decoding(100)))
    assert scheduler.unfinished == 1


def test_a_budget_beyond_the_context_is_refused(target):
    with pytest.raises(specjax.UserError, match="The budget is 100000"):
        specjax.generate(target, Lookup(), PROMPT, budget=100_000)
