"""From each shape and container of log to the tokens that are trained on."""

import csv
import gzip
import json

import fsspec
import huggingface_hub.constants
import pyarrow.feather
import pyarrow.parquet
import pytest

import specjax
from launch.specjax_verbs import main
from specjax.data.corpus import load_corpus
from specjax.data.prompts import read_prompts
from specjax.decode.requests import to_tokens
from specjax.target.card import open_card
from tests import tiny
from tests.templates import with_template

TOOL = {"name": "add", "parameters": {"type": "object"}}
OPENING = '<s>tools [{"type": "function", "function": ' + json.dumps(TOOL) + "}]</s>\n"
OPENING += "<s>system Be brief.</s>\n<s>user 2+3?</s>\n"
CALL = '<call>add{"a": 2, "b": 3}</call>'
RESULT = "<s>tool 5</s>\n"
QUIET = "<s>assistant <think></think>"
# Written out by hand: what the model was shown at each turn, and what it said.
PLAIN = [
    (OPENING + QUIET, CALL + "</s>"),
    (f"{OPENING}<s>assistant {CALL}</s>\n{RESULT}{QUIET}", "Five.</s>"),
    (
        f"{OPENING}<s>assistant {CALL}</s>\n{RESULT}<s>assistant Five.</s>\n"
        f"<s>user Sûr?</s>\n{QUIET}",
        "Yes.</s>",
    ),
]
THINKING = [
    (OPENING + "<s>assistant ", f"<think>Add.</think>{CALL}</s>"),
    (
        f"{OPENING}<s>assistant <think>Add.</think>{CALL}</s>\n{RESULT}<s>assistant ",
        "<think>Done.</think>Five.</s>",
    ),
    (PLAIN[2][0].removesuffix("<think></think>"), "<think>Sure.</think>Yes.</s>"),
]


def openai(thinking, key="reasoning_content"):
    def thought(text):
        return {key: text} if thinking else {}

    function = {"name": "add", "arguments": '{"a":2,"b":3}'}
    call = {"id": "1", "type": "function", "function": function}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "2+3?"}]},
        {"role": "assistant", "content": None, "tool_calls": [call], **thought("Add.")},
        {"role": "tool", "tool_call_id": "1", "content": "5"},
        {"role": "assistant", "content": "Five.", **thought("Done.")},
        {"role": "user", "content": "Sûr?"},
        {"role": "assistant", "content": "Yes.", **thought("Sure.")},
    ]
    return {"messages": messages, "tools": [{"type": "function", "function": TOOL}]}


def sharegpt(thinking):
    call = json.dumps({"name": "add", "arguments": {"a": 2, "b": 3}})
    turns = [
        {"from": "human", "value": "2+3?"},
        {"from": "function_call", "value": call, "reasoning": "Add." * thinking},
        {"from": "observation", "value": "5"},
        {"from": "gpt", "value": "<think>Done.</think>" * thinking + "Five."},
        {"from": "Human", "value": "Sûr?"},
        {"from": "chatgpt", "value": "<think>Sure.</think>" * thinking + "Yes."},
    ]
    return {"conversations": turns, "system": "Be brief.", "tools": json.dumps([TOOL])}


def hybrid(thinking):
    row = openai(thinking, "reasoning")
    return {"conversations": row["messages"], "tools": row["tools"]}


