"""A study as a graph of cells.

corpus → train → drafter ─┬→ replay ← record
                          └→ profile → live
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from specjax.data.prompts import Prompt
from specjax.drafters.kinds import kind_of
from specjax.drafters.settings import Training
from specjax.formats.stored import BUNDLED
from specjax.io.documents import Json
from specjax.perf.results import Provenance
from specjax.plan.settings import Temperatures
from specjax.study import protocol
from specjax.study.cells import Cell, digest, in_order
from specjax.study.contenders import Contender
from specjax.study.estimates import TYPICAL, Estimator, TextSize
from specjax.study.worker import CellWorker, DrafterSource

_CHARACTERS_A_TOKEN = 3.5
_EAGLE_BUDGET = 8  # Its steps recur, so the weights of this budget serve any.


class ContenderCells(NamedTuple):
    """The cells of one contender at one budget."""

    name: str  # Of the weights. A server loads one set, so those for each budget stay apart.
    contender: Contender
    budget: int
    weights: list[DrafterSource]  # One for each seed.
    drafters: list[Cell]
    replays: dict[tuple[Temperatures, str], list[Cell]]  # By task too, and again for each seed.
    profile: Cell
    live: list[Cell]


def _given(settings: Any) -> Json:
    """What departs from the defaults, so that a release which adds a setting changes no key."""
    values: Json = {}
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if dataclasses.is_dataclass(value):
            values |= _given(value)
        elif value != field.default:
            values[field.name] = value
    return values


def _content(name: str) -> str:
    """A digest of a folder's files. Any other name stands for itself."""
    folder = BUNDLED if name == "bundled" else Path(name).expanduser()
    if name in ("", "ngram") or not folder.is_dir():
        return name
    digests = []
    for path in sorted([*folder.glob("config.json"), *folder.glob("*.safetensors")]):
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digest(digests)


def _prompts(prompts: Sequence[Prompt]) -> str:
    return digest([(p.messages, getattr(p.messages, "identity", None)) for p in prompts])


def _text(prompts: Sequence[Prompt], cap: int, count: int = 0) -> TextSize:
    characters = sum(len(str(prompt.messages)) for prompt in prompts)
    tokens = characters / _CHARACTERS_A_TOKEN / len(prompts) if prompts else 150
    return TextSize(count or len(prompts), tokens, cap)


