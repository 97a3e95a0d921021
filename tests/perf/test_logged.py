"""A log replayed at its own times and with its own settings."""

import json
import types

import pytest

import specjax
from specjax.decode.requests import Answer
from specjax.perf import logged


class OneAtATime:
    """A scheduler whose every step takes a second of its own clock, and adds a token."""

    concurrency = 1

    def __init__(self):
        self.now, self.queue, self.tokens = 0.0, [], 0

    @property
    def unfinished(self):
        return len(self.queue)

    def add(self, request):
        self.queue.append(request)

    def step(self, rounds):
        self.now, self.tokens, request = self.now + 1, (self.tokens + 1) % 3, self.queue[0]
        answer = None if self.tokens else Answer(self.queue.pop(0), [0] * 3, "stop", [], [])
        return [types.SimpleNamespace(request=request, answer=answer)]


@pytest.mark.parametrize(
    ("arrivals", "waits"),
    [([100, 100.5, 900], [(1, 3), (3.5, 5.5), (1, 3)]), ([None] * 3, [(1, 3)] * 3)],
)
def test_waits_count_from_arrival_and_idle_time_costs_nothing(monkeypatch, arrivals, waits):
    scheduler = OneAtATime()
    monkeypatch.setattr(logged, "time", types.SimpleNamespace(perf_counter=lambda: scheduler.now))
    requests = [logged.LoggedRequest(n, [0], arrival=own) for n, own in enumerate(arrivals)]
    with pytest.raises(StopIteration) as end:
        steps = logged.answer_on_arrival(scheduler, requests)
        while True:
            next(steps)
    assert [(own.first_token_seconds, own.seconds) for own in end.value.value] == waits
    assert scheduler.now == 9


def write(path, settings):
    asked = {"messages": [{"role": "user", "content": "Hi"}]}
    path.write_text("\n".join(json.dumps(asked | own) for own in settings))
    return path


@pytest.mark.slow
@pytest.mark.filterwarnings("error::specjax.UserNotice")
def test_each_request_has_its_own_settings(target, tmp_path):
    own = [
        {"max_tokens": 3, "temperature": 0.8, "top_k": -1, "seed": -1, "ignore_eos": True},
        {"max_tokens": 500, "ignore_eos": True, "presence_penalty": 1.5},
        {"logit_bias": {"259": 100}},  # The end token.
        {"logit_bias": {"7": 100}, "stop_token_ids": [7]},
    ]
    log = write(tmp_path / "log.jsonl", [row | {"timestamp": 2e9 - n} for n, row in enumerate(own)])
    evaluation = specjax.evaluate(
        target=target,
        prompts=log,
        drafters="ngram",
        max_new_tokens=9,
        concurrency=2,
        as_logged=True,
    )
    assert evaluation.pooled[0].tokens == evaluation.plain[0].tokens == 3 + 9 + 1 + 1
    assert evaluation.pooled[0].same_as_plain is None
    with pytest.raises(specjax.UserError, match="whose batch was not kept full"):
        specjax.make_plan(timings=evaluation)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"timestamp": 2e9}, {}], "line 2 has no time"),
        ([{"timestamp": 2e9, "top_p": 7}], "line 1 has a setting that cannot be replayed"),
    ],
)
def test_a_request_that_cannot_be_replayed_is_named(target, tmp_path, rows, message):
    with pytest.raises(specjax.UserError, match=message):
        specjax.evaluate(target=target, prompts=write(tmp_path / "log.jsonl", rows), as_logged=True)
