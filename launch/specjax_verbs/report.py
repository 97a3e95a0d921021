"""Draws a study as one self-contained HTML page, with its CSV and JSON beside it."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from specjax.io.documents import Json
from specjax.io.errors import UserError, require
from specjax.io.files import write_text
from specjax.io.options import option
from specjax.io.spreadsheets import write_csv

from .. import console, pages
from . import plan as planning
from . import views

if TYPE_CHECKING:
    from specjax.plan.planner import Planner


@dataclasses.dataclass(frozen=True)
class Options:
    question: planning.Question
    output: str | None = option(None, "The folder to write to. Default: the study's.")
    figures: bool = option(False, "Also save each figure as a PNG file.")
    json: bool = option(False, "Print the plan, and where the page is, as one JSON document.")


def write(results: Json, plan: Json, planner: "Planner", folder: Path, pngs: bool = False) -> Path:
    from specjax.io import figures
    from specjax.plan.advice import RESULTS
    from specjax.study.plots import Plots

    drawn = Plots(results, plan, planner).all()
    page = pages.render(
        "specjax_report.html",
        results=results,
        plan=plan,
        commands=list(planning.commands(plan)),
        figures={name: figures.to_svg(figure) for name, figure in drawn.items()},
        tables=views.tables(results, plan, planner.model.timings),
    )
    write_text(folder / "report.html", page)
    write_csv(folder / "results.csv", views.flat(results))
    RESULTS.write(folder / "results.json", results)
    planning.write(plan, folder)
    for name, figure in drawn.items() if pngs else ():
        figures.save(figure, folder / f"{name}.png")
    return folder / "report.html"


def publish_study(results: Json, folder: Path, as_json: bool) -> None:
    """Shows as much of a study as its finished cells allow."""
    from specjax.plan.advice import RESULTS

    try:
        _, plan, planner = planning.Question(str(folder)).answer()
        console.note(f"Wrote {write(results, plan, planner, folder)}.")
    except UserError as error:
        plan = None
        write_csv(folder / "results.csv", views.flat(results))
        (folder / "report.html").unlink(missing_ok=True)  # It is of other results.
        console.note(f"There is no plan or page yet. {error}")
    for task, own in results["tasks"].items():
        if own["skipped"]:
            console.note(f"Skipped {len(own['skipped'])} prompts of {task}. {own['skipped'][0]}")
    if as_json:
        console.print_json(RESULTS.stamp(results | {"plan": plan}))
        return
    for table in views.rankings(results, "all"):
        table.show()
    if plan:
        planning.show(plan)


def run(options: Options) -> None:
    study = options.question.study
    require(bool(study), "--study is required: the --output of `specjax study`.")
    results, plan, planner = options.question.answer()
    assert results and study
    given = Path(options.output or study).expanduser()
    page = write(
        results, plan, planner, given.parent if given.is_file() else given, options.figures
    )
    if options.json:
        console.print_json(plan | {"page": str(page)})
    else:
        print(*plan["advice"], f"Wrote {page}.", sep="\n")
