"""What came back decides what is trained, and what the cache saw."""

import json

import pandas
import pytest

import retention
from specjax.chat.records import Dialogue
from specjax.chat.template import Chat
from specjax.io.errors import UserError, UserNotice
from tests import tiny
from tests.chat.test_requests import ASK, QUIET, reply, write
from tests.templates import with_template

pytestmark = pytest.mark.filterwarnings("error::specjax.io.errors.UserNotice")


@pytest.fixture
def answers(card, turns_of):
    return lambda rows: [card.chat.decode(turn.answer, True) for turn in turns_of(rows)[0]]


def stream(*events):
    return "".join(f"event: e\r\ndata: {json.dumps(event)}\r\n\r\n" for event in events)


def chunk(finish=None, index=0, **delta):
    return {"choices": [{"index": index, "delta": delta, "finish_reason": finish}]}


def calling(arguments, **name):
    return {"tool_calls": [{"index": 0, "function": {"arguments": arguments, **name}}]}


def block(kind, **delta):
    return {"type": f"content_block_{kind}", "index": 0, **delta}


PARTS = [{"type": "text", "text": text} for text in ("Sal", "t")]
ANTHROPIC = [
    {"type": "message_start", "message": {"content": [], "stop_reason": None}},
    block("start", content_block={"type": "text", "text": ""}),
    *(block("delta", delta=part | {"type": "text_delta"}) for part in PARTS),
    {"type": "message_delta", "delta": {"stop_reason": "end_turn"}},
]
RESPONSE = {"object": "response", "output": [{"role": "assistant", "content": PARTS}]}
CHUNKS = [chunk(content="Sal"), chunk(content="t"), chunk("stop")]
CALL = [chunk(**calling('{"a"', name="f")), chunk("tool_calls", **calling(": 1}"))]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"response": stream(*CHUNKS) + "data: [DONE]"}, ["Salt</s>"]),
        ({"response": CHUNKS}, ["Salt</s>"]),
        ({"response": stream(*CHUNKS)[:-20]}, ["Salt"]),
        ({"response": stream(chunk("length", 1, content="B"), *CHUNKS)}, ["Salt</s>", "B"]),
        ({"response": stream(*CALL)}, ['<call>f{"a": 1}</call></s>']),
        ({"response": stream(*ANTHROPIC)}, ["Salt</s>"]),
        ({"response": stream({"type": "response.completed", "response": RESPONSE})}, ["Salt</s>"]),
        ({"response": {"type": "message", "content": PARTS, "stop_reason": None}}, ["Salt</s>"]),
        ({"response": reply(None, "length", calling('{"a": "b', name="f"))}, ['<call>f{"a": "b']),
        ({"response": reply(None, "tool_calls", calling('{"a', name="f"))}, ['<call>f{"a']),
        ({"answer": 0}, ["0</s>"]),
        ({"answer": '{"error": 1, "line": 2}', "status": 200}, ['{"error": 1, "line": 2}</s>']),
        ({"answer": "Import it", "error": "NameError"}, ["Import it</s>"]),
        (
            {"messages": [*ASK, {"role": "assistant", "content": "Sa"}], "finish_reason": "length"},
            ["Sa"],
        ),
    ],
)
def test_the_answer_is_what_the_model_said(answers, fields, expected):
    assert answers([{"messages": ASK, **fields}]) == expected


FAILURES = [
    {"status": "503", "response": "Bad Gateway"},
    {"response": '{"type": "error", "error": {"type": "overloaded_error"}}'},
    {"response": {"object": "error", "message": "Too long"}},
    {"response": stream({"error": {"code": 400}})},
    {"error": {"code": 1}, "response": "Oops"},
]


@pytest.mark.parametrize("failure", FAILURES)
def test_a_failure_is_no_answer_and_no_traffic(turns_of, tmp_path, failure):
    good = {"time_s": 0, "input_ids": [1, 2], "response": "Ho"}
    turns, ledger = turns_of([good, good | failure])
    assert len(turns) == 1 and ledger.entries[0].reason.endswith("its request failed")
    with pytest.warns(UserNotice, match="rejected or failed"):
        trace = retention.read_trace(write(tmp_path / "log", [good, good | failure]), block_size=1)
    assert len(trace.times) == 1


def test_a_stop_token_is_no_end_token(answers, card):
    (mark,), end = card.chat.tokenize("!"), card.turn_end[0]
    endings = [{"stop_reason": mark}, {}, {"matched_stop": end}, {"stop_reason": None}]
    asked = {"messages": ASK, "stop_token_ids": [mark]}
    rows = [asked | {"response": reply("Ho", **ending)} for ending in endings]
    assert answers(rows) == ["Ho!", "Ho", "Ho</s>", "Ho</s>"]


