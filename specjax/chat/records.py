"""What a row of a log becomes, whatever its shape."""

import copy
import dataclasses
import datetime
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from specjax.io.documents import Json

OPEN: Json = {"role": "assistant"}  # Stands in a dialogue for an answer that the log lacks.

# What ended an answer. Only after "end" did the model give an end token, and
# only after "filtered" may the text differ from what it said.
Finish = Literal["end", "length", "stop_string", "aborted", "filtered"]


def reasoning(message: Mapping[str, Any]) -> str:
    """What the assistant thought before it answered: in a field of its own, or in the text."""
    before, closed, _ = (message.get("content") or "").partition("</think>")
    inline = before.rpartition("<think>")[2] if closed else ""
    return (message.get("reasoning_content") or inline).strip()


class Dialogue(list[Json]):
    """Messages, with the other parts of their request that decide the prompt's tokens."""

    def __init__(
        self,
        messages: Iterable[Json],
        tools: list[Json] | None = None,
        thinking: bool | None = None,  # None leaves it to the caller.
    ) -> None:
        super().__init__(messages)
        self.tools, self.thinking = tools, thinking
        self.keywords: Json = {}  # The template's other variables.
        self.date = ""  # In ISO form, for a template that prints it. Empty if the log has none.
        self.raw = False  # One text that is continued with no template, as by /v1/completions.
        self.special_tokens: bool | None = None  # vLLM's add_special_tokens.
        # These two concern only the last answer.
        self.prefill: Json | None = None  # The assistant's opening, which the answer continues.
        self.generation_prompt = True

    def with_messages(self, messages: Iterable[Json]) -> "Dialogue":
        other = copy.copy(self)
        other[:] = messages
        return other

    def before(self, index: int) -> "Dialogue":
        """The request that message `index` answers. If it reasons, thinking was on."""
        request = self.with_messages(self[:index])
        request.thinking = bool(reasoning(self[index])) or self.thinking
        if index < len(self) - 1:
            request.prefill, request.generation_prompt = None, True
        return request

    @property
    def identity(self) -> Json:
        """All but the messages, for a key. Attributes added since version 1 count only if set."""
        unset = vars(Dialogue([]))
        changed = {name: value for name, value in vars(self).items() if value != unset[name]}
        return {"tools": self.tools, "thinking": self.thinking} | changed


class Tokens(NamedTuple):
    ids: list[int]
    answers: list[range]  # Where the assistant speaks. One empty range at the end if it has yet to.


@dataclasses.dataclass(frozen=True)
class RequestSettings:
    """What a request asked for beside its prompt, in vLLM's names. None leaves it to the server."""

    model: str | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: tuple[str, ...] | None = None
    stop_token_ids: tuple[int, ...] | None = None
    ignore_eos: bool | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Json | None = None
    response_format: Json | None = None
    structured_outputs: Json | None = None
    tool_choice: str | Json | None = None
    # These two are part of the prefix cache's key.
    cache_salt: str | None = None
    adapter: str | None = None

    @property
    def of_the_answer(self) -> list[str]:
        """The names of those that are set, and can change a given model's answer."""
        names = [name for name, value in vars(self).items() if value is not None]
        return [name for name in names if name not in ("model", "cache_salt")]

    @property
    def cache_scope(self) -> str:
        """Requests share cached blocks only within a scope."""
        return (self.cache_salt or "") + (f"\0{self.adapter}" if self.adapter else "")


class LoggedAnswer(NamedTuple):
    messages: list[Json]  # Several if the log goes on past the first answer.
    finish: Finish = "end"
    token_ids: list[int] | None = None  # As the engine sampled them, if it says.
    stop_token: int | None = None  # The token at which it stopped, if the engine says.
    may_be_stopped: bool = False  # The log does not say if one of `stop_token_ids` ended it.


class Conversation(NamedTuple):
    content: Dialogue | Tokens
    shape: str
    task: str  # Its label, or the file's name if it has none.
    where: str  # The file and line, for messages.
    label: str = ""  # The log's own id for the conversation, if any.
    settings: RequestSettings = RequestSettings()
    arrival: datetime.datetime | float | None = None  # A float is seconds on the log's own clock.
    last_answer: LoggedAnswer | None = None  # If it was logged apart from the request.
    choice: int = 0  # Which of a request's several answers this is.
    unread: tuple[str, ...] = ()  # Fields that may matter, and are neither read nor known inert.
    prompt_ids: list[int] | None = None  # Of the last request, if the engine returned them.
    prompt_tokens: int | None = None  # How many those were, by the response's `usage`.
    failed: bool = False  # Whether the last request got an error.

    def last_request(self) -> Dialogue | list[int]:
        """All before the last answer, or before the first that the log lacks."""
        content = self.content
        if isinstance(content, Tokens):
            return content.ids[: content.answers[-1].start]
        spoken = [index for index, message in enumerate(content) if message["role"] == "assistant"]
        return content.before(content.index(OPEN) if OPEN in content else spoken[-1])
