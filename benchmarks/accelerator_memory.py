"""Each device's memory at Qwen3-8B's size, from shapes alone, on eight simulated devices.

    python benchmarks/accelerator_memory.py --output=accelerator_memory.json

Every program is lowered for cuda and tpu. Its memory comes from compiling it for the CPU, whose
compiler widens bf16 for its products and so needs more than an accelerator's would.
"""

import dataclasses
import functools
import json
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from shapes import SHAPES
from specjax_launch import flags
from specjax_launch.specjax_verbs import train as train_verb

from specjax.data.hidden_states import FromDecoder
from specjax.decode.batch import Models, empty
from specjax.decode.batch import Program as Round
from specjax.decode.controls import controls
from specjax.decode.round import Hints, run
from specjax.drafters.kinds import build
from specjax.drafters.tree import Tree
from specjax.formats.engines import served_recipe
from specjax.io.documents import Format, Json, provenance
from specjax.io.options import option
from specjax.ops.mesh import DATA, make_mesh
from specjax.ops.tuning import ACCELERATOR
from specjax.ops.weights import shapes_only
from specjax.settings import Decoding
from specjax.target.loading import Target, synthetic_target
from specjax.train import design, step
from specjax.train.batches import TrainingBatch

DEVICES = 8
PAPER = "--flagfile=qwen3_8b_budget16"
QUICK = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
Program = tuple[Callable, tuple]  # A jitted function and the shapes of its arguments.


def _setup(arguments: list[str]) -> tuple[train_verb.Options, Target]:
    options = flags.parse(train_verb.Options, ["--data=", "--output=", *arguments])
    devices = options.model.devices
    mesh = make_mesh(devices.mesh or (DEVICES, 1), devices.fully_sharded)
    return options, synthetic_target(SHAPES["qwen3_8b"], dtype=options.model.dtype, mesh=mesh)


def training(*arguments: str) -> Program:
    """One update, with the target's pass for features, at the longest length."""
    options, target = _setup([*arguments])
    settings, recipe, mesh = options.training, served_recipe(options.training), target.mesh
    assert mesh and settings.batch_size and settings.anchors
    blueprint = design.new_blueprint(settings, recipe, target.config, ACCELERATOR)
    drafter = build(blueprint, shapes_only, target, True)
    transform = step.optimizer(recipe.optimizer, step.schedule(6e-4, 1000))
    shapes = step.state_shapes(drafter, transform, mesh)
    microbatches = options.bookkeeping.accumulate or settings.batch_size // mesh.size(DATA)

    def rows(*trailing: int) -> jax.ShapeDtypeStruct:
        shape = (microbatches, (settings.batch_size or 0) // microbatches, *trailing)
        return jax.ShapeDtypeStruct(shape, jnp.int32, sharding=mesh.sharding(shape, (None, DATA)))

    batch = TrainingBatch(rows(settings.max_length), rows(), None, rows(settings.anchors))
    update = step.make_step(recipe, transform, shapes, bool(options.bookkeeping.rematerialize))
    forward = FromDecoder(target, drafter.taps).forward()
    return update, (shapes, step.without_parameters(drafter), forward, batch, jnp.float32(0))


def decoding(*arguments: str, tree: bool = False) -> Program:
    """The loop at temperature 1 and budget 16, for 64 requests of 4,096 tokens."""
    options, target = _setup([*arguments, "--mesh=2,4", "--nofully_sharded"])
    blueprint = design.new_blueprint(
        options.training, served_recipe(options.training), target.config, ACCELERATOR
    )
    drafter: Any = build(blueprint, shapes_only, target)
    models = Models(target.decoder, Tree(drafter) if tree else drafter)
    one = controls(target, Decoding(), 0, 1, (151645,))
    batch = jax.jit(empty, static_argnums=(2, 3)).eval_shape(models, one, 64, 4096)
    rounds = functools.partial(run, program=Round(15, samples=True, samples_drafts=True))
    return jax.jit(rounds, donate_argnums=1), (models, batch, jnp.int32(64), Hints())


CASES: dict[str, Callable[[], Program]] = {
    "train_gpu": lambda: training(PAPER, "--accumulate=2"),
    "train_tpu": lambda: training(PAPER, "--flagfile=tpu"),
    "train_eagle3": lambda: training(PAPER, "--flagfile=eagle3", "--flagfile=tpu"),
    "train_32768": lambda: training(PAPER, "--max_length=32768", "--window=2048"),
    "decode": lambda: decoding(PAPER),
    "decode_tree": lambda: decoding(PAPER, "--flagfile=eagle3", tree=True),
}


@dataclasses.dataclass(frozen=True)
class Options:
    cases: tuple[str, ...] = option(tuple(CASES), "Which programs to measure.")
    compile: bool = option(True, "Without it, they are only lowered.")
    output: str | None = option(None, "Also write the result to this JSON file.")


def measure(case: str, compile: bool) -> Json:
    function, arguments = CASES[case]()
    exported = jax.export.export(function, platforms=("cuda", "tpu"))(*arguments)  # type: ignore[arg-type]
    row = {"case": case, "platforms": exported.platforms, "devices": exported.nr_devices}
    if not compile:
        return row
    memory = function.lower(*arguments).compile(QUICK).memory_analysis()  # type: ignore[attr-defined]
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    sizes = {"arguments_gb": held, "temporaries_gb": memory.temp_size_in_bytes}
    return row | {
        k: round(v / 1e9, 1) for k, v in (sizes | {"total_gb": sum(sizes.values())}).items()
    }


def main(options: Options) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    rows = []
    for case in options.cases:
        rows.append(measure(case, options.compile))
        print(json.dumps(rows[-1]), flush=True)
    if options.output:
        Format("specjax-memory", 1).write(options.output, {"results": rows, **provenance("jax")})


if __name__ == "__main__":
    main(flags.parse(Options, sys.argv[1:]))
