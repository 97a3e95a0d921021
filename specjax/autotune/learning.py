"""`tune`'s corpus and training, sized to the time that is left."""

import contextlib
import dataclasses
import math
import shutil
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from specjax.autotune.pace import (
    FEWEST_ANSWERS,
    MEASURED_ANSWERS,
    MEASUREMENTS,
    PILOT_STEPS,
    Pace,
    allot,
    usual_outline,
)
from specjax.autotune.results import TrainingDone
from specjax.autotune.workspace import DRAFTER, Attempt, Workspace
from specjax.data import features
from specjax.data.answering import write_corpus
from specjax.data.corpus import Corpus, load_corpus
from specjax.data.turns import Turn
from specjax.drafters.settings import Training
from specjax.formats.mtp import names_head
from specjax.formats.stored import StoredDrafter
from specjax.io.progress import Progress
from specjax.settings import Decoding
from specjax.target.loading import Target
from specjax.train.metrics import TrainingMetrics
from specjax.train.run import train
from specjax.train.settings import Bookkeeping

_GROWTH = 4  # Of the corpus, before its pace is taken again.
_WORTH_STARTING_FROM = 1.25  # The acceptance length that a new drafter has after a few minutes.
_WARM_RATE, _HEAD_RATE = 0.5, 1e-4  # A share of the usual learning rate; and an MTP head's own.
_SAVE_SECONDS = 10


class Clock:
    """An attempt's time, which goes on where a stopped run left it."""

    def __init__(self, workspace: Workspace, attempt: Attempt, began: float) -> None:
        self._workspace, self._attempt = workspace, attempt
        self._zero = began - attempt.seconds

    @property
    def spent(self) -> float:
        return time.monotonic() - self._zero

    def save(self) -> None:
        self._attempt.seconds = self.spent
        self._workspace.save()

    def saving(self, progress: Progress) -> Progress:
        def report(task: str, done: float, total: float) -> None:
            if self.spent - self._attempt.seconds > _SAVE_SECONDS:
                self.save()
            progress(task, done, total)

        return report


class _OutOfTime(Exception):
    pass


