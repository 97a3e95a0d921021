"""How tokens are chosen, which every layer needs to know. Imports no JAX."""

import dataclasses

from specjax.io.errors import require
from specjax.io.options import at_least, option

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
GREEDY_BELOW = 1e-30  # Smaller temperatures vanish in float32.
# Settings that shape an answer beyond sampling. Corpora and checks are of the target as it is.
STEERING = ("stop",)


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

    def __post_init__(self) -> None:
        at_least(0, self, "temperature", "top_k", "draft_temperature")
        require(0 < self.top_p <= 1, f"--top_p is {self.top_p}, but must be above 0 and at most 1.")

    @property
    def greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW

    def for_drafts(self) -> "Sampling":
        return Sampling(self.draft_temperature, self.top_k, self.top_p)


@dataclasses.dataclass(frozen=True)
class Decoding:
    max_new_tokens: int = option(256, "The longest answer, in tokens.")
    sampling: Sampling = Sampling()
    seed: int = option(0, "Seeds sampling. Each prompt draws from a stream of its own.")
    thinking: bool = option(False, "Let a model whose chat template has the switch think first.")
    min_confidence: float | None = option(
        None,
        "End a draft where its estimated probability of acceptance falls below this. By default "
        "it follows what a verified token costs on this CPU, and is 0 without the CPU kernels.",
    )
    stop: str | tuple[str, ...] = option(
        (), "End the answer before this text. Python takes a list."
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else self.stop)
        require(all(self.stop), "--stop is empty, which would end every answer at once.")
        at_least(1, self, "max_new_tokens")
        at_least(0, self, "seed", "min_confidence")
        require(self.seed < 2**32, f"--seed is {self.seed}, but must be below 2^32.")
        require((self.min_confidence or 0) <= 1, "--min_confidence must be at most 1.")
