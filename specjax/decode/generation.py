"""Decoding from Python: one prompt, many prompts, or a single proposal."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from specjax.chat.template import Messages
from specjax.decode.adaptive import AdaptiveBudget
from specjax.decode.engine import Engine, Request, check_prompt
from specjax.drafters.interface import Drafter
from specjax.io.errors import require
from specjax.ops.mesh import to_host
from specjax.settings import Decoding, Sampling
from specjax.target.loading import Target

Prompt = str | Messages | Sequence[int]


@dataclasses.dataclass(frozen=True)
class Generation:
    token_ids: list[int]  # The new tokens, with the end token if one came.
    finish_reason: str  # "stop" at an end token, else "length".
    round_lengths: list[int]  # Tokens that each round added. The first token came from prefill.
    _target: Target = dataclasses.field(repr=False, compare=False)

    @functools.cached_property
    def text(self) -> str:
        ended = self.finish_reason == "stop"
        return self._target.chat.decode(self.token_ids[:-1] if ended else self.token_ids)

    @property
    def acceptance_length(self) -> float:
        return acceptance_length(self.round_lengths)


def acceptance_length(round_lengths: Sequence[int]) -> float:
    """Tokens delivered for each pass of the target after prefill. Plain decoding has 1."""
    return sum(round_lengths) / len(round_lengths) if round_lengths else 1.0


def to_tokens(prompt: Any, target: Target, thinking: bool, where: str = "The prompt") -> list[int]:
    """Checked token ids. Text and messages go through the chat template; ids stay as they are."""
    if hasattr(prompt, "tolist"):
        prompt = prompt.tolist()
    require(bool(prompt.strip() if isinstance(prompt, str) else prompt), f"{where} is empty.")
    is_ids = isinstance(prompt[0], numbers.Integral)
    tokens = list(map(int, prompt)) if is_ids else target.chat.encode(prompt, thinking, where)
    check_prompt(tokens, target, where)
    return tokens


def to_decoding(settings: dict[str, Any]) -> Decoding:
    names = [field.name for field in dataclasses.fields(Sampling) if field.name in settings]
    given = {name: settings.pop(name) for name in names}
    sampling = dataclasses.replace(settings.pop("sampling", Sampling()), **given)
    return Decoding(sampling=sampling, **settings)


class _TextStream:
    """Passes on what each new token adds to the text, once its characters are complete."""

    def __init__(self, target: Target, on_text: Callable[[str], None]) -> None:
        self._target, self._on_text, self._sent = target, on_text, 0

    def __call__(self, request: Request, tokens: list[int]) -> None:
        shown = [token for token in tokens if token not in self._target.end_tokens]
        self.send(self._target.chat.decode(shown).rstrip("\ufffd"))

    def send(self, text: str) -> None:
        if len(text) > self._sent:
            self._on_text(text[self._sent :])
            self._sent = len(text)


def _decode(
    target: Target,
    drafter: Drafter | None,
    prompts: Sequence[Prompt],
    budget: int | AdaptiveBudget | None,
    concurrency: int,
    decoding: Decoding,
    stream: _TextStream | None = None,
) -> list[Generation]:
    tokens = [to_tokens(prompt, target, decoding.thinking) for prompt in prompts]
    engine = Engine(
        target,
        Drafter() if drafter is None else drafter,
        decoding,
        longest_prompt=max(map(len, tokens)),
        budget=budget,
        concurrency=min(concurrency, len(tokens)),
    )
    answers = engine.answer(map(Request, range(len(tokens)), tokens), stream)
    return [
        Generation(answer.token_ids, answer.finish_reason, answer.round_lengths, target)
        for answer in answers
    ]


def generate(
    target: Target,
    drafter: Drafter | None,
    prompt: Prompt,
    *,
    budget: int | AdaptiveBudget | None = None,
    on_text: Callable[[str], None] | None = None,
    **settings: Any,
) -> Generation:
    """Answers one user turn, a list of messages, or token ids.

    `on_text` is given the answer piece by piece. `settings` are named like the flags:
    max_new_tokens, temperature, top_k, top_p, draft_temperature, block_verification, seed,
    thinking, min_confidence.
    """
    stream = _TextStream(target, on_text) if on_text else None
    (generation,) = _decode(target, drafter, [prompt], budget, 1, to_decoding(settings), stream)
    if stream:
        stream.send(generation.text)
    return generation


def generate_many(
    target: Target,
    drafter: Drafter | None,
    prompts: Sequence[Prompt],
    *,
    budget: int | AdaptiveBudget | None = None,
    concurrency: int = 16,
    **settings: Any,
) -> list[Generation]:
    """Like `generate`, for `concurrency` prompts at a time. Answers come in the prompts' order."""
    require(not isinstance(prompts, str), "generate_many takes a list of prompts, not one text.")
    require(concurrency >= 1, f"concurrency is {concurrency}, but must be at least 1.")
    decoding = to_decoding(settings)
    return _decode(target, drafter, prompts, budget, concurrency, decoding) if len(prompts) else []


@dataclasses.dataclass(frozen=True)
class FirstProposal:
    tokens: np.ndarray  # [K]
    # [K,V]; −inf for tokens that the drafter cannot propose. A tree's drafts score only themselves.
    logits: np.ndarray
    confidence: np.ndarray  # [K]: each draft's estimated chance, if those above it are accepted.
    parents: np.ndarray  # [K]: 0 for the anchor, and k + 1 for draft k.


def first_proposal(
    target: Target, drafter: Drafter, token_ids: Sequence[int], budget: int | None = None
) -> FirstProposal:
    """The K = budget − 1 greedy drafts after `token_ids`, whose last is the anchor."""
    tokens = to_tokens(token_ids, target, thinking=False)
    require(len(tokens) > 1, "first_proposal needs at least one token before the anchor.")
    decoding = Decoding(1, min_confidence=0)
    engine = Engine(target, drafter, decoding, longest_prompt=len(tokens), budget=budget)
    proposal = jax.tree.map(to_host, engine.propose(tokens))
    scores = proposal.logits[0]
    logits = np.full((len(scores), target.config.vocabulary), -np.inf, np.float32)
    ids = np.broadcast_to(proposal.ids, proposal.logits.shape)[0]
    np.maximum.at(logits, (np.arange(len(scores))[:, None], ids), scores)
    parents = np.arange(len(scores)) if proposal.parents is None else proposal.parents[0]
    return FirstProposal(proposal.tokens[0], logits, proposal.confidence[0], parents)