@dataclasses.dataclass
class Learner:
    target: Target
    turns: Sequence[Turn]  # For training, in the order in which they are taken.
    decoding: Decoding
    training: Training
    workspace: Workspace
    attempt: Attempt
    clock: Clock
    progress: Progress
    announce: Callable[[str], None]
    bookkeeping: Bookkeeping = Bookkeeping()

    def _taps(self) -> tuple[int, ...]:
        """The final hidden state, which an MTP head reads, is cached in any case."""
        new, final = usual_outline(self.training, self.target).blueprint, self.target.config.layers
        init = self.attempt.init and StoredDrafter(self.attempt.init, self.target).blueprint
        return tuple(sorted({*(init or new).network.taps} - {final})) or new.network.taps

    def _answer(self) -> Corpus:
        turns, taps = self.turns[: self.attempt.turns], self._taps()
        folder = self.workspace.home() / "corpus"
        tokens = sum(len(turn.prompt) + self.decoding.max_new_tokens for turn in turns)
        size = features.cache_bytes(tokens, taps, self.target)
        cached = taps if features.worth_caching("auto", size, folder) else ()
        return write_corpus(
            self.target, turns, folder, self.decoding, taps=cached, progress=self.progress
        )

    def _training(self, steps: int) -> Training:
        init, rate = self.attempt.init, None
        if init:
            usual = usual_outline(self.training, self.target).sizes
            rate = _HEAD_RATE if names_head(init) else _WARM_RATE * usual.learning_rate
        return dataclasses.replace(
            self.training, init=init, steps=steps, learning_rate=rate, held_out=MEASURED_ANSWERS
        )

    def _grow(self, turns: int) -> float:
        """Extends the corpus to so many turns, and returns the seconds that each new one took."""
        added, began = turns - self.attempt.turns, self.clock.spent
        self.attempt.turns = turns
        self.clock.save()
        self._answer()
        return (self.clock.spent - began) / added

    def pilot(self, guess: Pace, may_start_afresh: bool) -> None:
        """Times the first answers and a few steps on them, and tries the drafter to start from."""
        attempt, home = self.attempt, self.workspace.home()
        shutil.rmtree(home, ignore_errors=True)  # What a stopped pilot left would not be timed.
        attempt.turns = 0
        answer = self._grow(FEWEST_ANSWERS)
        corpus, began = load_corpus(home / "corpus"), self.clock.spent
        steps: list[tuple[float, TrainingMetrics]] = []
        pilot = train(
            self.target,
            corpus,
            home / "pilot",
            self._training(PILOT_STEPS),
            progress=lambda _, done, total: self.progress("Timing a few steps", done, total),
            on_metrics=lambda metrics: steps.append((self.clock.spent, metrics)),
        )
        step = float(np.median(np.diff([when for when, _ in steps])))  # Compiling stays out.
        start = max(0.0, self.clock.spent - began - PILOT_STEPS * step)
        attempt.pace = Pace(guess.request, answer, step, start, pilot.settings.batch_size)
        untrained = steps[0][1].acceptance_length or 1.0
        if attempt.init and may_start_afresh and untrained < _WORTH_STARTING_FROM:
            self.announce(f"{attempt.init} has an acceptance length of only {untrained:.2f} here.")
            attempt.init = None
        self.clock.save()

    def collect(self, deadline: float) -> None:
        """Grows the corpus until the rest of the time is better spent on training."""
        attempt = self.attempt
        self._answer()  # Whatever a stopped run had begun.
        while attempt.steps is None:
            assert attempt.pace
            left = deadline - self.clock.spent
            share = allot(left, attempt.pace, len(self.turns), attempt.turns)
            # Fewer answers would not fill a batch, and would have a program compiled for them.
            worthwhile = min(len(self.turns), attempt.turns + FEWEST_ANSWERS)
            if share.answers >= worthwhile > attempt.turns:
                answer = self._grow(min(share.answers, _GROWTH * attempt.turns))
                attempt.pace = dataclasses.replace(attempt.pace, answer=answer)
            else:
                attempt.steps = allot(left, attempt.pace, attempt.turns, attempt.turns).steps
            self.clock.save()

    @contextlib.contextmanager
    def _until(self, deadline: float) -> Iterator[Callable[[TrainingMetrics], None]]:
        """Gives a callback that ends training at the last measurement before `deadline`."""
        assert self.attempt.pace and self.attempt.steps
        steps, step_seconds = self.attempt.steps, self.attempt.pace.step

        def watch(metrics: TrainingMetrics) -> None:
            to_next = min(math.ceil(steps / MEASUREMENTS), steps - metrics.step) * step_seconds
            is_saved = metrics.step and metrics.acceptance_length
            if is_saved and to_next and self.clock.spent + to_next > deadline:
                self.announce(f"Out of time: training ends at step {metrics.step} of {steps}.")
                raise _OutOfTime

        with contextlib.suppress(_OutOfTime):
            yield watch

    def train(self, deadline: float) -> None:
        steps, home = self.attempt.steps, self.workspace.home()
        assert steps
        with self._until(deadline) as watch:
            train(
                self.target,
                load_corpus(home / "corpus"),
                home / DRAFTER,
                self._training(steps),
                dataclasses.replace(
                    self.bookkeeping, evaluate_every=math.ceil(steps / MEASUREMENTS)
                ),
                progress=self.progress,
                announce=self.announce,
                on_metrics=watch,
            )
        self.attempt.is_trained = True
        self.clock.save()

    def done(self) -> TrainingDone:
        stored = StoredDrafter(str(self.workspace.home() / DRAFTER), self.target)
        record = stored.document["training"]
        return TrainingDone(
            record["corpus_answers"],
            record["corpus_answer_tokens"],
            record["step"],
            self.attempt.init,
            record["acceptance_length"],
        )
