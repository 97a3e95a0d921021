"""The bodies that the server takes. A field that is not here is refused by name."""

from typing import Annotated, Any, Literal, Self

import orjson
import pydantic
from pydantic import Field

from specjax.io.documents import Json
from specjax.io.errors import did_you_mean
from specjax.serve.errors import ApiError, refuse_unless
from specjax.settings import MAX_BIASES, MAX_LOGPROBS, PENALTY_RANGES

MAX_CHOICES = 128
Token = Annotated[int, Field(ge=0)]
TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
Bias = Annotated[float, Field(ge=-100, le=100)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]

# Labels and hints for OpenAI's own machinery, which cannot change an answer.
_IGNORED = (
    *("user", "metadata", "request_id", "safety_identifier", "service_tier"),
    *("prompt_cache_key", "prompt_cache_retention", "prediction"),
)
# What we do not offer, with the value that asks for none of it.
_NEUTRAL: Json = {
    **dict.fromkeys(("store", "echo", "use_beam_search", "include_stop_str_in_output"), False),
    **dict.fromkeys(("best_of", "length_penalty"), 1),
    **dict.fromkeys(("min_tokens", "priority"), 0),
    "spaces_between_special_tokens": False,
    "modalities": ["text"],
    "suffix": "",
}
_NESTED = ("response_format.json_schema.schema", "stream_options.include_usage")


def _within(penalty: str) -> Any:
    least, most = PENALTY_RANGES[penalty]
    return Field(default=None, ge=least, le=most)


class _Part(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True, frozen=True)


class StreamOptions(_Part):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: Literal[False] | None = None


class JsonSchema(_Part):
    name: str | None = None
    description: str | None = None
    definition: Json = Field(alias="schema")
    strict: bool | None = None  # It always is.


class ResponseFormat(_Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @pydantic.model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema must be given with the type json_schema, and only then")
        return self


class Body(_Part):
    """What both routes take. None leaves a setting to the model's own defaults."""

    model: str | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    seed: int | None = None
    temperature: float | None = Field(default=None, ge=0, le=100)
    top_p: float | None = Field(default=None, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=-1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = _within("repetition_penalty")
    presence_penalty: float | None = _within("presence_penalty")
    frequency_penalty: float | None = _within("frequency_penalty")
    logit_bias: dict[TokenKey, Bias] = Field(default={}, max_length=MAX_BIASES)
    cache_salt: str = Field(default="", max_length=1024)
    stop: list[Stop] = Field(default=[], max_length=32)
    stop_token_ids: list[Token] = Field(default=[], max_length=256)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    add_special_tokens: bool | None = None
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    response_format: ResponseFormat | None = None

    @pydantic.field_validator("response_format")
    @classmethod
    def _unless_text(cls, form: ResponseFormat) -> ResponseFormat | None:
        return None if form.type == "text" else form

    @pydantic.field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens come with each logprob. None asks for no logprobs."""
        return None

    @property
    def constrained_by(self) -> str | None:
        """The field that asks for a grammar."""
        return "response_format" if self.response_format else None

    @classmethod
    def read(cls, document: Json) -> Self:
        given = {
            name: value
            for name, value in document.items()
            if value is not None and name not in _IGNORED and value != _NEUTRAL.get(name)
        }
        try:
            return cls.model_validate(given)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
        parts = problem["loc"][:1] if problem["loc"][0] == "tool_choice" else problem["loc"]
        place = ".".join(map(str, parts))[:200]  # Pydantic would name a branch of that union.
        if parts[-1] == "[key]":
            raise ApiError(f"The keys of {parts[0]} must be token ids.", str(parts[0]))
        if problem["type"] != "extra_forbidden":
            raise ApiError(f"{place}: {problem['msg'].removeprefix('Value error, ')}.", place)
        if place in _NEUTRAL:
            hint = f" It can only be {orjson.dumps(_NEUTRAL[place]).decode()}."
        else:
            hint = did_you_mean(place, cls.model_fields if len(parts) == 1 else _NESTED)
        raise ApiError(f"{place} is not supported.{hint}", place, code="unsupported_parameter")


class Message(pydantic.BaseModel, strict=True):
    """specjax.chat reads the rest of it, as it reads a log's."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None
    tool_calls: list[Json] | None = None

    @pydantic.model_validator(mode="after")
    def _says_something(self) -> Self:
        is_text = isinstance(self.content, str | list)
        if not (is_text or (self.content is None and self.role == "assistant")):
            raise ValueError("content must be text, or a list of parts")
        return self


class Function(_Part):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(_Part):
    type: Literal["function"]
    function: Function


class FunctionName(_Part):
    name: str


class NamedTool(_Part):
    type: Literal["function"]
    function: FunctionName


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1)
    tools: list[Tool] = Field(default=[], max_length=128)
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = {}
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_LOGPROBS)

    @property
    def alternatives(self) -> int | None:
        refuse_unless(
            self.logprobs or not self.top_logprobs, "top_logprobs", "top_logprobs needs logprobs."
        )
        return self.top_logprobs if self.logprobs else None

    @property
    def constrained_by(self) -> str | None:
        is_forced = self.tool_choice not in ("auto", "none")
        refuse_unless(self.tools or not is_forced, "tool_choice", "tool_choice needs tools.")
        is_strict = self.tool_choice == "auto" and any(own.function.strict for own in self.tools)
        return "tools" if is_forced else super().constrained_by or ("tools" if is_strict else None)


class CompletionBody(Body):
    prompt: list[str | list[int]]
    logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @pydantic.field_validator("prompt", mode="before")
    @classmethod
    def _several(cls, prompt: Any) -> Any:
        is_list = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        prompts = prompt if is_list else [prompt]
        for own in prompts:
            is_ids = isinstance(own, list) and all(type(token) is int for token in own)
            if not (is_ids or isinstance(own, str)):
                raise ValueError("it must be text, token ids, or a list of either")
        return prompts


def parse_json(body: bytes) -> Json:
    try:
        document = orjson.loads(body)
        orjson.dumps({"request": document})  # What nests too deeply could not be logged.
    except (orjson.JSONDecodeError, orjson.JSONEncodeError) as error:
        raise ApiError(f"The body is not JSON that we can read: {error}.") from None
    if not isinstance(document, dict):
        raise ApiError("The body must be a JSON object.")
    return document
