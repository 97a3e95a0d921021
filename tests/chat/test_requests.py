"""Each field of a request is honoured, or named."""

import contextlib
import datetime
import json
import warnings

import numpy as np
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import retention
from specjax.chat.reading import read_conversations
from specjax.chat.records import RequestSettings
from specjax.data.settings import PromptSource
from specjax.data.turns import Renderer
from specjax.io.errors import UserError, UserNotice
from specjax.io.ledger import RowLedger, Unusable

pytestmark = pytest.mark.filterwarnings("error::specjax.io.errors.UserNotice")

ASK = [{"role": "user", "content": "Hi"}]
HEAD = "<s>user Hi</s>\n<s>assistant "
QUIET = HEAD + "<think></think>"


def reply(content, finish="stop", message=(), **facts):
    said = {"role": "assistant", "content": content, **dict(message)}
    return {"choices": [{"index": 0, "message": said, "finish_reason": finish, **facts}]}


def texts(*answers):
    choices = [
        {"index": n, "text": text, "finish_reason": "stop"} for n, text in enumerate(answers)
    ]
    return {"object": "text_completion", "choices": choices[::-1]}


def anthropic(text, reason):
    return {"type": "message", "content": [{"type": "text", "text": text}], "stop_reason": reason}


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def spans(card, turns_of):
    def read(prompts):
        turns, ledger = turns_of(prompts)
        pairs = [
            (card.chat.decode(t.prompt, True), card.chat.decode(t.answer, True)) for t in turns
        ]
        return [f"{prompt}⟦{answer}⟧" for prompt, answer in pairs], ledger

    return read


@pytest.mark.parametrize(
    ("fields", "expected", "shortened"),
    [
        ({"response": reply("Ho", "abort")}, QUIET + "⟦Ho⟧", 1),
        ({"response": anthropic("Ho", "stop_sequence")}, QUIET + "⟦Ho⟧", 1),
        ({"stop": ["!"], "response": reply("Ho")}, QUIET + "⟦Ho⟧", 1),
        ({"stop": "!", "response": reply("Ho", stop_reason="!")}, QUIET + "⟦Ho⟧", 1),
        ({"stop": "!", "response": reply("Ho", stop_reason=None)}, QUIET + "⟦Ho</s>⟧", 0),
        ({"response": reply(None, "length", {"reasoning": "Hm"})}, HEAD + "⟦<think>Hm⟧", 0),
        (
            {"enable_thinking": True, "response": reply("<think>Hm", "length")},
            HEAD + "⟦<think>Hm⟧",
            0,
        ),
        ({"response": '{"choices": ["a"]}'}, QUIET + '⟦{"choices": ["a"]}</s>⟧', 0),
        ({"reasoning_effort": "low", "answer": "Ho"}, f"low{HEAD}⟦<think></think>Ho</s>⟧", 0),
        ({"reasoning": {"effort": "none"}, "answer": "Ho"}, f"none{QUIET}⟦Ho</s>⟧", 0),
        ({"thinking": {"type": "adaptive"}, "answer": "Ho"}, HEAD + "⟦<think></think>Ho</s>⟧", 0),
        ({"documents": [{"a": 1}], "answer": "Ho"}, '[{"a": 1}]' + QUIET + "⟦Ho</s>⟧", 0),
        ({"add_generation_prompt": False, "answer": "Ho"}, "<s>user Hi</s>\n⟦Ho</s>⟧", 0),
        (
            {"system": [{"text": "x-anthropic-billing-header: 1"}, {"text": "S"}], "answer": "Ho"},
            f"<s>system S</s>\n{QUIET}⟦Ho</s>⟧",
            0,
        ),
    ],
)
def test_the_prompt_and_the_end_of_the_answer_are_the_engines(spans, fields, expected, shortened):
    found, ledger = spans([{"messages": ASK, **fields}])
    assert (found, len(ledger.entries)) == ([expected], shortened)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"response": anthropic("ho", "end_turn")}, [QUIET + "A⟦ho</s>⟧"]),
        (
            {"continue_final_message": True, "echo": True, "response": reply("Aho")},
            [QUIET + "A⟦ho</s>⟧"],
        ),
        ({"response": reply("A")}, [QUIET + "⟦A</s>⟧"]),  # The gateway appended it.
        (
            {"response": reply("B")},
            [QUIET + "⟦A</s>⟧", f"{QUIET}A</s>\n<s>assistant <think></think>⟦B</s>⟧"],
        ),
    ],
)
def test_a_last_message_of_the_assistant(spans, fields, expected):
    row = {"messages": [*ASK, {"role": "assistant", "content": "A"}], **fields}
    assert spans([row])[0] == expected


