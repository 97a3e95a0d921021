"""Tells the shape of a row and makes conversations of it. A new shape is a row of `SHAPES`."""

import dataclasses
import datetime
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

from specjax.chat.answers import (
    ANSWER_KEYS,
    Response,
    read_choice,
    read_response,
    take_plain_answer,
)
from specjax.chat.fields import Fields, is_filled, unwrapped, whole_numbers
from specjax.chat.messages import MessageReader, is_message, is_prefill, require_whole
from specjax.chat.records import OPEN, Conversation, Dialogue, LoggedAnswer, Tokens
from specjax.chat.settings import (
    TEMPLATE_FIELDS,
    lift_options,
    read_arrival,
    read_settings,
    read_template_options,
)
from specjax.io.cells import unpacked, with_messages
from specjax.io.documents import Json
from specjax.io.ledger import Unusable

_ANSWER_IDS = ("output_token_ids", "completion_token_ids", "output_ids", "token_ids")
_MASKS = ("loss_mask", "assistant_masks", "completion_mask")
_TASK_KEYS = ("task", "category")
_ID_KEYS = ("conversation_id", "session_id", "thread_id")
# In a call with several prompts, a list under one of these has an item for each.
_PER_PROMPT = (
    *(*ANSWER_KEYS, *_ANSWER_IDS, *_MASKS, *_TASK_KEYS, "labels", "attention_mask"),
    *("sampling_params", "lora_path", "extra_key", "cache_salt"),
)
SEPARATE_PROMPTS = "a list of separate prompts"  # A shape that a data set may have meant as turns.
_COMPLETIONS_ROUTE = re.compile(r".*(?<!chat)/(completions|generate)/?|a?text_completion")
_ANTHROPIC_ROUTE = re.compile(r".*/v1/messages/?|anthropic_messages")


class NoRequest(Unusable):
    """A row of a server's or gateway's log that stands for no request to the model."""


@dataclasses.dataclass
class _Row:
    fields: Fields
    response: Response
    reader: MessageReader
    is_call: bool  # Its prompt came from within a wrapper, so it is a call of an API.
    of_cache: bool

    def route_is(self, pattern: re.Pattern[str]) -> bool:
        routes = (self.fields.given.get(key) for key in ("url", "path", "endpoint", "call_type"))
        return any(pattern.fullmatch(route) for route in routes if isinstance(route, str))

    @property
    def is_completion(self) -> bool:
        return self.response.api in ("completions", "sglang") or self.route_is(_COMPLETIONS_ROUTE)


Shape = Callable[[Any, _Row], Dialogue | Tokens]


def _dialogue(value: Any, row: _Row) -> Dialogue:
    """Of one user turn, several, or messages."""
    value = with_messages(value) if isinstance(value, str) else value
    turns = value if isinstance(value, list) else [value]
    if not all(isinstance(turn, str | dict) for turn in turns):
        raise ValueError(f"the prompt must be text or messages, not {value!r:.40}")
    messages: list[Json] = []
    for is_text, run in itertools.groupby(turns, lambda turn: isinstance(turn, str)):
        if not is_text:
            messages += row.reader.messages(run)
        for text in run if is_text else ():
            asked = row.reader.messages([{"role": "user", "content": text}])
            messages += [OPEN, *asked] if messages else asked
    asks = any(m["role"] == "user" and m["content"].strip() for m in messages)
    if not (asks or (row.of_cache and messages)):
        raise Unusable("the prompt is empty")
    system = row.fields.take("system", "system_prompt", "instructions")
    if system is not None:
        blocks = unpacked(system) if re.match(r"\s*\[\s*\{", str(system)) else system
        opening = row.reader.system(blocks)
        if messages[0]["role"] != "system" or (row.is_call and messages[0] != opening):
            messages.insert(0, opening)
        elif messages[0] != opening:
            row.fields.add("system", system)
    dialogue = Dialogue(messages, row.reader.tools(row.fields.take("tools", "functions")))
    read_template_options(row.fields, dialogue)

    is_anthropic = row.response.api == "anthropic" or row.route_is(_ANTHROPIC_ROUTE)
    continues = row.fields.take_switch("continue_final_message") or is_prefill(turns[-1])
    if dialogue[-1]["role"] == "assistant" and (continues or is_anthropic):
        if continues or not _is_the_response(dialogue[-1], row):
            dialogue.prefill, dialogue.generation_prompt = dialogue.pop(), True
    elif continues:
        row.fields.add("continue_final_message", True)
    return dialogue


