import contextlib
import gzip
import hashlib
import http.server
import json
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specjax.chat.reading import read_conversations
from specjax.chat.shapes import SHAPES
from specjax.data import benchmarks
from specjax.data.prompts import first_of_each_task, last_request, read_prompts
from specjax.io import limits
from specjax.io.errors import UserError
from specjax.io.ledger import Unusable

KEYS = "role content from value type tool_calls function name arguments choices message"
TEXTS = ["Héllo, world", 'Say "hi"; twice']
JSONL = "".join(json.dumps({"prompt": text}, ensure_ascii=False) + "\n" for text in TEXTS)
CSV = 'id,Prompt\n1,"Héllo, world"\n2,"Say ""hi""; twice"\n'


def lines(make):
    return "\n".join(json.dumps(make(text)) for text in TEXTS).encode()


def read(folder, name, content):
    (folder / name).write_bytes(content)
    return read_prompts(str(folder / name))


FORMS = {
    "plain.jsonl": JSONL.encode(),
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "joined.jsonl": b"".join(line.encode("utf-8-sig") for line in JSONL.splitlines(True)),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "blank lines é.jsonl": JSONL.replace("\n", "\r\n\r\n").encode(),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "no_suffix": JSONL.encode(),
    "array.json": json.dumps([{"Question": text, "id": 1} for text in TEXTS], indent=2).encode(),
    "one_a_line.json": b"[\n" + JSONL.strip().replace("\n", ",\n").encode() + b"\n]",
    "indented.json": "".join(json.dumps({"prompt": t}, indent=1) for t in TEXTS).encode(),
    "strings.jsonl": lines(str),
    "turns.jsonl": lines(lambda text: {"turns": [text, "And again?"]}),
    "openai.jsonl": lines(
        lambda text: {"messages": [{"role": "user", "content": [{"type": "text", "text": text}]}]}
    ),
    "sharegpt.jsonl": lines(
        lambda text: {
            "conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": "No"}]
        }
    ),
    "table.csv": CSV.encode(),
    "titled.csv": f"My prompts\n\n{CSV},\n".encode(),
    "semicolons.csv": 'prompt;id\nHéllo, world;1\n"Say ""hi""; twice";2\n'.encode(),
    "lines.txt": "\r\n".join(TEXTS).encode(),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_same_prompts(tmp_path, name):
    prompts = read(tmp_path, name, FORMS[name])
    assert [p.messages for p in prompts] == [[{"role": "user", "content": t}] for t in TEXTS]
    assert len({prompt.task for prompt in prompts}) == 1


@given(st.lists(st.text(min_size=1).filter(str.strip), min_size=1, max_size=5), st.booleans())
def test_any_text_survives_json_lines(tmp_path_factory, texts, escaped):
    content = "\n".join(json.dumps({"prompt": text}, ensure_ascii=escaped) for text in texts)
    prompts = read(tmp_path_factory.mktemp("any"), "any.jsonl", content.encode())
    assert [prompt.messages[0]["content"] for prompt in prompts] == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"", "a.jsonl has no prompts"),
        ("a.csv", b"\n", "a.csv has no prompts"),
        ("a.json", b"[]", "a.json has no prompts"),
        (
            "a.jsonl",
            b'{"prompt": "a"}\n\n{"prompt": "b"\n{"prompt": "c"}',
            "line 3: not valid JSON",
        ),
        ("a.jsonl", b'{"prompt": "a"}\n{"body": "b"}', "line 2: it has no prompt"),
        ("a.jsonl", b'{"prompt": " "}', "line 1: the prompt is empty"),
        ("a.jsonl", b'{"prompt": 5}', "line 1: the prompt must be text"),
        ("a.jsonl", b'{"messages": [{"content": "a"}]}', "line 1: a message needs"),
        ("a.json", b'["a", null]', "item 2: it has no prompt"),
        ("a.jsonl", b"[" * 100_000, "nested too deeply"),
        ("a.jsonl", '{"prompt": "é"}'.encode("latin-1"), "not UTF-8"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "damaged or cut short"),
        ("a.csv", b"id,body\n1,a", "no column named .*prompt"),
        ("a.csv", b"id,prompt\n1,a, b", "line 2: 3 cells under a header of 2; quote"),
        ("a.bin", b"ELF\0\0", "not text"),
        ("a.parquet", b"PAR1\0\0", "damaged or cut short"),
        ("a.jsonl", b'{"input_ids": [1, 2], "loss_mask": [1]}', "differ in length"),
        ("a.jsonl", b'{"input_ids": [1, 2.5]}', "whole numbers"),
        ("a.json", b'[\n{"prompt": "a"},\n{"prompt" "b"}]', "line 3: not valid JSON"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, content)


def test_a_line_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "TEXT_CHARACTERS", 40)
    for name in ("joined.jsonl", "array.json"):
        with pytest.raises(UserError, match="over 40 characters"):
            read(
                tmp_path, name, FORMS[name].replace(b"world", b"world" * (9 if "l" in name else 1))
            )


JSON = st.recursive(
    st.none()
    | st.integers(-1, 3)
    | st.sampled_from(["", "user", "assistant", "tool", "[1]", "text"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from([*KEYS.split(), *SHAPES]), inner, max_size=4)
    ),
    max_leaves=12,
)


@settings(max_examples=300)
@given(st.dictionaries(st.sampled_from([*SHAPES, "response", "tools", "loss_mask"]), JSON))
def test_any_row_is_read_or_explained(row):
    with contextlib.suppress(ValueError, Unusable):
        for conversation in read_conversations(row, "here", "task"):
            assert last_request(conversation).where.startswith("here")


def test_labels_make_tasks():
    prompts = first_of_each_task(read_prompts("examples"), 2)
    assert [prompt.task for prompt in prompts] == ["math", "math", "code", "code", "chat", "chat"]


def test_every_benchmark_is_read_from_a_folder(reference_data):
    folder = str(reference_data("benchmarks"))
    sizes = {name: len(read_prompts(name, folder)) for name in benchmarks.BENCHMARKS}
    assert (len(sizes), sizes["gsm8k"], sizes["mt-bench"]) == (10, 1319, 80)


def test_a_benchmark_is_fetched_once_and_only_with_its_digest(tmp_path, monkeypatch):
    replies = [b'{"turns": ["other"]}', JSONL.encode()]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(replies.pop(0))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(benchmarks, "_HOST", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setitem(
            benchmarks.BENCHMARKS, "mbpp", hashlib.sha256(JSONL.encode()).hexdigest()
        )
        monkeypatch.delenv("REFERENCE_DATA", raising=False)
        monkeypatch.setenv("SPECJAX_CACHE", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with pytest.raises(UserError, match="not the pinned"):
            read_prompts("mbpp")
        assert len(read_prompts("mbpp")) == 2
        server.shutdown()
    assert read_prompts("mbpp")[0].task == "mbpp"
    with pytest.raises(UserError, match=r"cannot be fetched.*--benchmark_folder"):
        read_prompts("gsm8k")
