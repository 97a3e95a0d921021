"""A study's protocol. It is stored with the results, from which plans are made. Imports no JAX."""

import dataclasses

from specjax.io.errors import require
from specjax.io.options import at_least, option
from specjax.plan.settings import EngineName, Temperatures, parse_temperatures
from specjax.settings import Decoding, Sampling


@dataclasses.dataclass(frozen=True)
class Study:
    budgets: tuple[int, ...] = option((8, 16), "Tokens verified in a round: drafts + 1.")
    temperatures: tuple[str, ...] = option(
        ("0/0", "1/0", "1/1"), "Pairs of TARGET/DRAFT temperatures. The first is also timed."
    )
    max_new_tokens: int = option(256, "The longest answer to a test prompt.")
    min_confidence: float = option(0.0, "Cuts unlikely drafts. The protocol verifies them all.")
    thinking: bool = option(False, "Let a model whose chat template has the switch think first.")
    seed: int = option(0, "Seeds the sampled answers.")
    train_prompts: str | None = option(None, "What the target answers to make the corpus.")
    train_limit: int | None = option(None, "Take only so many of them, drawn evenly.")
    train_new_tokens: int = option(256, "The longest answer in the corpus.")
    data: str | None = option(None, "A corpus from `specjax data`, instead of --train_prompts.")
    seeds: tuple[int, ...] = option((0,), "Each recipe is trained with each of these.")
    learning_rates: tuple[float, ...] = option(
        (), "Each recipe tries each, and keeps its best on held-out training answers."
    )
    concurrency: tuple[int, ...] = option((1, 4, 16), "Requests at a time, for timing rounds.")
    live_prompts: int = option(
        0, "Check the cost model by decoding this many mixed test prompts, times the concurrency."
    )
    live: tuple[str, ...] = option((), "The contenders to check so. Default: all.")
    engine: EngineName | None = option(None, "Keep only what this engine can serve.")
    train_budget: int | None = option(
        None, "Train blocks for this budget alone, and cut them at smaller ones. Default: for each."
    )

    def __post_init__(self) -> None:
        at_least(2, self, "budgets", "train_budget")
        at_least(1, self, "concurrency", "train_limit", "train_new_tokens")
        at_least(0, self, "seeds", "learning_rates", "live_prompts")
        for name in ("budgets", "temperatures", "seeds", "concurrency"):
            require(bool(getattr(self, name)), f"--{name} needs at least one value.")
        require(not (self.data and self.train_prompts), "Give --data or --train_prompts, not both.")
        self.decoding(self.pairs[0])

    @property
    def pairs(self) -> list[Temperatures]:
        return list(dict.fromkeys(map(parse_temperatures, self.temperatures)))

    def decoding(self, pair: Temperatures) -> Decoding:
        sampling = Sampling(pair.target, draft_temperature=pair.draft)
        return Decoding(
            self.max_new_tokens, sampling, self.seed, self.thinking, self.min_confidence
        )
