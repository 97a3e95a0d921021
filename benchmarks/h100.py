"""Compiles decoding and training for one H100 and for eight, from shapes alone and with no card.

    make h100

That installs XLA's GPU compiler beside the environment, and runs this with it on the path. Nothing
is autotuned and nothing runs, so there are no times.
"""

import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from hlo import Module
from jax.experimental import topologies
from shapes import SHAPES
from specjax_launch import cli

from specjax.data.hidden_states import FromDecoder
from specjax.decode import batch as batches
from specjax.decode import paged
from specjax.decode.controls import controls
from specjax.decode.round import Hints, run
from specjax.drafters.kinds import build
from specjax.drafters.recipes import RECIPES
from specjax.drafters.settings import Design, Training
from specjax.drafters.tree import Tree
from specjax.io.documents import Format, Json, provenance
from specjax.io.errors import require
from specjax.io.options import option
from specjax.ops.backend import XLA, Backend
from specjax.ops.gpu import GpuKernels
from specjax.ops.mesh import DATA, MODEL, Mesh
from specjax.ops.tuning import GPU
from specjax.ops.weights import shapes_only
from specjax.settings import Decoding
from specjax.target.loading import Target, synthetic_target
from specjax.train import design, step
from specjax.train.batches import TrainingBatch
from specjax.train.optimizers import optimizer, schedule

H100 = """
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84978434048
}
"""


class Program(NamedTuple):
    function: Any  # Jitted.
    arguments: tuple


@dataclasses.dataclass(frozen=True)
class Case:
    model: str = "qwen3_8b"
    recipe: str = "dcore"
    budget: int = 16
    mesh: tuple[int, int] = (1, 1)
    rows: int = 16  # Requests, or rows of an update.
    positions: int = 4096  # Of a row.
    pages: int = 0  # Of 16 positions. With none, each row has its own cache.
    tree: bool = False
    prefills: bool = False
    anchors: int = 0  # In a row. With any, it trains.
    window: int | None = None


def _target(case: Case, devices: list, kernels: bool) -> Target:
    mesh, grid = None, np.array(devices[: np.prod(case.mesh)]).reshape(case.mesh)
    if grid.size > 1:
        automatic = (jax.sharding.AxisType.Auto,) * 2
        mesh = Mesh(jax.sharding.Mesh(grid, (DATA, MODEL), automatic), bool(case.anchors))
    backend: Backend = GpuKernels(mesh) if kernels else XLA
    return synthetic_target(SHAPES[case.model], dtype="bfloat16", mesh=mesh, backend=backend)


def _drafter(case: Case, target: Target) -> Any:
    layers = min(5, target.config.layers) if RECIPES[case.recipe].backbone == "block" else None
    training = Training(case.recipe, case.budget, Design(layers=layers, window=case.window))
    blueprint = design.new_blueprint(training, RECIPES[case.recipe], target.config, GPU)
    return build(blueprint, shapes_only, target, trainable=bool(case.anchors))


def _placed(tree: Any, target: Target, device: Any) -> Any:
    """Arrays with no sharding of their own are on `device`, or on every device of the mesh."""
    mesh = target.mesh
    whole = mesh.sharding((), ()) if mesh else jax.sharding.SingleDeviceSharding(device)

    def place(x: Any) -> jax.ShapeDtypeStruct:
        own = getattr(x, "sharding", None)
        has_own = mesh and isinstance(own, jax.NamedSharding) and own.mesh == mesh.devices
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=own if has_own else whole)

    return jax.tree.map(place, tree)


