"""What `study` and `report` are asked. Imports no JAX."""

import dataclasses
from typing import Literal, get_args

from specjax.data.extraction.settings import ENGINES, Extraction
from specjax.data.settings import PromptSource
from specjax.decode.settings import Model
from specjax.drafters.settings import Training
from specjax.io.errors import require
from specjax.io.options import at_least, option, required
from specjax.plan.settings import Question
from specjax.plan.study_settings import Study
from specjax.train.settings import Bookkeeping

CellKind = Literal["corpus", "train", "drafter", "record", "replay", "profile", "live"]
CELL_KINDS: tuple[str, ...] = get_args(CellKind)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StudyOptions:
    output: str = required("The study's folder. Jobs that share it share the work.")
    recipes: tuple[str, ...] = option((), "To train alike, on the same corpus.")
    drafters: tuple[str, ...] = option((), "To measure as they are: ngram, folders or hub ids.")
    model: Model
    source: PromptSource
    training: Training = dataclasses.field(
        metadata={"without": ("recipe", "budget", "seed", "init", "learning_rate")}
    )
    bookkeeping: Bookkeeping = dataclasses.field(metadata={"without": ("checkpoints",)})
    study: Study
    extraction: Extraction = dataclasses.field(default_factory=Extraction)
    only: tuple[CellKind, ...] = option((), f"Compute only these cells: {', '.join(CELL_KINDS)}.")
    refresh: tuple[CellKind, ...] = option(
        (), "Compute the stale cells of these kinds again: those that other code computed."
    )
    dry_run: bool = option(False, "Print the work that is left, its hours and its disk use.")
    teraflops: float = option(400.0, "What one accelerator sustains in training, for --dry_run.")
    on_cpu: bool | None = option(None, "Whether --dry_run assumes a CPU's sizes. Default: as here.")

    def __post_init__(self) -> None:
        at_least(1e-6, self, "teraflops")
        require(
            not self.model.devices.coordinator,
            "A study takes no --coordinator. Start it on each host with the same --output.",
        )
        if given := self.extraction.hidden_states:
            require(
                given in ENGINES or bool(self.extraction.url),
                "A folder of hidden states cannot answer a study's prompts. Give an engine's URL "
                "as --hidden_states, or use `specjax train` and `specjax eval --data`.",
            )
            require(
                not self.study.live_prompts,
                "--live_prompts needs the target's layers, which --hidden_states does not load.",
            )


@dataclasses.dataclass(frozen=True)
class ReportOptions:
    question: Question
    output: str | None = option(None, "The folder to write to. Default: the study's.")
    figures: bool = option(False, "Also save each figure as a PNG file.")
