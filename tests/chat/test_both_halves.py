"""Random conversations, in every shape and container, give transformers' own token ids."""

import csv
import gzip
import json
import warnings
import zipfile
from typing import NamedTuple

import pyarrow
import pyarrow.parquet
import pytest
import transformers
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import retention
from retention.traces.ids import block_keys, hash_tokens
from specjax.io.errors import UserNotice

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOL = {"name": "tide", "description": "When.", "parameters": SCHEMA}
TEXT = st.text("ab é海🌊\n\"',;[]{}:\\=1", max_size=8).map("x{}.".format)


class Talk(NamedTuple):
    system: str | None
    exchanges: list  # Of (question, a call's argument and result or None, reply).
    question: str
    answer: str
    keywords: dict
    is_cut: bool
    salt: str | None

    def history(self, user, call, result, reply):
        messages = []
        for question, tool, text in self.exchanges:
            used = [call({"port": tool[0]}), result(tool[1])] if tool else []
            messages += [user(question), *used, reply(text)]
        return [*messages, user(self.question)]

    def messages(self, spell=lambda arguments: arguments):
        def call(arguments):
            function = {"name": "tide", "arguments": spell(arguments)}
            calls = [{"id": "c", "type": "function", "function": function}]
            return {"role": "assistant", "content": "", "tool_calls": calls}

        history = self.history(said("user"), call, said("tool"), said("assistant"))
        return [said("system")(self.system)] * bool(self.system) + history

    @property
    def tools(self):
        return [TOOL] * any(tool for _, tool, _ in self.exchanges)

    @property
    def options(self):
        return {"model": "m", "chat_template_kwargs": self.keywords, "cache_salt": self.salt}

    @property
    def finish(self):
        return "length" if self.is_cut else "stop"


TALKS = st.builds(
    Talk,
    st.none() | TEXT,
    st.lists(st.tuples(TEXT, st.none() | st.tuples(TEXT, TEXT), TEXT), max_size=2),
    TEXT,
    TEXT,
    st.fixed_dictionaries({"enable_thinking": st.just(False)}, optional={"style": TEXT}),
    st.booleans(),
    st.sampled_from([None, "red", "blue"]),
)


def said(role, role_key="role", text_key="content"):
    return lambda text: {role_key: role, text_key: text}


def block(role, kind):
    return lambda text: {"role": role, "content": [{"type": kind, "text": text}]}


def completion(talk, text=None):
    message = said("assistant")(text or talk.answer)
    choice = {"index": 0, "message": message, "finish_reason": talk.finish}
    return {"object": "chat.completion", "choices": [choice]}


def chat_call(talk):
    tools = [{"type": "function", "function": tool} for tool in talk.tools]
    return {"messages": talk.messages(json.dumps), "tools": tools, **talk.options}


def gateway(talk, text, ids):
    return {"request": chat_call(talk), "response": completion(talk)}


def prefilled(talk, text, ids):
    call = chat_call(talk) | {"continue_final_message": True, "add_generation_prompt": False}
    call["messages"].append(said("assistant")(talk.answer[0]))
    return {"request": call, "response": completion(talk, talk.answer[1:])}


def batch(talk, text, ids):
    response = {"status_code": 200, "body": completion(talk)}
    url = "/v1/chat/completions"
    return {"custom_id": "a", "url": url, "body": chat_call(talk), "response": response}


def litellm(talk, text, ids):
    row = {"call_type": "acompletion", "messages": {}, "cache_hit": "False", "spend": 0.1}
    return row | {"proxy_server_request": chat_call(talk), "response": completion(talk)}


def responses(talk, text, ids):
    def call(arguments):
        spelt = json.dumps(arguments)
        return {"type": "function_call", "call_id": "c", "name": "tide", "arguments": spelt}

    def result(output):
        return {"type": "function_call_output", "call_id": "c", "output": output}

    def reply(text):
        part = {"type": "output_text", "text": text, "annotations": []}
        item = {"type": "message", "id": "m", "status": "completed"}
        return item | {"role": "assistant", "content": [part]}

    items = talk.history(block("user", "input_text"), call, result, reply)
    tools = [{"type": "function", **dict(reversed(tool.items()))} for tool in talk.tools]
    response = {"object": "response", "output": [reply(talk.answer)]}
    if talk.is_cut:
        response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    request = {"instructions": talk.system, "input": items, "tools": tools, **talk.options}
    return {"request": request | {"text": {"format": {"type": "text"}}}, "response": response}


def anthropic(talk, text, ids):
    def call(arguments):
        use = {"type": "tool_use", "id": "c", "name": "tide", "input": arguments}
        return {"role": "assistant", "content": [use]}

    def result(output):
        found = {"type": "tool_result", "tool_use_id": "c", "content": output}
        return {"role": "user", "content": [found]}

    halves = [talk.system[:1], talk.system[1:]] if talk.system else []
    system = [{"type": "text", "text": t, "cache_control": {"type": "ephemeral"}} for t in halves]
    tools = [{"name": "tide", "description": "When.", "input_schema": SCHEMA} for _ in talk.tools]
    reply = block("assistant", "text")
    messages = talk.history(block("user", "text"), call, result, reply)
    stop = "max_tokens" if talk.is_cut else "end_turn"
    response = {"type": "message", **reply(talk.answer), "stop_reason": stop}
    request = {"system": system, "messages": messages, "tools": tools, "max_tokens": 9}
    return request | talk.options | {"response": response}


