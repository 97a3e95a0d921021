"""Messages of OpenAI's, Anthropic's or ShareGPT's, as an engine hands them to a chat template.

As in vLLM, null content is empty text, parts are joined by line breaks, a tool call's arguments
are parsed, and a tool's result is a message of its own. A malformed value raises ValueError.
"""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any

from specjax.chat.fields import Fields
from specjax.io.cells import unpacked
from specjax.io.documents import Json
from specjax.io.ledger import Unusable

_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "ipython"), "tool"),
    "developer": "system",
}
_CALLS = ("function_call", "tool_call")  # ShareGPT's roles for a turn that is a call.
_THOUGHTS = ("thinking", "reasoning", "reasoning_text", "summary_text")
_MEDIA = ("image", "audio", "video", "file")
_BILLING = "x-anthropic-billing-header"  # A system block that differs each time. vLLM drops it.
_LITELLM_MARKS = ("(litellm_truncated skipped ", "redacted-by-litellm")


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(str(key).lower() in ("role", "from") for key in value)


def require_whole(text: str) -> str:
    if any(mark in text for mark in _LITELLM_MARKS):
        raise Unusable(
            "LiteLLM shortened or redacted its text (see MAX_STRING_LENGTH_PROMPT_IN_DB)"
        )
    if len(text) == 2051 and text[1024:1027] == "...":
        raise Unusable("SGLang shortened its text (give it --log-requests-level=3)")
    return text


def _listed(value: Any) -> list[Any]:
    value = unpacked(value, strict=True)
    return value if isinstance(value, list) else [value] if value else []


def _call(call: Any) -> Json:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError("a tool call needs a function's name")
    arguments = unpacked(function.get("arguments") or function.get("input") or {})
    label = call.get("call_id") or call.get("id")
    body = {"name": function["name"], "arguments": arguments}
    return {**({"id": label} if label else {}), "type": "function", "function": body}


def _function(tool: Json) -> Json:
    """Templates print the keys in their order, so an API's are put in vLLM's."""
    if not tool.keys() & {"type", "input_schema"}:
        return tool
    given = {"parameters" if key == "input_schema" else key: part for key, part in tool.items()}
    ordered = dict.fromkeys(("name", "description", "parameters")) | given
    return {
        key: part
        for key, part in ordered.items()
        if part is not None and key not in ("type", "cache_control")
    }


def _as_message(item: Any) -> Any:
    """The Responses API has items for what others keep within a message."""
    if not isinstance(item, dict) or is_message(item):
        return item
    match item.get("type"):
        case "function_call" | "custom_tool_call":
            return {"role": "assistant", "tool_calls": [item]}
        case "function_call_output" | "custom_tool_call_output":
            label = item.get("call_id")
            return {"role": "tool", "content": item.get("output"), "tool_call_id": label}
        case "reasoning":
            parts = _listed(item.get("content") or item.get("summary"))
            thoughts = [part | {"type": "reasoning"} for part in parts if isinstance(part, dict)]
            return {"role": "assistant", "content": thoughts}
        case str(kind):
            raise Unusable(f"it has an item of type {kind:.40}, which only its server can read")
    return item


