"""What a plan is asked. Imports no JAX."""

import dataclasses
import re
from typing import Literal, NamedTuple, get_args

from specjax.io.errors import UserError, require
from specjax.io.options import Object, at_least, option
from specjax.settings import Sampling

EngineName = Literal["vllm", "sglang"]
PLANNED: tuple[str, ...] = get_args(EngineName)  # The engines for which a plan has settings.
ALL = "all"  # The task that pools the others.


class Temperatures(NamedTuple):
    target: float
    draft: float

    def __str__(self) -> str:
        return f"{self.target:g}|{self.draft:g}"


def parse_temperatures(pair: str) -> Temperatures:
    try:
        parsed = Temperatures(*map(float, re.split("[|/]", pair)))
    except (TypeError, ValueError):
        raise UserError(f"--temperatures has {pair!r}. Write TARGET/DRAFT, such as 1/0.") from None
    Sampling(parsed.target, draft_temperature=parsed.draft)
    return parsed


@dataclasses.dataclass(frozen=True)
class Question:
    study: str | Object | None = option(
        None, "The --output of `specjax study`, or its results.json."
    )
    timings: tuple[str | Object, ...] = option(
        (),
        "Step times to use instead of the study's: outputs of `specjax eval`, or tables with "
        "drafter, budget, concurrency and round_ms. With acceptance_length they need no study.",
    )
    task: str = option(ALL, "The traffic to write settings for: a task or prompt set, or all.")
    temperatures: str | None = option(None, "A TARGET/DRAFT pair of the study. Default: its first.")
    engine: EngineName | None = option(None, "Choose only among what this engine can serve.")
    max_concurrency: int | None = option(
        None, "The highest to plan for. Default: the highest timed."
    )

    def __post_init__(self) -> None:
        at_least(1, self, "max_concurrency")
        require(bool(self.study or self.timings), "Give --study, --timings or both.")


@dataclasses.dataclass(frozen=True)
class PlanOptions:
    question: Question
    output: str | None = option(None, "A folder for plan.json and the engines' settings.")
