"""Every assistant turn of a log, as the tokens that the model saw and, if kept, that it said."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from specjax.chat.shapes import OPEN, Conversation, Tokens
from specjax.chat.template import Dialogue, reasoning
from specjax.data.corpus import token_key
from specjax.io.documents import Json
from specjax.io.errors import UserError
from specjax.io.ledger import RowLedger, Unusable
from specjax.target.card import ModelCard


class Turn(NamedTuple):
    prompt: np.ndarray
    group: int  # Its conversation's key.
    task: str = ""
    where: str = ""
    answer: np.ndarray | None = None  # The logged one, if it is kept.
    request: Dialogue | None = None  # What `prompt` renders, unless the log held token ids.
    # Where the log has a later user turn but not this answer: the next turn, given the answer.
    follow: Callable[[np.ndarray], "list[Turn]"] | None = None


def answer_tokens(target: ModelCard, request: Dialogue, answer: Json) -> list[int]:
    """The assistant's tokens, which end at the first end token as its decoding would."""
    tokens = target.chat.encode_answer(request, answer, "it")
    ends = (index + 1 for index, token in enumerate(tokens) if token in target.end_tokens)
    return tokens[: next(ends, None)]


@dataclasses.dataclass
class Renderer:
    target: ModelCard
    ledger: RowLedger
    context: int  # The target's, or its server's if that is less.
    keep_answers: bool = False
    thinking: bool = False  # For turns of which the log does not tell.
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
                answer = self._answer(content, number, prompt, request, where)
                self._require_new(prompt, answer, is_history=number < len(places) and not is_open)
            except (Unusable, UserError) as reason:
                self.ledger.drop(where, reason)
                if is_open:
                    self._drop_rest(conversation, number, len(places))
                    return
                continue
            turn = Turn(prompt, group, task, where, answer, request)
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
        filled = Dialogue(content, content.tools, content.thinking)
        filled[place] = OPEN | {"content": self.target.chat.decode(said)}
        return list(self._turns(conversation._replace(content=filled), number, group))

    def _checked(self, tokens: list[int]) -> np.ndarray:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.target.config.vocabulary:
            raise Unusable(f"it has a token id outside {self.target.identity.name}'s vocabulary")
        return np.array(tokens, np.int32)

    def _prompt(self, content: Dialogue | Tokens, place: int) -> tuple[np.ndarray, Dialogue | None]:
        if isinstance(content, Tokens):
            tokens, request = content.ids[:place], None
        else:
            request = content.before(place)
            request.thinking = self.thinking if request.thinking is None else request.thinking
            if not any(message["role"] == "user" for message in request):
                raise Unusable("the assistant speaks before the user; it stays as context")
            tokens = self.target.chat.encode(request, where="it")
            if self.target.chat.is_rendered(request[0]["content"]):
                raise Unusable("its text has the chat template applied already; give messages")
        if len(tokens) >= self.context:
            raise Unusable(f"its prompt fills the context of {self.context} tokens")
        return self._checked(tokens), request

    def _answer(
        self,
        content: Dialogue | Tokens,
        number: int,
        prompt: np.ndarray,
        request: Dialogue | None,
        where: str,
    ) -> np.ndarray | None:
        if not self.keep_answers:
            return None
        if isinstance(content, Tokens):
            tokens = content.ids[len(prompt) : content.answers[number - 1].stop]
        else:
            assert request is not None
            tokens = self._said(request, content[len(request)], where)
        if not tokens:
            raise Unusable("the log has no answer to keep")
        if len(prompt) + len(tokens) > self.context:
            self.ledger.shorten(where, f"its answer runs past the context of {self.context} tokens")
        return self._checked(tokens[: self.context - len(prompt)])

    def _said(self, request: Dialogue, answer: Json, where: str) -> list[int]:
        thought, calls = reasoning(answer), answer.get("tool_calls", [])
        if not (thought or calls or answer.get("content", "").strip()):
            return []
        tokens = answer_tokens(self.target, request, answer)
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
