"""The runs of `study_scaling` behind docs/study_findings.md, and how their results are read."""

import dataclasses
import functools
import gzip
import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.stats

from manual.bench import Bench
from manual.blocks import RESULTS
from manual.inputs import specjax, study_corpus
from specjax.io.documents import Json, read_json
from specjax.perf.costs import PLAIN, Timings, join
from specjax.perf.timing_files import parse_timings
from specjax.plan.planning import make_plan
from specjax.plan.results import BestChoice
from specjax.plan.settings import ALL
from specjax.plan.study_results import RESULTS_FILE, AcceptanceRow, StudyResults, open_study

SIZES = SMALL, MIDDLE, LARGE = 888, 3552, 14208  # Answers trained on.
GREEDY = "0|0"
BLOCKS = ("dflash", "dflare", "dpace", "domino", "dspark", "dcore")
_EAGLES = ("eagle3:taps=1/14/29", "eagle3+tree:taps=1/14/29")
REPEATS = 4  # A study times a drafter for a second, which a shared machine's drift easily spoils.
_PLAIN_REPEATS = 12  # More still, since an error there is in every speed-up.
_NOT_LIVE = ("--live=", "--live_prompts=0")
_NARROWED = ("--budgets=8,16", "--drafters=", *_NOT_LIVE)
# Flags after the preset's. The runs share their cells, so only the first trains anything.
_RUNS = {
    "scaling": (),
    "sampled": (
        *_NARROWED,
        f"--recipes={','.join(_EAGLES + BLOCKS)}",
        "--temperatures=0/0,1/0,1/1",
    ),
    "loads": (*_NARROWED, f"--recipes=dcore:answers={LARGE}", "--concurrency=1,16"),
}


def _results(bench: Bench, corpus: str, *flags: str) -> Json:
    specjax(bench, "study", "--flagfile=study_scaling", corpus, *flags, "--output=study")
    return read_json(bench.work / "study" / RESULTS_FILE)


def _timed_afresh(bench: Bench, corpus: str, *flags: str) -> Json:
    for cell in bench.work.glob("study/cells/profile-*"):
        shutil.rmtree(cell)
    return _results(bench, corpus, *_NOT_LIVE, *flags)["timings"]


def measure(bench: Bench) -> Json:
    corpus = study_corpus(bench)
    for name, flags in _RUNS.items():
        _store(name, _results(bench, corpus, *flags))
    timings = {
        "repeats": [_timed_afresh(bench, corpus) for _ in range(REPEATS)],
        "plain": [_timed_afresh(bench, corpus, "--recipes=") for _ in range(_PLAIN_REPEATS)],
    }
    _store("timings", timings)
    return {"runs": [*_RUNS]}


def _path(name: str) -> Path:
    return RESULTS / f"recipes_{name}.json.gz"


def _store(name: str, document: Json) -> None:
    _path(name).write_bytes(gzip.compress(json.dumps(document).encode(), mtime=0))


class Ratio(NamedTuple):
    """With its 95% interval."""

    value: float
    low: float
    high: float

    def over(self, other: "Ratio") -> "Ratio":
        """Of two that were not paired, so their errors add in squares."""
        own, theirs = (np.log(np.divide(x[1:], x.value)) for x in (self, other))
        value = self.value / other.value
        return Ratio(value, *(value * np.exp(np.hypot(own, theirs[::-1]) * [-1, 1])))

    @classmethod
    def across(cls, ratios: Iterable[float]) -> "Ratio":
        """Their geometric mean, with Student's interval. Each is of one benchmark."""
        logs = np.log([*ratios])
        margin = scipy.stats.t.ppf(0.975, len(logs) - 1) * scipy.stats.sem(logs)
        return cls(*np.exp(logs.mean() + np.array([0, -margin, margin])))

    def __str__(self) -> str:
        return "{:.2f} ({:.2f}–{:.2f})".format(*self)

    @property
    def as_gain(self) -> str:
        return "{:+.1%} ({:+.1%} to {:+.1%})".format(*(own - 1 for own in self))


class Drafter(NamedTuple):
    """One recipe on one amount of data, in one run."""

    run: "Run"
    name: str

    def row(self, budget: int, pair: str = GREEDY, task: str = ALL) -> AcceptanceRow:
        return self.run.rows[self.name, budget, pair, task]

    def length(self, budget: int, pair: str = GREEDY, task: str = ALL) -> Ratio:
        row = self.row(budget, pair, task)
        return Ratio(row.acceptance_length, *row.interval or ())

    def over(self, other: "Drafter", budget: int, task: str = ALL) -> Ratio:
        """In acceptance length, paired over the prompts."""
        against = self.row(budget, task=task).against[other.name]
        return Ratio(against.ratio, *against.interval or ())

    def choices(self, pair: str = GREEDY, task: str = ALL, load: int = 1) -> dict[int, BestChoice]:
        """By budget."""
        planner = self.run.planners[pair]
        own = (i for i, c in enumerate(planner.candidates) if c.drafter == self.name)
        return {c.budget: c for c in (planner.choice(task, load, index) for index in own)}

    def speedup(self, budget: int, pair: str = GREEDY, task: str = ALL, load: int = 1) -> Ratio:
        choice = self.choices(pair, task, load)[budget]
        return Ratio(choice.speedup, *choice.speedup_interval)

    @property
    def best_budget(self) -> int:
        return max(self.choices().values(), key=lambda choice: choice.speedup).budget


def _recipe(drafter: str) -> str:
    return drafter.partition(":")[0]


def _timings(kind: str) -> list[Timings]:
    return [parse_timings(own) for own in read_json(_path("timings"))[kind]]


def timing_noise() -> float:
    """The standard deviation between repeats of a drafter's overhead, as a share of its round."""
    repeats = [own.steps for own in _timings("repeats")]
    shares = [[1 - (step.verify_ms or 0) / step.round_ms for step in own] for own in repeats]
    return float(np.sqrt(np.var(shares, axis=0, ddof=1).mean()))


def _with_all_timings(results: StudyResults) -> StudyResults:
    """What a round costs does not depend on the data, so a recipe's drafters share their rounds."""
    timings = join(_timings("repeats") + _timings("plain"))
    steps = tuple(
        dataclasses.replace(step, drafter=name)
        for step in timings.steps
        for name in (PLAIN, *results.drafters)
        if _recipe(name) == _recipe(step.drafter)
    )
    return dataclasses.replace(results, timings=dataclasses.replace(timings, steps=steps))


class Run:
    def __init__(self, name: str) -> None:
        results = open_study(str(_path(name)))
        results = self.results = _with_all_timings(results) if name == "scaling" else results
        self.rows = {(r.drafter, r.budget, r.temperatures, r.task): r for r in results.acceptance}
        pairs = map(str, results.settings.pairs)
        self.planners = {own: make_plan(study=results, temperatures=own).planner for own in pairs}
        self.drafters = {  # By recipe and answers. Lookup has none.
            (_recipe(name), int(own.conditions.get("answers", 0))): Drafter(self, name)
            for name, own in results.drafters.items()
        }

    def __call__(self, recipe: str, answers: int = MIDDLE) -> Drafter:
        return self.drafters[recipe, answers]

    def most(self, recipe: str) -> int:
        """The most answers that it was trained on."""
        return max(answers for own, answers in self.drafters if own == recipe)


run = functools.cache(Run)
