"""Training metrics, and the two logs that keep them: metrics.jsonl and TensorBoard's."""

import contextlib
import dataclasses
import json
import time
import warnings
from pathlib import Path
from typing import IO, Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.summary import scalar

from specjax.io.errors import UserNotice
from specjax.io.files import replacing
from specjax.train.hosts import is_chief
from specjax.train.records import explained

_FLUSH_EVERY = 10  # Steps.


@dataclasses.dataclass(frozen=True)
class TrainingMetrics:
    """Of one step. Step 0 measures a drafter as it starts, and has only an acceptance length."""

    step: int
    gradient_norm: float | None = None  # Before clipping.
    loss: float | None = None
    learning_rate: float | None = None
    acceptance_length: float | None = None  # On the held-out answers, where it was measured.


def _lines_before(path: Path, first_step: int) -> bytes:
    """The log without the steps that will be taken again. What we cannot read, we leave."""
    kept, damaged = [], []
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    for number, line in enumerate(lines, 1):
        try:
            if json.loads(line)["step"] < first_step:
                kept.append(line.rstrip() + b"\n")
        except (ValueError, TypeError, KeyError, RecursionError):
            if line.strip() and line.endswith(b"\n"):  # Otherwise a kill cut the last line short.
                kept.append(line)
                damaged.append(number)
    if damaged:
        message = (
            f"{path} has {len(damaged)} line(s) that hold no step's metrics, from line "
            f"{damaged[0]}. They are left as they are, and training does not depend on them."
        )
        warnings.warn(message, UserNotice, stacklevel=2)
    return b"".join(kept)


class MetricsLog:
    """Appends to both logs, forgetting the steps from `first_step` on. Only the chief writes.

    `SummaryWriter` is not used: when the disk fills its thread dies, and training would hang.
    """

    def __init__(self, folder: Path, first_step: int) -> None:
        self._path = folder / "metrics.jsonl"
        self._lines: IO[str] | None = None
        if not is_chief():
            return
        with self._writing():
            kept = _lines_before(self._path, first_step)
            with replacing(self._path) as scratch:
                scratch.write_bytes(kept)
            (folder / "tensorboard").mkdir(exist_ok=True)
            self._board = EventsWriter(str(folder / "tensorboard" / "events"))
            self._note(first_step, session_log=SessionLog(status=SessionLog.START))

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return explained(
            f"{self._path.parent} cannot be written", "What was saved before is intact."
        )

    def _note(self, step: int, **content: Any) -> None:
        self._board.write_event(Event(wall_time=time.time(), step=step, **content))

    def write(self, metrics: TrainingMetrics) -> None:
        if not is_chief():
            return
        values = {k: v for k, v in dataclasses.asdict(metrics).items() if v is not None}
        step = values.pop("step")
        with self._writing():
            self._lines = self._lines or self._path.open("a", buffering=1)
            self._lines.write(json.dumps({"step": step, **values}) + "\n")
            for name, value in values.items():
                self._note(step, summary=scalar(name, value))
            if step % _FLUSH_EVERY == 0:
                self._board.flush()

    def commit(self) -> None:
        """Closes the file, for a checkpoint: a mounted bucket then uploads it, and uploads all."""
        lines, self._lines = self._lines, None
        if lines:
            with self._writing():
                lines.close()

    def close(self) -> None:
        self.commit()
        if is_chief():
            with self._writing():
                self._board.close()