def gateway(thinking):
    row = openai(thinking)
    return {"request": row, "response": {"choices": [{"message": row["messages"].pop()}]}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return with_template(tiny.write_target(tmp_path_factory.mktemp("logs") / "tiny"))


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def data(model, tmp_path, capsys):
    """Runs `specjax data`, and gives (prompt, answer) as text, and the command's result."""

    def run(source, *flags, target=model, answers="logged"):
        source = write(tmp_path / "log.jsonl", source) if isinstance(source, list) else source
        arguments = [f"--target={target}", f"--prompts={source}", f"--output={tmp_path / 'out'}"]
        status = main(["data", *arguments, f"--answers={answers}", "--json", *flags])
        out, err = capsys.readouterr()
        assert status == 0, err
        chat = open_card(target).chat
        pairs = [(t[:n], t[n:]) for t, n in load_corpus(tmp_path / "out").samples]
        texts = [tuple(chat.decode(part, special=True) for part in pair) for pair in pairs]
        return texts, json.loads(out)

    return run


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("shape", [openai, sharegpt, hybrid, gateway])
def test_the_trained_span_is_what_the_assistant_said(data, shape, thinking):
    texts, result = data([shape(thinking)])
    assert texts == (THINKING if thinking else PLAIN)
    assert (result["conversations"], result["dropped"]) == (1, [])
    assert result["sample"] == "{}⟦{}⟧".format(*texts[-1])


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize(
    ("row", "question"),
    [
        ({"instruction": "Add.", "input": "2, 3", "output": "5"}, "Add.\n\nInput:\n2, 3"),
        ({"instruction": "Add.", "context": " ", "response": "5"}, "Add."),
        ({"instruction": "Add.", "instances": [{"input": "", "output": "5"}]}, "Add."),
        ({"Question": "Add.", "Answer": "5"}, "Add."),
        ({"turns": ["Add."], "completion": [{"role": "assistant", "content": "5"}]}, "Add."),
        ([{"role": "user", "content": "Add."}, {"role": "assistant", "content": "5"}], "Add."),
    ],
)
def test_shapes_of_one_turn(data, row, question, thinking):
    ((prompt, answer),), _ = data([row], f"--thinking={thinking}")
    assert prompt + answer == f"<s>user {question}</s>\n{QUIET}5</s>"
    assert answer == "<think></think>" * thinking + "5</s>"


def test_token_ids_are_trained_where_their_mask_says(data, tmp_path):
    rows = [
        {"input_ids": [1, 2, 3, 4, 5, 6], "loss_mask": [0, 1, 1, 0, 0, 1]},
        {"input_ids": [7, 8, 9], "labels": [-100, -100, 9]},
        {"prompt_token_ids": ["10", "11"], "token_ids": [12]},
    ]
    data(rows)
    corpus = load_corpus(tmp_path / "out")
    expected = [([1, 2, 3], 1), ([1, 2, 3, 4, 5, 6], 5), ([7, 8, 9], 2), ([10, 11, 12], 2)]
    assert [(tokens.tolist(), n) for tokens, n in corpus.samples] == expected
    assert [corpus.groups.index(group) for group in corpus.groups] == [0, 0, 2, 3]


def test_an_answer_that_ignored_the_end_token_ends_there(data, model, tmp_path):
    end = open_card(model).end_tokens[0]
    data([{"prompt_token_ids": [10], "token_ids": [12, end, 13, end], "finish_reason": "length"}])
    ((tokens, _),) = load_corpus(tmp_path / "out").samples
    assert tokens.tolist() == [10, 12, end]
    assert "ignore_eos" in (tmp_path / "out" / "dropped.csv").read_text()


@pytest.mark.parametrize("thinking", [False, True])
def test_the_target_answers_every_turn_and_a_later_one_sees_its_own_answer(data, model, thinking):
    rows = [{"turns": ["One?", "Two?"]}, "Bare?", [5, 6, 7], openai(thinking)]
    flags = ("--max_new_tokens=6", "--features=online", f"--thinking={thinking}")
    texts, _ = data(rows, *flags, answers="target")
    target = specjax.load_target(model)
    first = specjax.generate(target, None, "One?", max_new_tokens=6, thinking=thinking).text
    header = "<s>assistant " if thinking else QUIET
    assert texts[0] == (f"<s>user One?</s>\n{header}", first)
    assert texts[1][0] == f"<s>user Bare?</s>\n{header}"
    assert [p for p, _ in texts[3:6]] == [p for p, _ in (THINKING if thinking else PLAIN)]
    assert texts[6][0] == f"<s>user One?</s>\n<s>assistant {first}</s>\n<s>user Two?</s>\n{header}"
    assert data(rows, *flags, answers="target")[0] == texts


def test_a_prompt_for_eval_is_the_last_request_with_its_tools(model, tmp_path):
    (prompt,) = read_prompts(str(write(tmp_path / "log.jsonl", [openai(True)])))
    target = open_card(model)
    assert target.chat.decode(to_tokens(prompt.messages, target, False), True) == THINKING[2][0]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (  # The system turn moves to the last message, as Mistral's does.
            "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content "
            "if loop.last }}{{ m.content }}]{% else %}{{ m.content }}</s>{% endif %}{% endfor %}",
            ("[S.Hi]", "Ahoy</s>"),
        ),
        (  # The prompt opens a thought that the template never prints, as DeepSeek-R1's does.
            "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
            "{{ 'a:<think>\n' if add_generation_prompt }}",
            ("s:S.</s>u:Hi</s>a:<think>\n", "Hm\n</think>\n\nAhoy</s>"),
        ),
    ],
)
def test_templates_whose_prompt_is_no_prefix_of_the_answered_text(
    data, tmp_path, template, expected
):
    target = with_template(tiny.write_target(tmp_path / "other"), template)
    row = {"system": "S.", "prompt": "Hi", "response": "Ahoy", "reasoning": "Hm"}
    assert data([row], target=target)[0] == [expected]


def save_csv(path, rows, spell):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.writer(file, delimiter=";")
        writer.writerows([["Our log"], [key.title() for key in rows[0]]])
        writer.writerows(map(spell, row.values()) for row in rows)


def save_shards(path, rows):
    (path / ".cache").mkdir(parents=True)
    for name in ("README.md", "dataset_info.json", ".cache/train.json", "test-0.jsonl"):
        (path / name).write_text(json.dumps("Other"))
    write(path / "train-2.jsonl", rows[:1])
    (path / "train-10.jsonl.gz").write_bytes(gzip.compress(json.dumps(rows[1]).encode()))


