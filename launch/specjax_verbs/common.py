"""The flags that several verbs have."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from specjax.drafters.recipes import find_recipe
from specjax.io.options import option
from specjax.settings import DEFAULT_TARGET, at_least

if TYPE_CHECKING:
    from specjax.data.prompts import Prompt
    from specjax.data.shapes import Conversation
    from specjax.data.tally import Tally
    from specjax.target.loading import Target
    from specjax.target.outline import Outline


@dataclasses.dataclass(frozen=True)
class Devices:
    mesh: tuple[int, ...] = option(
        (),
        "DATA,MODEL: how many devices share out the batch, and how many share out each layer. "
        "Default: data and train put every device on the first axis, and other verbs use one.",
    )
    fully_sharded: bool = option(False, "Split the weights over the data axis too.")
    coordinator: str | None = option(
        None, "For several hosts: HOST:PORT of process 0, or auto to ask Slurm or a TPU pod."
    )
    processes: int | None = option(None, "How many processes join the coordinator.")
    process_id: int | None = option(None, "This one's number, from 0.")


@dataclasses.dataclass(frozen=True)
class Common:
    target: str = option(DEFAULT_TARGET, "The model to speed up: a hub id or a folder.")
    adapter: str | None = option(
        None, "A PEFT LoRA adapter to merge into the target. --target may also be the adapter."
    )
    dtype: Literal["auto", "float32", "bfloat16"] = option(
        "auto", "The arithmetic. auto is float32 on a CPU and bfloat16 on an accelerator."
    )
    kernels: bool = option(True, "Use the C++ kernels on a CPU, rather than XLA alone.")
    devices: Devices = Devices()
    recipe: str | None = option(
        None, "Your own recipe, as package.module:name, if a drafter needs its code."
    )
    json: bool = option(False, "Print the result as one JSON document.")

    def outline(self) -> "Outline":
        from specjax.target.outline import open_outline

        return open_outline(self.target, self.adapter)

    def load_target(self, every_device: bool = False) -> "Target":
        import jax

        from specjax.ops.mesh import join_hosts
        from specjax.target.loading import load_target

        devices = self.devices
        if devices.coordinator:
            join_hosts(devices.coordinator, devices.processes, devices.process_id)
        if self.recipe:
            find_recipe(self.recipe)
        spread = every_device or bool(devices.coordinator)
        return load_target(
            self.target,
            self.dtype,
            adapter=self.adapter,
            kernels=self.kernels,
            mesh=devices.mesh or (jax.device_count() if spread else 1, 1),
            fully_sharded=devices.fully_sharded,
        )


@dataclasses.dataclass(frozen=True)
class PromptFlags:
    prompts: str = option(
        "examples",
        "A JSON Lines, JSON, CSV, Parquet or text file; a folder of them; a data set on the hub; a "
        "benchmark's name, such as gsm8k; or examples, which are built in. Several may be given, "
        "separated by commas.",
    )
    limit: int | None = option(None, "Take only the first so many prompts of each task.")
    benchmark_folder: str | None = option(None, "Read benchmarks here instead of fetching them.")
    skip_bad_rows: bool = option(False, "Count a row that cannot be read, instead of stopping.")

    def __post_init__(self) -> None:
        at_least(1, self, "limit")

    def conversations(self, tally: "Tally") -> list["Conversation"]:
        from specjax.data.prompts import first_of_each_task, read_log

        sources = [self.prompts] if Path(self.prompts).exists() else self.prompts.split(",")
        rows = (row for source in sources for row in read_log(source, tally, self.benchmark_folder))
        return first_of_each_task(rows, self.limit) if self.limit else list(rows)

    def read(self) -> list["Prompt"]:
        from specjax.data.prompts import last_request
        from specjax.data.tally import Tally

        tally = Tally(self.skip_bad_rows)
        prompts = list(map(last_request, self.conversations(tally)))
        tally.warn()
        return prompts
