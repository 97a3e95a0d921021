"""Reads what a request asked for beside its prompt, and when it came."""

import contextlib
import datetime
import math
import re
from collections.abc import Callable
from typing import Any

from specjax.chat.fields import Fields, whole_numbers
from specjax.chat.records import Dialogue, RequestSettings
from specjax.io.cells import unpacked
from specjax.io.documents import Json
from specjax.io.rows import to_float


def _whole(value: Any) -> int:
    return value if type(value) is int else whole_numbers([value], "it")[0]


def _texts(value: Any) -> tuple[str, ...]:
    listed = unpacked(value)
    return tuple(map(str, listed)) if isinstance(listed, list) else (str(value),)


def _object(value: Any) -> Json:
    return dict(unpacked(value))


# For each of `RequestSettings`: how to read it, and its names in other APIs.
_SETTINGS: dict[str, tuple[Callable[[Any], Any], tuple[str, ...]]] = {
    "model": (str, ("model_name",)),
    "temperature": (to_float, ()),
    "top_p": (to_float, ()),
    "top_k": (_whole, ()),
    "min_p": (to_float, ()),
    "seed": (_whole, ("sampling_seed",)),
    "max_tokens": (_whole, ("max_completion_tokens", "max_output_tokens", "max_new_tokens")),
    "min_tokens": (_whole, ("min_new_tokens",)),
    "stop": (_texts, ("stop_sequences",)),
    "stop_token_ids": (lambda value: tuple(whole_numbers(value, "it")), ()),
    "ignore_eos": (lambda value: str(value).lower() in ("true", "1"), ()),
    "presence_penalty": (to_float, ()),
    "frequency_penalty": (to_float, ()),
    "repetition_penalty": (to_float, ()),
    "logit_bias": (_object, ()),
    "response_format": (_object, ()),
    "structured_outputs": (_object, ()),
    "tool_choice": (unpacked, ("function_call",)),
    "adapter": (str, ("lora_path", "lora_name")),
}
_BY_ALIAS = {alias: name for name, (_, aliases) in _SETTINGS.items() for alias in (name, *aliases)}


def read_settings(fields: Fields) -> RequestSettings:
    """A value of another type, such as a data set's `seed` text, remains unread."""
    found: Json = {}
    for alias in filter(_BY_ALIAS.__contains__, fields.names()):
        name = _BY_ALIAS[alias]
        with contextlib.suppress(ValueError, TypeError, OverflowError):
            value = _SETTINGS[name][0](fields.peek(alias))
            if name not in found or alias == "max_completion_tokens":  # It supersedes max_tokens.
                found[name] = value
            fields.discard(alias)
    salts = [str(fields.take(name)) for name in ("cache_salt", "extra_key") if name in fields]
    return RequestSettings(**found, cache_salt="\0".join(salts) or None)


# Fields that matter only until the prompt is tokens.
TEMPLATE_FIELDS = (
    *("system", "system_prompt", "instructions", "tools", "functions", "documents"),
    *("chat_template", "chat_template_kwargs", "enable_thinking", "reasoning_effort"),
    *("add_generation_prompt", "continue_final_message", "add_special_tokens"),
)
# Keywords that `apply_chat_template` would take for itself, or that we give it.
_RESERVED = re.compile(
    r"self|conversations?|messages|chat_template|tokenize|tokenizer_kwargs|padding|truncation|"
    r"max_length|return_\w+|strftime_now"
)
# What the Responses API and Anthropic's keep within objects, by the names of the chat API.
_NESTED: dict[str, dict[str, str | None]] = {
    "text": {"format": "response_format"},
    "reasoning": {"effort": "reasoning_effort", "summary": None},
    "output_config": {"effort": "reasoning_effort", "format": "response_format"},
    "thinking": {"type": "enable_thinking", "display": None},
}


def lift_options(fields: Fields) -> None:
    """Makes fields of the parts of objects that hold options."""
    for outer in filter(fields.__contains__, _NESTED):
        if isinstance(options := unpacked(fields.peek(outer)), dict):
            fields.discard(outer)
            for key, value in options.items():
                name = _NESTED[outer].get(key, f"{outer}.{key}")
                if name and value != {"type": "text"}:
                    fields.add(name, value != "disabled" if name == "enable_thinking" else value)
    keywords = unpacked(fields.peek("chat_template_kwargs"), strict=True)
    if isinstance(keywords, dict):
        own = ("tools", "enable_thinking", "add_generation_prompt", "continue_final_message")
        fields.discard("chat_template_kwargs")
        others: Json = {}
        for key, value in keywords.items():
            if key in own:
                fields.add(key, value)
            elif _RESERVED.fullmatch(str(key)):
                fields.add(f"chat_template_kwargs.{key}", value)
            elif value is not None:
                others[str(key)] = value
        fields.add("chat_template_kwargs", others)


def read_template_options(fields: Fields, dialogue: Dialogue) -> None:
    """As vLLM passes them to the template. `lift_options` comes first."""
    if isinstance(fields.peek("chat_template_kwargs"), dict):
        dialogue.keywords = dict(fields.take("chat_template_kwargs"))
    dialogue.thinking = fields.take_switch("enable_thinking")
    if "documents" in fields:
        dialogue.keywords["documents"] = unpacked(fields.take("documents"), strict=True)
    if (effort := fields.take("reasoning_effort")) is not None:
        dialogue.keywords["reasoning_effort"] = effort
        dialogue.thinking = effort != "none" if dialogue.thinking is None else dialogue.thinking
    dialogue.generation_prompt = fields.take_switch("add_generation_prompt") is not False
    dialogue.special_tokens = fields.take_switch("add_special_tokens")


# The surest come first: a bare "time" may be a latency.
_TIMES = (
    *("arrival_time", "arrival", "arrived_at", "starttime", "start_time", "timestamp"),
    *("created_at", "created", "datetime", "date", "time", "ts", "t"),
)
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_TIME = re.compile(rf"({'|'.join(_TIMES)})(?:_({'|'.join(_PER_SECOND)}))?")
_UNIX = (9.4e8, 4.2e9)  # The years 2000 to 2100, in seconds.


def _moment(value: Any, unit: str | None = None) -> datetime.datetime | float | None:
    if isinstance(value, datetime.datetime):
        return value
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        number = to_float(value)
        if not math.isfinite(number):  # NaN is how tables spell a missing value.
            return None
        for seconds in (number / count for count in _PER_SECOND.values()):
            if _UNIX[0] <= seconds <= _UNIX[1]:
                return datetime.datetime.fromtimestamp(seconds, datetime.UTC)
        return number / _PER_SECOND[unit or "s"]
    with contextlib.suppress(ValueError):
        text = str(value).strip().removesuffix(" UTC").replace("/", "-")
        return datetime.datetime.fromisoformat(text)
    return None


def read_arrival(
    fields: Fields, created: Any = None, latency: float = 0.0
) -> datetime.datetime | float | None:
    """The row's time, less the `latency` if it is written at the end; or when it was `created`."""
    columns = sorted(
        filter(None, map(_TIME.fullmatch, fields.given)), key=lambda m: _TIMES.index(m[1])
    )
    moments = (_moment(fields.given[column[0]], column[2]) for column in columns)
    moment = next((moment for moment in moments if moment is not None), None)
    if isinstance(moment, datetime.datetime):
        return moment - datetime.timedelta(seconds=latency)
    return _moment(created) if moment is None and created else moment