def _is_the_response(message: Json, row: _Row) -> bool:
    """Some gateways append the answer to the request's messages, and log the response as well."""
    answers = (read_choice(c, MessageReader(True), False).messages for c in row.response.choices)
    return [message] in answers


def _raw(text: str, row: _Row) -> Dialogue:
    if not (text or row.of_cache):
        raise Unusable("the prompt is empty")
    dialogue = Dialogue([{"role": "user", "content": require_whole(text)}])
    dialogue.raw, dialogue.special_tokens = True, row.fields.take_switch("add_special_tokens")
    return dialogue


def _listed(value: Any, row: _Row) -> Dialogue:
    dialogue = _dialogue(unpacked(value, strict=True), row)
    # LiteLLM logs the prompt of a completion as a message.
    is_text = row.is_completion and len(dialogue) == 1
    return _raw(dialogue[0]["content"], row) if is_text else dialogue


def _input(value: Any, row: _Row) -> Dialogue | Tokens:
    """The Responses API's conversation, or a column of text or ids."""
    if row.is_call or row.response.api == "responses" or "instructions" in row.fields:
        is_items = isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*['"]type['"]""", value)
        return _dialogue(unpacked(value) if is_items else value, row)
    return _prompt(value, row)


def _prompt(value: Any, row: _Row) -> Dialogue | Tokens:
    """A completion's text or token ids; in a data set, a user turn."""
    if isinstance(value, list) and value and isinstance(value[0], int):
        return _tokens(value, row)
    value = with_messages(value) if isinstance(value, str) else value
    is_chat = row.fields.peek("system", "system_prompt", "tools", "chat_template_kwargs")
    is_text = row.is_completion or (not is_chat and (row.is_call or row.of_cache))
    answered_as_chat = any("message" in choice for choice in row.response.choices)
    if isinstance(value, str) and is_text and not answered_as_chat:
        return _raw(value, row)
    return _dialogue(value, row)


def _alpaca(value: Any, row: _Row) -> Dialogue:
    instances = unpacked(row.fields.take("instances"))
    if isinstance(instances, list) and instances and isinstance(instances[0], dict):
        for name, part in instances[0].items():
            row.fields.add(name, part)
    extra = str(row.fields.take("input", "context") or "")
    joins = isinstance(value, str) and extra.strip()
    return _dialogue("\n\nInput:\n".join(filter(None, (value, extra))) if joins else value, row)


def _tokens(value: Any, row: _Row) -> Tokens:
    """A mask marks the assistant's tokens themselves, as labels other than −100 do."""
    fields, ids = row.fields, whole_numbers(value, "the prompt's token ids")
    if not (ids or row.of_cache):
        raise Unusable("the prompt is empty")

    def column(*names: str) -> list[int]:
        numbers = whole_numbers(fields.take(*names), f"the mask {names[0]}")
        if len(numbers) != len(ids):
            raise ValueError("the mask and the token ids differ in length")
        return numbers

    marks = None
    if fields.peek(*_MASKS) is not None:
        marks = [mark != 0 for mark in column(*_MASKS)]
        fields.discard("labels")
    elif isinstance(unpacked(fields.peek("labels")), list):
        marks = [label >= 0 for label in column("labels")]
    if "attention_mask" in fields:
        attended = column("attention_mask")
        if max(attended) > 1:
            raise Unusable("its attention_mask packs several sequences into one row")
        ids = list(itertools.compress(ids, attended))
        marks = marks and list(itertools.compress(marks, attended))
        if not ids:
            raise Unusable("its attention_mask hides every token")
    fields.discard(*TEMPLATE_FIELDS, *(SHAPES.keys() - _ANSWER_IDS))  # The ids have all that.
    if marks is None or row.of_cache:
        return Tokens(ids, [range(len(ids), len(ids))])
    marks[0] = False  # Nothing stands before the first token to draft it from.
    runs = (
        list(run) for marked, run in itertools.groupby(range(len(ids)), marks.__getitem__) if marked
    )
    if not (answers := [range(run[0], run[-1] + 1) for run in runs]):
        raise Unusable("its mask marks no token")
    return Tokens(ids, answers)