CONTAINERS = {
    "array.json": lambda path, rows: path.write_text(json.dumps(rows, indent=1), "utf-16"),
    "json.csv": lambda path, rows: save_csv(path, rows, json.dumps),
    "pandas.csv": lambda path, rows: save_csv(path, rows, repr),
    "log.parquet": lambda p, rows: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), p),
    "log.arrow": lambda p, rows: pyarrow.feather.write_feather(pyarrow.Table.from_pylist(rows), p),
    "my shärds": save_shards,
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_each_container_gives_the_same_turns(data, tmp_path, name):
    rows = [openai(False), openai(True)]
    for row in rows:  # A table's column has one type.
        row["messages"][1]["content"] = "2+3?"
    CONTAINERS[name](tmp_path / name, rows)
    assert data(tmp_path / name)[0] == PLAIN + THINKING


def test_a_pattern_a_bucket_and_a_cached_hub_data_set(tmp_path, monkeypatch):
    home = tmp_path / "datasets--us--logs"
    save_shards(home / "snapshots" / ("0" * 40) / "main", ["One", "Two"])
    (home / "refs").mkdir()
    (home / "refs" / "main").write_text("0" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    fsspec.filesystem("memory").pipe({"/logs/a.txt": b"One\n", "/logs/b.txt": b"Two"})
    for source in ("us/logs", "us/logs:main:train", "memory://logs", "memory://logs/*.txt"):
        assert [prompt.messages[0]["content"] for prompt in read_prompts(source)] == ["One", "Two"]
    assert read_prompts("us/logs:test")[0].where.endswith("test-0.jsonl, line 1")
    with pytest.raises(specjax.UserError, match="neither a file nor a data set"):
        read_prompts("us/absent")


def test_turns_are_grouped_by_conversation_and_keep_their_task(data, tmp_path):
    whole = openai(False)
    rows = [
        whole | {"messages": whole["messages"][:3], "task": "=sums", "session_id": 7},
        whole | {"task": "=sums"},  # A later request of the same conversation.
        {"prompt": "History trimmed", "response": "Yes", "session_id": 7},
        {"prompt": "Another", "response": "No", "category": "chat"},
    ]
    texts, result = data(rows)
    corpus = load_corpus(tmp_path / "out")
    assert texts[:3] == PLAIN
    assert [corpus.groups.index(group) for group in corpus.groups] == [0, 0, 0, 0, 4]
    assert corpus.tasks == ["=sums"] * 3 + ["log", "chat"]
    assert [(d["count"], "repeats" in d["reason"]) for d in result["dropped"]] == [(1, True)]


def test_every_dropped_or_shortened_row_is_counted_and_explained(data, tmp_path):
    def chat(*turns):
        return {"messages": [{"role": role, "content": content} for role, content in turns]}

    cases = {
        "reads only text": chat(("user", [{"type": "image_url", "image_url": {"url": "x"}}])),
        "the prompt is empty": {"prompt": " "},
        "it has no prompt": {"body": 5},
        "the model's chat template: Late system turn": chat(("user", "a"), ("system", "b")),
        "fills the context of 400": {"prompt": "a" * 400, "response": "b"},
        "runs past the context": {"prompt": "a", "response": "b" * 400},
        "no answer to keep": {"prompt": "Hi"},
        "before the user": chat(("assistant", "Hi"), ("user", "a"), ("assistant", "b")),
        "outside tiny's vocabulary": {"input_ids": [1, 260], "loss_mask": [0, 1]},
        "applied already": {"text": "<s>user Hi</s>"},
        "its role 'critic'": chat(("user", "a"), ("critic", "b")),
        "not valid Unicode": {"prompt": "\ud800", "response": "b"},
    }
    path = write(tmp_path / "log.jsonl", cases.values())
    path.write_text(path.read_text() + 'not JSON\n{"prompt": "cut')
    texts, result = data(path, "--skip_bad_rows")
    with (tmp_path / "out" / "dropped.csv").open() as file:
        ledger = {row["where"].split(", ")[1]: row for row in csv.DictReader(file)}
    for line, reason in enumerate([*cases, "not valid JSON", "unfinished"], 1):
        assert reason in ledger[f"line {line}"]["reason"]
    assert [line for line, row in ledger.items() if row["action"] == "shortened"] == ["line 6"]
    assert (len(texts), sum(d["count"] for d in result["dropped"])) == (2, 14)


def test_a_template_that_prints_no_tool_calls_or_reasoning_is_reported(data, tmp_path):
    template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    target = with_template(tiny.write_target(tmp_path / "other"), template)
    texts, result = data([openai(True)], target=target)
    assert [answer for _, answer in texts] == ["Five.</s>", "Yes.</s>"]
    assert [(d["action"], d["count"]) for d in result["dropped"]] == [
        ("shortened", 2),
        ("dropped", 1),
    ]
