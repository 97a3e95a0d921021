"""Picks the drafter and budget for each task and load, and writes vLLM's and SGLang's settings."""

import dataclasses
import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from specjax.formats.engines import ENGINES
from specjax.io.documents import Json
from specjax.io.errors import require
from specjax.io.files import write_text
from specjax.io.options import at_least, option
from specjax.study.settings import Engine

from .. import console
from . import views

if TYPE_CHECKING:
    from specjax.plan.planner import Planner


@dataclasses.dataclass(frozen=True)
class Question:
    study: str | None = option(None, "The --output of `specjax study`, or its results.json.")
    timings: tuple[str, ...] = option(
        (),
        "Step times to use instead of the study's: outputs of `specjax eval`, or tables with "
        "drafter, budget, concurrency and round_ms. With acceptance_length they need no study.",
    )
    task: str = option("all", "The traffic to write settings for: a task of the study, or all.")
    temperatures: str | None = option(None, "A TARGET/DRAFT pair of the study. Default: its first.")
    engine: Engine | None = option(None, "Choose only among what this engine can serve.")
    max_concurrency: int | None = option(None, "The highest load. Default: the highest timed.")

    def __post_init__(self) -> None:
        at_least(1, self, "max_concurrency")

    def answer(self) -> tuple[Json | None, Json, "Planner"]:
        """The study's results, the plan, and what made it."""
        require(bool(self.study or self.timings), "Give --study, --timings or both.")
        from specjax.perf import costs, timing_files
        from specjax.plan import advice

        results, folder = advice.read_results(self.study) if self.study else (None, Path())
        timings = [timing_files.read_timings(path) for path in self.timings]
        return results, *advice.make_plan(
            results,
            costs.join(timings) if timings else None,
            folder=folder,
            task=self.task,
            temperatures=self.temperatures,
            engine=self.engine or (results and results["settings"]["engine"]) or None,
            max_concurrency=self.max_concurrency,
        )


@dataclasses.dataclass(frozen=True)
class Options:
    question: Question
    output: str | None = option(None, "A folder for plan.json and the engines' settings.")
    json: bool = option(False, "Print the plan as one JSON document.")


def commands(plan: Json) -> Iterator[tuple[str, str]]:
    """For each engine that has a drafter worth serving, a sentence and the shell's lines.

    Only its flags are given, since the user's own command knows the base model and its adapters.
    """
    for engine, serving in ENGINES.items():
        if own := plan.get(engine):
            config = json.dumps(own.get("speculative_config"))
            added = own["flags"] if engine == "sglang" else ["--speculative-config", config]
            steps = "Export it, and add" if own["export"] else "Add"
            yield (
                f"For {serving.title}, {own['drafter']} pays up to {own['pays_up_to']} at a time. "
                f"{steps} these flags to your server's command:",
                "\n".join(shlex.join(line) for line in (own["export"], added) if line),
            )


def write(plan: Json, folder: Path) -> None:
    from specjax.plan.advice import PLAN
    from specjax.plan.deployment import ADAPTIVE_FILE

    vllm, sglang = plan.get("vllm") or {}, plan.get("sglang") or {}
    PLAN.write(folder / "plan.json", plan)
    for name, content in {
        "vllm.json": vllm and json.dumps(vllm["speculative_config"]),
        "sglang.flags": sglang and "\n".join(sglang["flags"]),
        ADAPTIVE_FILE: sglang.get("adaptive_config") and json.dumps(sglang["adaptive_config"]),
    }.items():
        if content:
            write_text(folder / name, content + "\n")
        else:  # An earlier plan's would now mislead.
            (folder / name).unlink(missing_ok=True)


def show(plan: Json) -> None:
    print(*plan["advice"], *plan["notes"], "", sep="\n")
    views.choices(plan).show()
    for sentence, lines in commands(plan):
        print(sentence, lines, "", sep="\n")


def run(options: Options) -> None:
    _, plan, _ = options.question.answer()
    from specjax.plan.advice import PLAN

    if options.output:
        write(plan, Path(options.output).expanduser())
    if options.json:
        console.print_json(PLAN.stamp(plan))
    else:
        show(plan)
        views.break_even(plan).show()
