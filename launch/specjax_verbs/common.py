"""The flags that every verb has."""

import dataclasses
from typing import TYPE_CHECKING, Literal

from specjax.io.options import option
from specjax.settings import DEFAULT_TARGET

if TYPE_CHECKING:
    from specjax.target.loading import Target

PROMPTS_HELP = "A JSON Lines, JSON, CSV or text file of prompts, or a benchmark's name."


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