def test_a_filtered_answer_is_dropped_and_several_models_are_named(spans):
    responses = [reply("Ho", "content_filter"), anthropic("Ho", "refusal"), reply("Ho", "STOP")]
    rows = [{"messages": ASK, "model": f"m{n}", "response": r} for n, r in enumerate(responses)]
    with pytest.warns(UserNotice, match=r"3 models \(m0, m1, m2\)"):
        found, ledger = spans(rows)
    assert (found, ledger.counts()[0].count) == ([QUIET + "⟦Ho</s>⟧"], 2)


def test_each_prompt_of_a_completions_call_has_its_own_answers(spans, card):
    ids = [card.chat.tokenize(text) for text in "cd"]
    rows = [
        {"prompt": ["a", "b"], "n": 2, "response": texts(*"1234")},
        {"body": {"prompt": ids}, "response": texts(*"56")},
        {"url": "/v1/completions", "prompt": "<s>e", "echo": True, "response": "<s>e7"},
    ]
    prompts = ["a", "a", "b", "b", "c", "d", "<s>e"]
    assert spans(rows)[0] == [f"{p}⟦{n}</s>⟧" for n, p in enumerate(prompts, 1)]
    with pytest.warns(UserNotice, match="separate prompts"):
        assert len(PromptSource([{"question": ["a?", "b?"], "id": 1}]).read()) == 2


def test_a_batchs_results_are_joined_to_its_requests(spans, tmp_path):
    asked = [
        {"custom_id": "o", "url": "/v1/chat/completions", "body": {"messages": ASK}},
        {"custom_id": "a", "params": {"messages": ASK, "max_tokens": 5}},
        {"custom_id": "failed", "body": {"messages": ASK}},
    ]
    results = [
        {"custom_id": "a", "result": {"type": "succeeded", "message": anthropic("A", "end_turn")}},
        {"custom_id": "failed", "response": {"status_code": 500, "body": {"error": {}}}},
        {"custom_id": "stray", "response": {"status_code": 200, "body": reply("S")}},
        {"custom_id": "o", "response": {"status_code": 200, "body": reply("O")}, "error": None},
    ]
    found, ledger = spans(
        [write(tmp_path / "b.jsonl", results), write(tmp_path / "a.jsonl", asked)]
    )
    assert found == [QUIET + "⟦O</s>⟧", QUIET + "⟦A</s>⟧"]
    assert [entry.reason[:20] for entry in ledger.entries] == [
        "it is a batch's resu",
        "the log has no answe",
    ]


def test_a_request_keeps_its_settings_and_its_arrival():
    def read(row):
        (conversation,) = read_conversations(row, "here")
        return conversation.settings, conversation.arrival

    same = RequestSettings(temperature=0.5, max_tokens=7, stop=("x",), cache_salt="s")
    noon = datetime.datetime(2026, 3, 1, 12, tzinfo=datetime.UTC)
    openai = {"temperature": 0.5, "max_completion_tokens": 7, "max_tokens": 9, "stop": "x"}
    row = {"request": {"messages": ASK, "cache_salt": "s", **openai}, "timestamp": 1772366400000}
    assert read(row) == (same, noon)
    row = {"Prompt": "Hi", "Temperature": "0,5", "max_tokens": "7", "stop_sequences": "['x']"}
    assert read(row | {"cache_salt": "s", "time_ms": 1500}) == (same, 1.5)
    sampling = {"temperature": 0.5, "max_new_tokens": 7, "stop": ["x"], "min_p": 0.0}
    row = {"obj": {"text": "Hi", "sampling_params": sampling, "extra_key": "s"}}
    row |= {"timestamp": "2026-03-01T12:00:02Z", "out": {"meta_info": {"e2e_latency": 2}}}
    assert read(row) == (same, noon)


