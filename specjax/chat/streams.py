"""A response that was logged as it streamed, gathered into the object that its API would return."""

import json
import re
from typing import Any

from specjax.io.documents import Json

_OPENS = re.compile(r"(\s*(:|event:|id:|retry:).*\n)*+\s*data: ?\{")
_DATA = re.compile(r"^data: ?(\{.*)", re.MULTILINE)
# Keys whose value comes in pieces, and lists whose items do.
_PIECES = ("content", "text", "reasoning", "reasoning_content", "thinking", "refusal")
_GROWING = (*_PIECES, "arguments", "partial_json", "token_ids")
_INDEXED = ("choices", "tool_calls", "blocks")


def events_of(logged: Any) -> list[Json]:
    """Of a body of server-sent events, or of a list of chunks. Empty if it is neither."""
    if isinstance(logged, list):
        is_stream = all(isinstance(item, dict) for item in logged) and any(
            item.get("choices") or item.get("type") in ("message_start", "response.created")
            for item in logged
        )
        return logged if is_stream else []
    if not (isinstance(logged, str) and _OPENS.match(logged)):
        return []
    events = []
    for data in _DATA.findall(logged):
        try:
            events.append(json.loads(data))
        except ValueError:  # Text after a damaged event would have a hole in it.
            return events or [{}]
    return events


def _merge(whole: Json, piece: Json) -> None:
    for key, value in piece.items():
        if value is None:
            whole.setdefault(key, None)
        elif key in _INDEXED:
            items = whole[key] = whole.get(key) or []
            for place, item in enumerate(value):
                index = item.get("index", place)
                if not any(known["index"] == index for known in items):
                    items.append({"index": index})
                _merge(next(known for known in items if known["index"] == index), item)
        elif isinstance(value, dict):
            name = "message" if key == "delta" else key
            whole[name] = whole.get(name) or {}
            _merge(whole[name], value)
        elif key in _GROWING and whole.get(key):
            whole[key] = whole[key] + value
        elif value or not whole.get(key):  # An empty value undoes no earlier one.
            whole[key] = value


def _openai(events: list[Json]) -> Json:
    whole: Json = {}
    for event in events:
        _merge(whole, event)
    for choice in whole["choices"]:
        choice["finish_reason"] = choice.get("finish_reason") or "abort"
    return whole


def _anthropic(events: list[Json]) -> Json:
    whole: Json = {}
    for event in events:
        if "index" not in event:
            _merge(whole, event.get("message") or event.get("delta") or {})
        elif part := event.get("content_block") or event.get("delta"):
            typed = {k: v for k, v in part.items() if k != "type" or "content_block" in event}
            _merge(whole, {"blocks": [typed | {"index": event["index"]}]})
    blocks = [
        block | {"input": block["partial_json"]} if block.get("partial_json") else block
        for block in whole.pop("blocks", ())
    ]
    reason = whole.get("stop_reason") or "abort"
    return whole | {"type": "message", "content": blocks, "stop_reason": reason}


def gathered(events: list[Json]) -> Json:
    """A stream that ends with no finish reason was aborted. Of an unknown one, its last event."""
    if any(event.get("choices") for event in events):
        return _openai(events)
    if any(event.get("type") == "message_start" for event in events):
        return _anthropic(events)
    # The Responses API ends with the whole response, and each of SGLang's events has all so far.
    last = events[-1]
    return last["response"] if isinstance(last.get("response"), dict) else last
