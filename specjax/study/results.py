"""Gathers a study's finished cells into one document, from which plans and pages are made."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from specjax.chat.template import has_tokenizer
from specjax.io.documents import Json
from specjax.perf import costs
from specjax.study import acceptance, protocol
from specjax.study.acceptance import Scores
from specjax.study.experiment import Contender, Experiment
from specjax.study.settings import Temperatures
from specjax.study.statistics import Bootstrap, Sample

_SMALLER_BUDGETS = (2, 3, 4, 5, 6, 8, 12, 16, 24, 32)
_ENTROPY_TOKENS = 1024  # Of an answer, as in the paper.

Key = tuple[str, int]  # A drafter and its budget.
Replays = dict[Key, dict[str, list[Scores]]]  # By task, then seed.


def what_differs(one: Json, other: Json) -> list[str]:
    """Between two drafters' training, apart from their recipes."""
    a, b = one["conditions"], other["conditions"]
    if not (a and b):
        return [] if one["path"] == other["path"] else ["all training"]
    return [name for name in a if a[name] != b.get(name)]


class Gatherer:
    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self._lab = experiment, experiment.lab
        self._store, self._pairs = self._lab.store, experiment.study.pairs
        self._contenders: dict[Key, Contender] = {}
        self.drafters: dict[str, Json] = {}
        for contender in experiment.contenders:
            if all(map(self._store.is_done, contender.drafters)):
                described = self.drafters[contender.name] = self._describe(contender)
                budget = min(contender.budget, described["max_budget"] or contender.budget)
                self._contenders.setdefault((contender.name, budget), contender)

    def _describe(self, contender: Contender) -> Json:
        entry, described = contender.entry, self._store.result(contender.drafters[0])
        if entry.training and not entry.training.learning_rate and self._lab.study.learning_rates:
            described["conditions"]["learning rate"] = "the sweep's best"
        path = self._lab.path(contender.weights[0])
        return described | {
            "entry": entry.name,
            "stage": entry.stage,
            "recipe": entry.recipe or described["recipe"],
            "seeds": len(contender.weights),
            "path": "/".join(Path(path).parts[-2:]) if entry.training else path,
            "in_study": bool(entry.training),
        }

    def _replays(self, pair: Temperatures) -> Replays:
        """Of the drafters that have been scored on every task that has answers."""
        done = self._store.is_done
        records = {task: self._experiment.records[pair.target, task] for task in self._lab.tasks}
        records = {t: r for t, r in records.items() if done(r) and self._store.result(r)["answers"]}
        return {
            key: {
                task: [self._lab.scores(cell, record) for cell in contender.replays[pair, task]]
                for task, record in records.items()
            }
            for key, contender in self._contenders.items()
            if records and all(done(c) for task in records for c in contender.replays[pair, task])
        }

    def _row(self, key: Key, seeds: Sequence[Scores]) -> Json:
        scores, budget = acceptance.concatenate(seeds), key[1]
        is_chain = self.drafters[key[0]]["branches"] == 1
        budgets = [*(b for b in _SMALLER_BUDGETS if is_chain and b < budget), budget]
        context = np.average(scores.prompt + scores.size / 2, weights=scores.size)
        return acceptance.explain(scores, budget) | {
            "prompts": len(seeds[0].size),
            "prompt_tokens": float(scores.prompt.mean()),
            "answer_tokens": float(scores.size.mean()),
            "context": float(context),
            "demand": {str(b): acceptance.demand(scores, b) for b in budgets},
        }

    def _pool(self, where: Json, tasks: Sequence[str], replays: Replays) -> Iterator[Json]:
        """A row for each drafter over `tasks`, with its ratio to each other at its budget."""
        pooled = {
            key: [acceptance.concatenate(seed) for seed in zip(*map(own.get, tasks), strict=True)]
            for key, own in replays.items()
        }
        samples = {
            key: Sample(
                np.array([(acceptance.walk(seed, key[1]) > 0).sum(1) for seed in seeds]),
                self.drafters[key[0]]["stage"] == "retrained",
            )
            for key, seeds in pooled.items()
        }
        first = next(iter(replays))
        strata = np.repeat(tasks, [len(replays[first][task][0].size) for task in tasks])
        bootstrap = Bootstrap(pooled[first][0].size - 1, strata, samples)
        for key, seeds in pooled.items():
            peers = (other for other in pooled if other[1] == key[1])
            ratios = {other[0]: bootstrap.ratio(key, other) for other in peers}
            best = min(ratios, key=lambda other: ratios[other].value)
            length, interval = bootstrap.acceptance(key)
            yield {
                "drafter": key[0],
                "budget": key[1],
                **where,
                "acceptance_length": length,
                "interval": interval,
                "seed_noise": bootstrap.noise or None,
                "best": best,
                "against": {
                    other: {"ratio": ratio.value, "interval": ratio.interval, "tie": ratio.is_tie}
                    | {"differs": what_differs(self.drafters[key[0]], self.drafters[other])}
                    for other, ratio in ratios.items()
                    if other != key[0] and (other == best or where["task"] not in self._lab.tasks)
                },
                **self._row(key, seeds),
            }

    def acceptance(self) -> Iterator[Json]:
        for pair in self._pairs:
            replays = self._replays(pair)
            tasks = list(next(iter(replays.values()), ()))
            for pool, members in protocol.pools(tasks).items() if tasks else ():
                yield from self._pool({"temperatures": str(pair), "task": pool}, members, replays)

    def tasks(self) -> Iterator[tuple[str, Json]]:
        """At the coldest temperature."""
        coldest = min(pair.target for pair in self._pairs)
        for task in self._lab.tasks:
            if self._store.is_done(cell := self._experiment.records[coldest, task]):
                records = list(self._lab.records(cell))
                means = [record.entropy[:_ENTROPY_TOKENS].mean() for record in records]
                yield task, {
                    "prompts": len(records),
                    "skipped": self._store.result(cell)["skipped"],
                    "entropy": float(np.mean(means)) if means else None,
                    "looping": sum(acceptance.loops(record.answer) for record in records),
                }  # fmt: skip

    def timings(self) -> Json | None:
        if not self._store.is_done(self._experiment.profile):
            return None
        parts = [self._lab.timings([self._experiment.profile])]
        for (name, _), contender in self._contenders.items():
            if self._store.is_done(contender.profile):
                own = self._lab.timings([contender.profile])
                steps = tuple(dataclasses.replace(step, drafter=name) for step in own.steps)
                parts.append(dataclasses.replace(own, steps=steps))
        return costs.join(parts).to_json()

    def live(self) -> Iterator[Json]:
        for (name, _), contender in self._contenders.items():
            for cell in filter(self._store.is_done, contender.live):
                for row in self._store.result(cell)["rows"]:
                    yield row if row["budget"] == 1 else row | {"drafter": name}

    def example(self, rows: Sequence[Json]) -> Json | None:
        """The first answer that does not loop, in the rounds of the drafter that accepts most."""
        first = [row for row in rows if all(row[k] == rows[0][k] for k in ("task", "temperatures"))]
        if not (first and has_tokenizer(self._lab.target.folder)):
            return None
        best = max(first, key=lambda row: row["acceptance_length"])
        key = best["drafter"], best["budget"]
        pair = next(pair for pair in self._pairs if str(pair) == best["temperatures"])
        task, (scores, *_) = next(iter(self._replays(pair)[key].items()))
        index = int(scores.loops.argmin())
        records = self._lab.records(self._experiment.records[pair.target, task])
        record = next(itertools.islice(records, index, None))
        ends = acceptance.walk(scores, key[1])[index, : len(record.answer)] > 0
        ends[-1] = True
        pieces, shown = [], 0
        for end in range(len(ends)):  # A character may be split among tokens.
            text = self._lab.target.chat.decode(record.answer[: end + 1].tolist()).rstrip("\ufffd")
            pieces.append([text[shown:], not ends[end]])
            shown = max(shown, len(text))
        prompt = protocol.last_turn(self._lab.tasks[task][record.number])
        return {
            "drafter": key[0],
            "budget": key[1],
            "task": task,
            "prompt": prompt,
            "pieces": pieces,
        }


def gather(experiment: Experiment, failures: Mapping[str, str]) -> Json:
    lab, gatherer, corpus = experiment.lab, Gatherer(experiment), experiment.corpus
    rows = list(gatherer.acceptance())
    written = lab.store.result(corpus) if corpus and lab.store.is_done(corpus) else None
    return {
        **lab.target.provenance(),
        "settings": dataclasses.asdict(lab.study),
        "tasks": dict(gatherer.tasks()),
        "corpus": written and written | {"overlapping": len(lab.overlapping)},
        "drafters": gatherer.drafters,
        "acceptance": rows,
        "timings": gatherer.timings(),
        "live": list(gatherer.live()),
        "example": gatherer.example(rows),
        "unfinished": [
            {"kind": cell.kind, "label": cell.label, "error": failures.get(cell.name)}
            for cell in experiment.cells
            if not lab.store.is_done(cell)
        ],
    }
