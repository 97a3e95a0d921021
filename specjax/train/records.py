"""What a run keeps beside its drafter: Orbax checkpoints, and metrics in two forms."""

import json
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
import tensorboardX

from specjax.io.documents import Json
from specjax.io.errors import UserError
from specjax.io.files import write_text
from specjax.train.step import TrainState


def _by_name(state: TrainState) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="-"): leaf for path, leaf in leaves}


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(2), cleanup_tmp_directories=True
        )
        self._manager = ocp.CheckpointManager(folder.resolve(), options=options)

    def save(self, step: int, state: TrainState, notes: Json) -> None:
        contents = ocp.args.Composite(
            state=ocp.args.StandardSave(_by_name(state)), notes=ocp.args.JsonSave(notes)
        )
        self._manager.save(step, args=contents, force=True)
        self._manager.wait_until_finished()  # The next step donates these arrays.

    def restore(self, like: TrainState) -> tuple[int, TrainState, Json] | None:
        step = self._manager.latest_step()
        if step is None:
            return None
        names = _by_name(like)
        contents = ocp.args.Composite(
            state=ocp.args.StandardRestore(names), notes=ocp.args.JsonRestore()
        )
        try:
            restored = self._manager.restore(step, args=contents)
        except Exception as error:  # Orbax and TensorStore raise many types.
            raise UserError(
                f"The checkpoint {self._folder / str(step)} cannot be read ({str(error)[:200]}). "
                "Delete that folder to resume from the one before."
            ) from None
        leaves = [restored["state"][name] for name in names]
        return step, jax.tree.unflatten(jax.tree.structure(like), leaves), restored["notes"]

    def close(self) -> None:
        self._manager.close()


class Metrics:
    """Appends to metrics.jsonl and TensorBoard, forgetting the steps from `first_step` on."""

    def __init__(self, folder: Path, first_step: int) -> None:
        path = folder / "metrics.jsonl"
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        whole = (line for line in lines if line.endswith("\n"))
        write_text(path, "".join(line for line in whole if json.loads(line)["step"] < first_step))
        self._lines = path.open("a", buffering=1)
        self._board = tensorboardX.SummaryWriter(str(folder / "tensorboard"), purge_step=first_step)

    def write(self, step: int, values: dict[str, float]) -> None:
        self._lines.write(json.dumps({"step": step, **values}) + "\n")
        for name, value in values.items():
            self._board.add_scalar(name, value, step)

    def close(self) -> None:
        self._lines.close()
        self._board.close()
