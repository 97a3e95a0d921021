"""Gathers a study's finished cells into its results."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from specjax.chat.template import has_tokenizer
from specjax.perf import costs
from specjax.perf.results import EvaluationRow, provenance_of
from specjax.plan.settings import Temperatures
from specjax.plan.study_results import (
    AcceptanceRatio,
    AcceptanceRow,
    CellName,
    CorpusCounts,
    DrafterDescription,
    ExampleAnswer,
    StudiedDrafter,
    StudyResults,
    TaskSummary,
    UnfinishedCell,
)
from specjax.study import acceptance, protocol
from specjax.study.acceptance import ReplayedAnswers
from specjax.study.experiment import ContenderCells, Experiment
from specjax.study.statistics import Bootstrap, RoundsTaken
from specjax.study.worker import LiveRows, RecordedAnswers

_SMALLER_BUDGETS = (2, 3, 4, 5, 6, 8, 12, 16, 24, 32)
_ENTROPY_TOKENS = 1024  # Of an answer, as in the paper.

Key = tuple[str, int]  # A drafter and its budget.
Replays = dict[Key, dict[str, list[ReplayedAnswers]]]  # By task, then seed.


def what_differs(one: StudiedDrafter, other: StudiedDrafter) -> list[str]:
    """Between two drafters' training, apart from their recipes."""
    if not (one.conditions and other.conditions):
        return [] if one.path == other.path else ["all training"]
    return [name for name, value in one.conditions.items() if value != other.conditions.get(name)]


