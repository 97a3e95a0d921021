"""Makes conversations of a row: the one reader of requests, for corpora and for caches."""

import dataclasses
import datetime
import re
from collections.abc import Iterator
from typing import Any

from specjax.chat.answers import (
    ANSWER_KEYS,
    Response,
    read_choice,
    read_response,
    take_finish,
    take_plain_answer,
)
from specjax.chat.fields import Fields, field_name, unwrapped, whole_numbers
from specjax.chat.messages import MessageReader, is_message
from specjax.chat.records import OPEN, Conversation, Dialogue, LoggedAnswer, Tokens
from specjax.chat.settings import lift_options, read_arrival, read_settings
from specjax.chat.shapes import ANSWER_IDS, MASKS, SHAPES, LoggedRow, prompt_key, several_prompts
from specjax.io.documents import Json
from specjax.io.ledger import Unusable

_TASK_KEYS = ("task", "category")
_ID_KEYS = ("conversation_id", "session_id", "thread_id")
# In a call with several prompts, a list under one of these has an item for each.
_PER_PROMPT = (
    *(*ANSWER_KEYS, *ANSWER_IDS, *MASKS, *_TASK_KEYS, "labels", "attention_mask"),
    *("sampling_params", "lora_path", "extra_key", "cache_salt"),
)
SEPARATE_PROMPTS = "a list of separate prompts"  # A shape that a data set may have meant as turns.
_API_SHAPES = {"anthropic": "Anthropic messages", "sglang": "SGLang"}


class NoRequest(Unusable):
    """A row of a server's or gateway's log that stands for no request to the model."""


def _require_a_request(fields: Fields) -> None:
    given = fields.given
    if str(given.get("event")).startswith("request.received"):
        raise NoRequest("it is SGLang's note of an arrival; a request is read where it finishes")
    if "call_type" in given and str(given.get("cache_hit")).lower() == "true":
        raise NoRequest("LiteLLM answered it from its own cache")
    if re.search("embedding|rerank|moderation|image|speech|transcr", str(given.get("call_type"))):
        raise NoRequest("its call_type generates no text")


def _answered(
    content: Dialogue | Tokens, row: LoggedRow, has_stop_strings: bool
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
        is_transcript = row.is_the_response(content[-1]) if choices else not row.of_cache
        if is_transcript and not choices:
            ending = take_finish(fields)
            is_told = ending["finish_reason"] is not None
            yield content, read_choice(ending, row.reader, False) if is_told else None
            return
        content = content.with_messages(content[:-1]) if is_transcript else content

    if row.of_cache:
        fields.discard(*ANSWER_KEYS, *ANSWER_IDS, "finish_reason", "stop_reason", "echo")
        choices = ()
    elif not choices:
        plain = take_plain_answer(fields)
        if isinstance(content, Tokens) and (ids := fields.take(*ANSWER_IDS)) is not None:
            plain = (plain or take_finish(fields)) | {"token_ids": ids}
        choices = (plain,) if plain else ()
        has_stop_strings = False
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


def _separated(values: Json, count: int, index: int) -> Json:
    """Of a call that has several prompts, what belongs to one."""
    own = {
        name: values[name][index]
        for name in _PER_PROMPT
        if isinstance(values.get(name), list) and len(values[name]) == count
    }
    return unwrapped(values | own)


def _read(row: LoggedRow, key: str, where: str, default_task: str) -> list[Conversation]:
    fields, response = row.fields, row.response
    shape, read = SHAPES[key]
    fields.discard(key)
    lift_options(fields)
    task, label = (str(fields.take(*keys) or "").strip() for keys in (_TASK_KEYS, _ID_KEYS))
    settings = read_settings(fields)
    settings = dataclasses.replace(settings, model=settings.model or response.model)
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
    if len(answered) > 1 or row.of_cache:
        fields.discard("n")
    unread = tuple(dict.fromkeys([*fields.unread(), *row.reader.unread]))
    ids = whole_numbers(response.prompt_ids, "prompt_token_ids") if response.prompt_ids else None
    return [
        Conversation(
            whole,
            shape=_API_SHAPES.get(response.api, shape),
            task=task or default_task,
            where=where,
            label=label,
            settings=settings,
            arrival=arrival,
            last_answer=answer,
            choice=choice,
            unread=unread,
            prompt_ids=ids,
            prompt_tokens=response.prompt_tokens,
            failed=response.failed,
        )
        for choice, (whole, answer) in enumerate(answered)
    ]


def read_conversations(
    row: Any, where: str, default_task: str = "", *, of_cache: bool = False
) -> list[Conversation]:
    """One for each of the row's prompts and each answer to it.

    Raises ValueError for a malformed row, and Unusable for one with nothing to train on.

    A prefix cache's log (`of_cache`) is read without its answers, and each row is a request as the
    engine got it: bare text has its template already, and the last message is part of the prompt.
    """
    if not isinstance(row, dict) or (is_message(row) and "content" in row):
        is_turns = isinstance(row, list) and not all(isinstance(item, int) for item in row)
        bare = read_conversations({"turns" if is_turns else "prompt": row}, where, default_task)
        return [conversation._replace(shape="bare") for conversation in bare]
    fields = Fields(unwrapped(row))
    _require_a_request(fields)
    response = read_response(fields)
    if of_cache and response.failed:
        raise NoRequest("its request was rejected or failed")
    if of_cache and response.prompt_ids:
        fields.given["prompt_token_ids"] = response.prompt_ids
    key = prompt_key(fields, of_cache)
    is_call = "proxy_server_request" in row or key not in map(field_name, row)

    def logged(own_fields: Fields, own_response: Response) -> LoggedRow:
        return LoggedRow(own_fields, own_response, MessageReader(of_cache), is_call, of_cache)

    if not (prompts := several_prompts(fields.given[key], key)):
        return _read(logged(fields, response), key, where, default_task)
    if len(prompts) > 1:  # These are of all together.
        response = response._replace(prompt_ids=None, prompt_tokens=None)
    conversations, each = [], len(response.choices) // len(prompts)
    for index, prompt in enumerate(prompts):
        own = Fields(_separated(fields.given, len(prompts), index) | {key: prompt})
        if response.api:
            own.discard(*ANSWER_KEYS, "choices")
        choices = response.choices[index * each : (index + 1) * each]
        part = logged(own, response._replace(choices=choices))
        place = f"{where}, prompt {index + 1}" if len(prompts) > 1 else where
        conversations += _read(part, key, place, default_task)
    if len(prompts) == 1 or is_call or part.is_completion:
        return conversations
    return [conversation._replace(shape=SEPARATE_PROMPTS) for conversation in conversations]