@pytest.mark.parametrize("missing", [float("nan"), "NaN", "inf", "", None])
def test_a_missing_time_is_no_arrival(missing):
    """A request that arrives at NaN is never due, so a replay would wait for it for ever."""

    def arrival(**row):
        return read_conversations({"prompt": "Hi", "timestamp": missing, **row}, "here")[0].arrival

    assert arrival() is None
    assert arrival(time_ms=1500) == 1.5


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"temperature": 0}, "temperature"),
        ({"stop_sequences": ["x"]}, "stop"),
        ({"text": {"format": {"type": "json_object"}}}, "response_format"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"lora_path": "a"}, "adapter"),
        ({"seed": "a data set's text"}, "seed"),
        ({"truncate_prompt_tokens": 3}, "truncate_prompt_tokens"),
        ({"previous_response_id": "r"}, "previous_response_id"),
        ({"body": {"invented_next_year": False}}, "invented_next_year"),
        ({"chat_template_kwargs": {"tokenize": True}}, "chat_template_kwargs.tokenize"),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, "thinking.budget_tokens"),
        ({"tools": [{"type": "web_search"}]}, "tools.web_search"),
        ({"messages": [ASK[0] | {"weight": 0}]}, "messages.weight"),
        ({"continue_final_message": True}, "continue_final_message"),
    ],
)
def test_a_field_with_no_effect_is_named(fields, name):
    quiet = {"messages": ASK, "id": 1, "stream": True, "n": 1, "logprobs": True, "min_p": 0}
    with pytest.warns(UserNotice, match=rf": {name} \(1\) of 2 requests"):
        PromptSource([quiet, quiet | fields]).read()


@pytest.fixture
def hits(card, tmp_path):
    """For each request of a cache's log, its blocks of one token and how many were seen before."""

    def read(rows, **settings):
        path, tokenizer = write(tmp_path / "log.jsonl", rows), str(card.tokenizer_folder)
        trace = retention.read_trace(path, tokenizer=tokenizer, block_size=1, **settings)
        seen, counts = set(), []
        for blocks in np.split(trace.blocks, trace.offsets[1:-1]):
            counts.append((len(blocks), len(seen.intersection(blocks))))
            seen.update(blocks)
        return counts, trace

    return read


def test_blocks_are_shared_only_within_a_salt_and_an_adapter(hits):
    scopes = [{}, {"cache_salt": "a"}, {"lora_path": "a"}, {"cache_salt": "a", "temperature": 1}]
    rows = [{"time_s": n, "input_ids": [1, 2, 3], **scope} for n, scope in enumerate(scopes)]
    assert hits(rows)[0] == [(3, 0), (3, 0), (3, 0), (3, 3)]


def test_a_caches_log_names_what_it_cannot_read(hits):
    def pictured(url):
        return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]

    rows = [{"time_s": 0, "messages": pictured(url), "team": "x", "novel": 1} for url in "aab"]
    with pytest.warns(UserNotice, match="not read: novel, content.image_url. If"):
        first, second, third = hits(rows, label="team")[0]
    assert second == (first[0], first[0]) and third[1] == len("<s>user ") - 2


def test_sglangs_and_litellms_logs_count_each_request_once_at_its_arrival(hits):
    def event(name, second, ids, latency=None):
        row = {"timestamp": f"2026-03-01T12:00:0{second}", "event": name, "obj": {"input_ids": ids}}
        return row | ({"out": {"meta_info": {"e2e_latency": latency}}} if latency else {})

    rows = [event("request.received", 0, [1, 2]), event("request.received", 1, [1])]
    rows += [event("request.finished", 2, [1], 1.0), event("request.finished", 5, [1, 2], 5.0)]
    with pytest.warns(UserNotice, match="note of an arrival"):
        counts, trace = hits(rows)
    assert (counts, np.diff(trace.times).tolist()) == ([(2, 0), (1, 1)], [10**6])
    with pytest.raises(UserError, match=r"line 2: .*log-requests-level=3"):
        hits([rows[2], event("request.finished", 3, [1, "...", 2], 1.0)])

    call = {"call_type": "atext_completion", "proxy_server_request": {"prompt": "ab"}}
    rows = [
        call | {"startTime": f"2026-03-01 12:00:0{n}", "cache_hit": str(n == 1)} for n in range(3)
    ]
    with pytest.warns(UserNotice, match="its own cache"):
        counts, trace = hits(rows)
    assert (counts, np.diff(trace.times).tolist()) == ([(2, 0), (2, 2)], [2 * 10**6])


