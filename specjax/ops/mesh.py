"""One mesh of devices, data × model, and the one table that says how weights lie on it."""

import collections
import dataclasses
import ipaddress
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils, multihost_utils
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from specjax.io.errors import require

DATA, MODEL = "data", "model"
Axes = Sequence[Any]  # For each axis of an array: DATA, MODEL or None.

# By a tensor's name, the mesh axes of its leading dimensions; the first match counts. Weights are
# split over DATA only when fully sharded. Each block widens by columns and narrows by rows, so that
# tensor parallelism costs it one sum (arXiv 1909.08053).
RULES: dict[str, Axes] = {
    r"\.experts\.": (MODEL, DATA),  # Stacked, so that each device has whole experts.
    r"(q|k|v|gate|up)_proj(_target)?\.": (MODEL, DATA),
    r"(o|out|down)_proj\.weight": (DATA, MODEL),
    r"lm_head|embed_tokens|markov_w|embed_proj\.2": (MODEL, DATA),
    r"weight": (None, DATA),
}


@dataclasses.dataclass(frozen=True)
class Mesh:
    devices: jax.sharding.Mesh
    fully_sharded: bool = False

    def size(self, axis: str) -> int:
        return self.devices.shape[axis]

    def sharding(self, shape: Sequence[int], axes: Axes, rest: Any = None) -> NamedSharding:
        """A dimension that its mesh axis does not divide stays whole."""
        split = [
            a if a and n % self.size(a) == 0 else None for n, a in zip(shape, axes, strict=False)
        ]
        return NamedSharding(self.devices, PartitionSpec(*split, *[rest] * len(shape[len(axes) :])))

    def of_weight(self, name: str, shape: Sequence[int]) -> NamedSharding:
        axes = next((axes for pattern, axes in RULES.items() if re.search(pattern, name)), ())
        return self.sharding(shape, [a if a != DATA or self.fully_sharded else None for a in axes])


def device_grid(devices: Sequence[Any], data: int, model: int) -> np.ndarray:
    """[data, model]. The model axis, which talks the most, crosses slices only if it must.

    A slice is devices with fast links among them: a node of GPUs, or part of a TPU pod.
    """
    sizes = collections.Counter(getattr(device, "slice_index", 0) for device in devices)
    if len(sizes) == 1:
        return mesh_utils.create_device_mesh((data, model), devices, allow_split_physical_axes=True)
    require(
        len(set(sizes.values())) == 1,
        f"The nodes have {', '.join(map(str, sizes.values()))} devices. Give each as many.",
    )
    within = math.gcd(model, len(devices) // len(sizes))  # Of the model axis, in one slice.
    across = (len(sizes) * within // model, model // within)
    return mesh_utils.create_hybrid_device_mesh(
        (data // across[0], within), across, devices, allow_split_physical_axes=True
    )


def make_mesh(shape: Sequence[int], fully_sharded: bool = False) -> Mesh | None:
    """`shape` is (data, model). One device needs no mesh."""
    text = ",".join(map(str, shape))
    require(len(shape) == 2 and min(shape) > 0, f"--mesh is {text}, but must be DATA,MODEL.")
    needed, present = math.prod(shape), jax.device_count()
    require(
        needed == present or (needed < present and jax.process_count() == 1),
        f"--mesh={text} is {needed} devices, but there are {present}.",
    )
    if needed == 1:
        return None
    grid = device_grid(jax.devices()[:needed], *shape)
    return Mesh(jax.sharding.Mesh(grid, (DATA, MODEL), (AxisType.Auto,) * 2), fully_sharded)


def _gpus_of_slurm_task(environment: Mapping[str, str]) -> list[int] | None:
    """This task's share of the GPUs that it can see. Left to itself, JAX would take only one."""
    visible = [name for name in environment.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
    if not visible or "SLURM_LOCALID" not in environment or "JAX_LOCAL_DEVICE_IDS" in environment:
        return None
    # Such as 2(x3),1: three nodes of two tasks, and one of one.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", "1"))
    by_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    tasks = by_node[min(int(environment.get("SLURM_NODEID", 0)), len(by_node) - 1)]
    on_node = int(environment.get("SLURM_GPUS_ON_NODE", len(visible)))
    if len(visible) < max(on_node, tasks):
        return list(range(len(visible)))  # Slurm has shared them out already.
    share = len(visible) // tasks
    first = share * int(environment["SLURM_LOCALID"])
    return list(range(first, first + share))


def join_hosts(coordinator: str, processes: int | None, process: int | None) -> None:
    """Makes the devices of several processes one set. Only "auto" asks the cluster about itself."""
    jax.config.update("jax_enable_preemption_service", False)  # Training answers SIGTERM itself.
    if coordinator == "auto":
        return jax.distributed.initialize(local_device_ids=_gpus_of_slurm_task(os.environ))
    host, _, port = coordinator.rpartition(":")
    require(
        bool(host) and port.isdigit(), f"--coordinator is {coordinator}, not HOST:PORT or auto."
    )
    require(
        processes is not None and process is not None and 0 <= process < processes,
        "--coordinator needs --processes, and a --process_id from 0 to one less.",
    )
    try:
        local = ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        local = host == "localhost"
    jax.distributed.initialize(
        coordinator,
        processes,
        process,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator if local else None,
    )


def constrain(mesh: Mesh | None, x: jax.Array, *axes: str | None) -> jax.Array:
    """Fixes how the leading dimensions of `x` are split, and leaves the others to XLA."""
    if mesh is None:
        return x
    sharding = mesh.sharding(x.shape, axes, PartitionSpec.UNCONSTRAINED)
    return jax.lax.with_sharding_constraint(x, sharding)


def replicate(mesh: Mesh | None, tree: Any) -> Any:
    """Gives every device, and so every host, all of `tree`."""
    return tree if mesh is None else jax.lax.with_sharding_constraint(tree, mesh.sharding((), ()))


def to_devices(array: np.ndarray, sharding: NamedSharding | None) -> jax.Array:
    """No device is sent more than its share. Every process must give the same array."""
    if sharding is None:
        return jax.device_put(array)
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def to_host(array: Any) -> np.ndarray:
    """The whole array. Every process must ask for it."""
    if isinstance(array, jax.ShapeDtypeStruct):
        return np.broadcast_to(np.zeros((), array.dtype), array.shape)
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)
