"""Training metrics, and the logs that keep them: metrics.jsonl, TensorBoard's and a tracker."""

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
from specjax.train.trackers import Tracker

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


def _acceptance_lengths(lines: bytes) -> dict[int, float]:
    measured = {}
    for line in lines.splitlines():
        with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
            row = json.loads(line)
            measured[int(row["step"])] = float(row["acceptance_length"])
    return measured


class MetricsLog:
    """Appends to the logs, forgetting the steps from `first_step` on. Only the chief writes.

    `SummaryWriter` is not used: when the disk fills its thread dies, and training would hang.
    """

    def __init__(self, folder: Path, first_step: int, tracker: Tracker | None = None) -> None:
        self._path, self._tracker = folder / "metrics.jsonl", tracker
        self.measured: dict[int, float] = {}  # Acceptance lengths by step, earlier runs' too.
        self._lines: IO[str] | None = None
        if not is_chief():
            return
        with self._writing():
            kept = _lines_before(self._path, first_step)
            self.measured = _acceptance_lengths(kept)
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
        if metrics.acceptance_length:
            self.measured[step] = metrics.acceptance_length
        if self._tracker:
            self._tracker.write(step, values)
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
