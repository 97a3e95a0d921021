"""What `advise` and `tune` are asked. Imports no JAX."""

import dataclasses
from typing import Literal

from specjax.data.endpoint_settings import Endpoints
from specjax.data.settings import PromptSource
from specjax.decode.settings import Model
from specjax.io.errors import require
from specjax.io.options import Object, at_least, option, required
from specjax.settings import Decoding


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload:
    model: Model
    source: PromptSource
    decoding: Decoding
    drafters: tuple[str | Object, ...] = option(
        (),
        "Ready-made drafters to try as well, such as a smaller model or a released drafter. Both "
        "kinds of lookup are always tried, and so are mtp and bundled where the target has them.",
    )
    concurrency: int = option(1, "How many requests your server decodes at a time.")

    def __post_init__(self) -> None:
        at_least(1, self, "concurrency")
        at_least(2, self.decoding, "max_new_tokens")
        require(
            not self.model.devices.coordinator,
            "This command follows one machine's clock, so it takes no --coordinator.",
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdviceOptions:
    workload: Workload
    server: Endpoints
    seconds: float = option(120.0, "About how long to measure. Longer gives narrower intervals.")
    training_minutes: float = option(60.0, "Forecast what `specjax tune` gains in this time.")

    def __post_init__(self) -> None:
        at_least(0, self, "seconds", "training_minutes")
        require(len(self.server.endpoint) <= 1, "`specjax advise` takes one --endpoint.")
        require(
            not (self.server.endpoint and self.workload.drafters),
            "With --endpoint only lookup can be predicted. Serve a drafter, and time it with "
            "`specjax eval --endpoint`.",
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TuneOptions:
    output: str = required("The folder for the drafter, the report and the work in progress.")
    workload: Workload
    minutes: float = option(60.0, "The time for everything: answers, training and measuring.")
    engine: Literal["vllm", "sglang", "llama_cpp"] | None = option(
        None, "Train what this engine serves, and export it. Default: for `specjax serve`."
    )
    gguf_target: str | None = option(
        None, "For llama_cpp: the target's GGUF file, for the command."
    )
    init: str | None = option(
        None,
        "A drafter to start from. Default: the last one in --output, or else mtp or bundled if it "
        "drafts this traffic well enough.",
    )
    price_per_hour: float | None = option(
        None, "The machine's price, to say what the drafter saves and when it has paid for itself."
    )
    track: Literal["wandb", "mlflow"] | None = option(
        None, "Also send training's metrics to Weights & Biases or MLflow."
    )

    def __post_init__(self) -> None:
        at_least(0, self, "minutes", "price_per_hour")
        require(
            self.engine == "llama_cpp" or not self.gguf_target,
            "--gguf_target needs --engine=llama_cpp.",
        )
        require(bool(self.output), "--output is empty. Give a folder.")
        require("://" not in self.output, f"{self.output} is a URL. Mount it, or write locally.")
