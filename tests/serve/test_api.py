"""The server as the openai package, and as careless clients, see it."""

import concurrent.futures
import json
import stat
from typing import Literal

import llguidance
import openai
import pydantic
import pytest

import retention
import specjax
from specjax.data.corpus import load_corpus
from specjax.serve import grammars
from tests import tiny
from tests.decode.test_scheduler import compilations
from tests.serve.running import running, wait_for

# The openai package deprecates /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
HI = [{"role": "user", "content": "Hi"}]
LONG = {"prompt": "Go on", "max_tokens": 380, "ignore_eos": True}


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("logs") / "log.jsonl"


@pytest.fixture(scope="module")
def served(tmp_path_factory, log):
    folder = tiny.write_target(tmp_path_factory.mktemp("models") / "tiny", num_hidden_layers=1)
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.5, "top_k": 7}))
    limits = {"max_queue": 6, "max_body_bytes": 20_000, "stall_seconds": 600}
    with running(
        target=str(folder), drafter="ngram", budget=3, concurrency=2, request_log=str(log), **limits
    ) as own:
        yield own


def generated(served, prompt, **settings):
    return specjax.generate(served.target, None, prompt, **{"max_new_tokens": 24} | settings)


def test_health_and_models(served):
    health = served.http.get("/health")
    assert (health.status_code, health.content) == (200, b"")
    (model,) = served.client.models.list()
    assert (model.id, model.max_model_len) == ("tiny", 400)
    assert served.client.models.retrieve("tiny") == model


def test_nothing_compiles_after_the_start(served):
    with compilations() as traced:
        served.chat("Hi" * 20, n=3, stop="e", logprobs=True, frequency_penalty=1)
        served.complete([1] * 300, temperature=2, top_p=0.5, extra={"top_k": 100})
        served.chat("Hi", response_format={"type": "json_object"})
    assert not traced


