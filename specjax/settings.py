"""How tokens are chosen, which every layer needs to know. Imports no JAX."""

import contextlib
import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

from specjax.io.errors import UserError, require
from specjax.io.options import Object, at_least, option

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
GREEDY_BELOW = 1e-30  # Smaller temperatures vanish in float32.
MAX_BIASES, MAX_LOGPROBS = 300, 20  # OpenAI's limits.
PENALTY_RANGES = {
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}
# Settings that shape an answer beyond sampling. Corpora and checks are of the target as it is.
STEERING = (*PENALTY_RANGES, "logit_bias", "stop", "logprobs")


@dataclasses.dataclass(frozen=True)
class Sampling:
    temperature: float = option(0.0, "The target's temperature; 0 is greedy.")
    top_k: int = option(0, "Sample among this many most likely tokens; 0 is all.")
    top_p: float = option(1.0, "Sample among the most likely tokens that hold this much mass.")
    draft_temperature: float = option(
        0.0, "The drafter's temperature. It changes the speed, never the output's distribution."
    )
    block_verification: bool = option(
        False, "Judge a sampled chain as a whole. It is as exact, and accepts at least as much."
    )
    min_p: float = option(
        0.0, "Sample among tokens with this share of the likeliest's probability."
    )

    def __post_init__(self) -> None:
        at_least(0, self, "temperature", "top_k", "draft_temperature")
        require(0 < self.top_p <= 1, f"--top_p is {self.top_p}, but must be above 0 and at most 1.")
        require(0 <= self.min_p <= 1, f"--min_p is {self.min_p}, but must be from 0 to 1.")

    @property
    def greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW

    def for_drafts(self) -> "Sampling":
        return Sampling(self.draft_temperature, self.top_k, self.top_p, min_p=self.min_p)


def _bias(item: Any) -> tuple[int, float]:
    with contextlib.suppress(ValueError, TypeError):
        token, bias = item.split(":") if isinstance(item, str) else item
        if 0 <= int(token) < 2**31 and abs(float(bias)) <= 100:
            return int(token), float(bias)
    raise UserError(f"--logit_bias has {item!r}, but takes ID:BIAS with a bias from -100 to 100.")


@dataclasses.dataclass(frozen=True)
class Penalties:
    """They change the logits before `Sampling` does. ops/penalties.py defines them."""

    repetition_penalty: float = option(1.0, "Above 1, damps tokens of the prompt and the answer.")
    presence_penalty: float = option(0.0, "Is taken from the logit of each token of the answer.")
    frequency_penalty: float = option(0.0, "The same, for each time that it has come.")
    logit_bias: tuple[str | Object, ...] = option(
        (), "ID:BIAS,...: added to logits. Python takes a dict."
    )

    def __post_init__(self) -> None:
        for name, (least, most) in PENALTY_RANGES.items():
            value = getattr(self, name)
            require(least <= value <= most, f"--{name} is {value}, but takes {least} to {most}.")
        items = (own.items() if isinstance(own, Mapping) else [own] for own in self.logit_bias)
        biases = dict(map(_bias, itertools.chain.from_iterable(items)))
        require(len(biases) <= MAX_BIASES, f"--logit_bias takes at most {MAX_BIASES} tokens.")
        object.__setattr__(self, "logit_bias", tuple(f"{k}:{v}" for k, v in biases.items()))

    @property
    def biases(self) -> dict[int, float]:
        return dict(map(_bias, self.logit_bias))


@dataclasses.dataclass(frozen=True)
class Decoding:
    max_new_tokens: int = option(256, "The longest answer, in tokens.")
    sampling: Sampling = Sampling()
    seed: int = option(0, "Seeds sampling. Each prompt draws from a stream of its own.")
    thinking: bool = option(False, "Let a model whose chat template has the switch think first.")
    min_confidence: float | None = option(
        None,
        "End a draft where its estimated probability of acceptance falls below this. By default "
        "it follows what a verified token costs on this CPU, and is 0 without the CPU kernels. "
        "Unless a budget is given, it rises with the concurrency.",
    )
    stop: str | tuple[str, ...] = option(
        (), "End the answer before this text. Python takes a list."
    )
    penalties: Penalties = Penalties()
    logprobs: int | None = option(
        None, "Give each token's log probability, and those of so many likeliest tokens, up to 20."
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else self.stop)
        require(all(self.stop), "--stop is empty, which would end every answer at once.")
        at_least(1, self, "max_new_tokens")
        at_least(0, self, "seed", "min_confidence", "logprobs")
        require((self.logprobs or 0) <= MAX_LOGPROBS, f"--logprobs must be at most {MAX_LOGPROBS}.")
        require(self.seed < 2**32, f"--seed is {self.seed}, but must be below 2^32.")
        require((self.min_confidence or 0) <= 1, "--min_confidence must be at most 1.")
