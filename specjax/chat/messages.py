"""One message of ShareGPT's, OpenAI's or their hybrid, as an engine hands it to a chat template.

As in vLLM, null content is empty text, parts are joined by line breaks, and a tool call's
arguments are parsed. A malformed value raises ValueError.
"""

import ast
import contextlib
import json
import re
from typing import Any

from specjax.io.documents import Json
from specjax.io.ledger import Unusable

_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "ipython"), "tool"),
    "developer": "system",
}
_CALLS = ("function_call", "tool_call")  # ShareGPT's roles for a turn that is a call.
_THOUGHTS = ("thinking", "reasoning", "reasoning_text")


def unpacked(value: Any) -> Any:
    """A list or object that a table holds as text: JSON, or Python's spelling as pandas writes."""
    if isinstance(value, str) and re.match(r"\s*[\[{]", value):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(
                ValueError, TypeError, SyntaxError, RecursionError, MemoryError
            ):
                return parse(value.strip())
    return value


def _parts(content: Any) -> tuple[str, str]:
    """The text and the reasoning in a message's content."""
    texts: tuple[list[str], list[str]] = ([], [])
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, dict):
            kind = str(part.get("type", "text"))
            text = part.get("text", part.get(kind))
            if not isinstance(text, str) or kind.startswith(("image", "audio", "video", "file")):
                raise Unusable(f"it has a part of type {kind}, and the target reads only text")
            texts[kind in _THOUGHTS].append(text)
        elif isinstance(part, str):
            texts[0].append(part)
        elif part is not None:
            raise ValueError("a message needs content that is text")
    return "\n".join(texts[0]), "\n".join(texts[1])


def _call(call: Any) -> Json:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError("a tool call needs a function's name")
    arguments = unpacked(function.get("arguments") or {})
    named = {"id": call["id"]} if call.get("id") else {}
    body = {"name": function["name"], "arguments": arguments}
    return {**named, "type": "function", "function": body}


def _listed(value: Any) -> list[Any]:
    value = unpacked(value)
    return value if isinstance(value, list) else [value] if value else []


def read_tools(value: Any) -> list[Json] | None:
    """Tools in OpenAI's form, given that or the bare functions."""
    tools = list(map(unpacked, _listed(value)))
    if not all(isinstance(tool, dict) for tool in tools):
        raise ValueError("tools must be a list of objects")
    return [t if "function" in t else {"type": "function", "function": t} for t in tools] or None


def read_message(turn: Any) -> Json:
    given = {str(k).lower(): v for k, v in turn.items()} if isinstance(turn, dict) else {}
    role = given.get("role") or given.get("from")
    if not isinstance(role, str):
        raise ValueError("a message needs a role and content")
    role = role.strip().lower()
    content = next((given[k] for k in ("content", "value", "text") if given.get(k)), None)
    calls = given.get("tool_calls") or given.get("function_call")
    if role in _CALLS:
        role, content, calls = "assistant", None, content
    role = _ROLES.get(role, role)
    if role not in ("system", "user", "assistant", "tool"):
        raise Unusable(f"its role {role!r:.30} is none of system, user, assistant and tool")
    if role == "tool" and not isinstance(content, str | None):  # A result may be any JSON.
        is_parts = isinstance(content, list) and all(
            isinstance(part, dict) and "type" in part and "text" in part for part in content
        )
        content = content if is_parts else json.dumps(content, ensure_ascii=False, default=str)
    text, thought = _parts(content)
    message: Json = {"role": role, "content": text}
    thoughts = (given.get(key) for key in ("reasoning_content", "reasoning", "thinking"))
    if thought := next((t for t in thoughts if t and isinstance(t, str)), thought):
        message["reasoning_content"] = thought
    if calls := _listed(calls):
        message["tool_calls"] = list(map(_call, calls))
    return message | {key: given[key] for key in ("name", "tool_call_id") if given.get(key)}
