"""Every setting, validated once. Each field is also a flag. Imports no JAX."""

import dataclasses
import math
from typing import Literal

from specjax.io.errors import require
from specjax.io.options import option

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"

Context = Literal["concatenate", "mixture"]
Head = Literal["none", "gru", "markov", "gated_markov", "recurrent_markov", "selector"]
Weighting = Literal["exponential", "geometric", "dpace", "end_to_end"]
Loss = Literal["ce", "kl", "ce_l1", "kl_l1", "lk", "overlap"]
Optimizer = Literal["adamw", "muon"]


def at_least(minimum: float, settings: object, *names: str) -> None:
    """Checks the named fields, or each of their items. None passes: it means "choose for me"."""
    for name in names:
        given = getattr(settings, name)
        for value in given if isinstance(given, tuple) else () if given is None else (given,):
            require(
                math.isfinite(value) and value >= minimum,
                f"--{name} is {value}, but must be a number of at least {minimum}.",
            )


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
        return self.temperature < 1e-30  # Smaller ones vanish in float32.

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
        "End a draft where its estimated chance of being accepted falls below this. By default "
        "it follows what a verified token costs on this CPU, and is 0 without the CPU kernels.",
    )

    def __post_init__(self) -> None:
        at_least(1, self, "max_new_tokens")
        at_least(0, self, "seed", "min_confidence")
        require(self.seed < 2**32, f"--seed is {self.seed}, but must be below 2^32.")
        require((self.min_confidence or 0) <= 1, "--min_confidence must be at most 1.")


@dataclasses.dataclass(frozen=True)
class Design:
    """Departures from a recipe. What is None is left to the recipe and the hardware."""

    layers: int | None = option(None, "The drafter's depth. Default: 1 on a CPU, else 5.")
    mlp_width: int | None = option(None, "Of its feed-forward layers. Default: the target's.")
    taps: tuple[int, ...] | None = option(
        None, "Zero-based target blocks whose outputs the drafter reads. Default: evenly spread."
    )
    vocabulary: int | None = option(
        None,
        "Draft only this many of the corpus's commonest tokens; 0 is all. Default: at most 8192 "
        "on a CPU; else 32000 for EAGLE-3, and all for the others.",
    )
    context: Context | None = option(None, "How taps become context: DFlash's way or DFlare's.")
    weighting: Weighting | None = option(None, "How the loss weighs a block's positions.")
    loss: Loss | None = option(
        None,
        "Cross-entropy on the answer; KL to the target's logits; a tenth of either and nine tenths "
        "L1; LK, which moves from KL to total variation as acceptance rises; or −log acceptance.",
    )
    head: Head | None = option(None, "What makes a block's draft depend on the one before it.")
    head_rank: int | None = option(None, "Its width. Default: 256, or less for a narrow target.")
    confidence: bool | None = option(None, "Whether a head learns each draft's chance.")
    curriculum: bool | None = option(None, "Whether the loss moves from base to corrected logits.")
    window: int | None = option(None, "The drafter attends to this many positions. Default: all.")
    teacher_temperature: float | None = option(None, "Below 1, sharpens the KL loss's labels.")
    optimizer: Optimizer | None = option(None, "Muon takes the matrices, and AdamW the rest.")
    shifted: bool | None = option(None, "Whether the anchor's own slot makes the first draft.")
    primed: bool | None = option(None, "Whether a draft starts from the token before it.")
    standardized: bool | None = option(None, "Whether each tapped channel is centred and scaled.")
    convolved: bool | None = option(None, "Whether DFlash2's convolutions wrap each sublayer.")
    own_head: bool | None = option(None, "Whether it trains a copy of the target's output head.")
    lookup: bool | None = option(None, "Whether the drafter is combined with prompt lookup.")
    branches: int | None = option(None, "Unless 0, the drafter drafts trees of this width.")
    int8: bool | None = option(None, "Whether the CPU kernels round its weights to int8.")
    drafts: int | None = option(
        None,
        "Drafts in a block, after which lookup goes on; or steps that EAGLE-3 unrolls. Default: "
        "the budget less 1, and for EAGLE-3 at most 7.",
    )
    mask_token: int | None = option(None, "The token whose embedding fills the empty slots.")

    def __post_init__(self) -> None:
        at_least(1, self, "layers", "mlp_width", "drafts", "head_rank")
        at_least(0, self, "taps", "vocabulary", "mask_token", "window", "branches")
        at_least(0.01, self, "teacher_temperature")


@dataclasses.dataclass(frozen=True)
class Training:
    recipe: str | None = option(
        None,
        "eagle3, dflash, dflare, dpace, domino, dspark, dcore, dflash2, primed, kestrel, or your "
        "own as package.module:name. Default: kestrel, or dspark for an --engine.",
    )
    budget: int | None = option(None, "Tokens verified in a round, with the anchor. Default: 8.")
    design: Design = Design()
    init: str | None = option(None, "A drafter to start from. Its shape and vocabulary are kept.")
    steps: int | None = option(None, "Updates in all. Default: three passes over the corpus.")
    batch_size: int | None = option(None, "Sequences an update. Default: 4 on a CPU, else 32.")
    anchors: int | None = option(None, "Blocks a sequence. Default: 96 on a CPU, else 512.")
    held_out: int = option(64, "Answers kept out of training; at most a tenth of the corpus.")
    max_length: int = option(3072, "Tokens of a sequence that are trained on; the rest are cut.")
    learning_rate: float | None = option(None, "The peak rate. Default: by the drafter's width.")
    seed: int = option(0, "Seeds the initial weights, the order of sequences and the anchors.")
    engine: Literal["vllm", "sglang"] | None = option(
        None, "Refuse at once what this engine cannot serve, and choose defaults that it can."
    )

    @property
    def recipe_name(self) -> str:
        return self.recipe or ("dspark" if self.engine else "kestrel")

    def __post_init__(self) -> None:
        at_least(2, self, "budget", "max_length")
        at_least(1, self, "batch_size", "anchors", "held_out")
        at_least(0, self, "steps", "seed", "learning_rate")


@dataclasses.dataclass(frozen=True)
class Bookkeeping:
    """How a run is computed, watched and stored. These may change when it is resumed."""

    features: Literal["auto", "cached", "online"] = option(
        "auto",
        "Cache the target's taps beside the corpus, or compute them at each step. auto caches "
        "on a CPU, if they take under 32 GiB and half the free disk.",
    )
    evaluate_every: int | None = option(
        None, "Steps between measurements of held-out acceptance. Default: a tenth of the run."
    )
    save_seconds: float = option(120.0, "The longest time between checkpoints.")
    checkpoints: str | None = option(
        None, "A folder or gs:// path for them that every host sees. Default: in --output."
    )
    accumulate: int | None = option(
        None,
        "Split a batch into this many passes. Default: 1 on a CPU, else enough for a device to "
        "take one sequence at a time.",
    )
    rematerialize: bool | None = option(
        None, "Recompute each layer for its gradient, to save memory. Default: not on a CPU."
    )

    def __post_init__(self) -> None:
        at_least(1, self, "evaluate_every", "accumulate")
        at_least(0, self, "save_seconds")
