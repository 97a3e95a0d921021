"""Which drafter to train, and how. Imports no JAX."""

import dataclasses
from typing import Literal

from specjax.io.options import at_least, option

Context = Literal["concatenate", "mixture"]
Head = Literal["none", "gru", "markov", "gated_markov", "recurrent_markov", "selector"]
Weighting = Literal["exponential", "geometric", "dpace", "end_to_end"]
Loss = Literal["ce", "kl", "ce_l1", "kl_l1", "lk", "overlap"]
Optimizer = Literal["adamw", "muon"]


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
