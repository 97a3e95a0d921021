"""The shapes in which a row holds its prompt. A new shape is a row of `SHAPES`."""

import dataclasses
import itertools
import re
from collections.abc import Callable
from typing import Any

from specjax.chat.answers import Response, turns_of
from specjax.chat.fields import Fields, is_filled, whole_numbers
from specjax.chat.messages import MessageReader, is_message, is_prefill, require_whole
from specjax.chat.records import OPEN, Dialogue, Tokens
from specjax.chat.settings import TEMPLATE_FIELDS, read_template_options
from specjax.io.cells import unpacked, with_messages
from specjax.io.documents import Json
from specjax.io.ledger import Unusable

ANSWER_IDS = ("output_token_ids", "completion_token_ids", "output_ids", "token_ids")
MASKS = ("loss_mask", "assistant_masks", "completion_mask")
_COMPLETIONS_ROUTE = re.compile(r".*(?<!chat)/(completions|generate)/?|a?text_completion")
_RESPONSES_ROUTE = re.compile(r"(.*/|a)?responses/?")
_ANTHROPIC_ROUTE = re.compile(r".*/v1/messages/?|anthropic_messages")


@dataclasses.dataclass
class LoggedRow:
    """One request as it is being read."""

    fields: Fields
    response: Response
    reader: MessageReader
    is_call: bool  # Its prompt came from within a wrapper, so it is a call of an API.
    of_cache: bool  # See `reading.read_conversations`.

    def route_is(self, pattern: re.Pattern[str]) -> bool:
        routes = (self.fields.given.get(key) for key in ("url", "path", "endpoint", "call_type"))
        return any(pattern.fullmatch(route) for route in routes if isinstance(route, str))

    @property
    def is_completion(self) -> bool:
        return self.response.api in ("completions", "sglang") or self.route_is(_COMPLETIONS_ROUTE)

    def is_the_response(self, message: Json) -> bool:
        """Some gateways append the answer to the request's messages, and log the response too."""
        reader = MessageReader(keep_opaque=True)
        return any(
            read(turns_of(choice)) == [message]
            for choice in self.response.choices
            for read in (reader.messages, reader.answer)
        )


Shape = Callable[[Any, LoggedRow], Dialogue | Tokens]


def _dialogue(value: Any, row: LoggedRow) -> Dialogue:
    """Of one user turn, several, or messages."""
    value = with_messages(value) if isinstance(value, str) else value
    turns = value if isinstance(value, list) else [value]
    if not all(isinstance(turn, str | dict) for turn in turns):
        raise ValueError(f"the prompt must be text or messages, not {value!r:.40}")
    messages: list[Json] = []
    for is_text, run in itertools.groupby(turns, lambda turn: isinstance(turn, str)):
        if not is_text:
            messages += row.reader.messages(run)
            continue
        for text in run:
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
        if continues or not row.is_the_response(dialogue[-1]):
            dialogue.prefill, dialogue.generation_prompt = dialogue.pop(), True
    elif continues:
        row.fields.add("continue_final_message", True)
    return dialogue


def _raw(text: str, row: LoggedRow) -> Dialogue:
    if not (text or row.of_cache):
        raise Unusable("the prompt is empty")
    dialogue = Dialogue([{"role": "user", "content": require_whole(text)}])
    dialogue.raw, dialogue.special_tokens = True, row.fields.take_switch("add_special_tokens")
    return dialogue


def _listed(value: Any, row: LoggedRow) -> Dialogue:
    dialogue = _dialogue(unpacked(value, strict=True), row)
    # LiteLLM logs the prompt of a completion as a message.
    is_text = row.is_completion and len(dialogue) == 1
    return _raw(dialogue[0]["content"], row) if is_text else dialogue


def _input(value: Any, row: LoggedRow) -> Dialogue | Tokens:
    """The Responses API's conversation, or a column of text or ids."""
    has_own_keys = row.fields.given.keys() & {"instructions", "max_output_tokens"}
    is_routed = row.response.api == "responses" or row.route_is(_RESPONSES_ROUTE)
    if row.is_call or has_own_keys or is_routed:
        is_items = isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*['"]type['"]""", value)
        return _dialogue(unpacked(value) if is_items else value, row)
    return _prompt(value, row)


def _prompt(value: Any, row: LoggedRow) -> Dialogue | Tokens:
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


def _alpaca(value: Any, row: LoggedRow) -> Dialogue:
    instances = unpacked(row.fields.take("instances"))
    if isinstance(instances, list) and instances and isinstance(instances[0], dict):
        for name, part in instances[0].items():
            row.fields.add(name, part)
    extra = str(row.fields.take("input", "context") or "")
    joins = isinstance(value, str) and extra.strip()
    return _dialogue("\n\nInput:\n".join(filter(None, (value, extra))) if joins else value, row)


def _tokens(value: Any, row: LoggedRow) -> Tokens:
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
    if fields.peek(*MASKS) is not None:
        marks = [mark != 0 for mark in column(*MASKS)]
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
    fields.discard(*TEMPLATE_FIELDS, *(SHAPES.keys() - ANSWER_IDS))  # The ids have all that.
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


def prompt_key(fields: Fields, of_cache: bool) -> str:
    present = [key for key in (_IDS_FIRST if of_cache else SHAPES) if key in fields.given]
    if not present:
        raise ValueError(f"it has no prompt under any of the keys {', '.join(SHAPES)}")

    def holds_a_prompt(key: str) -> bool:  # The Responses API has objects called text and prompt.
        value = fields.given[key]
        return is_filled(value) and (not isinstance(value, dict) or is_message(value))

    return next(filter(holds_a_prompt, present), present[0])


def several_prompts(value: Any, key: str) -> list[Any]:
    """Lists of ids, or texts where one text is expected. Empty if `value` is one prompt."""
    shape = SHAPES[key][1]
    if shape is _tokens and isinstance(value, str) and re.match(r"\s*\[\s*\[", value):
        value = unpacked(value, strict=True)
    if shape is _listed or not isinstance(value, list):
        return []
    kind = list if shape is _tokens else str | list
    return value if all(isinstance(item, kind) for item in value) else []