@dataclasses.dataclass
class _Content:
    texts: list[str] = dataclasses.field(default_factory=list)
    thoughts: list[str] = dataclasses.field(default_factory=list)
    calls: list[Json] = dataclasses.field(default_factory=list)
    results: list[Json] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class MessageReader:
    # Keeps what no text model could read: a cache's log must still tell such prompts apart.
    keep_opaque: bool = False
    unread: list[str] = dataclasses.field(default_factory=list)
    between_parts: str = "\n"

    def answer(self, turns: Iterable[Any]) -> list[Json]:
        """A response's parts are pieces of one text, with nothing between them."""
        return dataclasses.replace(self, between_parts="").messages(turns)

    def messages(self, turns: Iterable[Any]) -> list[Json]:
        """Items of the Responses API that make up one turn of the assistant become one message."""
        messages: list[Json] = []
        for turn in turns:
            for message in self._read(_as_message(turn)):
                last = messages[-1] if messages else {}
                is_item = not is_message(turn)
                follows_item = not last.get("content") and turn.get("type") == "message"
                joins = last.get("role") == message["role"] == "assistant"
                clashes = "reasoning_content" in last and "reasoning_content" in message
                if joins and (is_item or follows_item) and not clashes:
                    calls = [*last.get("tool_calls", ()), *message.get("tool_calls", ())]
                    last |= {key: value for key, value in message.items() if value}
                    last |= {"tool_calls": calls} if calls else {}
                else:
                    messages.append(message)
        return messages

    def system(self, value: Any) -> Json:
        """Anthropic's blocks are joined by nothing, as vLLM joins them."""
        texts = self._content(value).texts
        kept = [text for text in texts if not text.startswith(_BILLING)]
        return {"role": "system", "content": "".join(kept)}

    def tools(self, value: Any) -> list[Json] | None:
        """In the form of OpenAI's chat API, given that, a bare function, or Anthropic's."""
        tools = []
        for tool in map(unpacked, _listed(value)):
            if not isinstance(tool, dict):
                raise ValueError("tools must be a list of objects")
            if "function" in tool:
                tools.append(tool)
            elif tool.get("type", "function") in ("function", "custom") or "parameters" in tool:
                tools.append({"type": "function", "function": _function(tool)})
            else:  # One of the provider's own, whose description the log lacks.
                self.unread.append(f"tools.{tool['type']}")
        return tools or None

    def _content(self, content: Any) -> _Content:
        found = _Content()
        for part in content if isinstance(content, list) else [content]:
            if isinstance(part, dict):
                self._add_part(part, found)
            elif isinstance(part, str):
                found.texts.append(require_whole(part))
            elif part is not None:
                raise ValueError("a message needs content that is text")
        return found

    def _add_part(self, part: Json, found: _Content) -> None:
        kind = str(part.get("type", "text"))
        text = part.get("text", part.get(kind))
        if kind == "tool_use":
            found.calls.append(_call(part))
        elif kind == "tool_result":
            result = {"content": part.get("content"), "tool_call_id": part.get("tool_use_id")}
            found.results += self._read({"role": "tool", **result})
        elif isinstance(text, str) and not any(medium in kind for medium in _MEDIA):
            (found.thoughts if kind in _THOUGHTS else found.texts).append(require_whole(text))
        elif kind == "redacted_thinking":
            self.unread.append(f"content.{kind}")
        elif self.keep_opaque:
            self.unread.append(f"content.{kind}")
            found.texts.append(hashlib.sha256(repr(part).encode()).hexdigest()[:16])
        else:
            raise Unusable(f"it has a part of type {kind:.40}, and the target reads only text")

    def _read(self, turn: Any) -> Iterator[Json]:
        fields = Fields(turn if isinstance(turn, dict) else {})
        role = fields.take("role", "from")
        if not isinstance(role, str):
            raise ValueError("a message needs a role and content")
        role = role.strip().lower()
        content = fields.take("content", "value", "text", "refusal")
        calls = fields.take("tool_calls", "function_call")
        if role in _CALLS:
            role, content, calls = "assistant", None, content
        role = _ROLES.get(role, role)
        if role not in ("system", "user", "assistant", "tool") and not self.keep_opaque:
            raise Unusable(f"its role {role!r:.30} is none of system, user, assistant and tool")
        if role == "tool" and not isinstance(content, str | None) and not _is_parts(content):
            content = json.dumps(content, ensure_ascii=False, default=str)  # It may be any JSON.
        found = self._content(content)

        message: Json = {"role": role, "content": self.between_parts.join(found.texts)}
        names = ("reasoning_content", "reasoning", "thinking")
        stated = [fields.take(name) for name in names if isinstance(fields.peek(name), str)]
        if thought := next(iter(stated), "\n".join(found.thoughts)):
            message["reasoning_content"] = thought
        if calls := [*found.calls, *map(_call, _listed(calls))]:
            message["tool_calls"] = calls
        message |= {key: fields.take(key) for key in ("name", "tool_call_id") if key in fields}
        fields.discard("prefix", "partial")  # They mark a prefill, which `is_prefill` tells.
        self.unread += (f"messages.{name}" for name in fields.unread())
        yield from found.results
        if found.texts or found.calls or not found.results:
            yield message


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and "type" in part and ("text" in part or "source" in part)
        for part in content
    )


def is_prefill(turn: Any) -> bool:
    """Mistral's and DeepSeek's APIs mark the message with `prefix`, and Kimi's with `partial`."""
    return isinstance(turn, dict) and bool(turn.get("prefix") or turn.get("partial"))


def read_message(turn: Any) -> Json:
    return MessageReader().messages([turn])[-1]
