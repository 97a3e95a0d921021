"""What a run keeps beside its drafter: Orbax checkpoints, and metrics in two forms."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
import tensorboardX

from specjax.io.documents import Json
from specjax.io.errors import UserError
from specjax.io.files import write_text
from specjax.train.hosts import is_chief
from specjax.train.step import TrainState


def _by_name(state: TrainState) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="-"): leaf for path, leaf in leaves}


class Checkpoints:
    """Each process writes its own shards, and any mesh can read them back."""

    def __init__(self, where: str) -> None:
        self._where = where if "://" in where else str(Path(where).expanduser().resolve())
        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(2), cleanup_tmp_directories=True
        )
        with self._explained(f"--checkpoints={self._where} cannot be opened ({{}})."):
            self._manager = ocp.CheckpointManager(self._where, options=options)

    @staticmethod
    @contextlib.contextmanager
    def _explained(message: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise many types.
            raise UserError(message.replace("{}", str(error)[:200])) from None

    def save(self, step: int, state: TrainState, notes: Json) -> None:
        contents = ocp.args.Composite(
            state=ocp.args.StandardSave(_by_name(state)), notes=ocp.args.JsonSave(notes)
        )
        with self._explained(f"{self._where} cannot be written ({{}}). Earlier steps are intact."):
            self._manager.save(step, args=contents, force=True)
            self._manager.wait_until_finished()  # The next step donates these arrays.

    def _restore(self, item: str, arguments: Any) -> Any:
        step = self._manager.latest_step()
        with self._explained(
            f"The checkpoint {self._where}/{step} cannot be read ({{}}). Delete that folder to "
            "resume from the one before."
        ):
            return self._manager.restore(step, args=ocp.args.Composite(**{item: arguments}))[item]

    def notes(self) -> Json | None:
        """Those of the newest checkpoint, if there is one."""
        if self._manager.latest_step() is None:
            return None
        return self._restore("notes", ocp.args.JsonRestore())

    def state(self, shapes: TrainState) -> TrainState:
        names = _by_name(shapes)
        restored = self._restore("state", ocp.args.StandardRestore(names))
        return jax.tree.unflatten(jax.tree.structure(shapes), [restored[name] for name in names])

    def close(self) -> None:
        self._manager.close()


class Metrics:
    """Appends to metrics.jsonl and TensorBoard, forgetting the steps from `first_step` on."""

    def __init__(self, folder: Path, first_step: int) -> None:
        self._closing = contextlib.ExitStack()
        if not is_chief():
            return
        path = folder / "metrics.jsonl"
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        whole = (line for line in lines if line.endswith("\n"))
        write_text(path, "".join(line for line in whole if json.loads(line)["step"] < first_step))
        board = tensorboardX.SummaryWriter(str(folder / "tensorboard"), purge_step=first_step)
        self._board = self._closing.enter_context(board)
        self._lines = self._closing.enter_context(path.open("a", buffering=1))

    def write(self, step: int, values: dict[str, float]) -> None:
        if is_chief():
            self._lines.write(json.dumps({"step": step, **values}) + "\n")
            for name, value in values.items():
                self._board.add_scalar(name, value, step)

    def close(self) -> None:
        self._closing.close()
