"""Picks the drafter and budget for each task and load, and writes vLLM's and SGLang's settings."""

import dataclasses
from typing import TYPE_CHECKING

from specjax.io.options import option
from specjax.plan.settings import PlanOptions

from .. import console
from . import views

if TYPE_CHECKING:
    from specjax.plan.results import Plan


@dataclasses.dataclass(frozen=True)
class Options:
    plan: PlanOptions
    json: bool = option(False, "Print the plan as one JSON document.")


def show(plan: "Plan") -> None:
    print(*plan.advice, *plan.notes, "", sep="\n")
    views.choices(plan).show()
    for sentence, lines in views.commands(plan):
        print(sentence, lines, "", sep="\n")


def run(options: Options) -> None:
    from specjax.plan.planning import make_plan

    plan = make_plan(options=options.plan)
    if options.json:
        console.print_json(plan.to_json())
    else:
        show(plan)
        views.break_even(plan).show()
