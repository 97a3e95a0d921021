"""One of a call's answers, as it grows from tokens into a message."""

import secrets
from collections.abc import Sequence
from typing import NamedTuple

from specjax.decode.requests import Answer, Logprob, Request, Update
from specjax.decode.text import AnswerText
from specjax.serve.markup import Markup, Parts
from specjax.target.card import ModelCard


class Piece(NamedTuple):
    """All of a choice, or what an update added to it."""

    parts: Parts
    tokens: range  # Their places in the answer.
    calls: range


class Choice:
    def __init__(
        self, index: int, request: Request, markup: Markup | None, target: ModelCard
    ) -> None:
        assert request.decoding
        self.index, self.request = index, request
        self.token_ids: list[int] = []
        self.offsets: list[int] = []  # Where each token begins in the text.
        self.logprobs: Sequence[Logprob] = ()
        self.answer: Answer | None = None
        self._markup, self._parts, self._target = markup, Parts(), target
        self._text = AnswerText(
            target.chat, request.decoding.stop, request.spelling, request.prompt
        )
        self._label = secrets.token_hex(8)

    def advance(self, update: Update) -> Piece:
        known, ends = self.whole, self.request.ends(self._target)
        for token in update.token_ids[len(self.token_ids) :]:
            self.offsets.append(len(self._text.text))
            if token not in ends:
                self._text.add(token)
            self.token_ids.append(token)
        self.answer, self.logprobs = update.answer, update.logprobs or self.logprobs
        if self.answer:
            self._text.finish()
        text = self._text.settled
        self._parts = (
            self._markup.parse(text, bool(self.answer)) if self._markup else Parts(content=text)
        )
        return Piece(
            self._parts.since(known.parts),
            range(len(known.tokens), len(self.token_ids)),
            range(len(known.calls), len(self._parts.calls)),
        )

    @property
    def whole(self) -> Piece:
        return Piece(self._parts, range(len(self.token_ids)), range(len(self._parts.calls)))

    def call_id(self, number: int) -> str:
        return f"call_{self._label}{number}"

    @property
    def finish_reason(self) -> str | None:
        reason = self.answer.finish_reason if self.answer else None
        return "tool_calls" if reason == "stop" and self._parts.calls else reason

    @property
    def stop_reason(self) -> str | int | None:
        """vLLM's: the call's own stop string or token, if one of them ended the answer."""
        if not self.answer or self.answer.finish_reason != "stop":
            return None
        last = self.token_ids[-1]
        return self.answer.stop_string or (None if last in self._target.end_tokens else last)
