"""Every assistant turn of a log, as the tokens that the model saw and, if kept, that it said."""

import dataclasses
import functools
import warnings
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
from specjax.io.errors import UserError, UserNotice
from specjax.io.ledger import RowLedger, Unusable
from specjax.target.card import ModelCard

_UNENDED = {
    "stop_string": "a stop string or token ended its answer, or may have, so it gets no end token",
    "aborted": "a fault or the client stopped its answer, so it gets no end token",
}
_REPEATED = "it repeats a turn of another row"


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

    @property
    def key(self) -> int:
        """Tells it by its tokens: the prompt's, and the answer's if that is kept."""
        if self.answer is None:
            return token_key(self.prompt)
        return token_key(np.concatenate([self.prompt, self.answer]))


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
    if end is None:
        return tokens
    return tokens[: end + 1] if ended else tokens[:end]


def _unspaced(text: str) -> str:
    return "".join(text.split())


def _history_keys(dialogue: Dialogue) -> list[int]:
    """For each message, a key of all up to it. Clients drop reasoning and change white space."""
    keys = [0]
    for number, message in enumerate(dialogue, 1):
        text = message.get("content", "")
        if dialogue.prefill and number == len(dialogue):
            text = dialogue.prefill["content"] + text
        calls = [call["function"] for call in message.get("tool_calls", ())]
        said = _unspaced(text.rpartition("</think>")[2])
        keys.append(hash((keys[-1], message["role"], said, repr(calls))))
    return keys[1:]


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
    _responses: set[int] = dataclasses.field(default_factory=set)  # By `_history_keys`.
    _doubts: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # And their places.

    def turns(self, conversations: Iterable[Conversation]) -> list[Turn]:
        """Raises an error if there is none. `ledger` explains those that are left out."""
        conversations = list(conversations)
        self._responses.update(
            _history_keys(each.content)[-1]
            for each in conversations
            if self.keep_answers and each.last_answer and isinstance(each.content, Dialogue)
        )
        turns = [turn for conversation in conversations for turn in self._turns(conversation)]
        while self._doubts:
            doubt, places = self._doubts.popitem()
            notice = f"In {len(places)} of the requests, first at {places[0]}, {doubt}."
            warnings.warn(notice, UserNotice, stacklevel=2)
        if not turns:
            raise UserError(" ".join(["No turn is left to train on.", *self.ledger.lines()]))
        return turns

    def _turns(self, conversation: Conversation, start: int = 0, group: int = 0) -> Iterator[Turn]:
        content, task = conversation.content, conversation.task
        if isinstance(content, Tokens):
            places = [span.start for span in content.answers]
        else:
            places = [i for i, message in enumerate(content) if message["role"] == "assistant"]
        keys = _history_keys(content) if self._responses and isinstance(content, Dialogue) else []
        for number, place in list(enumerate(places, 1))[start:]:
            where = conversation.where
            if len(places) > 1:
                where += f", answer {number}"
            is_open = isinstance(content, Dialogue) and content[place] is OPEN
            try:
                prompt, request = self._prompt(content, place)
                # Logs of requests repeat a conversation's opening in each of its rows.
                group = group or token_key(prompt)
                if conversation.label:
                    group = self._groups.setdefault(conversation.label, group)
                is_history = number < len(places) and not is_open
                # Only the row that has it as its response can tell how it ended.
                if is_history and keys and keys[place] in self._responses:
                    raise Unusable(_REPEATED)
                if self.keep_answers and request is not None and place == len(content) - 1:
                    prompt = self._as_served(conversation, prompt, request, where)
                answer = self._answer(conversation, number, prompt, request, where)
                turn = Turn(prompt, group, task, where, answer, request)
                self._require_new(turn, is_history)
            except (Unusable, UserError) as reason:
                self.ledger.drop(where, reason)
                if is_open:
                    self._drop_rest(conversation, number, len(places))
                    return
                continue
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
        if not self.target.has_tokens(tokens):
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
            tokens = self.target.chat.encode(request, self.thinking, "it")
            if not request.raw and self.target.chat.is_rendered(request[0]["content"]):
                raise Unusable("its text has the chat template applied already; give messages")
        return self._checked_prompt(tokens), request

    def _are_the_targets(self, ids: list[int], text: str, where: str) -> bool:
        """Whether logged ids spell the start of their text, as another tokenizer's would not."""
        is_known = self.target.has_tokens(ids)
        if is_known and _unspaced(text)[:20] in _unspaced(self.target.chat.decode(ids, True)):
            return True
        doubt = "the logged token ids do not spell the text with this tokenizer, so text is used"
        self._doubts.setdefault(doubt, []).append(where)
        return False

    def _as_served(
        self, conversation: Conversation, rendered: np.ndarray, request: Dialogue, where: str
    ) -> np.ndarray:
        """The engine's own prompt, if it returned one. Its count of tokens checks ours."""
        ids, count = conversation.prompt_ids, conversation.prompt_tokens
        asked = [message["content"] for message in request if message["role"] == "user"]
        if ids and self._are_the_targets(ids, asked[-1], where):
            return self._checked_prompt(ids)
        if count and count != len(rendered):
            doubt = (
                "the response's usage counts other prompt tokens than the chat template gives. The "
                "server had another template, model or system prompt; log with return_token_ids"
            )
            self._doubts.setdefault(doubt, []).append(f"{where} ({count}, not {len(rendered)})")
        return rendered

    def _checked_prompt(self, tokens: list[int]) -> np.ndarray:
        if len(tokens) >= self.context:
            raise Unusable(f"its prompt fills the context of {self.context} tokens")
        return self._checked(tokens)

    def _with_stop_tokens(self, logged: LoggedAnswer, settings: RequestSettings) -> LoggedAnswer:
        """One of the request's own stop tokens ends an answer as a stop string does."""
        own = set(settings.stop_token_ids or ()) - set(self.target.end_tokens)
        if logged.finish == "end" and (logged.stop_token in own or (own and logged.may_be_stopped)):
            return logged._replace(finish="stop_string")
        is_an_end = logged.finish == "end" and logged.stop_token in self.target.end_tokens
        return logged if is_an_end else logged._replace(stop_token=None)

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
        elif conversation.failed:
            raise Unusable("the log has no answer to keep, as its request failed")
        logged = logged and self._with_stop_tokens(logged, conversation.settings)
        if logged and logged.finish == "filtered":
            raise Unusable("a filter ended its answer, or a reason that we do not know")
        if isinstance(content, Tokens):
            span = content.answers[number - 1]
            tokens = (
                self._continued(prompt, logged) if logged else content.ids[span.start : span.stop]
            )
        else:
            assert request is not None
            said, ids = content[len(request)], logged and logged.token_ids
            if ids and (request.raw or self._are_the_targets(ids, said.get("content", ""), where)):
                tokens = ids
            else:
                tokens = self._said(request, said, where, not logged or logged.finish == "end")
        if not tokens:
            raise Unusable("the log has no answer to keep")
        if logged and logged.finish != "end":
            ends = [at for at, token in enumerate(tokens[:-1]) if token in self.target.end_tokens]
            if ends:
                self.ledger.shorten(where, "its answer runs past an end token, as with ignore_eos")
                return self._checked(tokens[: min(ends[0] + 1, self.context - len(prompt))])
        if logged and logged.stop_token not in (None, tokens[-1]):
            assert logged.stop_token is not None  # Engines leave it out of the text.
            text = tokens[:-1] if tokens[-1] in self.target.end_tokens else tokens
            tokens = [*text, logged.stop_token]
        if logged and logged.finish in _UNENDED and tokens[-1] not in self.target.end_tokens:
            self.ledger.shorten(where, _UNENDED[logged.finish])
        if len(prompt) + len(tokens) > self.context:
            self.ledger.shorten(where, f"its answer runs past the context of {self.context} tokens")
        return self._checked(tokens[: self.context - len(prompt)])

    def _continued(self, prompt: np.ndarray, logged: LoggedAnswer) -> list[int]:
        """The answer to a prompt of token ids, which may itself be logged as text."""
        text = "".join(message["content"] for message in logged.messages)
        if logged.token_ids or not text:
            return logged.token_ids or []
        tokens = self.target.chat.continuation_of_tokens(prompt.tolist(), text, "it")
        return [*tokens, *self.target.turn_end] if logged.finish == "end" else tokens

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
        if _unspaced(thought)[:20] not in _unspaced(text):
            self.ledger.shorten(where, "the model's chat template does not print its reasoning")
        return tokens

    def _require_new(self, turn: Turn, is_history: bool) -> None:
        """A request's history has the turns of earlier requests. Repeated requests all count."""
        key = turn.key
        if is_history and key in self._seen:
            raise Unusable(_REPEATED)
        self._seen.add(key)
