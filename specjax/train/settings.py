"""What `train` is asked. Imports no JAX."""

import dataclasses
from typing import Literal

from specjax.data.extraction.settings import Extraction
from specjax.decode.settings import Model
from specjax.drafters.settings import Training
from specjax.io.options import Object, at_least, option, required


@dataclasses.dataclass(frozen=True)
class Bookkeeping:
    """How a run is computed, watched and stored. These may change when it is resumed."""

    features: Literal["auto", "cached", "online"] = option(
        "auto",
        "Cache the target's hidden states beside the corpus, or get them at each step. auto "
        "caches on a CPU or from an engine, if they take under 32 GiB and half the free disk.",
    )
    evaluate_every: int | None = option(
        None, "Steps between measurements of held-out acceptance. Default: a tenth of the run."
    )
    save_seconds: float = option(120.0, "The longest time between checkpoints.")
    checkpoints: str | None = option(
        None, "A folder or gs:// path for checkpoints that every host sees. Default: in --output."
    )
    accumulate: int | None = option(
        None,
        "Accumulate gradients over this many microbatches. Default: 1 on a CPU, else enough for a "
        "device to take one row of packed sequences at a time.",
    )
    rematerialize: bool | None = option(
        None,
        "Recompute each layer in the backward pass, to save memory (gradient checkpointing). "
        "Default: not on a CPU.",
    )
    profile: str | None = option(None, "Write a profile of five early steps to this folder.")
    track: Literal["wandb", "mlflow"] | None = option(
        None, "Also send the settings and metrics to Weights & Biases or to MLflow."
    )

    def __post_init__(self) -> None:
        at_least(1, self, "evaluate_every", "accumulate")
        at_least(0, self, "save_seconds")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainOptions:
    data: str | Object = required("The corpus: an --output of `specjax data`.")
    output: str = required("The folder of the run. It becomes a drafter: the best one so far.")
    model: Model
    training: Training
    bookkeeping: Bookkeeping
    extraction: Extraction = dataclasses.field(default_factory=Extraction)