class _Gatherer:
    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self._worker = experiment, experiment.worker
        self._store, self._pairs = self._worker.store, experiment.study.pairs
        self._contenders: dict[Key, ContenderCells] = {}
        self.drafters: dict[str, StudiedDrafter] = {}
        for cells in experiment.contenders:
            if all(map(self._store.is_done, cells.drafters)):
                described = self.drafters[cells.name] = self._describe(cells)
                budget = min(cells.budget, described.max_budget or cells.budget)
                self._contenders.setdefault((cells.name, budget), cells)

    def _describe(self, cells: ContenderCells) -> StudiedDrafter:
        contender, training = cells.contender, cells.contender.training
        described = self._store.result(cells.drafters[0], DrafterDescription)
        conditions = dict(described.conditions)
        if training and not training.learning_rate and self._worker.study.learning_rates:
            conditions["learning rate"] = "the sweep's best"
        recipe, path = contender.recipe or described.recipe, self._worker.path(cells.weights[0])
        return StudiedDrafter(
            **vars(dataclasses.replace(described, recipe=recipe, conditions=conditions)),
            entry=contender.name,
            stage=contender.stage,
            seeds=len(cells.weights),
            path="/".join(Path(path).parts[-2:]) if training else path,
            in_study=bool(training),
        )

    def _replays(self, pair: Temperatures) -> Replays:
        """Of the drafters that have been scored on every task that has answers."""
        done = self._store.is_done
        records = {
            task: cell
            for task in self._worker.tasks
            if done(cell := self._experiment.records[pair.target, task])
            and self._store.result(cell, RecordedAnswers).answers
        }
        return {
            key: {
                task: [self._worker.scores(cell, record) for cell in cells.replays[pair, task]]
                for task, record in records.items()
            }
            for key, cells in self._contenders.items()
            if records and all(done(c) for task in records for c in cells.replays[pair, task])
        }

    def _bootstrap(
        self,
        tasks: Sequence[str],
        replays: Replays,
        pooled: Mapping[Key, Sequence[ReplayedAnswers]],
    ) -> Bootstrap:
        samples = {
            key: RoundsTaken(
                np.array([(acceptance.walk(seed, key[1]) > 0).sum(1) for seed in seeds]),
                self.drafters[key[0]].stage == "retrained",
            )
            for key, seeds in pooled.items()
        }
        first = next(iter(replays))
        strata = np.repeat(tasks, [len(replays[first][task][0].size) for task in tasks])
        return Bootstrap(pooled[first][0].size - 1, strata, samples)

    def _pool(
        self, pair: Temperatures, pool: str, tasks: Sequence[str], replays: Replays
    ) -> Iterator[AcceptanceRow]:
        """A row for each drafter over `tasks`, with its ratio to each other at its budget."""
        pooled = {
            key: [acceptance.concatenate(seed) for seed in zip(*map(own.get, tasks), strict=True)]
            for key, own in replays.items()
        }
        bootstrap = self._bootstrap(tasks, replays, pooled)
        for key, seeds in pooled.items():
            (name, budget), scores = key, acceptance.concatenate(seeds)
            drafter = self.drafters[name]
            ratios = {peer[0]: bootstrap.ratio(key, peer) for peer in pooled if peer[1] == budget}
            best = min(ratios, key=lambda other: ratios[other].value)
            smaller = [b for b in _SMALLER_BUDGETS if b < budget and drafter.branches == 1]
            length, interval = bootstrap.acceptance(key)
            yield AcceptanceRow(
                drafter=name,
                budget=budget,
                temperatures=str(pair),
                task=pool,
                acceptance_length=length,
                interval=interval,
                seed_noise=bootstrap.noise or None,
                best=best,
                against={
                    other: AcceptanceRatio(
                        *ratio, ratio.is_tie, what_differs(drafter, self.drafters[other])
                    )
                    for other, ratio in ratios.items()
                    if other != name and (other == best or pool not in self._worker.tasks)
                },
                prompts=len(seeds[0].size),
                prompt_tokens=float(scores.prompt.mean()),
                answer_tokens=float(scores.size.mean()),
                context=float(np.average(scores.prompt + scores.size / 2, weights=scores.size)),
                demand={b: acceptance.demand(scores, b) for b in (*smaller, budget)},
                **vars(acceptance.explain(scores, budget)),
            )

    def acceptance(self) -> Iterator[AcceptanceRow]:
        for pair in self._pairs:
            replays = self._replays(pair)
            if tasks := list(next(iter(replays.values()), ())):
                for pool, members in protocol.pools(tasks).items():
                    yield from self._pool(pair, pool, members, replays)

    def tasks(self) -> Iterator[tuple[str, TaskSummary]]:
        """At the coldest temperature."""
        coldest = min(pair.target for pair in self._pairs)
        for task in self._worker.tasks:
            if self._store.is_done(cell := self._experiment.records[coldest, task]):
                records = list(self._worker.records(cell))
                means = [record.entropy[:_ENTROPY_TOKENS].mean() for record in records]
                summary = TaskSummary(
                    prompts=len(records),
                    skipped=self._store.result(cell, RecordedAnswers).skipped,
                    entropy=acceptance.mean(np.array(means)),
                    looping=sum(acceptance.loops(record.answer) for record in records),
                )
                yield task, summary

    def corpus(self) -> CorpusCounts | None:
        cell = self._experiment.corpus
        if not (cell and self._store.is_done(cell)):
            return None
        counts = self._store.result(cell, CorpusCounts)
        return dataclasses.replace(counts, overlapping=len(self._worker.overlapping))

    def timings(self) -> costs.Timings | None:
        if not self._store.is_done(self._experiment.profile):
            return None
        parts = [self._worker.timings([self._experiment.profile])]
        for (name, _), cells in self._contenders.items():
            if self._store.is_done(cells.profile):
                own = self._worker.timings([cells.profile])
                steps = tuple(dataclasses.replace(step, drafter=name) for step in own.steps)
                parts.append(dataclasses.replace(own, steps=steps))
        return costs.join(parts)

    def live(self) -> Iterator[EvaluationRow]:
        for (name, _), cells in self._contenders.items():
            for cell in filter(self._store.is_done, cells.live):
                for row in self._store.result(cell, LiveRows).rows:
                    yield row if row.budget == 1 else dataclasses.replace(row, drafter=name)

    def example(self, rows: Sequence[AcceptanceRow]) -> ExampleAnswer | None:
        """The first answer that does not loop, in the rounds of the drafter that accepts most."""
        target = self._worker.target
        if not (rows and has_tokenizer(target.folder)):
            return None
        first = [
            r for r in rows if (r.task, r.temperatures) == (rows[0].task, rows[0].temperatures)
        ]
        best = max(first, key=lambda row: row.acceptance_length)
        pair = next(pair for pair in self._pairs if str(pair) == best.temperatures)
        task, (scores, *_) = next(iter(self._replays(pair)[best.drafter, best.budget].items()))
        index = int(scores.loops.argmin())
        records = self._worker.records(self._experiment.records[pair.target, task])
        record = next(itertools.islice(records, index, None))
        ends = acceptance.walk(scores, best.budget)[index, : len(record.answer)] > 0
        ends[-1] = True
        pieces, shown = [], 0
        for end in range(len(ends)):  # A character may be split among tokens.
            text = target.chat.decode(record.answer[: end + 1].tolist()).rstrip("\ufffd")
            pieces.append((text[shown:], not ends[end]))
            shown = max(shown, len(text))
        prompt = protocol.last_turn(self._worker.tasks[task][record.number])
        return ExampleAnswer(best.drafter, best.budget, task, prompt, pieces)


def gather(experiment: Experiment, failures: Mapping[str, str], folder: Path) -> StudyResults:
    gatherer, store = _Gatherer(experiment), experiment.worker.store
    rows = list(gatherer.acceptance())
    return StudyResults(
        **provenance_of(experiment.worker.target),
        settings=experiment.study,
        tasks=dict(gatherer.tasks()),
        corpus=gatherer.corpus(),
        drafters=gatherer.drafters,
        acceptance=rows,
        timings=gatherer.timings(),
        live=list(gatherer.live()),
        example=gatherer.example(rows),
        unfinished=[
            UnfinishedCell(cell.kind, cell.label, failures.get(cell.name))
            for cell in experiment.cells
            if not store.is_done(cell)
        ],
        stale=[CellName(c.kind, c.label) for c in experiment.cells if store.is_stale(c)],
        folder=folder,
    )
