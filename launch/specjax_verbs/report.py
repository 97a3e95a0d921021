"""Draws a study as one self-contained HTML page, with its CSV and JSON beside it."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from specjax.io.files import write_text
from specjax.io.options import option
from specjax.study.settings import ReportOptions

from .. import console, pages
from . import decision, views

if TYPE_CHECKING:
    from specjax.plan.study_results import StudyResults


@dataclasses.dataclass(frozen=True)
class Options:
    report: ReportOptions
    costs: decision.Costs
    json: bool = option(False, "Print the plan, and where the page is, as one JSON document.")


def write_page(results: "StudyResults", folder: Path, costs: decision.Costs) -> Path:
    from specjax.io.figures import to_svg
    from specjax.study import plots, report

    assert results.plan
    page = pages.render(
        "specjax_report.html",
        results=results,
        plan=results.plan,
        decision=decision.of_study(results, results.plan, costs),
        figures={name: to_svg(figure) for name, figure in plots.draw(results).items()},
        tables=views.tables(results, results.plan),
    )
    write_text(folder / report.PAGE, page)
    return folder / report.PAGE


def run(options: Options) -> None:
    from specjax.study.report import write_report

    report = write_report(options=options.report)
    page = write_page(report.results, report.folder, options.costs)
    plan = report.results.plan
    assert plan
    if options.json:
        console.print_json(plan.to_json() | {"page": str(page)})
    else:
        print(*plan.advice, f"Wrote {page}.", sep="\n")
