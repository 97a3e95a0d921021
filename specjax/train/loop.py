"""The steps of a run whose folder and checkpoints are open."""

import contextlib
import dataclasses
import math
import signal
import time
from collections.abc import Callable, Iterator

import jax

from specjax.io.documents import as_json
from specjax.io.errors import Terminated, UserError
from specjax.io.files import local_path
from specjax.io.progress import Progress
from specjax.train import hosts
from specjax.train.batches import Batches, TrainingBatch
from specjax.train.briefing import Stopwatch
from specjax.train.folder import Keeper, RunSettings
from specjax.train.metrics import MetricsLog, TrainingMetrics
from specjax.train.records import Checkpoints, Notes, explained
from specjax.train.settings import Bookkeeping
from specjax.train.step import Trainer

_PROFILED = range(2, 7)  # Among the steps that this process takes. The first two may compile.
_HOSTS_MEET = 4  # Steps. Several hosts must wait for their devices to agree on anything.


class Diverged(UserError):
    """The loss stopped being a number."""


@dataclasses.dataclass
class Loop:
    settings: RunSettings
    bookkeeping: Bookkeeping
    batches: Batches
    trainer: Trainer
    keeper: Keeper
    checkpoints: Checkpoints
    log: MetricsLog
    announce: Callable[[str], None]
    on_metrics: Callable[[TrainingMetrics], None]
    stopwatch: Stopwatch = dataclasses.field(default_factory=Stopwatch)

    def measure(self, step: int) -> float:
        length = self.keeper.measure(step, self.trainer.drafter())
        self.announce(f"Step {step}: held-out acceptance length {length:.3f}")
        return length

    def report(self, metrics: TrainingMetrics) -> None:
        self.log.write(metrics)
        self.on_metrics(metrics)

    def _read(self, step: int, outputs: dict[str, jax.Array], is_measured: bool = False) -> None:
        """Waits for a step."""
        values = {name: float(value) for name, value in outputs.items()}
        if not all(map(math.isfinite, values.values())):
            raise Diverged(
                f"The loss or its gradient is not finite at step {step}. What was saved "
                "before is intact. Train again with a lower --learning_rate."
            )
        if time_left := self.stopwatch.after_step(self.settings.steps - step):
            self.announce(time_left)
        length = self.measure(step) if is_measured else None
        self.report(TrainingMetrics(step, **values, acceptance_length=length))

    @contextlib.contextmanager
    def _profiling(self) -> Iterator[None]:
        folder = local_path(self.bookkeeping.profile or "")
        with explained(f"--profile={self.bookkeeping.profile} cannot be written"):
            folder.mkdir(parents=True, exist_ok=True)
        with jax.profiler.trace(folder):
            yield
            jax.block_until_ready(self.trainer.state)
        self.announce(f"A profile is in {folder}. Open it with xprof or TensorBoard.")

    def _steps(self, done: int) -> Iterator[tuple[int, TrainingBatch]]:
        steps = range(done + 1, self.settings.steps + 1)
        profiled = steps[_PROFILED.start : _PROFILED.stop] or steps
        with contextlib.ExitStack() as profile:
            for step in steps:
                if self.bookkeeping.profile and step == profiled[0]:
                    profile.enter_context(self._profiling())
                batch = self.batches.on_devices(step - 1)
                if step < steps[-1]:
                    self.batches.prefetch(step)
                with jax.profiler.StepTraceAnnotation("train", step_num=step):
                    yield step, batch
                if step == profiled[-1]:
                    profile.close()

    def go_on(self, done: int, progress: Progress, signals: set[int]) -> None:
        """Takes the steps after `done`. If one of `signals` comes, it saves and stops.

        The host makes a batch while the devices take the step before, and reads that one's
        metrics only once it has sent the next.
        """
        steps, forward = self.settings.steps, self.batches.batcher.forward
        interval = self.bookkeeping.evaluate_every or max(10, math.ceil(steps / 10))
        saved_at, unread = time.monotonic(), None
        for step, batch in self._steps(done):
            progress("Training", step - 1, steps)
            outputs = self.trainer.update(forward, batch, step)
            if unread:
                self._read(*unread)
            unread, is_measured = (step, outputs), step % interval == 0 or step == steps
            may_ask = jax.process_count() == 1 or step % _HOSTS_MEET == 0
            is_stopping = may_ask and hosts.anyone(bool(signals))
            is_late = time.monotonic() - saved_at >= self.bookkeeping.save_seconds
            if is_measured or is_stopping or (may_ask and hosts.anyone(is_late)):
                self._read(step, outputs, is_measured)
                self.log.commit()
                notes = Notes(step, as_json(self.settings), self.keeper.best)
                self.checkpoints.save(self.trainer.state, notes)
                saved_at, unread = time.monotonic(), None
            if is_stopping and step < steps:
                self.checkpoints.finish()
                message = f"Stopped: step {step} is saved. The same command resumes."
                raise Terminated(message, min(signals, default=signal.SIGTERM))
        self.checkpoints.finish()