def test_greedy_answers_equal_generates_at_any_load(served):
    prompts = [f"Question {n}, " * (1 + n % 4) for n in range(16)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(served.chat, prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        expected, (choice,) = generated(served, prompt), reply.choices
        assert choice.message.content == expected.text
        assert choice.finish_reason == expected.finish_reason
        assert reply.usage.prompt_tokens == len(served.target.chat.encode(prompt))
        assert reply.usage.completion_tokens == len(expected.token_ids)


def test_a_stream_adds_up_to_the_whole(served):
    settings = {"n": 3, "temperature": 1, "seed": 5, "max_tokens": 60}
    whole = served.chat("Hi", **settings)
    *chunks, last = served.chat(
        "Hi", stream=True, stream_options={"include_usage": True}, **settings
    )
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    for choice in whole.choices:
        own = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(c.delta.content or "" for c in own) == choice.message.content
        assert [c.finish_reason for c in own if c.finish_reason] == [choice.finish_reason]
    assert len({choice.message.content for choice in whole.choices}) == 3


def test_completions_take_text_ids_and_lists(served):
    ids = served.target.chat.tokenize("Once upon")
    expected = [generated(served, own).token_ids for own in (ids, ids[:3])]
    for prompts in (["Once upon", "Onc"], [ids, ids[:3]]):
        reply = served.complete(prompts, n=2)
        assert [choice.token_ids for choice in reply.choices[::2]] == expected
        assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
        assert reply.usage.prompt_tokens == len(ids) + 3
    chunks = served.complete(ids, stream=True)
    assert "".join(c.choices[0].text for c in chunks) == generated(served, ids).text
    assert served.complete(ids, max_tokens=None).usage.completion_tokens == 16


def test_the_models_defaults_apply_and_no_seed_is_a_new_one(served):
    def ids(**settings):
        return served.complete("Hi", **{"temperature": None} | settings).choices[0].token_ids

    assert ids(seed=1) == ids(seed=1, temperature=0.5, extra={"top_k": 7})
    assert ids(seed=1) != ids(seed=1, temperature=1, extra={"top_k": -1})
    assert ids(temperature=5) != ids(temperature=5)


def test_a_stop_string_ends_the_text_and_the_count(served):
    text = generated(served, "Hi", max_new_tokens=80).text
    stop = next(text[i : i + 2] for i in range(8, len(text)) if text[i : i + 2].isascii())
    expected = generated(served, "Hi", max_new_tokens=80, stop=stop)
    assert expected.text == text.partition(stop)[0]
    assert sum(expected.round_lengths) == len(expected.token_ids) - 1 < 79
    reply = served.chat("Hi", stop=["never", stop], max_tokens=80)
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, "stop")
    assert (choice.stop_reason, reply.usage.completion_tokens) == (stop, len(expected.token_ids))
    chunks = served.chat("Hi", stop=stop, max_tokens=80, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text


def test_stop_tokens(served):
    ids = served.complete("Hi").choices[0].token_ids
    (choice,) = served.complete("Hi", extra={"stop_token_ids": [ids[5]]}).choices
    assert (choice.token_ids, choice.stop_reason) == (ids[: ids.index(ids[5]) + 1], ids[5])


def test_a_prefix_is_reused_within_its_salt_and_across_turns(served):
    def cached(prompt, salt):
        reply = served.complete(prompt, {"cache_salt": salt})
        assert reply.choices[0].token_ids == generated(served, prompt).token_ids
        return reply.usage.prompt_tokens_details.cached_tokens

    prompt, hits = list(range(100)), served.metric("prefix_cache_hits_total")
    assert [cached(prompt, salt) for salt in "aab"] == [0, 96, 0]
    assert cached([*prompt[:64], 7, 7], "a") == 64
    assert cached([*prompt, *generated(served, prompt).token_ids, 1, 2], "a") == 112
    assert served.metric("prefix_cache_hits_total") - hits == 96 + 64 + 112


def test_a_seed_gives_plain_decodings_sample_with_every_setting_and_in_any_batch(served):
    shared = {"temperature": 1.5, "top_p": 0.9, "presence_penalty": 0.5, "frequency_penalty": -0.3}
    shared |= {"logit_bias": {"65": 4, "66": -100}}
    extra = {"top_k": 40, "min_p": 0.05, "repetition_penalty": 1.2}
    prompt = [1, 2, 3] * 9

    def ask(seed):
        return served.complete(prompt, extra, seed=seed, **shared).choices[0].token_ids

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(ask, [0, 1, 2] * 3))
    expected = [generated(served, prompt, seed=n, **shared, **extra).token_ids for n in range(3)]
    assert answers == expected * 3


def test_logprobs(served):
    expected = generated(served, "Hi", logprobs=3)
    (choice,) = served.chat("Hi", logprobs=True, top_logprobs=3).choices
    content = choice.logprobs.content
    assert [own.logprob for own in content] == [own.logprob for own in expected.logprobs]
    assert all(
        len(own.top_logprobs) == 3 and own.top_logprobs[0].token == own.token for own in content
    )
    spelt = bytes(byte for own in content for byte in own.bytes).decode(errors="replace")
    assert spelt == served.target.chat.decode(expected.token_ids, special=True)
    chunks = served.chat("Hi", logprobs=True, top_logprobs=3, stream=True)
    streamed = [chunk.choices[0].logprobs for chunk in chunks]
    assert [own for piece in streamed if piece for own in piece.content] == content

    letter = served.target.chat.tokenize("a")[0]
    (choice,) = served.complete("Hi", logprobs=0, max_tokens=3, logit_bias={letter: 100}).choices
    assert (choice.logprobs.tokens, choice.logprobs.text_offset) == (["a"] * 3, [0, 1, 2])
    assert max(choice.logprobs.token_logprobs) < -1  # They are the model's own, before the bias.


class Verdict(pydantic.BaseModel):
    is_the_customer_satisfied: bool
    department: Literal["billing", "shipping"]
    note: str = pydantic.Field(max_length=5)


def formatted(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    }


def test_answers_follow_a_schema_beside_others_that_do_not(served):
    def ask(seed):
        return served.client.chat.completions.parse(
            model="tiny", messages=HI, response_format=Verdict, temperature=2, seed=seed
        )

    alone = [ask(seed).choices[0].message.parsed for seed in range(3)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        free = pool.submit(served.chat, "Hi", max_tokens=200)
        assert [reply.choices[0].message.parsed for reply in pool.map(ask, range(3))] == alone
    assert (
        free.result().choices[0].message.content == generated(served, "Hi", max_new_tokens=200).text
    )
    assert len({verdict.note for verdict in alone}) > 1


def test_forced_tokens_are_free_drafts(served):
    before = served.metric("spec_decode_num_accepted_tokens_total")
    reply = served.complete("Hi", formatted({"const": "abcdefghijklmnopqrs"}))
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (
        '"abcdefghijklmnopqrs"',
        "stop",
    )
    assert served.metric("spec_decode_num_accepted_tokens_total") - before == 14  # Two in three.


def test_a_grammar_that_fails_on_the_way_fails_its_own_request_alone(served, monkeypatch):
    limits = llguidance.LLParserLimits(max_lexer_states=25, precompute_large_lexemes=False)
    monkeypatch.setattr(grammars, "_LIMITS", limits)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        free = pool.submit(served.chat, "Hi")
        with pytest.raises(openai.BadRequestError, match="could not be followed"):
            served.chat(
                "Hi", max_tokens=200, **formatted({"type": "string", "pattern": "^[a-z]{99}$"})
            )
    assert free.result().choices[0].message.content == generated(served, "Hi").text


def test_earlier_answers_are_drafted_from_within_their_salt(served):
    def accepted(salt):
        before = served.metric("spec_decode_num_accepted_tokens_total")
        reply = served.complete("Hi", {"cache_salt": salt}, temperature=3, seed=1, max_tokens=31)
        return served.metric("spec_decode_num_accepted_tokens_total") - before, reply.choices[
            0
        ].text

    first, again, other = map(accepted, "xxy")
    assert first == other and first[1] == again[1]
    assert first[0] < 8 and again[0] >= 18


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


@pytest.mark.parametrize(
    ("fields", "status", "param"),
    [
        ({"model": "other"}, 404, "model"),
        ({"messages": []}, 400, "messages"),
        ({"messages": "Hi"}, 400, "messages"),
        ({"messages": [{"role": "king", "content": "x"}]}, 400, "messages.0.role"),
        ({"messages": [{"role": "user"}]}, 400, "messages.0"),
        ({"messages": [{"role": "user", "content": [7]}]}, 400, "messages"),
        ({"messages": IMAGE}, 400, "content.image_url"),
        ({"messages": [{"role": "user", "content": "x" * 400}]}, 400, "messages"),
        ({"max_tokens": 399}, 400, "messages"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"temperature": -1}, 400, "temperature"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"top_p": 0}, 400, "top_p"),
        ({"min_p": 2}, 400, "min_p"),
        ({"presence_penalty": 3}, 400, "presence_penalty"),
        ({"logit_bias": {"260": 1}}, 400, "logit_bias"),
        ({"logit_bias": {"1": 101}}, 400, "logit_bias.1"),
        ({"top_logprobs": 2}, 400, "top_logprobs"),
        ({"n": 9}, 400, "n"),
        ({"stop": [""]}, 400, "stop.0"),
        ({"stop_token_ids": [260]}, 400, "stop_token_ids"),
        ({"temprature": 1}, 400, "temprature"),
        (formatted({"type": "text"}), 400, "response_format"),
        (formatted({"type": "array", "uniqueItems": True}), 400, "response_format"),
        (formatted({"$ref": "#/missing"}), 400, "response_format"),
        ({"response_format": {"type": "json_schema"}}, 400, "response_format"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, 400, "ignore_eos"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"tool_choice": "any"}, 400, "tool_choice"),
        ({"best_of": 2}, 400, "best_of"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, 400, "tools"),
        ({"chat_template_kwargs": {"tokenize": True}}, 400, "chat_template_kwargs.tokenize"),
        ({"chat_template_kwargs": {"thinkng": False}}, 400, "chat_template_kwargs.thinkng"),
        ({"logit_bias": {"hello": 5}}, 400, "logit_bias"),
    ],
)
def test_a_mistake_is_refused_by_name(served, fields, status, param):
    response = served.http.post("/v1/chat/completions", json={"messages": HI} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (status, param)
    assert param in error["message"]


@pytest.mark.parametrize(
    ("content", "status"),
    [
        (b"{", 400),
        (b"[]", 400),
        (b'{"prompt": "\\ud800"}', 400),
        (b'{"prompt": "x", "temperature": NaN}', 400),
        (b'{"prompt": "x", "metadata": ' + b"[" * 900 + b"]" * 900 + b"}", 400),
        (b'{"prompt": ""}', 400),
        (b'{"prompt": []}', 400),
        (b'{"prompt": [260]}', 400),
        (b'{"prompt": [1, "x"]}', 400),
        (b" " * 20_001, 413),
        (b'{"prompt": "x", "user": "me", "best_of": 1, "echo": false, "suffix": null}', 200),
    ],
)
def test_bodies(served, content, status):
    assert served.http.post("/v1/completions", content=content).status_code == status


def test_an_unknown_route_has_openais_error(served):
    with pytest.raises(openai.NotFoundError, match="/v1/embeddings"):
        served.client.embeddings.create(model="tiny", input="x")
    assert "ends in /v1" in served.http.get("/models").text


def test_a_full_queue_answers_at_once_and_clients_that_leave_free_their_rows(served):
    engine, before = served.service.engine, served.metric("generation_tokens_total")
    with served.stepping() as turns:
        connections = [served.send(LONG | {"stream": n % 2 == 0}) for n in range(8)]
        wait_for(lambda: engine._held == 8)
        with pytest.raises(openai.RateLimitError, match="full"):
            served.chat("Hi")
        turns.release(2)
        wait_for(lambda: served.metric("num_requests_running") > 0)
        for connection in connections:
            connection.close()
        wait_for(lambda: engine._orders.qsize() >= engine._held)
    wait_for(lambda: engine._held == 0)
    assert served.metric("generation_tokens_total") - before < 30
    assert served.chat("Hi").choices[0].message.content == generated(served, "Hi").text


def test_stalled_clients_hold_nobody_up(served):
    with served.send(LONG, length=999), served.send(LONG | {"stream": True, "n": 2}):
        assert served.chat("Hi").choices[0].message.content == generated(served, "Hi").text


def test_the_server_outlives_a_failed_step(served, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(served.service.engine._schedulers[-1].runner, "run", None)
        with pytest.raises(openai.InternalServerError):
            served.chat("Hi")
        with pytest.raises(openai.APIError, match="failed"):
            list(served.chat("Hi", stream=True))
    assert served.chat("Hi").choices[0].message.content == generated(served, "Hi").text


def test_a_new_drafter_drops_no_request(served):
    expected = served.complete("Go on", max_tokens=200).choices[0].token_ids
    with concurrent.futures.ThreadPoolExecutor() as pool, served.stepping() as turns:
        old = served.service.engine._schedulers[-1]
        running_reply = pool.submit(served.complete, "Go on", max_tokens=200)
        turns.release(2)
        wait_for(lambda: served.metric("num_requests_running"))
        served.service.reload()
    assert running_reply.result().choices[0].token_ids == expected
    assert served.complete("Go on", max_tokens=200).choices[0].token_ids == expected
    assert old not in served.service.engine._schedulers


def test_both_halves_read_the_log_as_it_is(served, log, tmp_path, recwarn):
    served.chat("Before")
    log.rename(tmp_path / "rotated.jsonl")
    extra = {"return_token_ids": True}
    replies = [served.chat(f"A shared opening, and question {n}", extra) for n in range(3)]
    replies.append(served.complete("A completion of some length"))
    assert stat.S_IMODE(log.stat().st_mode) == 0o600
    recwarn.clear()
    made = specjax.build_corpus(
        target=served.target, prompts=log, answers="logged", output=tmp_path / "corpus"
    )
    assert sorted(sample.tokens.tolist() for sample in load_corpus(made).samples) == sorted(
        reply.prompt_token_ids + reply.choices[0].token_ids for reply in replies
    )
    assert len(retention.read_trace(log).times) == 4
    assert [str(own.message) for own in recwarn if own.category is specjax.UserNotice] == []


@pytest.mark.filterwarnings("ignore::specjax.UserNotice")
def test_eval_reads_the_metrics(served):
    prompts = ["abab" * 8, "Count: 1 2 3 1 2 3"]
    (row,) = specjax.evaluate(
        target=served.target, endpoint=served.url, drafters="ngram", prompts=prompts,
        max_new_tokens=120, compare=False,
    ).results  # fmt: skip
    assert row.budget == 3 and row.acceptance_length > 1
