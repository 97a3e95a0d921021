"""The flags that several verbs have."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from specjax.io.options import option
from specjax.settings import DEFAULT_TARGET, at_least

if TYPE_CHECKING:
    from specjax.data.prompts import Prompt
    from specjax.target.loading import Target


@dataclasses.dataclass(frozen=True)
class Common:
    target: str = option(DEFAULT_TARGET, "The model to speed up: a hub id or a folder.")
    dtype: Literal["auto", "float32", "bfloat16"] = option(
        "auto", "The arithmetic. auto is float32 on a CPU and bfloat16 on an accelerator."
    )
    kernels: bool = option(True, "Use the C++ kernels on a CPU, rather than XLA alone.")
    json: bool = option(False, "Print the result as one JSON document.")

    def load_target(self) -> "Target":
        from specjax.target.loading import load_target

        return load_target(self.target, self.dtype, kernels=self.kernels)


@dataclasses.dataclass(frozen=True)
class PromptFlags:
    prompts: str = option(
        "examples",
        "A JSON Lines, JSON, CSV or text file; a benchmark's name, such as gsm8k; or examples, "
        "which are built in. Several may be given, separated by commas.",
    )
    limit: int | None = option(None, "Take only the first so many prompts of each task.")
    benchmark_folder: str | None = option(None, "Read benchmarks here instead of fetching them.")

    def __post_init__(self) -> None:
        at_least(1, self, "limit")

    def read(self) -> list["Prompt"]:
        from specjax.data.prompts import first_of_each_task, read_prompts

        sources = [self.prompts] if Path(self.prompts).is_file() else self.prompts.split(",")
        prompts = [p for source in sources for p in read_prompts(source, self.benchmark_folder)]
        return first_of_each_task(prompts, self.limit) if self.limit else prompts
