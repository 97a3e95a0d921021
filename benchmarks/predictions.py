"""Holds the cost model and the plan against live decoding.

    python benchmarks/predictions.py --folder=runs/predictions

Its parts are a study's cells, so it resumes. Run it on an idle machine.
"""

import dataclasses
import functools
import sys
from collections.abc import Sequence
from pathlib import Path

from reporting import Reported, report
from specjax_launch import cli, console

import specjax
from specjax.data.settings import PromptSource
from specjax.decode.requests import numbered, to_tokens
from specjax.decode.scheduler import Scheduler
from specjax.io.documents import Json
from specjax.io.options import required
from specjax.perf.comparison import compare_drafters
from specjax.perf.timing import Lap, TimedAnswer, answer_in_steps, interleave
from specjax.plan.planner import Planner
from specjax.plan.study_results import StudyResults
from specjax.settings import DEFAULT_TARGET, Decoding
from specjax.study import protocol
from specjax.study.cells import Cell, CellStore
from specjax.study.run import run_study
from specjax.target.loading import Target

SOURCE = PromptSource("gsm8k,mbpp,mt-bench", limit=16)
DRAFTERS, LOADS, TOKENS = ("ngram", "bundled"), (1, 4, 16), 96
Prompts = Sequence[Sequence[int]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Reported):
    folder: str = required("Where the study and the finished parts are kept.")


def race(schedulers: Sequence[Scheduler], prompts: Prompts) -> list[Lap[list[TimedAnswer]]]:
    for scheduler in schedulers:
        scheduler.warm_up()
    runners = [functools.partial(answer_in_steps, scheduler) for scheduler in schedulers]
    requests = numbered(prompts)
    laps: list[list[Lap[list[TimedAnswer]]]] = interleave(runners, [requests])
    return [lap for (lap,) in laps]


def predictions(target: Target, prompts: Prompts, load: int, _: Path) -> Json:
    """What `specjax eval` predicts and measures, with the confidence floor of one request."""
    drafters = {name: specjax.load_drafter(name, target) for name in ("none", *DRAFTERS)}
    sets = {"mix": prompts[: max(8, 3 * load)]}
    decoding = Decoding(TOKENS, min_confidence=target.min_confidence)
    rows = compare_drafters(target, drafters, sets, decoding, concurrencies=[load]).results
    return {
        row.drafter: {
            "tokens_per_second": row.tokens_per_second,
            "predicted_over_measured": row.predicted_tokens_per_second / row.tokens_per_second,
        }
        for row in rows
    }


def regret(target: Target, prompts: Prompts, planner: Planner, load: int, _: Path) -> Json:
    """The plan's choice, beside each drafter's best budget and the three predicted fastest.

    They answer the prompts that were planned for, so the plan's own predictions are tested too.
    """
    keys = ((candidate.drafter, candidate.budget) for candidate in planner.candidates)
    speeds = dict(zip(keys, planner.forecasts["all"].tokens_per_second[:, load - 1], strict=True))
    ranked = sorted(speeds, key=speeds.__getitem__)
    best = planner.best("all", load)
    chosen = best.drafter, best.budget
    best_budgets = dict(ranked)  # A later, faster one replaces the one before.
    rivals = {key: speeds[key] for key in (*best_budgets.items(), *ranked[-3:], chosen)}
    decoding, longest = Decoding(TOKENS, min_confidence=0), max(map(len, prompts))
    schedulers = [
        Scheduler(
            target,
            specjax.load_drafter(name, target),
            decoding,
            longest_prompt=longest,
            budget=budget,
            concurrency=load,
        )
        for name, budget in rivals
    ]
    laps = race(schedulers, prompts)
    tokens = sum(len(answer.token_ids) for answer in laps[0].result)
    measured = {key: tokens / lap.seconds for key, lap in zip(rivals, laps, strict=True)}
    return {
        "choice": chosen,
        "share_of_best": measured[chosen] / max(measured.values()),
        "predicted_and_measured": {
            f"{n} at {b}": [rivals[n, b], s] for (n, b), s in measured.items()
        },
    }


def main(options: Options) -> None:
    target = specjax.load_target(DEFAULT_TARGET)
    study = run_study(
        target=target,
        source=SOURCE,
        drafters=DRAFTERS,
        budgets=8,
        temperatures="0/0",
        max_new_tokens=TOKENS,
        output=options.folder,
        announce=console.note,
    )
    assert isinstance(study, StudyResults) and study.plan
    planner = study.plan.planner
    mix = protocol.specmix(protocol.by_task(SOURCE.read(), None))
    prompts, ranges = [to_tokens(p.messages, target, False) for p in mix], planner.schedule("all")
    schedule = [dataclasses.astuple(entry) for entry in ranges]
    sides = {load for entry in ranges[1:] for load in (entry.first - 1, entry.first)}
    parts = {
        **{f"eval at {n}": functools.partial(predictions, target, prompts, n) for n in LOADS},
        **{
            f"plan at {n}": functools.partial(regret, target, prompts, planner, n)
            for n in sorted({1, *sides})
        },
    }
    cells = [
        Cell(
            "benchmark", name, {"part": name, "plan": schedule * name.startswith("plan")}, (), work
        )
        for name, work in parts.items()
    ]
    store = CellStore(Path(options.folder), refreshed=["benchmark"])
    if store.run(cells, ["benchmark"], console.note):
        sys.exit(1)
    result = {"schedule": schedule, **{cell.label: store.result(cell, Json) for cell in cells}}
    report(options, "predictions", result | target.provenance())


if __name__ == "__main__":
    cli.script(Options, main)