def training(case: Case, target: Target, place: Callable) -> Program:
    """One update, with the target's forward pass. A device takes one row at a time."""
    drafter, recipe, mesh = _drafter(case, target), RECIPES[case.recipe], target.mesh
    transform = optimizer(recipe.optimizer, schedule(6e-4, 1000))
    shapes = place(step.state_shapes(drafter, transform, mesh))

    def rows(*trailing: int) -> jax.ShapeDtypeStruct:
        shape = (case.rows // case.mesh[0], case.mesh[0], *trailing)
        sharding = mesh.sharding(shape, (None, DATA)) if mesh else None
        return jax.ShapeDtypeStruct(shape, jnp.int32, sharding=sharding)

    tokens, anchors = rows(case.positions), rows(case.anchors)
    batch = TrainingBatch(tokens, tokens, rows(), None, anchors, anchors)
    forward = FromDecoder(target, drafter.taps).forward()
    arguments = (shapes, step.without_parameters(drafter), forward, batch, np.float32(0))
    return Program(step.make_step(recipe, transform, shapes, True), place(arguments))


def decoding(case: Case, target: Target, place: Callable) -> Program:
    """With sampling, and so with the branches of top-k and top-p."""
    drafter = _drafter(case, target)
    models = place(batches.Models(target.decoder, Tree(drafter) if case.tree else drafter))
    sizes = (case.rows, case.positions, *([case.pages, 16] if case.pages else []))
    empty = paged.empty if case.pages else batches.empty
    one = place(controls(target, Decoding(), 0, 1, (0,)))
    allocate = jax.jit(lambda models, one: empty(models, one, *sizes))
    batch = allocate.eval_shape(models, one)
    if target.mesh and jax.devices()[0] not in target.mesh.devices.devices.flat:  # Not for a TPU.
        shardings = allocate.lower(models, one).compile().output_shardings
        batch = jax.tree.map(lambda x, own: x.update(sharding=own), batch, shardings)
    program = batches.Program(case.budget - 1, samples=True, samples_drafts=True)
    function: Callable = functools.partial(run, program=program)
    rest: tuple = (np.int32(64), Hints())
    if case.prefills:
        function = functools.partial(paged.prefill, program=program, size=GPU.prefill_chunk)
        rows = np.zeros(GPU.prefill_rows, np.int32)
        rest = (rows, batches.Chunk(rows, rows > 0, rows > 0))
    return Program(jax.jit(function, donate_argnums=1), (models, *place((batch, *rest))))


CASES = {
    "decode": Case(),
    "decode_32768": Case(positions=32768),
    "decode_paged": Case(positions=32768, pages=8192),
    "decode_tree": Case(recipe="eagle3", tree=True),
    "decode_experts": Case("qwen3_30b_a3b", positions=2560),
    "decode_8": Case(mesh=(2, 4), rows=64),
    "prefill": Case(positions=32768, pages=8192, prefills=True),
    "train": Case(rows=8, positions=4096, anchors=2048),
    "train_8": Case(mesh=(8, 1), rows=8, positions=4096, anchors=2048),
    "train_8_32768": Case(mesh=(8, 1), rows=32, positions=32768, anchors=512, window=2048),
    # For the tests.
    "small_decode": Case("small_experts", rows=4, positions=2560, pages=64),
    "small_train": Case("small", mesh=(2, 2), rows=4, positions=256, anchors=32),
}


@dataclasses.dataclass(frozen=True)
class Options:
    cases: tuple[str, ...] = option(
        tuple(name for name in CASES if "small" not in name), f"Among {', '.join(CASES)}."
    )
    tpu: bool = option(False, "Only lower each for a TPU, which needs no compiler.")
    dump: str | None = option(None, "Write each compiled program's text to DUMP_CASE.txt.")
    output: str | None = option(None, "Also write the result to this JSON file.")

    def __post_init__(self) -> None:
        unknown = ", ".join(sorted(set(self.cases) - set(CASES)))
        require(not unknown, f"--cases has {unknown}. Choose among {', '.join(CASES)}.")


def measure(name: str, options: Options) -> Json:
    case, devices = CASES[name], jax.devices()
    if not options.tpu:
        devices = topologies.get_topology_desc(
            "h100", "cuda", target_config=H100, topology="1x1x8"
        ).devices
    target = _target(case, devices, kernels=not options.tpu)
    place = functools.partial(_placed, target=target, device=devices[0])
    function, arguments = (training if case.anchors else decoding)(case, target, place)
    if options.tpu:
        exported = jax.export.export(function, platforms=("tpu",))(*arguments)
        return {"case": name, "platforms": exported.platforms, "devices": exported.nr_devices}
    compiled = function.lower(*arguments).compile()
    memory, module = compiled.memory_analysis(), Module(text := compiled.as_text())
    if options.dump:
        with open(f"{options.dump}_{name}.txt", "w") as file:  # noqa: PTH123
            file.write(text)
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    is_loop = not (case.anchors or case.prefills)
    counts = module.counts(module.main_loop() if is_loop else module.entry)
    return {
        "case": name,
        "arguments_gb": round(held / 1e9, 2),
        "temporaries_gb": round(memory.temp_size_in_bytes / 1e9, 3),
        **dict.fromkeys(("kernels", "inner_loops", "large_copies"), 0),
        **counts,
        **({} if case.anchors else {"largest_over_capacity": _over_capacity(module, case)}),
    }


def _over_capacity(module: Module, case: Case) -> int | None:
    """The values in the largest array with a row's positions as an axis, the KV cache aside."""
    shape = SHAPES[case.model]
    if case.positions in (shape.width, shape.heads * shape.head_dim):
        return None  # Weights have such an axis too.
    cache = case.rows * case.positions * shape.kv_heads * shape.head_dim // np.prod(case.mesh)
    return module.largest_with(case.positions, {int(cache)})


def main(options: Options) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    # A program for a card that is not here could never be loaded again.
    jax.config.update("jax_enable_compilation_cache", False)
    rows = []
    for case in options.cases:
        rows.append(measure(case, options))
        print(json.dumps(rows[-1]), flush=True)
        if options.output:
            Format("specjax-h100", 1).write(options.output, {"results": rows, **provenance("jax")})


if __name__ == "__main__":
    cli.script(Options, main)
