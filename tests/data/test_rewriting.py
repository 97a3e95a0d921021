"""`specjax data --endpoint`, against a mock."""

import json

import pytest

from launch.specjax_verbs import main
from specjax.data.corpus import load_corpus
from specjax.io import http
from specjax.target.card import open_card
from tests import tiny
from tests.servers import END, answer, serving
from tests.templates import with_template

ROWS = [{"prompt": f"Question {n}"} for n in range(12)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = with_template(tiny.write_target(tmp_path_factory.mktemp("served") / "tiny"))
    (folder / "model.safetensors").unlink()  # The server has the weights.
    return folder


@pytest.fixture
def data(model, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(http, "_FIRST_WAIT", 0.001)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    def run(url, *flags, rows=ROWS):
        (tmp_path / "log.json").write_text(json.dumps(rows))
        paths = [f"--prompts={tmp_path / 'log.json'}", f"--output={tmp_path / 'out'}"]
        status = main(["data", f"--target={model}", f"--endpoint={url}", *paths, *flags])
        return status, "".join(capsys.readouterr())

    return run


def assert_whole(folder, count=12):
    samples = load_corpus(folder / "out").samples
    assert len({tokens.tobytes() for tokens, _ in samples}) == len(samples) == count
    for tokens, n in samples:
        assert tokens[n:].tolist() == answer(tokens[:n].tolist())[0]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_answers_come_concurrently_as_the_servers_tokens(data, tmp_path, engine):
    with serving(engine=engine, seconds=0.05) as mock:
        rows = [*ROWS, {"turns": ["One?", "Two?"]}, {"prompt": "long " * 60}]
        status, said = data(f"{mock.url}/v1/", "--concurrency=3", rows=rows)
    assert (status, mock.most_running) == (0, 3)
    assert "item 14: its prompt fills the context of " in said
    assert_whole(tmp_path, 14)


def test_a_server_of_messages_alone_gets_them_with_their_tools(data, model, tmp_path):
    call = {"role": "assistant", "function_call": {"name": "add", "arguments": {"a": 2}}}
    messages = [{"role": "user", "content": "Sum"}, call, {"role": "function", "content": "2"}]
    with serving(engine="gateway") as mock:
        rows = [{"messages": messages, "functions": [{"name": "add"}]}]
        assert data(mock.url, "--concurrency=1", rows=rows)[0] == 0
    assert mock.requests[1]["messages"][1]["tool_calls"][0]["function"]["arguments"] == '{"a": 2}'
    assert mock.requests[1]["chat_template_kwargs"] == {"enable_thinking": False}
    chat = open_card(model).chat
    said = [chat.decode(t[n:], special=True) for t, n in load_corpus(tmp_path / "out").samples]
    assert said == [f'{text}<call>add{{"a": 1}}</call></s>' for text in ("BCDE", "DEFG")]


def test_passing_faults_are_retried(data, tmp_path):
    faults = dict(enumerate(["rate", "crash", "cut", "cut in a line", "error", "down"], 2))
    with serving(faults=faults) as mock:
        assert data(mock.url, "--retries=6")[0] == 0
    assert len(mock.requests) == 18
    assert_whole(tmp_path)


@pytest.mark.parametrize(
    ("fault", "message", "tries"),
    [
        ("rate", "limits our rate (HTTP 429: Slow down)", 3),
        ("crash", "fails (HTTP 503: Engine dead)", 3),
        ("cut", "cut a stream short", 3),
        ("down", "cannot be reached", 3),
        ("silent", "was silent for --timeout=0.3 seconds", 3),
        ("empty events", "was silent for --timeout=0.3 seconds", 3),
        ("invalid", "refuses the request (HTTP 400: top_k is not allowed)", 1),
        ("moved", "refuses the request (HTTP 302", 1),
        ("other model", "serves another model: a request for tiny was answered by other", 1),
        ("other tokens", "serves another model: its token ids are not those of tiny", None),
    ],
)
def test_a_lasting_fault_is_named_and_no_answer_is_lost(data, tmp_path, fault, message, tries):
    with serving(always=fault, healthy=5) as mock:
        timeout = f"--timeout={0.3 if 'silent' in message else 60}"
        status, said = data(mock.url, "--retries=2", "--concurrency=1", timeout)
    assert status == 1 and message in said and "Finished answers are kept" in said
    assert tries is None or len(mock.requests) == 5 + tries
    with serving() as mock:
        assert "5 of 12 prompts are answered already" in data(mock.url)[1]
    assert len(mock.requests) == 7
    assert_whole(tmp_path)


def test_answers_in_flight_at_a_fault_are_kept(data):
    with serving(faults={3: "invalid"}, seconds=0.05) as first:
        assert data(first.url, "--concurrency=4")[0] == 1
    with serving() as second:
        assert data(second.url)[0] == 0
    assert len(first.finished) + len(second.requests) == 12


def test_a_prompt_that_the_server_rejects_is_dropped_and_tried_again_later(data, tmp_path):
    with serving(faults={2: "long"}) as mock:
        status, said = data(mock.url, "--concurrency=1")
        assert status == 0 and "item 3: The endpoint" in said and "maximum context length" in said
        assert_whole(tmp_path, 11)
        data(mock.url)
    assert_whole(tmp_path)


def test_a_server_that_is_down_or_has_another_model_is_named_first(data, tmp_path):
    with serving(model="prod") as mock:
        assert "serves another model: prod, not tiny" in data(mock.url)[1]
        assert not (tmp_path / "out").exists()
        assert data(mock.url, "--served_model=prod")[0] == 0
    assert f"{mock.url} cannot be reached" in data(mock.url)[1]


def test_the_key_comes_from_the_environment_and_is_never_shown(data, tmp_path, monkeypatch):
    with serving(key="secret-right") as mock:
        monkeypatch.setenv("OPENAI_API_KEY", "secret-wrong")
        status, refusal = data(mock.url)
        assert status == 1 and "Put its key in $OPENAI_API_KEY" in refusal
        in_url = data(mock.url.replace("//", "//me:secret-right@"))[1]
        monkeypatch.setenv("MINE", "secret-right")
        status, said = data(mock.url, "--api_key_variable=MINE", "--json")
    assert status == 0 and "no password" in in_url and "secret" not in refusal + in_url + said
    assert not any(b"secret" in path.read_bytes() for path in (tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    ("finish", "ending", "told"),
    [
        ({"finish_reason": "stop"}, [END], ""),
        ({"finish_reason": "eos_token"}, [END], ""),
        ({"finish_reason": "length"}, [], "the server cut its answer"),
        ({"finish_reason": "stop", "matched_stop": "User:"}, [], "the server cut its answer"),
        ({"finish_reason": "content_filter"}, None, "for the reason content_filter"),
        ({"finish_reason": "repetition"}, None, "for the reason repetition"),
        ({"finish_reason": "a reason of next year"}, None, "for the reason a reason of next"),
        ({"delta": {"refusal": "No."}}, None, "for the reason refusal"),
    ],
)
def test_only_the_models_own_end_gets_an_end_token(data, tmp_path, finish, ending, told):
    with serving(engine="sglang") as mock:
        data(mock.url, rows=ROWS[:1])
        mock.finish = finish
        status, said = data(mock.url, rows=ROWS[:2])
    answers = [tokens[n + 4 :].tolist() for tokens, n in load_corpus(tmp_path / "out").samples]
    assert status == 0 and answers == [[END], *([] if ending is None else [ending])]
    assert told in said and ("the server" in said) == bool(told)


def test_a_server_that_renders_another_prompt_is_named(data):
    with serving(engine="gateway", usage={"prompt_tokens": 3}) as mock:
        assert data(mock.url)[1].count("counts other prompt tokens") == 1


HI = {"role": "user", "content": "Hi"}
OPENING = {"role": "assistant", "content": "Well, "}
LOGGED = [
    {"messages": [HI], "chat_template_kwargs": {"tone": "dry"}, "cache_salt": "tenant"},
    {"messages": [HI, OPENING], "continue_final_message": True, "add_generation_prompt": False},
    {"input_ids": [5, 6, 7]},
]


def test_a_requests_keywords_prefill_and_salt_reach_the_server(data, model, tmp_path):
    with serving(engine="gateway") as mock:
        status, said = data(mock.url, "--concurrency=1", rows=LOGGED)
    salted, prefilled = mock.requests
    assert (salted["chat_template_kwargs"]["tone"], salted["cache_salt"]) == ("dry", "tenant")
    assert prefilled["messages"] == [HI, OPENING] and "cache_salt" not in prefilled
    assert prefilled["continue_final_message"] and not prefilled["add_generation_prompt"]
    assert status == 0 and "item 3: it is token ids or bare text" in said
    tokens, n = load_corpus(tmp_path / "out").samples[1]
    chat = open_card(model).chat
    assert chat.decode(tokens[:n]).endswith("Well, ")
    assert chat.decode(tokens[n:], special=True) == "CDEF</s>"


def test_token_ids_carry_the_prefill_and_go_with_the_salt(data, model):
    with serving() as mock:
        data(mock.url, "--concurrency=1", rows=LOGGED)
    assert [request.get("cache_salt") for request in mock.requests] == ["tenant", None, None]
    assert open_card(model).chat.decode(mock.requests[1]["prompt"]).endswith("Well, ")


@pytest.mark.parametrize("engine", ["strict", "ollama"])
def test_what_cannot_reach_the_server_is_named(data, engine):
    with serving(engine=engine) as mock:
        status, said = data(mock.url, rows=LOGGED)
    assert (status, len(mock.requests)) == (0, 1)
    for words in ("does not get tone", "takes no cache_salt", "item 2: its answer continues"):
        assert words in said
