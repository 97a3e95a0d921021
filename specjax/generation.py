"""Decoding from Python: one prompt, many prompts, a conversation, or a single proposal."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from specjax.decode.adaptive import AdaptiveBudget
from specjax.decode.pool import Paging
from specjax.decode.proposal import FirstProposal, propose_after
from specjax.decode.requests import Answer, Logprob, Request, acceptance_length, numbered, to_tokens
from specjax.decode.rows import paging_for
from specjax.decode.scheduler import Scheduler
from specjax.decode.settings import Model
from specjax.decode.text import AnswerText
from specjax.drafters.interface import Drafter
from specjax.formats.drafter import load_drafter
from specjax.io.errors import UserNotice, require
from specjax.io.files import PathLike
from specjax.io.keywords import as_keywords, convert, spelled
from specjax.settings import Decoding
from specjax.target.loading import Target

Message = Mapping[str, Any]
Prompt = str | Message | Iterable[Message] | Iterable[int]
Budget = int | AdaptiveBudget | None
_STREAMING_ROUNDS = 2  # Between pieces of text.
_USUAL_CONVERSATION = 1024  # Tokens. A longer one gets a new cache, twice as large each time.


@dataclasses.dataclass(frozen=True)
class Generation:
    """An answer: its `text`, and how the rounds went."""

    token_ids: list[int]  # The new tokens, with the end token if one came.
    finish_reason: str  # "stop" at an end token or a stop string, else "length".
    round_lengths: list[int]  # Tokens that each round added. The first token came from prefill.
    _decode: Callable[[list[int]], str] = dataclasses.field(repr=False, compare=False)
    stop_string: str | None = None  # The one that ended it. The text stops before it.
    logprobs: list[Logprob] | None = None  # For each token, if they were asked for.
    # Of the prompt, those that an earlier one had run already.
    cached_tokens: int = dataclasses.field(default=0, compare=False)

    @functools.cached_property
    def text(self) -> str:
        if self.stop_string:
            return self._decode(self.token_ids).partition(self.stop_string)[0]
        ended = self.finish_reason == "stop"
        return self._decode(self.token_ids[:-1] if ended else self.token_ids)

    @property
    def acceptance_length(self) -> float:
        return acceptance_length(self.round_lengths)

    @property
    def summary(self) -> str:
        ending = "" if self.finish_reason == "stop" else ", cut at the limit"
        tokens = f"{len(self.token_ids)} tokens{ending}"
        return f"{tokens}; acceptance length {self.acceptance_length:.2f}"

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the text, and so needs no target."""
        return {**vars(self), "text": self.text, "_decode": None}


def _generation(answer: Answer, target: Target) -> Generation:
    return Generation(
        answer.token_ids,
        answer.finish_reason,
        answer.round_lengths,
        lambda token_ids: target.chat.decode(token_ids),  # The tokenizer loads at first use.
        answer.stop_string,
        answer.logprobs,
        answer.cached_tokens,
    )


def _loaded(
    target: Target | PathLike, drafter: Drafter | PathLike | None
) -> tuple[Target, Drafter]:
    model = Model(target).load()
    return model, load_drafter("none" if drafter is None else drafter, model)


def _scheduler(
    models: tuple[Target, Drafter],
    prompts: Sequence[Sequence[int]],
    decoding: Decoding,
    budget: Budget,
    concurrency: int,
) -> Scheduler:
    if not isinstance(budget, AdaptiveBudget):
        budget = convert("budget", budget, int | None)
    concurrency = min(concurrency, len(prompts))
    return Scheduler(
        *models,
        decoding,
        longest_prompt=max(map(len, prompts)),
        budget=budget,
        concurrency=concurrency,
        paging=paging_for(prompts, models[0]),
        load=concurrency if budget is None else 0,
    )


def _stream(scheduler: Scheduler, request: Request, on_text: Callable[[str], None]) -> Generation:
    """Passes on what each step adds to the text, once no later token can change it."""
    target, sent, seen = scheduler.target, 0, 0
    text = AnswerText(target.chat, scheduler.decoding.stop, request.spelling, request.prompt)
    for updates in scheduler.steps([request], _STREAMING_ROUNDS):
        for update in updates:
            if update.answer:
                generation = _generation(update.answer, target)
                settled = generation.text
            else:
                for token in update.token_ids[seen:]:
                    text.add(token)
                settled, seen = text.settled, len(update.token_ids)
            if len(settled) > sent:
                on_text(settled[sent:])
                sent = len(settled)
    return generation


