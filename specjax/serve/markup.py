"""Tells reasoning and tool calls from the rest of an answer, as Qwen and SmolLM3 write them.

    <think>reasoning</think> content <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>

Qwen3.5 and Qwen3-Coder write a call as <function=f><parameter=x>1</parameter></function>.
What is found in an unfinished answer is found in every longer one, so a stream sends the changes.
"""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

from specjax.decode.text import unfinished_marker
from specjax.io.documents import Json

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
_FUNCTION = re.compile(r"\s*<function=([^>]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


class Call(NamedTuple):
    name: str
    arguments: str  # JSON.


class Parts(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: tuple[Call, ...] = ()

    def since(self, earlier: "Parts") -> "Parts":
        return Parts._make(own[len(known) :] for own, known in zip(self, earlier, strict=True))


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is no JSON")


def _json(text: str) -> Any:
    """None if it is no JSON."""
    try:
        value = json.loads(text, parse_constant=_no_constant)
        json.dumps(value, ensure_ascii=False).encode()  # Half a surrogate pair could not be sent.
    except (ValueError, RecursionError):
        return None
    return value


def _typed(text: str, schema: Any) -> Any:
    """In XML only the schema says whether 1 is a number."""
    kind = schema.get("type") if isinstance(schema, dict) else None
    value = None if kind == "string" else _json(text)
    return text if value is None and (text != "null" or kind == "string") else value


def _settled(text: str, marker: str, finished: bool) -> str:
    """Less what may yet turn out to be `marker`, or the space before it."""
    return text if finished else text[: unfinished_marker(text, [marker])].rstrip()


@dataclasses.dataclass(frozen=True)
class Markup:
    opens_thought: bool = False  # The prompt ends inside a thought.
    # The schema of each function's parameters. Without any, a call is text like any other.
    functions: Mapping[str, Json] = dataclasses.field(default_factory=dict)
    one_call: bool = False  # Later calls are dropped.

    def parse(self, text: str, finished: bool) -> Parts:
        opening = text.lstrip()
        if THINK.startswith(opening) and not finished:
            return Parts()
        if not (self.opens_thought or opening.startswith(THINK)):
            return self._after_thought("", text, finished)
        thought, closed, rest = opening.removeprefix(THINK).partition(END_THINK)
        thought = _settled(thought, END_THINK, finished or bool(closed))
        return self._after_thought(thought.strip(), rest.lstrip(), finished)

    def _after_thought(self, reasoning: str, text: str, finished: bool) -> Parts:
        if not self.functions:
            return Parts(reasoning, text)
        content, calls = "", []
        while CALL in text:
            before, _, rest = text.partition(CALL)
            inside, closed, after = rest.partition(END_CALL)
            if not (closed or finished):
                content, text = content + before.rstrip(), ""
                break
            if call := self._call(inside):
                content, text = content + before.rstrip(), after if after.strip() else ""
                calls.append(call)
            else:  # A malformed call stays text.
                content, text = content + before + CALL + inside + closed, after
        content += _settled(text, CALL, finished)
        return Parts(reasoning, content, tuple(calls[:1] if self.one_call else calls))

    def _call(self, text: str) -> Call | None:
        if function := _FUNCTION.fullmatch(text):
            name, schemas = function[1], self.functions.get(function[1], {}).get("properties")
            schemas = schemas if isinstance(schemas, dict) else {}
            pairs = _PARAMETER.findall(function[2])
            arguments = {key: _typed(value, schemas.get(key)) for key, value in pairs}
        elif isinstance(call := _json(text), dict):
            name, arguments = call.get("name"), call.get("arguments", {})
        else:
            return None
        if not (isinstance(name, str) and isinstance(arguments, dict)):
            return None
        return Call(name, json.dumps(arguments, ensure_ascii=False))