@pytest.mark.parametrize(
    "text",
    ["a" * 1024 + "..." + "b" * 1024, "a... (litellm_truncated skipped 9 chars. Why.) ...b"],
    ids=["SGLang", "LiteLLM"],
)
def test_text_that_a_logger_shortened_is_no_prompt(text):
    with pytest.raises(UserError, match="shortened"):
        PromptSource([{"prompt": text}]).read()


@pytest.mark.parametrize(
    ("prompts", "expected"),
    [
        (["Hi", "Hi"], [ASK, ASK]),
        ((text for text in ["Hi"]), [ASK]),
        (np.array(["Hi"]), [ASK]),
        (ASK[0], [ASK]),
        ((*ASK, {"role": "assistant", "content": "Ho"}), [ASK]),
        ([iter(ASK), {"prompt": "Hi"}, np.array([1, 2])], [ASK, ASK, [1, 2]]),
        ([np.int64(1), 2], [[1, 2]]),
        (np.array([[1, 2], [3, 4]]), [[1, 2], [3, 4]]),
        (pandas.DataFrame({"messages": [np.array(ASK), None], "prompt": [None, "Hi"]}), [ASK, ASK]),
    ],
)
def test_python_callers_give_the_prompts_themselves(prompts, expected):
    source = PromptSource(prompts)
    for _ in range(2):
        assert [prompt.messages for prompt in source.read()] == expected


def paths(value):
    """Every place in a row."""
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in items:
        yield value, key
        yield from paths(item) if isinstance(item, dict | list) else ()


CALL = {"id": "c", "function": {"name": "f", "arguments": "{}"}}
USE = {"type": "tool_use", "id": "c", "name": "f", "input": {}}
FACTS = {"finish_reason": {"type": "stop"}, "completion_tokens": 1, "e2e_latency": 1}
ROWS = [
    {
        "request": {"messages": [*ASK, {"role": "assistant", "content": "A"}], "echo": True},
        "continue_final_message": True,
        "chat_template_kwargs": {"style": "x"},
        "response": reply("Ho", "length", {"tool_calls": [CALL], "reasoning": "Hm"}, token_ids=[1]),
    },
    {
        "system": [{"type": "text", "text": "S"}],
        "tools": [{"name": "f", "input_schema": {}}],
        "messages": [
            {"role": "assistant", "content": [USE]},
            {"role": "user", "content": [{"type": "tool_result", "content": "1"}, "Hi"]},
        ],
        "response": anthropic("Ho", "max_tokens"),
    },
    {
        "input": [*ASK, {"type": "reasoning", "summary": [{"text": "Hm"}]}],
        "response": {"output": [{"type": "function_call", "name": "f"}], "status": "completed"},
    },
    {"prompt": ["a", "b"], "stop": ["x"], "echo": True, "response": texts("1", "2")},
    {
        "timestamp": "2026-01-01",
        "obj": {
            "input_ids": [[1, 2]],
            "attention_mask": [[1, 1]],
            "sampling_params": [{"seed": 1}],
        },
        "out": [{"text": "a", "output_ids": [3], "meta_info": FACTS}],
    },
    {"input_ids": [1, 2], "labels": [-100, 2], "attention_mask": [1, 1]},
]
ODD = [None, True, -1, 1e300, float("nan"), "", "x", "[]", "[{", [], [[]], [None], {}, {"a": 1}]


@settings(max_examples=200)
@given(st.sampled_from(ROWS), st.integers(0, 99), st.sampled_from(ODD), st.booleans())
def test_a_damaged_row_is_read_or_explained(card, row, place, value, of_cache):
    row = json.loads(json.dumps(row))
    places = list(paths(row))
    parent, key = places[place % len(places)]
    parent[key] = value
    with contextlib.suppress(ValueError, Unusable):
        conversations = read_conversations(row, "here", of_cache=of_cache)
        warnings.filterwarnings("ignore", ".*token ids do not spell")
        assert Renderer(card, RowLedger(), 4000, keep_answers=not of_cache).turns(conversations)


def test_python_callers_give_paths(tmp_path):
    path = write(tmp_path / "a, b.jsonl", ["Hi"])
    assert len(PromptSource([path, str(path), "examples"], limit=1).read()) == 4
    for wrong, message in [(["typo.jsonl"], "no such file"), ([], "must be"), (5, "must be")]:
        with pytest.raises(UserError, match=message):
            PromptSource(wrong).read()
    with warnings.catch_warnings(record=True, action="always") as notices:
        PromptSource(["Hi", str(path)]).read()
    assert "not opened" in str(notices[0].message)