@as_keywords("decoding")
def generate(
    target: Target | PathLike,
    drafter: Drafter | PathLike | None,
    prompt: Prompt,
    *,
    budget: Budget = None,
    on_text: Callable[[str], None] | None = None,
    decoding: Decoding,
) -> Generation:
    """Answers one prompt.

    Args:
        target: From `load_target`. A name is loaded anew at each call.
        drafter: From `load_drafter`, or a name that it takes. None is plain decoding.
        prompt: A user's turn, a message, a list of messages, or token ids.
        budget: Tokens verified in a round, or an `adaptive_budget`. By default, the drafter's own,
            and on a CPU fewer as `generate_many`'s concurrency rises.
        on_text: Is given the answer piece by piece.
    """
    target, drafter = _loaded(target, drafter)
    request = Request(0, to_tokens(prompt, target, decoding.thinking))
    scheduler = _scheduler((target, drafter), [request.prompt], decoding, budget, 1)
    if on_text:
        return _stream(scheduler, request, on_text)
    return _generation(scheduler.answer([request])[0], target)


def _each(prompts: Iterable[Prompt]) -> list[Any]:
    """A lone text, message or conversation is one prompt."""
    require(isinstance(prompts, Iterable), f"prompts is {prompts!r}, but must be a list.")
    if isinstance(prompts, str) and os.path.isfile(prompts):  # noqa: PTH113  Path's raises if long.
        message = f"{prompts} is answered as a text. `build_corpus` answers the prompts in a file."
        warnings.warn(message, UserNotice, stacklevel=2)
    listed = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    roles = {own.get("role") if isinstance(own, Mapping) else None for own in listed}
    return [listed] if len(roles) > 1 and None not in roles else listed


@as_keywords("decoding")
def generate_many(
    target: Target | PathLike,
    drafter: Drafter | PathLike | None,
    prompts: Iterable[Prompt],
    *,
    budget: Budget = None,
    concurrency: int = 16,
    decoding: Decoding,
) -> list[Generation]:
    """Like `generate`, for `concurrency` prompts at a time. Answers come in the prompts' order."""
    prompts = _each(prompts)
    concurrency = convert("concurrency", concurrency, int)
    require(concurrency >= 1, f"concurrency is {concurrency}, but must be at least 1.")
    target, drafter = _loaded(target, drafter)
    tokens = [
        to_tokens(prompt, target, decoding.thinking, f"Prompt {number}")
        for number, prompt in enumerate(prompts, 1)
    ]
    if not tokens:
        return []
    scheduler = _scheduler((target, drafter), tokens, decoding, budget, concurrency)
    if budget is None and scheduler.budget < drafter.budget:
        message = (
            f"With {scheduler.concurrency} requests at a time no draft pays on this CPU, so "
            "decoding is plain. To draft anyway, give a budget or a lower concurrency."
        )
        warnings.warn(message, UserNotice, stacklevel=2)
    return [_generation(answer, target) for answer in scheduler.answer(numbered(tokens))]


class Conversation:
    """Turns with one model, each of which finds those before it in the KV cache."""

    def __init__(
        self,
        target: Target,
        drafter: Drafter,
        decoding: Decoding,
        system: str | None = None,
        budget: int | None = None,
    ) -> None:
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._messages = list(self._opening)
        self._models, self._decoding, self._budget = (target, drafter), decoding, budget
        self._scheduler: Scheduler | None = None
        self._longest_prompt = 0

    def forget(self) -> None:
        self._messages = list(self._opening)

    def say(self, text: str, on_text: Callable[[str], None]) -> Generation:
        """If it raises, the conversation is as it was."""
        asked = [*self._messages, {"role": "user", "content": text}]
        prompt = to_tokens(asked, self._models[0], self._decoding.thinking, "The conversation")
        if self._scheduler is None or len(prompt) > self._longest_prompt:
            self._longest_prompt = max(_USUAL_CONVERSATION, 1 << len(prompt).bit_length())
            self._scheduler = Scheduler(
                *self._models,
                self._decoding,
                longest_prompt=self._longest_prompt,
                budget=self._budget,
                paging=Paging(),
                load=1 if self._budget is None else 0,
            )
        answer = _stream(self._scheduler, Request(len(self._messages), prompt), on_text)
        self._messages = [*asked, {"role": "assistant", "content": answer.text}]
        return answer


@spelled
def first_proposal(
    target: Target | PathLike,
    drafter: Drafter | PathLike,
    token_ids: Iterable[int],
    budget: int | None = None,
) -> FirstProposal:
    """The K = budget − 1 greedy drafts after `token_ids`, whose last is the anchor."""
    target, drafter = _loaded(target, drafter)
    tokens, budget = to_tokens(token_ids, target, False), convert("budget", budget, int | None)
    return propose_after(target, drafter, tokens, budget)
