"""Every assistant turn of a log, as the tokens that the model saw and, if kept, that it said."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from specjax.chat.records import (
    OPEN,
    Conversation,
    Dialogue,
    LoggedAnswer,
    RequestSettings,
    Tokens,
    reasoning,
)
from specjax.data.corpus import Dating, token_key
from specjax.io.documents import Json
from specjax.io.errors import UserError
from specjax.io.ledger import RowLedger, Unusable
from specjax.target.card import ModelCard

_UNENDED = {
    "stop_string": "a stop string ended its answer, or may have, so it gets no end token",
    "aborted": "a fault or the client stopped its answer, so it gets no end token",
}


class Turn(NamedTuple):
    prompt: np.ndarray
    group: int  # Its conversation's key.
    task: str = ""
    where: str = ""
    answer: np.ndarray | None = None  # The logged one, if it is kept.
    request: Dialogue | None = None  # What `prompt` renders, unless the log held token ids.
    # Where the log has a later user turn but not this answer: the next turn, given the answer.
    follow: Callable[[np.ndarray], "list[Turn]"] | None = None
    settings: RequestSettings = RequestSettings()
    dating: Dating | None = None  # How its prompt was dated, which a later run must repeat.


def answer_tokens(
    target: ModelCard, request: Dialogue, answer: Json, *, ended: bool = True
) -> list[int]:
    """The assistant's tokens, which end at the first end token as its decoding would.

    An answer that was cut, and so never `ended`, has no end token.
    """
    tokens = target.chat.encode_answer(request, answer, "it", ended=ended)
    if ended and (request.raw or not request.generation_prompt):  # No template closes these.
        tokens += target.turn_end
    end = next((index for index, token in enumerate(tokens) if token in target.end_tokens), None)
    return tokens if end is None else tokens[: end + ended]


@dataclasses.dataclass
class Renderer:
    target: ModelCard
    ledger: RowLedger
    context: int  # The target's, or its server's if that is less.
    keep_answers: bool = False
    thinking: bool = False  # For turns of which the log does not tell.
    dating: Dating = dataclasses.field(default_factory=Dating.today)
    _seen: set[int] = dataclasses.field(default_factory=set)
    _groups: dict[str, int] = dataclasses.field(default_factory=dict)

    def turns(self, conversations: Iterable[Conversation]) -> list[Turn]:
        """Raises an error if there is none. `ledger` explains those that are left out."""
        turns = [turn for conversation in conversations for turn in self._turns(conversation)]
        if not turns:
            raise UserError(" ".join(["No turn is left to train on.", *self.ledger.lines()]))
        return turns

    def _turns(self, conversation: Conversation, start: int = 0, group: int = 0) -> Iterator[Turn]:
        content, task = conversation.content, conversation.task
        if isinstance(content, Tokens):
            places = [span.start for span in content.answers]
        else:
            places = [i for i, message in enumerate(content) if message["role"] == "assistant"]
        for number, place in list(enumerate(places, 1))[start:]:
            where = conversation.where + f", answer {number}" * (len(places) > 1)
            is_open = isinstance(content, Dialogue) and content[place] is OPEN
            try:
                prompt, request = self._prompt(content, place)
                # Logs of requests repeat a conversation's opening in each of its rows.
                group = group or token_key(prompt)
                if conversation.label:
                    group = self._groups.setdefault(conversation.label, group)
                answer = self._answer(conversation, number, prompt, request, where)
                self._require_new(prompt, answer, is_history=number < len(places) and not is_open)
            except (Unusable, UserError) as reason:
                self.ledger.drop(where, reason)
                if is_open:
                    self._drop_rest(conversation, number, len(places))
                    return
                continue
            turn = Turn(prompt, group, task, where, answer, request)
            turn = turn._replace(settings=conversation.settings, dating=self.dating)
            if is_open and number < len(places):
                resume = functools.partial(self._follow, conversation, place, number, group)
                yield turn._replace(follow=resume)
                return
            yield turn

    def _drop_rest(self, conversation: Conversation, number: int, count: int) -> None:
        for later in range(number + 1, count + 1):
            where = f"{conversation.where}, answer {later}"
            self.ledger.drop(where, "it needs an earlier answer that was dropped")

    def _follow(
        self, conversation: Conversation, place: int, number: int, group: int, answer: np.ndarray
    ) -> list[Turn]:
        content = conversation.content
        assert isinstance(content, Dialogue)
        said = [token for token in answer.tolist() if token not in self.target.end_tokens]
        filled = content.with_messages(content)
        filled[place] = OPEN | {"content": self.target.chat.decode(said)}
        return list(self._turns(conversation._replace(content=filled), number, group))

    def _checked(self, tokens: list[int]) -> np.ndarray:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.target.identity.vocabulary:
            raise Unusable(f"it has a token id outside {self.target.identity.name}'s vocabulary")
        return np.array(tokens, np.int32)

    def _prompt(self, content: Dialogue | Tokens, place: int) -> tuple[np.ndarray, Dialogue | None]:
        if isinstance(content, Tokens):
            tokens, request = content.ids[:place], None
        else:
            request = content.before(place)
            request.thinking = self.thinking if request.thinking is None else request.thinking
            if not (request.date and self.dating.by_request):
                request.date = self.dating.date.isoformat()
            if not any(message["role"] == "user" for message in request):
                raise Unusable("the assistant speaks before the user; it stays as context")
            tokens = self.target.chat.encode(request, where="it")
            if not request.raw and self.target.chat.is_rendered(request[0]["content"]):
                raise Unusable("its text has the chat template applied already; give messages")
        if len(tokens) >= self.context:
            raise Unusable(f"its prompt fills the context of {self.context} tokens")
        return self._checked(tokens), request

    def _answer(
        self,
        conversation: Conversation,
        number: int,
        prompt: np.ndarray,
        request: Dialogue | None,
        where: str,
    ) -> np.ndarray | None:
        if not self.keep_answers:
            return None
        content, logged = conversation.content, conversation.last_answer
        if request is not None and len(request) < len(content) - 1:
            logged = None  # This turn is history.
        if logged and logged.finish == "filtered":
            raise Unusable("a filter ended its answer, or a reason that we do not know")
        if isinstance(content, Tokens):
            span = content.answers[number - 1]
            tokens = (
                self._continued(prompt, logged) if logged else content.ids[span.start : span.stop]
            )
        else:
            assert request is not None
            if logged and logged.token_ids and request.raw:
                tokens = logged.token_ids
            else:
                ended = not logged or logged.finish == "end"
                tokens = self._said(request, content[len(request)], where, ended)
        if (
            tokens
            and logged
            and logged.finish in _UNENDED
            and tokens[-1] not in self.target.end_tokens
        ):
            self.ledger.shorten(where, _UNENDED[logged.finish])
        if not tokens:
            raise Unusable("the log has no answer to keep")
        if len(prompt) + len(tokens) > self.context:
            self.ledger.shorten(where, f"its answer runs past the context of {self.context} tokens")
        return self._checked(tokens[: self.context - len(prompt)])

    def _continued(self, prompt: np.ndarray, logged: LoggedAnswer) -> list[int]:
        """The answer to a prompt of token ids, which may itself be logged as text."""
        text = "".join(message["content"] for message in logged.messages)
        if logged.token_ids or not text:
            return logged.token_ids or []
        tail = self.target.chat.decode(prompt[-16:].tolist(), special=True)
        tokens = self.target.chat.continuation(tail, text, "it")
        return tokens + self.target.turn_end * (logged.finish == "end")

    def _said(self, request: Dialogue, answer: Json, where: str, ended: bool) -> list[int]:
        thought, calls = reasoning(answer), answer.get("tool_calls", [])
        if not (thought or calls or answer.get("content", "").strip()):
            return []
        tokens = answer_tokens(self.target, request, answer, ended=ended)
        text = self.target.chat.decode(tokens, special=True)
        if any(call["function"]["name"] not in text for call in calls):
            if not answer["content"].strip():
                raise Unusable("it is a tool call, which the model's chat template does not print")
            self.ledger.shorten(where, "the model's chat template does not print its tool calls")
        if "".join(thought.split())[:20] not in "".join(text.split()):
            self.ledger.shorten(where, "the model's chat template does not print its reasoning")
        return tokens

    def _require_new(self, prompt: np.ndarray, answer: np.ndarray | None, is_history: bool) -> None:
        """A request's history has the turns of earlier requests. Repeated requests all count."""
        key = token_key(prompt if answer is None else np.concatenate([prompt, answer]))
        if is_history and key in self._seen:
            raise Unusable("it repeats a turn of an earlier row")
        self._seen.add(key)