# The first of these keys that a row fills holds its prompt.
SHAPES: dict[str, tuple[str, Shape]] = {
    "messages": ("OpenAI messages", _listed),
    "conversations": ("ShareGPT", _listed),
    "conversation": ("ShareGPT", _listed),
    "turns": ("turns", _listed),
    "input_ids": ("token ids", _tokens),
    "prompt_token_ids": ("token ids", _tokens),
    "input_token_ids": ("token ids", _tokens),
    "prompt": ("one column", _prompt),
    "question": ("one column", _dialogue),
    "problem": ("one column", _dialogue),
    "instruction": ("Alpaca", _alpaca),
    "text": ("one column", _prompt),
    "token_ids": ("token ids", _tokens),
    "input": ("Responses input", _input),
    "tokens": ("token ids", _tokens),
}
# A cache's log is read by its ids if it has any, since those are what the engine hashed.
_IDS_FIRST = ("prompt_token_ids", "input_ids", "token_ids", "input_token_ids", *SHAPES)
_API_SHAPES = {"anthropic": "Anthropic messages", "sglang": "SGLang"}


def _prompt_key(fields: Fields, of_cache: bool) -> str:
    present = [key for key in (_IDS_FIRST if of_cache else SHAPES) if key in fields.given]
    if not present:
        raise ValueError(f"it has no prompt under any of the keys {', '.join(SHAPES)}")

    def holds_a_prompt(key: str) -> bool:  # The Responses API has objects called text and prompt.
        value = fields.given[key]
        return is_filled(value) and (not isinstance(value, dict) or is_message(value))

    return next(filter(holds_a_prompt, present), present[0])


def _require_a_request(fields: Fields) -> None:
    given = fields.given
    if str(given.get("event")).startswith("request.received"):
        raise NoRequest("it is SGLang's note of an arrival; a request is read where it finishes")
    if "call_type" in given and str(given.get("cache_hit")).lower() == "true":
        raise NoRequest("LiteLLM answered it from its own cache")
    if re.search("embedding|rerank|moderation|image|speech|transcr", str(given.get("call_type"))):
        raise NoRequest("its call_type generates no text")


def _answered(
    content: Dialogue | Tokens, row: _Row, has_stop_strings: bool
) -> Iterator[tuple[Dialogue | Tokens, LoggedAnswer | None]]:
    """The content with each answer that is logged beside it, or with a place for one."""
    fields, choices = row.fields, row.response.choices
    if isinstance(content, Tokens):
        if content.answers[-1]:
            yield content, None
            return
    elif OPEN in content:
        yield content.with_messages([*content, OPEN]), None
        return
    elif content[-1]["role"] == "assistant" and not content.prefill:
        is_transcript = _is_the_response(content[-1], row) if choices else not row.of_cache
        if is_transcript and not choices:
            yield content, None
            return
        content = content.with_messages(content[:-1]) if is_transcript else content

    if row.of_cache:
        fields.discard(*ANSWER_KEYS, *_ANSWER_IDS, "finish_reason", "stop_reason", "echo")
        choices = ()
    elif not choices:
        plain = take_plain_answer(fields)
        if isinstance(content, Tokens) and (ids := fields.take(*_ANSWER_IDS)) is not None:
            plain = (plain or {"finish_reason": fields.take("finish_reason")}) | {"token_ids": ids}
        choices, has_stop_strings = (plain,) if plain else (), False
    echoes = choices and isinstance(content, Dialogue) and fields.take_switch("echo")
    for choice in choices or [None]:
        answer = None if choice is None else read_choice(choice, row.reader, has_stop_strings)
        if isinstance(content, Tokens):
            yield content, answer
            continue
        said = answer.messages if answer and answer.messages else [OPEN]
        if echoes and (echoed := content[0] if content.raw else content.prefill) and said != [OPEN]:
            said[0]["content"] = said[0]["content"].removeprefix(echoed["content"])
        closing = [] if said[-1]["role"] == "assistant" else [OPEN]
        yield content.with_messages([*content, *said, *closing]), answer


