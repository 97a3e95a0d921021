"""Compares drafters under one protocol, from prompts to a plan and a page. Run it again to resume.

A contender is a recipe or a drafter, with any number of :FLAG=VALUE after it. Examples:
    --recipes=dcore,eagle3+tree,dflash:loss=kl:seeds=0/1/2,dflash:init=BASE:steps=200
    --drafters=ngram,z-lab/Qwen3-8B-DFlash-b16:recipe=dflash:budgets=16:label=released
"""

import dataclasses
from typing import TYPE_CHECKING

from specjax.io.options import option
from specjax.plan.settings import ALL
from specjax.study.settings import StudyOptions

from .. import console
from . import decision, plan, report, views

if TYPE_CHECKING:
    from specjax.plan.study_results import StudyResults
    from specjax.study.dry_run import DryRun


@dataclasses.dataclass(frozen=True)
class Options:
    study_options: StudyOptions
    json: bool = option(False, "Print the result as one JSON document.")


def _show_dry_run(found: "DryRun", as_json: bool) -> None:
    if as_json:
        return console.print_json(found.to_json())
    rows = [*((row.kind, row) for row in found.work), ("in all", found.total)]
    console.print_table(
        ("Kind", "Cells", "Done", "Of them stale", "Device-hours left", "GB to write"),
        (
            (kind, *map(str, (r.cells, r.done, r.stale)), f"{r.hours:,.1f}", f"{r.gigabytes:,.1f}")
            for kind, r in rows
        ),
        title=f"Estimates from shapes alone, at {found.teraflops:g} TFLOP/s",
    )


def _show(results: "StudyResults", as_json: bool) -> None:
    """As much of a study as its finished cells allow."""
    if results.plan:
        console.note(f"Wrote {report.write_page(results, results.folder, decision.Costs())}.")
    if as_json:
        return console.print_json(results.to_json())
    for table in views.rankings(results, ALL):
        table.show()
    if results.plan:
        plan.show(results.plan)


def run(options: Options) -> None:
    from specjax.study.dry_run import DryRun
    from specjax.study.run import CellsFailed, run_study

    try:
        with console.progress() as progress:
            found = run_study(
                options=options.study_options, progress=progress, announce=console.note
            )
    except CellsFailed as failure:
        _show(failure.results, options.json)
        raise
    if isinstance(found, DryRun):
        _show_dry_run(found, options.json)
    else:
        _show(found, options.json)
