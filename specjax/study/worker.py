"""What each kind of cell does. Its last argument is its folder."""

import copy
import dataclasses
import datetime
import functools
import itertools
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from specjax.chat.records import Dialogue
from specjax.data.corpus import Corpus, load_corpus
from specjax.data.prompts import Prompt
from specjax.decode import replay
from specjax.decode.requests import Request, to_tokens
from specjax.decode.scheduler import Scheduler
from specjax.drafters.interface import Drafter
from specjax.drafters.settings import Training
from specjax.formats.drafter import load_drafter
from specjax.io.documents import Json
from specjax.io.errors import UserError, require
from specjax.io.ledger import RowLedger
from specjax.io.progress import Progress
from specjax.perf import costs
from specjax.perf.comparison import compare_drafters
from specjax.perf.profiling import Profiler
from specjax.perf.results import EvaluationRow
from specjax.perf.timing_files import StoredTimings
from specjax.plan.settings import Temperatures
from specjax.plan.study_results import CorpusCounts, DrafterDescription
from specjax.plan.study_settings import Study
from specjax.settings import Decoding
from specjax.study import descriptions, protocol, records
from specjax.study.acceptance import ReplayedAnswers
from specjax.study.backends import TargetBackend, require_measured
from specjax.study.cells import Cell, CellStore
from specjax.target.loading import Target
from specjax.train.loop import Diverged
from specjax.train.run import train
from specjax.train.settings import Bookkeeping

TIMED = "drafter"  # A cell does not know its drafter's name, so that renaming recomputes nothing.


class DrafterSource(NamedTuple):
    source: str
    runs: tuple[Cell, ...]  # Instead of a source: the one of these that did best in training.
    suffix: str


@dataclasses.dataclass(frozen=True)
class TrainingOutcome:
    acceptance_length: float  # On held-out training answers; 0 if training diverged.
    learning_rate: float | None = None


@dataclasses.dataclass(frozen=True)
class RecordedAnswers:
    answers: int
    skipped: list[str]  # Why the target could not take each of the other prompts.


@dataclasses.dataclass(frozen=True)
class LiveRows:
    rows: list[EvaluationRow]