def _is_batch(value: Any, shape: Shape) -> bool:
    """Whether it is several prompts: lists of ids, or texts where one text is expected."""
    if shape is _listed or not (isinstance(value, list) and value):
        return False
    return all(isinstance(item, list if shape is _tokens else str | list) for item in value)


def _separated(values: Json, key: str, count: int, index: int) -> Json:
    """One prompt of a call that has several, with what belongs to it."""
    own = {
        name: values[name][index]
        for name in (key, *_PER_PROMPT)
        if isinstance(values.get(name), list) and len(values[name]) == count
    }
    return unwrapped(values | own)


def read_conversations(
    row: Any, where: str, default_task: str = "", *, of_cache: bool = False
) -> Iterator[Conversation]:
    """One for each of the row's prompts and each answer to it.

    Raises ValueError for a malformed row, and Unusable for one with nothing to train on.

    A prefix cache's log (`of_cache`) is read without its answers, and each row is a request as the
    engine got it: bare text has its template already, and the last message is part of the prompt.
    """
    is_turns = isinstance(row, list) and not all(isinstance(item, int) for item in row)
    is_bare = not isinstance(row, dict) or (is_message(row) and "content" in row)
    given = {"turns" if is_turns else "prompt": row} if is_bare else row
    whole = Fields(unwrapped(given))
    _require_a_request(whole)
    key = _prompt_key(whole, of_cache)
    is_call = "proxy_server_request" in given or key not in Fields(given).given
    response = read_response(whole)
    if of_cache and response.prompt_ids:
        key = "prompt_token_ids"
        whole = Fields(whole.given | {key: response.prompt_ids})

    value = whole.given[key]
    is_batch = _is_batch(value, SHAPES[key][1])
    count = len(value) if is_batch else 1
    each = len(response.choices) // count
    for index in range(count):
        fields, own = whole, response
        if is_batch:
            fields = Fields(_separated(whole.given, key, count, index))
            fields.discard(*(ANSWER_KEYS if response.api else ()), "choices")
            own = response._replace(choices=response.choices[index * each : (index + 1) * each])
        parts = _Row(fields, own, MessageReader(of_cache), is_call, of_cache)
        place = where + f", prompt {index + 1}" * (count > 1)
        for conversation in _read(parts, key, place, default_task):
            shape = "bare" if is_bare else conversation.shape
            is_unsure = count > 1 and not (is_call or parts.is_completion or of_cache)
            yield conversation._replace(shape=SEPARATE_PROMPTS if is_unsure else shape)


def _read(row: _Row, key: str, where: str, default_task: str) -> list[Conversation]:
    fields, response = row.fields, row.response
    shape, read = SHAPES[key]
    fields.discard(key)
    lift_options(fields)
    task, label = (str(fields.take(*keys) or "").strip() for keys in (_TASK_KEYS, _ID_KEYS))
    settings = read_settings(fields)
    arrival = read_arrival(fields, response.created, response.latency)
    content = read(fields.given[key], row)
    if isinstance(content, Dialogue):
        shape = "completions" if content.raw else shape
        content.date = arrival.isoformat() if isinstance(arrival, datetime.datetime) else ""
    answered = list(_answered(content, row, bool(settings.stop)))
    chooses = settings.tool_choice not in (None, "required", {"type": "auto"}, {"type": "any"})
    if chooses and isinstance(content, Dialogue) and content.tools:
        fields.add("tool_choice", True)  # SGLang then shows the model fewer tools. vLLM does not.
    if "call_type" in fields.given:
        fields.discard("cache_key")  # Of LiteLLM's own cache.
    if len(answered) > 1 or (row.of_cache and "n" in fields):
        fields.discard("n")
    unread = tuple(dict.fromkeys([*fields.unread(), *row.reader.unread]))
    shape, task = _API_SHAPES.get(response.api, shape), task or default_task
    return [
        Conversation(whole, shape, task, where, label, settings, arrival, answer, choice, unread)
        for choice, (whole, answer) in enumerate(answered)
    ]
