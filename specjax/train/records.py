"""What a run keeps beside its drafter: Orbax checkpoints, and metrics in two forms."""

import contextlib
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.summary import scalar

from specjax.io.documents import Json
from specjax.io.errors import UserError
from specjax.io.files import write_text
from specjax.train.hosts import is_chief
from specjax.train.step import TrainState

_FLUSH_EVERY = 10  # Steps.


@contextlib.contextmanager
def _explained(message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax and TensorStore raise many types.
        raise UserError(message.replace("{}", str(error)[:200])) from None


def _by_name(state: TrainState) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="-"): leaf for path, leaf in leaves}


class Checkpoints:
    """Each process writes its own shards, and any mesh can read them back."""

    def __init__(self, where: str) -> None:
        self._where = where if "://" in where else str(Path(where).expanduser().resolve())
        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(2),
            cleanup_tmp_directories=True,
            enable_async_checkpointing=False,  # The next step donates the arrays.
        )
        with _explained(f"--checkpoints={self._where} cannot be opened ({{}})."):
            self._manager = ocp.CheckpointManager(self._where, options=options)

    def save(self, step: int, state: TrainState, notes: Json) -> None:
        contents = ocp.args.Composite(
            state=ocp.args.StandardSave(_by_name(state)), notes=ocp.args.JsonSave(notes)
        )
        with _explained(f"{self._where} cannot be written ({{}}). Earlier steps are intact."):
            self._manager.save(step, args=contents, force=True)

    def _restore(self, item: str, arguments: Any) -> Any:
        step = self._manager.latest_step()
        with _explained(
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
    """Appends to metrics.jsonl and TensorBoard, forgetting the steps from `first_step` on.

    `SummaryWriter` is not used: when the disk fills its thread dies, and training would hang.
    """

    def __init__(self, folder: Path, first_step: int) -> None:
        self._path = folder / "metrics.jsonl"
        self._failure = f"{folder} cannot be written ({{}}). What was saved before is intact."
        if not is_chief():
            return
        lines = self._path.read_text().splitlines(keepends=True) if self._path.exists() else []
        whole = (line for line in lines if line.endswith("\n"))
        kept = (line for line in whole if json.loads(line)["step"] < first_step)
        write_text(self._path, "".join(kept))
        with _explained(self._failure):
            (folder / "tensorboard").mkdir(exist_ok=True)
            self._board = EventsWriter(str(folder / "tensorboard" / "events"))
            self._note(first_step, session_log=SessionLog(status=SessionLog.START))

    def _note(self, step: int, **content: Any) -> None:
        self._board.write_event(Event(wall_time=time.time(), step=step, **content))

    def write(self, step: int, values: dict[str, float]) -> None:
        if not is_chief():
            return
        with _explained(self._failure), self._path.open("a") as lines:
            lines.write(json.dumps({"step": step, **values}) + "\n")
            for name, value in values.items():
                self._note(step, summary=scalar(name, value))
            if step % _FLUSH_EVERY == 0:
                self._board.flush()

    def close(self) -> None:
        if is_chief():
            with _explained(self._failure):
                self._board.close()