def test_the_engines_ids_are_kept_if_they_are_the_targets(turns_of, card):
    def row(prompt, answer):
        response = reply("Ho", token_ids=answer) | {"prompt_token_ids": prompt}
        return {"messages": ASK, "response": response}

    prompt, answer = card.chat.tokenize("Q: Hi"), card.chat.tokenize(" Ho")
    ((turn,), _) = turns_of([row(prompt, answer)])
    assert (turn.prompt.tolist(), turn.answer.tolist()) == (prompt, answer)
    with pytest.warns(UserNotice, match="do not spell"):
        ((turn,), _) = turns_of([row([10**6], [5])])
    assert card.chat.decode([*turn.prompt, *turn.answer], True) == QUIET + "Ho</s>"


def test_another_count_of_prompt_tokens_is_named(turns_of, card, tmp_path):
    count = len(card.chat.encode("Hi"))
    rows = [
        {"t": 0, "messages": ASK, "response": reply("Ho") | {"usage": {"prompt_tokens": n}}}
        for n in (count, count + 3)
    ]
    with pytest.warns(UserNotice, match=rf"In 1 of .*\[1\] \({count + 3}, not {count}\)"):
        turns_of(rows)
    with pytest.warns(UserNotice, match=f"counts {count + 3} prompt tokens"):
        path = write(tmp_path / "log", rows[1:])
        retention.read_trace(path, tokenizer=str(card.tokenizer_folder), time_unit="s")


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("finish", "kept"), [("content_filter", []), ("length", ["A"]), ("stop", ["A</s>"])]
)
def test_history_does_not_bring_a_response_back(answers, order, finish, kept):
    later = [*ASK, {"role": "assistant", "content": "A "}, *ASK]
    rows = [{"messages": ASK, "response": reply("A", finish)}, {"messages": later, "answer": "B"}]
    assert sorted(answers(rows[::order])) == [*kept, "B</s>"]


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_a_flattened_log_is_the_log(answers, tmp_path, form):
    rows = [{"request": {"messages": ASK}, "response": reply("Ho", f)} for f in ("stop", "length")]
    getattr(pandas.json_normalize(rows), f"to_{form}")(path := tmp_path / f"log.{form}")
    assert answers(path) == ["Ho</s>", "Ho"]


def test_a_header_that_runs_into_the_answer_is_not_trained(tmp_path):
    tiny.write_tokenizer(tmp_path)
    tokenizer = json.loads((path := tmp_path / "tokenizer.json").read_text())
    last = tokenizer["added_tokens"][-1]
    merged = last | {"id": last["id"] + 1, "content": "antelope", "special": False}
    path.write_text(json.dumps(tokenizer | {"added_tokens": [*tokenizer["added_tokens"], merged]}))
    template = "{% for m in messages %}{{ m.role + m.content }}</s>{% endfor %}"
    chat = Chat(with_template(tmp_path, template + "{{ 'assistant:' if add_generation_prompt }}"))
    request = Dialogue(ASK)
    answer = chat.encode_answer(request, {"role": "assistant", "content": "elope"})
    assert chat.decode(answer, True) == "elope</s>"
    with pytest.warns(UserNotice, match="--thinking has no effect"):
        chat.encode("Hi", thinking=True)


@pytest.mark.parametrize("keys", [{"contents": "Hi"}, {"content": None}, {}])
def test_a_message_with_no_content_is_refused(card, keys):
    with pytest.raises(UserError, match="has no content"):
        card.chat.encode([{"role": "user", **keys}])


@pytest.mark.parametrize("order", [1, -1])
def test_a_caches_log_takes_times_and_models_from_a_batchs_results(tmp_path, order):
    count = 210  # More than the rows from which the format is told.
    requests = [{"custom_id": n, "body": {"prompt": [1, 2]}} for n in range(count + 1)]
    bodies = [{"created": 2 * 10**9 + n, "model": "ab"[n % 2], "choices": []} for n in range(count)]
    results = [{"custom_id": n, "response": {"body": body}} for n, body in enumerate(bodies)]
    path = write(tmp_path / "log", (requests + results)[::order])
    with pytest.warns(UserNotice, match="left out: 1"):
        trace = retention.read_trace(path, block_size=1, mixed_models=True)
    assert (trace.times.tolist(), len(trace.keys)) == ([n * 10**6 for n in range(count)], 4)
