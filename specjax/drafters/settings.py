"""Which drafter to train, and how. Imports no JAX.

A switch is declared once, as a field of `Recipe`. From there it becomes a flag and a keyword, is
stored with the run, is held against --init, and fills the field of its name in a `Blueprint`.
"""

# ruff: noqa: RUF009  `_switch` makes a field, not a shared default.

import dataclasses
from typing import Any, Literal

from specjax.io.errors import require
from specjax.io.options import at_least, option

Context = Literal["concatenate", "mixture"]
HeadName = Literal["none", "gru", "markov", "gated_markov", "recurrent_markov", "selector"]
Weighting = Literal["exponential", "geometric", "dpace", "end_to_end"]
LossName = Literal["ce", "kl", "ce_l1", "kl_l1", "lk", "overlap"]
Optimizer = Literal["adamw", "muon"]
Choice = Any  # A key of that switch's table, or a class or function at the top level of a module.
# What a switch decides: the network's tensors, how they are trained, or only how they are used.
Role = Literal["network", "training", "decoding"]


def _switch(default: Any, role: Role, help: str, choices: Any = None) -> Any:
    metadata = {"role": role, "help": help, "flag": choices or type(default)}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The defaults are DFlash."""

    backbone: str = "block"  # The kind of drafter: a row of the table in kinds.py.
    context: Choice = _switch(
        "concatenate",
        "network",
        "How the target's hidden states become context: DFlash's way or DFlare's.",
        Context,
    )
    tap_count: int = 5  # Of how many of the target's layers it reads the hidden states.
    last_tap: bool = False  # They reach the last layer, which knows the most of the next token.
    head: Choice = _switch(
        "none", "network", "What makes a block's draft depend on the one before it.", HeadName
    )
    confidence: bool = _switch(
        False, "network", "Whether a head learns each draft's probability of being accepted."
    )
    shifted: bool = _switch(
        False, "network", "Whether the anchor's own position in a block makes the first draft."
    )
    primed: bool = _switch(False, "network", "Whether a draft starts from the token before it.")
    standardized: bool = _switch(
        False, "network", "Whether each channel of the hidden states is centred and scaled."
    )
    convolved: bool = _switch(
        False, "network", "Whether DFlash2's convolutions wrap each sublayer."
    )
    own_head: bool = _switch(
        False, "network", "Whether it trains a copy of the target's output head."
    )
    loss: Choice = _switch(
        "ce",
        "training",
        "Cross-entropy on the answer; KL to the target's logits; a tenth of either and nine tenths "
        "L1; LK, which moves from KL to total variation as acceptance rises; or −log acceptance.",
        LossName,
    )
    weighting: Choice = _switch(
        "exponential", "training", "How the loss weighs a block's positions.", Weighting
    )
    teacher_temperature: float = _switch(1.0, "training", "Below 1, sharpens the KL loss's labels.")
    curriculum: bool = _switch(
        False, "training", "Whether the loss moves from base to corrected logits."
    )
    optimizer: Optimizer = _switch(
        "adamw", "training", "Muon takes the matrices, and AdamW the rest.", Optimizer
    )
    lookup: bool = _switch(False, "decoding", "Whether the drafter is combined with prompt lookup.")
    branches: int = _switch(0, "decoding", "Unless 0, the drafter drafts trees of this width.")
    int8: bool = _switch(False, "decoding", "Whether the CPU kernels round its weights to int8.")
    rescaled: bool = _switch(
        False,
        "network",
        "Whether the hidden states are standardised by a linear map, which an export can fold "
        "into its weights.",
    )
    late_taps: bool = False  # It reads the middle layer and two of the last that engines capture.
    unrolled_share: float = _switch(
        1.0,
        "training",
        "The share of the anchors from which a drafter that drafts a token at a time is unrolled. "
        "The others teach its first draft alone, which costs far less.",
    )
    unrolled_steps: int = 7  # The most that they are unrolled for, unless --drafts says otherwise.
    quiet_start: bool = _switch(
        False, "training", "Whether what is added to the residual stream starts near zero."
    )

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if callable(own := getattr(self, field.name)):  # As text it can be stored.
                object.__setattr__(self, field.name, f"{own.__module__}:{own.__qualname__}")


SWITCHES = {field.name: field.metadata for field in dataclasses.fields(Recipe) if field.metadata}


def switches(role: Role) -> tuple[str, ...]:
    return tuple(name for name, switch in SWITCHES.items() if switch["role"] == role)


# Each switch as an option, whose default, None, leaves it to the recipe.
_Switches: Any = dataclasses.make_dataclass(
    "_Switches",
    [(name, own["flag"] | None, option(None, own["help"])) for name, own in SWITCHES.items()],
    frozen=True,
    kw_only=True,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Design(_Switches):
    """Departures from a recipe: any of its switches, and sizes. What is None is chosen for you."""

    layers: int | None = option(None, "The drafter's depth. Default: 1 on a CPU, else 5.")
    mlp_width: int | None = option(None, "Of its feed-forward layers. Default: the target's.")
    taps: tuple[int, ...] | None = option(
        None,
        "The target's layers, from 0, whose output hidden states the drafter reads. Default: "
        "evenly spread.",
    )
    vocabulary: int | None = option(
        None,
        "Draft only this many of the corpus's commonest tokens; 0 is all. Default: at most 8192 "
        "on a CPU; else 32000 for EAGLE-3, and all for the others.",
    )
    head_rank: int | None = option(
        None, "The width of --head. Default: 256, or less for a narrow target."
    )
    window: int | None = option(None, "The drafter attends to this many positions. Default: all.")
    drafts: int | None = option(
        None,
        "Drafts in a block, after which lookup goes on; or steps that EAGLE-3 unrolls. Default: "
        "the budget less 1, and at most 7 for EAGLE-3 and 3 for kestrel.",
    )
    mask_token: int | None = option(
        None, "The token whose embedding stands for the drafts that a block has yet to make."
    )

    def __post_init__(self) -> None:
        at_least(1, self, "layers", "mlp_width", "drafts", "head_rank")
        at_least(0, self, "taps", "vocabulary", "mask_token", "window", "branches")
        at_least(0.01, self, "teacher_temperature", "unrolled_share")
        require((self.unrolled_share or 1) <= 1, "--unrolled_share must be at most 1.")


_DEFAULT_RECIPES = {None: "kestrel", "vllm": "dspark", "sglang": "dspark", "llama_cpp": "merlin"}


@dataclasses.dataclass(frozen=True)
class Training:
    recipe: str | None = option(
        None,
        "eagle3, dflash, dflare, dpace, domino, dspark, dcore, dflash2, primed, kestrel, merlin, "
        "or your own as package.module:name. Default: kestrel; for an --engine dspark, but merlin "
        "for llama_cpp.",
    )
    budget: int | None = option(
        None, "Tokens verified in a round, with the anchor. Default: 8, but 4 for llama_cpp."
    )
    design: Design = Design()
    init: str | None = option(
        None, "A drafter to start from. Its shape is kept, and by default its vocabulary."
    )
    answers: int | None = option(
        None,
        "Train on only so many of the corpus's answers, drawn at random. Those of a smaller number "
        "are among those of a larger, and the held-out answers are the same. Default: all.",
    )
    epochs: float = option(3.0, "Passes over the training answers, unless --steps is given.")
    steps: int | None = option(None, "Updates in all. Default: as many as --epochs take.")
    batch_size: int | None = option(None, "Sequences an update. Default: 4 on a CPU, else 32.")
    anchors: int | None = option(None, "Blocks a sequence. Default: 96 on a CPU, else 512.")
    held_out: int = option(64, "Answers kept out of training; at most a tenth of the corpus.")
    max_length: int = option(3072, "Tokens of a sequence that are trained on; the rest are cut.")
    learning_rate: float | None = option(None, "The peak rate. Default: by the drafter's width.")
    seed: int = option(0, "Seeds the initial weights, the order of sequences and the anchors.")
    engine: Literal["vllm", "sglang", "llama_cpp"] | None = option(
        None, "Refuse at once what this engine cannot serve, and choose defaults that it can."
    )

    @property
    def recipe_name(self) -> str:
        return self.recipe or _DEFAULT_RECIPES[self.engine]

    def __post_init__(self) -> None:
        at_least(2, self, "budget", "max_length")
        at_least(1, self, "answers", "batch_size", "anchors", "held_out")
        at_least(0, self, "epochs", "steps", "seed", "learning_rate")
