"""What the host knows of a request, from its arrival to its answer."""

from collections.abc import Sequence

from specjax.decode.requests import Answer, Request, Update
from specjax.decode.text import AnswerText
from specjax.drafters.interface import State
from specjax.settings import Decoding
from specjax.target.card import ModelCard


class Ongoing:
    def __init__(self, request: Request, decoding: Decoding, target: ModelCard) -> None:
        self.request, self.decoding = request, decoding
        self.token_ids: list[int] = []
        self.round_lengths: list[int] = []
        self.round_widths: list[int] = []
        self._end_tokens = request.ends(target)
        self._text = None
        if decoding.stop:
            self._text = AnswerText(target.chat, decoding.stop, request.spelling, request.prompt)

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.token_ids)

    @property
    def stop_string(self) -> str | None:
        return self._text.stop_string if self._text else None

    def extend(self, token_ids: Sequence[int]) -> None:
        """Takes new tokens, as far as the one that completes a stop string."""
        for token in token_ids:
            self.token_ids.append(token)
            if self._text and token not in self._end_tokens:
                self._text.add(token)
            if self.stop_string:
                break

    def add_rounds(self, lengths: Sequence[int], widths: Sequence[int]) -> None:
        """Tokens after a stop string are never sent, so they do not count."""
        left = len(self.token_ids) - 1 - sum(self.round_lengths)
        for length, width in zip(lengths, widths, strict=True):
            if left > 0:
                self.round_lengths.append(min(length, left))
                self.round_widths.append(width)
                left -= length

    def update(self, answer: Answer | None = None) -> Update:
        return Update(self.request, list(self.token_ids), answer)

    def answer(self, aborted: bool = False, drafter_state: State = None) -> Answer:
        has_stopped = self.stop_string or set(self.token_ids[-1:]) & set(self._end_tokens)
        return Answer(
            self.request,
            self.token_ids,
            "abort" if aborted else "stop" if has_stopped else "length",
            self.round_lengths,
            self.round_widths,
            drafter_state,
            self.stop_string,
        )