class Experiment:
    def __init__(
        self,
        worker: CellWorker,
        contenders: Sequence[Contender],
        where: Provenance | None,
        estimator: Estimator,
        timed: bool = True,  # Rounds can be timed only with the target's layers.
    ) -> None:
        """The target and its arithmetic enter every key, and the hardware those of timings."""
        self.worker, self._estimator, self._timed = worker, estimator, timed
        self._subject = {"target": where.target.fingerprint, "dtype": where.dtype} if where else {}
        self._machine = {"hardware": where.hardware} if where else {}
        study = self.study = worker.study
        self._texts = {task: _text(own, study.max_new_tokens) for task, own in worker.tasks.items()}
        self._asked = {"max_new_tokens": study.max_new_tokens, "thinking": study.thinking}
        self._drafters: list[Cell] = []
        self.records = {
            (temperature, task): self._cell(
                "record",
                f"{task} at temperature {temperature:g}",
                self._asked
                | {"task": task, "prompts": _prompts(own), "temperature": temperature}
                | ({"seed": study.seed} if temperature else {}),
                (),
                functools.partial(worker.record, task, temperature, self._drafters),
                estimator.record(self._texts[task]),
            )
            for temperature in dict.fromkeys(pair.target for pair in study.pairs)
            for task, own in worker.tasks.items()
        }
        self._corpus_text = _text(
            worker.training, study.train_new_tokens, len(worker.training) or study.train_limit or 0
        )
        self.corpus = (
            self._corpus() if any(contender.training for contender in contenders) else None
        )
        self._mix = protocol.specmix(worker.tasks)
        budgets = sorted({budget for contender in contenders for budget in contender.budgets})
        self.profile = self._profile("plain decoding", None, (), budgets, study.pairs[0])
        self.contenders = [
            self._cells_of(self._name(contender, budget, contenders), contender, budget)
            for contender in contenders
            for budget in contender.budgets
        ]

    def _cell(
        self,
        kind: str,
        label: str,
        settings: Json,
        needs: Sequence[Cell],
        work: Callable[[Path], object],
        cost: tuple[float, float] = (0, 0),
    ) -> Cell:
        return Cell(kind, label, self._subject | settings, tuple(needs), work, *cost)

    def _corpus(self) -> Cell:
        study, worker = self.study, self.worker
        if study.data:
            settings: Json = {"data": _content(study.data), "dropped": worker.overlapping}
            return self._cell("corpus", study.data, settings, (), worker.count_corpus)
        settings = {
            "prompts": _prompts(worker.training),
            "max_new_tokens": study.train_new_tokens,
            "thinking": study.thinking,
        }
        label, cost = (
            f"{self._corpus_text.rows} prompts",
            self._estimator.corpus(self._corpus_text),
        )
        return self._cell("corpus", label, settings, (), worker.write_corpus, cost)

    def _train(self, name: str, training: Training, sweep: Sequence[Cell] = ()) -> Cell:
        """With a `sweep`, the run takes the learning rate of its best."""
        assert self.corpus
        settings = _given(training) | ({"init": _content(training.init)} if training.init else {})
        rate = f", rate {training.learning_rate:g}" if training.learning_rate else ""
        return self._cell(
            "train",
            f"{name} at budget {training.budget or 'its own'}, seed {training.seed}{rate}",
            settings,
            (self.corpus, *sweep),
            functools.partial(self.worker.train, self.corpus, training, sweep),
            self._estimator.train(training, self._corpus_text),
        )

    def _trained_for(self, contender: Contender, budget: int) -> int | None:
        training, recipe = contender.training, contender.trained_as
        if not (training and recipe) or training.init:
            return None
        recurs = kind_of(recipe).autoregressive
        return _EAGLE_BUDGET if recurs else self.study.train_budget or budget

    def _replayed_at(self, contender: Contender, budget: int) -> int:
        """The replay of a chain holds those of its smaller budgets, unless lookup takes part."""
        weights = self._trained_for(contender, budget)
        recipe = contender.trained_as
        if not (recipe and weights) or recipe.lookup or contender.suffix or contender.is_tree:
            return budget
        return max(own for own in contender.budgets if self._trained_for(contender, own) == weights)

    def _name(self, contender: Contender, budget: int, contenders: Sequence[Contender]) -> str:
        namesakes = (other for other in contenders if other.name == contender.name)
        weights = {(e.budgets, self._trained_for(e, own)) for e in namesakes for own in e.budgets}
        return contender.name if len(weights) == 1 else f"{contender.name}@{budget}"

    def _weights(self, contender: Contender, budget: int) -> Iterator[DrafterSource]:
        if contender.training is None:
            yield DrafterSource(contender.source, (), contender.suffix)
            return
        trained_for = self._trained_for(contender, budget)
        first, *others = (
            dataclasses.replace(contender.training, budget=trained_for, seed=s)
            for s in contender.seeds
        )
        own, shared = first.learning_rate, self.study.learning_rates
        rates: Sequence[float | None] = shared if shared and not own else (own,)
        sweep = tuple(
            self._train(contender.name, dataclasses.replace(first, learning_rate=r)) for r in rates
        )
        yield DrafterSource("", sweep, contender.suffix)
        rate, deciding = (None, sweep) if len(rates) > 1 else (rates[0], ())
        for other in others:
            cell = self._train(
                contender.name, dataclasses.replace(other, learning_rate=rate), deciding
            )
            yield DrafterSource("", (cell,), contender.suffix)

    def _rules(self, pair: Temperatures) -> Json:
        return {"temperatures": str(pair), "min_confidence": self.study.min_confidence}

    def _profile(
        self,
        label: str,
        weights: DrafterSource | None,
        needs: Sequence[Cell],
        budgets: list[int],
        pair: Temperatures,
    ) -> Cell:
        loads = sorted(self.study.concurrency)
        work = {"budgets": budgets, "concurrency": loads, "prompts": _prompts(self._mix)}
        return self._cell(
            "profile",
            label,
            work | self._rules(pair) | self._asked | self._machine,
            needs,
            functools.partial(self.worker.profile, weights, budgets, pair),
            self._estimator.profile(sum(loads), max(budgets)),
        )

    def _cells_of(self, name: str, contender: Contender, budget: int) -> ContenderCells:
        study, worker, estimator = self.study, self.worker, self._estimator
        label = f"{contender.name} at budget {budget}"
        weights = list(self._weights(contender, budget))
        source = {"source": _content(contender.source), "suffix": contender.suffix}
        drafters = [
            self._cell(
                "drafter", contender.name, source, w.runs, functools.partial(worker.describe, w)
            )
            for w in weights
        ]

        self._drafters += drafters
        never_samples = contender.is_tree or contender.source == "ngram"
        pairs = {p: p._replace(draft=0.0) if never_samples else p for p in study.pairs}
        longest = self._replayed_at(contender, budget)
        network = None if contender.source == "ngram" else TYPICAL
        if contender.training:
            trained_for = self._trained_for(contender, budget)
            network = dataclasses.replace(contender.training, budget=trained_for)
        replays = {
            (asked, task): [
                self._cell(
                    "replay",
                    f"{contender.name} at budget {longest}, {pair}, {task}",
                    self._rules(pair)
                    | {"budget": longest, "seed": study.seed if pair.draft else 0},
                    (drafter, record),
                    functools.partial(worker.replay, own, longest, pair, record),
                    estimator.replay(network, self._texts[task], longest),
                )
                for own, drafter in zip(weights, drafters, strict=True)
            ]
            for asked, pair in pairs.items()
            for task in worker.tasks
            for record in [self.records[pair.target, task]]
        }
        timed = pairs[study.pairs[0]]
        profile = self._profile(label, weights[0], drafters[:1], [budget], timed)
        profiles = (self.profile, profile)
        is_live = study.live_prompts and contender.name in (study.live or [contender.name])
        live = [
            self._cell(
                "live",
                f"{label}, {load} at a time",
                {"concurrency": load, "prompts": study.live_prompts, "seed": study.seed},
                profiles,
                functools.partial(worker.live, weights[0], budget, timed, profiles, load),
                estimator.live(
                    _text(self._mix[: load * study.live_prompts], study.max_new_tokens), budget
                ),
            )
            for load in (study.concurrency if is_live else ())
        ]
        return ContenderCells(name, contender, budget, weights, drafters, replays, profile, live)

    @functools.cached_property
    def cells(self) -> list[Cell]:
        """Drafters come first, so that answers are recorded with the hidden states they read."""
        contenders = self.contenders
        timings = [self.profile, *(cell for c in contenders for cell in (c.profile, *c.live))]
        return in_order(
            [
                *self._drafters,
                *self.records.values(),
                *(cell for c in contenders for seeds in c.replays.values() for cell in seeds),
                *(timings if self._timed else ()),
            ]
        )
