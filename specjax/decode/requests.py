"""What the scheduler takes, and what it gives back."""

import dataclasses
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from specjax.decode.grammar import Matcher
from specjax.decode.text import Spelling
from specjax.drafters.interface import State
from specjax.io.errors import require
from specjax.settings import Decoding
from specjax.target.card import ModelCard


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    number: int  # With the seed, it picks the request's stream of random numbers.
    prompt: Sequence[int]
    decoding: Decoding | None = None  # By default, the scheduler's.
    end_tokens: Sequence[int] | None = None  # By default, the target's.
    spelling: Spelling = Spelling()  # Of the text in which stop strings are sought.
    salt: str = ""  # Only requests of one salt share what is cached.
    grammar: Matcher | None = None  # At its start. The answer follows a copy.

    def ends(self, target: ModelCard) -> Sequence[int]:
        return target.end_tokens if self.end_tokens is None else self.end_tokens


def numbered(prompts: Iterable[Sequence[int]]) -> list[Request]:
    return [Request(number, prompt) for number, prompt in enumerate(prompts)]


class Logprob(NamedTuple):
    """Of a token, by the model's own distribution: before penalties and temperature."""

    logprob: float
    top: dict[int, float]  # The likeliest tokens in its place, the likeliest first.


@dataclasses.dataclass(frozen=True)
class Answer:
    request: Request
    token_ids: list[int]  # The new tokens, with the end token if one came.
    finish_reason: str  # "stop" at an end token or a stop string; "length"; "abort"; or "error".
    round_lengths: list[int]  # Tokens that each round added. The first token came from prefill.
    round_widths: list[int]  # Tokens that each round verified.
    drafter_state: State = None  # Only if the scheduler was asked to keep it.
    stop_string: str | None = None  # The one that ended it.
    cached_tokens: int = 0  # Of the prompt, those that were not run again.
    logprobs: list[Logprob] | None = None  # For each token, if they were asked for.
    preemptions: int = 0  # How often it gave up its pages to older requests.
    grammar_error: str = ""  # Why its grammar could not be followed further.


class Update(NamedTuple):
    """Where a running request stands after a step."""

    request: Request
    token_ids: list[int]  # All its new tokens so far.
    answer: Answer | None  # If it has finished.
    logprobs: Sequence[Logprob] = ()  # Of all its new tokens, if they were asked for.


def acceptance_length(round_lengths: Sequence[int]) -> float:
    """Tokens delivered for each forward pass of the target after prefill. Plain decoding has 1."""
    return sum(round_lengths) / len(round_lengths) if round_lengths else 1.0


def check_prompt(prompt: Sequence[int], target: ModelCard, where: str = "The prompt") -> None:
    vocabulary = target.identity.vocabulary
    require(len(prompt) > 0, f"{where} is empty.")
    require(
        len(prompt) < target.context,
        f"{where} has {len(prompt)} tokens, but the context of {target.identity.name} holds "
        f"{target.context}, answer included. Shorten it.",
    )
    require(
        min(prompt) >= 0 and max(prompt) < vocabulary,
        f"{where} has a token id outside the vocabulary, 0 to {vocabulary - 1}.",
    )


def to_tokens(
    prompt: Any, target: ModelCard, thinking: bool, where: str = "The prompt"
) -> list[int]:
    """Checked token ids. Text and messages go through the chat template; ids stay as they are."""
    wrong = f"{where} must be a text, a message, a list of messages or a list of token ids."
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    require(isinstance(prompt, Iterable) and not isinstance(prompt, bytes | set), wrong)
    if not isinstance(prompt, str | list):
        prompt = [prompt] if isinstance(prompt, Mapping) else list(prompt)
    require(bool(prompt.strip() if isinstance(prompt, str) else prompt), f"{where} is empty.")
    if all(isinstance(token, numbers.Integral) for token in prompt):
        tokens = list(map(int, prompt))
    else:
        require(isinstance(prompt, str) or all(isinstance(m, Mapping) for m in prompt), wrong)
        tokens = target.chat.encode(prompt, thinking, where)
    check_prompt(tokens, target, where)
    return tokens
