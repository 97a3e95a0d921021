"""The fields of a row or a message, and a record of which were read.

Whatever is neither read nor listed in `INERT` is reported, so a field that an API gains tomorrow
is named in a notice rather than dropped.
"""

import contextlib
import functools
import re
from collections.abc import Mapping
from typing import Any

from specjax.io.cells import unpacked
from specjax.io.documents import Json
from specjax.io.rows import column_name

# Objects whose fields count as the row's own: of gateways and OpenAI's batch files, of Anthropic's,
# of LiteLLM, of SGLang, and of OpenAI's client.
WRAPPERS = (
    *("request", "body", "params", "proxy_server_request", "model_parameters"),
    *("obj", "sampling_params", "extra_body"),
)
_FREE_TEXT = (
    *("prompt", "question", "problem", "instruction", "text", "input", "context"),
    *("response", "completion", "output", "answer"),
)

# Fields that change neither the prompt, the answer nor the cache's key.
INERT = re.compile(
    r"""
    # Names, labels and bookkeeping.
    (?!previous_|lora_|adapter_|prompt_id|.*token_id)(\w+_)?(id|uuid|index)|rid|idx|unnamed_\d+|\d*|
    model_group|type|request_type|tenant|user|end_user|(litellm_)?metadata|tags?|
    source|dataset|split|lang(uage)?|reference|difficulty|object|event|level|
    # Times, sizes and costs.
    t|ts|date|\w*time(stamp)?(_[a-z]{1,12})?|(created|arrived|completed)(_at)?|
    \w*(latency|duration|ttft|tpot)\w*|usage|spend|\w*cost\w*|
    (prompt|completion|total|input|output|cached|num)_(tokens|length|len)|seq_len|block_size|
    # Transport, routing and what is reported back.
    method|url|path|endpoint|route|headers|status(_code|_fields)?|error\w*|timeout|max_retries|
    stream\w*|store|background|include|priority|service_tier|safety_identifier|
    \w*logprob\w*|return_\w+|(skip|spaces_between)_special_tokens|cache_control|
    no_stop_trim|include_stop_str_in_output|
    # LiteLLM's and SGLang's own.
    call_type|api_(key|base|version)|cache_hit|custom_llm_provider|request_tags|user_agent|
    requester_ip_address|hidden_params|model_map_information|standard_built_in_tools_params|
    accounting_\w+|autorouter_\w+|litellm_\w+|secret_fields|
    log_metrics|no_logs|custom_labels|routing_key|http_worker_ipc|bootstrap_\w+|\w+_dp_rank|
    external_trace_header|routed_experts_start_len|
    # Of a message.
    annotations|signature|is_error|provider_specific_fields
    """,
    re.VERBOSE,
)
# Values that ask for what a server does anyway.
_DEFAULTS: Json = {
    **dict.fromkeys(("n", "best_of", "repetition_penalty", "length_penalty", "weight"), 1),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "min_p"), 0),
    **dict.fromkeys(("min_tokens", "min_new_tokens"), 0),
    **dict.fromkeys(("ignore_eos", "use_beam_search", "echo", "prefix", "partial"), False),
    **dict.fromkeys(("require_reasoning", "use_audio_in_video"), False),
    **dict.fromkeys(("tool_choice", "function_call"), "auto"),
    **dict.fromkeys(("parallel_tool_calls", "include_reasoning"), True),
    "truncation": "disabled",
    "modalities": ["text"],
    "response_format": {"type": "text"},
}


def is_filled(value: Any) -> bool:
    """Tables spell a missing value as null, NaN or an empty cell, and LiteLLM as {}."""
    if isinstance(value, str | list | dict):
        return len(value) > 0
    return value is not None and value == value


@functools.lru_cache(maxsize=4096)
def field_name(key: object) -> str:
    return column_name(str(key))


@functools.lru_cache(maxsize=4096)
def _is_inert(name: str) -> bool:
    return bool(INERT.fullmatch(name))


def _wrapped(value: Any) -> Json | None:
    inner = unpacked(value)
    return inner if isinstance(inner, dict) else None


def unwrapped(row: Mapping[str, Any]) -> Json:
    """A row with the fields of its wrappers among its own, which win if they are filled."""
    own: Json = {}
    inner: Json = {}
    for key, value in row.items():
        if field_name(key) in WRAPPERS and (wrapped := _wrapped(value)) is not None:
            inner |= unwrapped(wrapped)
        elif value in ("[]", "{}") and ("call_type" in row or field_name(key) not in _FREE_TEXT):
            own[key] = unpacked(value)  # As a table spells an empty list or object.
        else:
            own[key] = value
    if _wrapped(row.get("proxy_server_request")):
        own.pop("messages", None)  # LiteLLM's rewriting of the call that it also keeps as it came.
    return inner | {k: value for k, value in own.items() if is_filled(value) or k not in inner}


class Fields:
    """Keys are matched in any letter case."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.given = {field_name(key): value for key, value in values.items() if value is not None}
        self._left = {
            name: value
            for name, value in self.given.items()
            if is_filled(value) and value != _DEFAULTS.get(name)
        }

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def peek(self, *names: str) -> Any:
        """The first of these that is filled and has not been taken."""
        return next((self._left[name] for name in names if name in self._left), None)

    def take(self, *names: str) -> Any:
        """As `peek`, and it counts as read. The others remain."""
        return next((self._left.pop(name) for name in names if name in self._left), None)

    def discard(self, *names: str) -> None:
        for name in names:
            self._left.pop(name, None)

    def add(self, name: str, value: Any) -> None:
        """Makes a part of a field a field of its own, to be read or reported."""
        if is_filled(value):
            self._left[name] = value

    def take_switch(self, *names: str) -> bool | None:
        """True or false, however a table spells it. Any other value remains unread."""
        spelling = str(self.peek(*names)).lower()
        value = {"true": True, "1": True, "false": False, "0": False}.get(spelling)
        if value is not None:
            self.take(*names)
        return value

    def names(self) -> list[str]:
        return list(self._left)

    def unread(self) -> list[str]:
        return [name for name in self._left if not _is_inert(name)]


def whole_numbers(value: Any, name: str) -> list[int]:
    """Token ids or a mask: a list, or a cell that spells one, as `[1, 2]`, `1 2` or `1;2`."""
    if isinstance(value, list) and set(map(type, value)) <= {int}:
        return value
    items = re.findall(r"""[^\s,;|\[\]()"']+""", value) if isinstance(value, str) else value
    is_cut = isinstance(value, str) and value.count("[") != value.count("]")
    if is_cut or (isinstance(items, list) and "..." in items):
        raise ValueError(
            f"{name} was shortened when it was saved (SGLang needs --log-requests-level=3)"
        )
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        numbers = [float({"True": 1, "False": 0}.get(item, item)) for item in items]
        if all(number.is_integer() for number in numbers):
            return list(map(int, numbers))
    raise ValueError(f"{name} must be a list of whole numbers, not {value!r:.40}")
