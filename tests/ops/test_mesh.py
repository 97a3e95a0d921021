"""Meshes over stand-ins for the GPUs of several nodes. No process joins another."""

import dataclasses

import numpy as np
import pytest

import specjax
from specjax.ops import mesh


@dataclasses.dataclass(frozen=True)
class Gpu:
    id: int
    slice_index: int
    platform: str = "gpu"
    device_kind: str = "NVIDIA H100"


def nodes(*sizes):
    slices = np.repeat(range(len(sizes)), sizes)
    return [Gpu(number, int(node)) for number, node in enumerate(slices)]


@pytest.mark.parametrize(
    ("sizes", "data", "model"),
    [((4, 4, 4), 12, 1), ((4, 4, 4), 3, 4), ((8, 8), 4, 4), ((4, 4, 4, 4), 2, 8), ((6, 6), 3, 4)],
)
def test_tensor_parallelism_crosses_nodes_only_if_it_must(sizes, data, model):
    grid = mesh.device_grid(nodes(*sizes), data, model)
    assert grid.shape == (data, model)
    assert set(grid.flat) == set(nodes(*sizes))
    crossed = model // np.gcd(model, sizes[0])
    assert {len({gpu.slice_index for gpu in row}) for row in grid} == {crossed}


def test_unequal_nodes_are_refused():
    with pytest.raises(specjax.UserError, match="nodes have 8, 4 devices"):
        mesh.device_grid(nodes(8, 4), 12, 1)


@pytest.mark.parametrize(
    ("visible", "slurm", "expected"),
    [
        ("0,1,2,3", {"STEP_TASKS_PER_NODE": "1(x2)", "LOCALID": "0"}, [0, 1, 2, 3]),
        ("0,1,2,3", {"STEP_TASKS_PER_NODE": "4(x2)", "LOCALID": "2"}, [2]),
        ("4,5,6,7", {"STEP_TASKS_PER_NODE": "4(x2),2", "NODEID": "2", "LOCALID": "1"}, [2, 3]),
        ("5", {"STEP_TASKS_PER_NODE": "8", "LOCALID": "5"}, [0]),
        ("2,3", {"STEP_TASKS_PER_NODE": "2", "LOCALID": "1", "GPUS_ON_NODE": "4"}, [0, 1]),
        ("", {"LOCALID": "0"}, None),
        ("0,1", {}, None),
    ],
)
def test_a_slurm_task_takes_its_share_of_the_node(visible, slurm, expected):
    environment = {f"SLURM_{name}": value for name, value in slurm.items()}
    assert mesh._gpus_of_slurm_task(environment | {"CUDA_VISIBLE_DEVICES": visible}) == expected
