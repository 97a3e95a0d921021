"""Tells the shape of a row and makes a conversation of it. A new shape is a row of `SHAPES`."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from specjax.chat.messages import read_message, read_tools, unpacked
from specjax.chat.template import Dialogue
from specjax.io.documents import Json
from specjax.io.ledger import Unusable
from specjax.io.rows import column_name

OPEN: Json = {"role": "assistant"}  # Stands in a dialogue for an answer that the log lacks.
_ANSWER_KEYS = ("response", "completion", "output", "answer")
_ANSWER_IDS = ("output_token_ids", "completion_token_ids", "output_ids", "token_ids")
_MASKS = ("loss_mask", "assistant_masks", "completion_mask")
_TASK_KEYS = ("task", "category")
_ID_KEYS = ("conversation_id", "session_id", "thread_id")


class Tokens(NamedTuple):
    ids: list[int]
    answers: list[range]  # Where the assistant speaks. One empty range at the end if it has yet to.


class Conversation(NamedTuple):
    content: Dialogue | Tokens
    shape: str
    task: str  # Its label, or the file's name if it has none.
    where: str  # The file and line, for messages.
    label: str  # The log's own id for the conversation, if any.


def _first(fields: Json, keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if fields.get(key) not in (None, "", [])), None)


def _logged_answer(fields: Json) -> list[Json]:
    """What stands beside a prompt: text, messages, or a chat completion as a gateway logs it."""
    answer = _first(fields, _ANSWER_KEYS)
    if isinstance(whole := unpacked(answer), dict) and isinstance(whole.get("choices"), list):
        answer = whole
    if isinstance(answer, dict) and (choices := answer.get("choices")):
        if not isinstance(choices, list):
            raise ValueError(f"choices must be a list, not {choices!r:.40}")
        answer = isinstance(choices[0], dict) and (
            choices[0].get("message") or choices[0].get("text")
        )
    if isinstance(answer, str):
        answer = {"role": "assistant", "content": answer, "reasoning": fields.get("reasoning")}
    turns = answer if isinstance(answer, list) else [answer]
    return [read_message(turn) for turn in turns if isinstance(turn, dict) and "role" in turn]


def _dialogue(value: Any, fields: Json) -> Dialogue:
    """Of one user turn, several, or messages."""
    turns = value if isinstance(value, list) else [value]
    if not all(isinstance(turn, str | dict) for turn in turns):
        raise ValueError(f"the prompt must be text or messages, not {value!r:.40}")
    messages: list[Json] = []
    for turn in turns:
        if isinstance(turn, str) and messages:
            messages.append(OPEN)
        messages.append(
            read_message({"role": "user", "content": turn} if isinstance(turn, str) else turn)
        )
    if not any(m["role"] == "user" and m["content"].strip() for m in messages):
        raise Unusable("the prompt is empty")
    if messages[-1]["role"] != "assistant":
        messages += (OPEN not in messages and _logged_answer(fields)) or [OPEN]
    system = _first(fields, ("system", "system_prompt"))
    if isinstance(system, str) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    switches = unpacked(fields.get("chat_template_kwargs"))
    thinking = (switches if isinstance(switches, dict) else fields).get("enable_thinking")
    tools = read_tools(_first(fields, ("tools", "functions")))
    return Dialogue(messages, tools, {"true": True, "false": False}.get(str(thinking).lower()))


def _listed(value: Any, fields: Json) -> Dialogue:
    return _dialogue(unpacked(value), fields)


def _prompt(value: Any, fields: Json) -> Dialogue | Tokens:
    """The completions API takes token ids under this key."""
    is_ids = isinstance(value, list) and value and isinstance(value[0], int)
    return (_tokens if is_ids else _dialogue)(value, fields)


def _alpaca(value: Any, fields: Json) -> Dialogue:
    if isinstance(instances := unpacked(fields.get("instances")), list) and instances:
        fields = fields | (instances[0] if isinstance(instances[0], dict) else {})
    extra = str(_first(fields, ("input", "context")) or "")
    joins = isinstance(value, str) and extra.strip()
    return _dialogue("\n\nInput:\n".join(filter(None, (value, extra))) if joins else value, fields)


def _integers(value: Any) -> list[int]:
    value = unpacked(value)
    try:
        items = value.replace(",", " ").strip("[]").split() if isinstance(value, str) else value
        numbers = [float(item) for item in items]
        if all(number.is_integer() for number in numbers):
            return list(map(int, numbers))
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"token ids and masks must be lists of whole numbers, not {value!r:.40}")


def _tokens(value: Any, fields: Json) -> Tokens:
    """A mask marks the assistant's tokens themselves, as labels other than −100 do."""
    ids = _integers(value)
    if not ids:
        raise Unusable("the prompt is empty")
    if (mask := _first(fields, _MASKS)) is not None:
        marks = [mark != 0 for mark in _integers(mask)]
    elif isinstance(labels := unpacked(fields.get("labels")), list):
        marks = [label >= 0 for label in _integers(labels)]
    else:
        beside = _first(fields, _ANSWER_IDS)
        answer = [] if beside is None or beside is value else _integers(beside)
        return Tokens(ids + answer, [range(len(ids), len(ids) + len(answer))])
    if len(marks) != len(ids):
        raise ValueError("the mask and the token ids differ in length")
    marks[0] = False  # Nothing stands before the first token to draft it from.
    runs = (
        list(run) for marked, run in itertools.groupby(range(len(ids)), marks.__getitem__) if marked
    )
    if not (answers := [range(run[0], run[-1] + 1) for run in runs]):
        raise Unusable("its mask marks no token")
    return Tokens(ids, answers)


# The first of these keys that a row fills holds its prompt.
SHAPES: dict[str, tuple[str, Callable[[Any, Json], Dialogue | Tokens]]] = {
    "messages": ("OpenAI messages", _listed),
    "conversations": ("ShareGPT", _listed),
    "conversation": ("ShareGPT", _listed),
    "turns": ("turns", _listed),
    "input_ids": ("token ids", _tokens),
    "prompt_token_ids": ("token ids", _tokens),
    "prompt": ("one column", _prompt),
    "question": ("one column", _dialogue),
    "problem": ("one column", _dialogue),
    "instruction": ("Alpaca", _alpaca),
    "text": ("one column", _dialogue),
    "token_ids": ("token ids", _tokens),
}


def read_conversation(row: Any, where: str, default_task: str) -> Conversation:
    """Raises ValueError for a malformed row, and Unusable for one with nothing to train on."""
    given = row if isinstance(row, dict) else {"prompt": row}
    fields = {column_name(key): value for key, value in given.items() if value is not None}
    for key in ("request", "body"):  # Gateways and batch files wrap the API call.
        if isinstance(inner := unpacked(fields.get(key)), dict):
            fields = inner | fields
    present = [key for key in SHAPES if fields.get(key) is not None]
    if not present:
        raise ValueError(f"it has no prompt under any of the keys {', '.join(SHAPES)}")
    key = next((key for key in present if fields[key] not in ("", [])), present[0])
    shape, read = SHAPES[key]
    task, label = (str(_first(fields, keys) or "").strip() for keys in (_TASK_KEYS, _ID_KEYS))
    content = read(fields[key], fields)
    return Conversation(
        content, shape if row is given else "bare", task or default_task, where, label
    )
