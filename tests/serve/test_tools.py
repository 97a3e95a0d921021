"""Tools, reasoning and the key, on a model that is built to recite one answer."""

import json

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specjax.serve.markup import Call, Markup, Parts
from tests.serve.running import running, write_reciter

PIECES = [
    *("<think>", "\nIt may rain.\n", "</think>", "\n\nI will look.\n", "<tool_call>"),
    *('\n{"name": "weather", ', '"arguments": {"city": "Bonn"}}\n', "</tool_call>"),
]
CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 6}}}
CITY |= {"required": ["city"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = write_reciter(tmp_path_factory.mktemp("reciter"), PIECES)
    flags = {"drafter": "none", "concurrency": 1, "served_model": "mine", "max_model_len": 399}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPECJAX_API_KEY", "sesame")
        with running("sesame", target=str(folder), **flags) as own:
            yield own


def test_a_call_and_its_result(served):
    (choice,) = served.chat("Rain?", THINKING, tools=TOOLS).choices
    said = choice.message
    assert (said.reasoning, said.content) == ("It may rain.", "I will look.")
    (call,) = said.tool_calls
    assert (call.function.name, choice.finish_reason) == ("weather", "tool_calls")
    assert json.loads(call.function.arguments) == {"city": "Bonn"}

    result = {"role": "tool", "tool_call_id": call.id, "content": "Dry"}
    messages = [{"role": "user", "content": "Rain?"}, said, result]
    reply = served.chat(messages, {"return_token_ids": True}, tools=TOOLS, max_tokens=1)
    assert "<call>weather{" in served.target.chat.decode(reply.prompt_token_ids)


def test_openais_own_accumulator_reads_the_stream(served):
    messages = [{"role": "user", "content": "Rain?"}]
    with served.client.chat.completions.stream(
        model="mine", messages=messages, tools=TOOLS, temperature=0, extra_body=THINKING
    ) as stream:
        said = stream.get_final_completion().choices[0].message
    assert (said.reasoning, said.content) == ("It may rain.", "I will look.")
    assert [call.function.arguments for call in said.tool_calls] == ['{"city": "Bonn"}']


CLOCK = {"name": "clock", "parameters": {"const": {"zone": 1}}, "strict": True}


@pytest.mark.parametrize(
    "choice", ["auto", "required", {"type": "function", "function": {"name": "clock"}}]
)
def test_a_strict_or_required_call_follows_its_schema_after_the_thought(served, choice):
    asked = {"tools": [{"type": "function", "function": CLOCK}], "parallel_tool_calls": False}
    said = (
        served.chat("Rain?", THINKING, tool_choice=choice, max_tokens=99, **asked)
        .choices[0]
        .message
    )
    assert (said.reasoning, said.content) == (
        "It may rain.",
        "I will look." if choice == "auto" else None,
    )
    assert [call.function.arguments for call in said.tool_calls] == ['{"zone": 1}']


def test_a_schema_past_the_limit_is_refused(served):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": "x" * 2**16}}}
    with pytest.raises(openai.BadRequestError, match="larger than the limit"):
        served.chat("Rain?", response_format=form)


def test_without_tools_a_call_is_text(served):
    (choice,) = served.chat("Rain?", tools=TOOLS, tool_choice="none").choices
    assert (choice.message.content, choice.finish_reason) == ("".join(PIECES[3:]), "stop")


def test_the_key_guards_the_api_and_not_the_probes(served):
    with pytest.raises(openai.AuthenticationError):
        served.client.with_options(api_key="barley").models.list()
    assert served.http.post("/v1/completions", json={"prompt": "x"}).status_code == 401
    assert [served.http.get(path).status_code for path in ("/health", "/metrics")] == [200, 200]


FUNCTIONS = {"f": {"properties": {"a": {"type": "string"}, "b": {"type": "integer"}}}}
XML = "<function=f>\n<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n</parameter>\n</function>"
JSON_CALL, F = '<tool_call>{"name": "f"}</tool_call>', Call("f", "{}")


@pytest.mark.parametrize(
    ("markup", "text", "parts"),
    [
        (Markup(), " plain <think> text\n", Parts("", " plain <think> text\n")),
        (Markup(), "<think>\ncut sho", Parts("cut sho")),
        (Markup(opens_thought=True), "Hm.\n</think>\n\nYes", Parts("Hm.", "Yes")),
        (Markup(False, FUNCTIONS), f"{JSON_CALL}\n{JSON_CALL}\n", Parts("", "", (F, F))),
        (Markup(False, FUNCTIONS, one_call=True), JSON_CALL * 2, Parts("", "", (F,))),
        (
            Markup(False, FUNCTIONS),
            "<tool_call>{</tool_call>",
            Parts("", "<tool_call>{</tool_call>"),
        ),
        (
            Markup(False, FUNCTIONS),
            f"<tool_call>\n{XML}\n</tool_call>",
            Parts("", "", (Call("f", '{"a": "1", "b": 2}'),)),
        ),
    ],
)
def test_markup(markup, text, parts):
    assert markup.parse(text, finished=True) == parts


WORDS = ["<think>", "</think>", "<tool_call>", "</tool_call>", JSON_CALL, "<", "\n", " ", "x"]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(WORDS), max_size=7), st.booleans())
def test_what_a_stream_has_sent_is_never_taken_back(words, opens_thought):
    markup, text, sent = Markup(opens_thought, FUNCTIONS), "".join(words), Parts()
    for end in range(len(text) + 2):
        parts = markup.parse(text[:end], finished=end > len(text))
        assert all(own[: len(known)] == known for own, known in zip(parts, sent, strict=True))
        sent = parts