@dataclasses.dataclass(kw_only=True)
class CellWorker:
    study: Study
    store: CellStore
    tasks: dict[str, list[Prompt]]
    training: list[Prompt]
    overlapping: list[int]  # The training prompts, or rows of --data, that were dropped.
    date: datetime.date  # What a chat template prints for a prompt that has none of its own.
    opened: TargetBackend | None  # None in a dry run, where no cell is computed.
    progress: Progress
    bookkeeping: Bookkeeping

    def __post_init__(self) -> None:
        self._load = functools.lru_cache(1)(lambda name: load_drafter(name, self.target))
        self._answers = functools.cache(records.describe_answers)

    @property
    def backend(self) -> TargetBackend:
        assert self.opened
        return self.opened

    @property
    def target(self) -> Target:
        return self.backend.target

    def _encode(self, prompts: Sequence[Prompt], name: str) -> tuple[list[Request], list[str]]:
        """Those that the target can take, and why it cannot take each of the others."""
        requests, skipped = [], []
        for number, prompt in enumerate(prompts):
            where = f"Prompt {number + 1} of {name}"
            messages = copy.copy(prompt.messages)
            if isinstance(messages, Dialogue):
                messages.date = messages.date or self.date.isoformat()
            try:
                tokens = to_tokens(messages, self.target, self.study.thinking, where)
                requests.append(Request(number, tokens))
            except UserError as error:
                skipped.append(str(error))
        return requests, skipped

    def _decoding(self, pair: Temperatures, task: str) -> Decoding:
        seed = self.study.seed ^ zlib.crc32(task.encode())  # Each task draws its own numbers.
        return dataclasses.replace(self.study.decoding(pair), seed=seed)

    def write_corpus(self, home: Path) -> CorpusCounts:
        requests, skipped = self._encode(self.training, "the training set")
        require(bool(requests), f"No training prompt is left. {' '.join(skipped[:1])}")
        prompts, ledger = [request.prompt for request in requests], RowLedger()
        decoding = Decoding(self.study.train_new_tokens, thinking=self.study.thinking)
        self.backend.write_corpus(prompts, home, decoding, ledger, self.progress)
        ledger.warn()
        counts = self.count_corpus(home)
        return dataclasses.replace(counts, skipped=len(skipped) + len(prompts) - counts.answers)

    def _corpus(self, home: Path) -> Corpus:
        if not self.study.data:
            return load_corpus(home)
        corpus, dropped = load_corpus(self.study.data), set(self.overlapping)
        kept = [row not in dropped for row in range(len(corpus.samples))]
        require(any(kept), f"Every prompt of {self.study.data} overlaps a test prompt.")
        marks = iter(kept)
        shards = ([sample for sample in shard if next(marks)] for shard in corpus.shards)
        groups = list(itertools.compress(corpus.groups, kept))
        tasks = list(itertools.compress(corpus.tasks, kept))
        return dataclasses.replace(
            corpus, shards=[*filter(None, shards)], groups=groups, tasks=tasks
        )

    def count_corpus(self, home: Path) -> CorpusCounts:
        return CorpusCounts(len(self._corpus(home).samples))

    def _best(self, runs: Sequence[Cell]) -> Cell:
        lengths = [self.store.result(run, TrainingOutcome).acceptance_length for run in runs]
        require(max(lengths) > 0, "Its training diverged.")
        return runs[lengths.index(max(lengths))]

    def train(
        self, corpus: Cell, training: Training, sweep: Sequence[Cell], home: Path
    ) -> TrainingOutcome:
        if sweep:
            rate = self.store.result(self._best(sweep), TrainingOutcome).learning_rate
            training = dataclasses.replace(training, learning_rate=rate)
        data = self._corpus(self.store.home(corpus))
        try:
            run = train(
                self.target,
                data,
                home,
                training,
                self.bookkeeping,
                hidden_states=functools.partial(self.backend.hidden_states, data),
                progress=self.progress,
            )
        except Diverged:  # In a sweep this is a result, and the other rates go on.
            return TrainingOutcome(0.0)
        return TrainingOutcome(run.acceptance_length, run.settings.learning_rate)

    def path(self, weights: DrafterSource) -> str:
        return str(self.store.home(self._best(weights.runs))) if weights.runs else weights.source

    def _drafter(self, weights: DrafterSource) -> Drafter:
        return self._load(self.path(weights) + weights.suffix)

    def describe(self, weights: DrafterSource, home: Path) -> DrafterDescription:
        return descriptions.describe(self.path(weights), weights.suffix, self.target)

    def record(
        self, task: str, temperature: float, readers: Sequence[Cell], home: Path
    ) -> RecordedAnswers:
        """With the hidden states that drafter cells `readers` read; if unfinished, any recipe's."""
        store, backend, ledger = self.store, self.backend, RowLedger()
        read = (
            store.result(cell, DrafterDescription).taps
            if store.is_done(cell)
            else backend.usual_taps
            for cell in readers
        )
        taps = sorted({tap for own in read for tap in own})
        requests, skipped = self._encode(self.tasks[task], task)
        pending = [r for r in requests if not records.record_path(home, r.number).exists()]
        decoding = self._decoding(Temperatures(temperature, 0), task)
        written = backend.record(pending, decoding, taps, ledger) if pending else ()
        for count, record in enumerate(written, 1):
            records.write_record(home, record)
            self.progress("Recording", count, len(pending))
        ledger.warn()
        dropped = [
            f"{e.where} of {task}: {e.reason}." for e in ledger.entries if e.action == "dropped"
        ]
        return RecordedAnswers(len(requests) - len(dropped), skipped + dropped)

    def records(self, cell: Cell, taps: Sequence[int] = ()) -> Iterator[replay.Record]:
        home = self.store.home(cell)
        for record in records.read_records(home, taps):
            if missing := [tap for tap in taps if tap not in record.taps]:
                whole = records.read_record(home, record.number, None)
                record = self.backend.with_taps(whole, missing)
                records.write_record(home, record)
            yield record

    def replay(
        self, weights: DrafterSource, budget: int, pair: Temperatures, record: Cell, home: Path
    ) -> Json:
        drafter, decoding = self._drafter(weights), self._decoding(pair, record.settings["task"])
        answers = self.records(record, drafter.taps)
        answers = map(require_measured, answers) if pair.draft else answers
        if replays := list(replay.replay(self.target, drafter, answers, decoding, budget)):
            records.write_replays(home, replays, self.study.max_new_tokens)
        return {}

    def scores(self, cell: Cell, record: Cell) -> ReplayedAnswers:
        answers = self._answers(self.store.home(record), self.study.max_new_tokens)
        return records.read_scores(self.store.home(cell), answers)

    @functools.cached_property
    def _mix(self) -> list[Sequence[int]]:
        requests, _ = self._encode(protocol.specmix(self.tasks), "the mix")
        require(bool(requests), "No test prompt fits the target.")
        return [request.prompt for request in requests]

    def profile(
        self, weights: DrafterSource | None, budgets: Sequence[int], pair: Temperatures, home: Path
    ) -> Json:
        """A drafter's rounds at the one budget given; without weights, the target's up to all."""
        sizes = np.array([len(prompt) for prompt in self._mix])
        prompts = sizes.clip(max=int(np.quantile(sizes, 0.9))).tolist()  # The rest would pad all.
        parts = []
        for load in self.study.concurrency:
            build = functools.partial(
                Scheduler, self.target, decoding=self.study.decoding(pair),
                longest_prompt=max(prompts), concurrency=load,
            )  # fmt: skip
            profiler = Profiler(plain := build(Drafter()), max(budgets), prompts)
            if weights:
                timed = build(self._drafter(weights), budget=budgets[0])
                parts.append(profiler.profile([(TIMED, timed)]).finish())
            else:
                parts.append(profiler.profile([(costs.PLAIN, plain)], budgets).finish())
        return costs.join(parts).to_json()

    def timings(self, profiles: Sequence[Cell]) -> costs.Timings:
        return costs.join([self.store.result(cell, StoredTimings) for cell in profiles])

    def live(
        self,
        weights: DrafterSource,
        budget: int,
        pair: Temperatures,
        profiles: Sequence[Cell],
        load: int,
        home: Path,
    ) -> LiveRows:
        evaluation = compare_drafters(
            self.target,
            {costs.PLAIN: Drafter(), TIMED: self._drafter(weights)},
            {"SpecMix": self._mix[: load * self.study.live_prompts]},
            self.study.decoding(pair),
            budgets=[budget],
            concurrencies=[load],
            timings=self.timings(profiles),
            progress=self.progress,
        )
        return LiveRows(evaluation.results)