def sharegpt(talk, text, ids):
    human, call, result, reply = (
        said(role, "from", "value") for role in ("human", "function_call", "observation", "gpt")
    )
    turns = talk.history(
        human, lambda given: call(json.dumps({"name": "tide", "arguments": given})), result, reply
    )
    row = {"conversations": turns, "system": talk.system, "tools": talk.tools, **talk.options}
    return row | {"answer": talk.answer, "finish_reason": talk.finish}


def completions(talk, text, ids):
    choice = {"index": 0, "text": talk.answer, "finish_reason": talk.finish}
    response = {"object": "text_completion", "choices": [choice]}
    return {"request": {"prompt": [text], "cache_salt": talk.salt}, "response": response}


def sglang(talk, text, ids):
    prompt, answer = ids
    facts = {"finish_reason": {"type": talk.finish}, "completion_tokens": len(answer)}
    sent = {"rid": "r", "text": text, "input_ids": prompt, "extra_key": talk.salt, "stream": False}
    return {
        "event": "request.finished",
        "obj": sent | {"sampling_params": {"temperature": 0.7, "n": 1}, "log_metrics": True},
        "out": {"text": talk.answer, "output_ids": answer, "meta_info": facts},
    }


def padded(talk, text, ids):
    prompt, answer = ids
    mask = [0, 0, *[1] * len(prompt), 0]
    row = {"input_ids": [259, 259, *prompt, 259], "attention_mask": mask, "output_ids": answer}
    return row | {"cache_salt": talk.salt}


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def save_csv(path, rows, spell):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        for row in rows:
            writer.writerow(
                {k: spell(v) if isinstance(v, list | dict) else v for k, v in row.items()}
            )


def save_parquet(path, rows):
    """Parquet has no empty object."""
    rows = [{key: "{}" if value == {} else value for key, value in row.items()} for row in rows]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)


def save_zip(path, rows):
    with zipfile.ZipFile(path, "w") as archive:
        for number, row in enumerate(rows):
            archive.writestr(f"part{number}.jsonl", lines([row]))


CONTAINERS = {
    "log.jsonl": lambda path, rows: path.write_bytes(lines(rows)),
    "log.jsonl.gz": lambda path, rows: path.write_bytes(gzip.compress(lines(rows))),
    "log.json": lambda path, rows: path.write_text(json.dumps(rows, indent=1), "utf-16"),
    "json.csv": lambda path, rows: save_csv(path, rows, json.dumps),
    "python.csv": lambda path, rows: save_csv(path, rows, repr),
    "log.parquet": save_parquet,
    "log.zip": save_zip,
}
SHAPES = [gateway, prefilled, batch, litellm, responses, anthropic, sharegpt, completions]
SHAPES += [sglang, padded]


@pytest.fixture(scope="module")
def oracle(card):
    tokenizer = transformers.AutoTokenizer.from_pretrained(card.tokenizer_folder)

    def expected(talk, has_prefill):
        """The prompt's text, and the ids of the prompt and of the answer."""
        opening = talk.answer[:has_prefill]
        text = tokenizer.apply_chat_template(
            talk.messages() + [said("assistant")(opening)] * has_prefill,
            [{"type": "function", "function": tool} for tool in talk.tools] or None,
            add_generation_prompt=not has_prefill,
            continue_final_message=has_prefill,
            tokenize=False,
            **talk.keywords,
        )
        answer = talk.answer[has_prefill:] + "</s>" * (not talk.is_cut)
        return text, (tokenizer.encode(text), tokenizer.encode(answer))

    return expected


@pytest.mark.parametrize("shape", SHAPES)
@settings(max_examples=5, phases=[Phase.generate])
@given(talks=st.lists(TALKS, min_size=2, max_size=3))
def test_both_halves_give_transformers_ids(card, turns_of, oracle, tmp_path_factory, shape, talks):
    expected = [oracle(talk, shape is prefilled) for talk in talks]
    rows = [
        {"time_s": second, **shape(talk, *own)}
        for second, (talk, own) in enumerate(zip(talks, expected, strict=True))
    ]
    keys = [
        key
        for talk, (_, (prompt, _)) in zip(talks, expected, strict=True)
        for key in block_keys(hash_tokens(prompt, 1), content=True, scope=talk.salt or "")
    ]
    folder = tmp_path_factory.mktemp("log")
    for name, save in CONTAINERS.items():
        save(folder / name, rows)
        with warnings.catch_warnings(action="error", category=UserNotice):
            turns, _ = turns_of(folder / name)
            trace = retention.read_trace(
                folder / name, tokenizer=str(card.tokenizer_folder), block_size=1
            )
        last_of_each_row = {turn.where.partition(", answer")[0]: turn for turn in turns}.values()
        found = [(turn.prompt.tolist(), turn.answer.tolist()) for turn in last_of_each_row]
        assert found == [ids for _, ids in expected], name
        assert trace.keys[trace.blocks].tolist() == keys, name
