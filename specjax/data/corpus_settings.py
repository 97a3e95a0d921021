"""How a corpus is made. Imports no JAX."""

import dataclasses
from typing import Literal

from specjax.data.endpoint_settings import Endpoints
from specjax.data.extraction.settings import Extraction
from specjax.data.layout import WRITTEN
from specjax.data.settings import PromptSource
from specjax.decode.settings import Model
from specjax.io.errors import require
from specjax.io.options import at_least, option, required
from specjax.settings import STEERING, Decoding


@dataclasses.dataclass(frozen=True, kw_only=True)
class CorpusOptions:
    output: str = required("The folder of the corpus.")
    model: Model
    source: PromptSource
    write_prompts: int = option(
        0,
        "Have the target write so many more prompts of its own. They have the system prompts and "
        "the first words of --prompts or, without those, varied openings.",
    )
    answers: Literal["target", "logged"] = option(
        "target", "Have the target write each answer anew, or keep the answers in the log."
    )
    decoding: Decoding = dataclasses.field(
        # Nothing is drafted.
        metadata={
            "without": ("draft_temperature", "block_verification", "min_confidence", *STEERING)
        }
    )
    concurrency: int | None = option(
        None,
        "Prompts at a time. Default: 24 on a CPU, else 128, and fewer if they are long; 16 at an "
        "endpoint.",
    )
    server: Endpoints
    features: Literal["auto", "cached", "online"] = option(
        "auto",
        "Cache the target's hidden states as it answers, or leave them for training to compute. "
        "auto caches on a CPU or from an engine, if they take under 32 GiB and half the free disk.",
    )
    taps: tuple[int, ...] | None = option(
        None,
        "The layers whose hidden states are cached. Default: those of every recipe, or all that "
        "the engine gives.",
    )
    extraction: Extraction = dataclasses.field(default_factory=Extraction)

    def __post_init__(self) -> None:
        require(bool(self.output), "--output is empty. Give the folder of the corpus.")
        at_least(1, self, "concurrency")
        at_least(0, self, "write_prompts")
        is_here = self.answers == "target" and self.extraction.needs_layers
        require(
            not self.write_prompts or (is_here and not self.server.endpoint),
            "--write_prompts runs the target here. For an engine, write them into another --output "
            f"first, and give its {WRITTEN} as --prompts.",
        )
        require(len(self.server.endpoint) <= 1, "`specjax data` takes one --endpoint.")
        require(
            not (self.server.endpoint and self.answers == "logged"),
            "--answers=logged keeps the answers, and --endpoint rewrites them. Give only one.",
        )
