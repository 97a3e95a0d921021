"""What the host knows of a request, from its arrival to its answer."""

import functools
from collections.abc import Sequence

import numpy as np

from specjax.decode.grammar import Matcher
from specjax.decode.requests import Answer, Logprob, Request, Update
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
        self.logprobs: list[Logprob] = []
        self.cached_tokens = self.preemptions = 0
        self.limit = min(len(request.prompt) + decoding.max_new_tokens, target.context)
        self._end_tokens = request.ends(target)
        self._text = None
        if decoding.stop:
            self._text = AnswerText(target.chat, decoding.stop, request.spelling, request.prompt)

    @functools.cached_property
    def matcher(self) -> Matcher | None:
        return self.request.grammar and self.request.grammar.deep_copy()

    @property
    def grammar_error(self) -> str:
        return self.matcher.get_error() if self.matcher else ""

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.token_ids)

    @property
    def tokens(self) -> list[int]:
        return [*self.request.prompt, *self.token_ids]

    @property
    def to_prefill(self) -> Sequence[int]:
        """A request that was preempted goes on from its last token, as the anchor."""
        return self.tokens[:-1] if self.token_ids else self.request.prompt

    @property
    def stop_string(self) -> str | None:
        return self._text.stop_string if self._text else None

    def extend(self, token_ids: Sequence[int]) -> None:
        """Takes new tokens, as far as the one that completes a stop string."""
        for token in token_ids:
            self.token_ids.append(token)
            if token in self._end_tokens:
                continue
            if self.matcher:
                self.matcher.consume_tokens([token])
            if self._text:
                self._text.add(token)
            if self.stop_string:
                break

    def add_logprobs(self, ids: np.ndarray, values: np.ndarray) -> None:
        """From the row's `Logprobs`, for the tokens that have none yet."""
        new = slice(len(self.request.prompt) + len(self.logprobs), self.length)
        top = slice(1, 1 + (self.decoding.logprobs or 0))
        for own_ids, own in zip(ids[new].tolist(), values[new].tolist(), strict=True):
            self.logprobs.append(Logprob(own[0], dict(zip(own_ids[top], own[top], strict=True))))

    def add_rounds(self, lengths: Sequence[int], widths: Sequence[int]) -> None:
        """Tokens after a stop string are never sent, so they do not count."""
        left = len(self.token_ids) - 1 - sum(self.round_lengths)
        for length, width in zip(lengths, widths, strict=True):
            if left > 0:
                self.round_lengths.append(min(length, left))
                self.round_widths.append(width)
                left -= length

    def update(self, answer: Answer | None = None) -> Update:
        return Update(self.request, list(self.token_ids), answer, list(self.logprobs))

    def answer(self, aborted: bool = False, drafter_state: State = None) -> Answer:
        has_stopped = self.stop_string or set(self.token_ids[-1:]) & set(self._end_tokens)
        reason = "error" if self.grammar_error else "stop" if has_stopped else "length"
        return Answer(
            self.request,
            self.token_ids,
            "abort" if aborted else reason,
            self.round_lengths,
            self.round_widths,
            drafter_state,
            self.stop_string,
            self.cached_tokens,
            None if self.decoding.logprobs is None else self.logprobs,
            self.preemptions,
            self.grammar_error,
        )
