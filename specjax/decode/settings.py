"""Which model a verb runs, and on what. Imports no JAX until the model is opened."""

import dataclasses
from typing import TYPE_CHECKING, Literal

from specjax.drafters.recipes import find_recipe
from specjax.io.errors import require
from specjax.io.keywords import convert
from specjax.io.options import Object, at_least, option
from specjax.settings import DEFAULT_TARGET

if TYPE_CHECKING:
    from specjax.target.card import ModelCard
    from specjax.target.loading import Target


@dataclasses.dataclass(frozen=True)
class Devices:
    mesh: tuple[int, ...] = option(
        (),
        "DATA,MODEL: the devices for data parallelism, and for tensor parallelism. "
        "Default: data and train put every device on the first axis, and other verbs use one.",
    )
    fully_sharded: bool = option(False, "Split the weights over the data axis too.")
    coordinator: str | None = option(
        None, "For several hosts: HOST:PORT of process 0, or auto to ask Slurm or a TPU pod."
    )
    processes: int | None = option(None, "How many processes join the coordinator.")
    process_id: int | None = option(None, "This one's number, from 0.")


@dataclasses.dataclass(frozen=True)
class Speculation:
    drafter: str | None = option(
        None,
        "none, ngram, suffix, bundled, mtp, a folder or a hub id; NAME+ngram adds prompt lookup, "
        "and NAME+suffix lookup in earlier answers too. "
        "Default: bundled for the target that it was trained for, else ngram.",
    )
    budget: int | None = option(
        None, "Tokens verified in a round. Default: the drafter's own, which serve adapts."
    )

    def __post_init__(self) -> None:
        at_least(1, self, "budget")


@dataclasses.dataclass(frozen=True)
class Model:
    target: str | Object = option(
        DEFAULT_TARGET, "The model to speed up: a hub id, a folder or a GGUF file."
    )
    adapter: str | None = option(
        None, "A PEFT LoRA adapter to merge into the target. --target may also be the adapter."
    )
    tokenizer: str | None = option(
        None, "The hub id or folder of a tokenizer to use, as for a GGUF file that has none."
    )
    dtype: Literal["auto", "float32", "bfloat16"] = option(
        "auto", "The arithmetic. auto is float32 on a CPU and bfloat16 on an accelerator."
    )
    kernels: bool = option(True, "Use our kernels for CPUs and GPUs, and not XLA alone.")
    devices: Devices = Devices()
    recipe: str | None = option(
        None, "Your own recipe, as package.module:name, if a drafter needs its code."
    )

    def card(self) -> "ModelCard":
        """Reads no weights."""
        from specjax.target.card import ModelCard, open_card

        if isinstance(self.target, ModelCard):
            return self._already_loaded()
        return open_card(convert("target", self.target, str), self.adapter, self.tokenizer)

    def load(self, every_device: bool = False, layers: bool = True) -> "Target":
        """Unless --mesh says otherwise, on one device or with `every_device` on the data axis."""
        import jax

        from specjax.ops.mesh import join_hosts
        from specjax.target.loading import Target, load_target

        devices = self.devices
        if self.recipe:
            find_recipe(self.recipe)
        if isinstance(self.target, Target):
            return self._already_loaded()
        if devices.coordinator:
            join_hosts(devices.coordinator, devices.processes, devices.process_id)
        spread = every_device or bool(devices.coordinator)
        return load_target(
            convert("target", self.target, str),
            self.dtype,
            adapter=self.adapter,
            tokenizer=self.tokenizer,
            kernels=self.kernels,
            mesh=devices.mesh or (jax.device_count() if spread else 1, 1),
            fully_sharded=devices.fully_sharded,
            layers=layers,
        )

    def _already_loaded(self) -> Object:
        usual = Model()
        for name in ("adapter", "tokenizer", "dtype", "kernels", "devices"):
            require(
                getattr(self, name) == getattr(usual, name),
                f"The target is loaded already, so give {name} to load_target instead.",
            )
        return self.target
