"""A report's data: a study's results as JSON and CSV, its plan, and its figures."""

import dataclasses
from pathlib import Path

from specjax.io import figures
from specjax.io.documents import Json
from specjax.io.errors import require
from specjax.io.files import local_path, spare_inputs, spare_others
from specjax.io.keywords import as_keywords
from specjax.io.spreadsheets import write_csv
from specjax.plan import results as plans
from specjax.plan.planning import answer
from specjax.plan.study_results import FORMAT, RESULTS_FILE, AcceptanceRow, StudyResults, open_study
from specjax.study import plots
from specjax.study.settings import ReportOptions

PAGE = "report.html"  # The commands draw it.
FILES = (RESULTS_FILE, "results.csv", PAGE)


def _flat(row: AcceptanceRow, results: StudyResults) -> Json:
    drafter, against = results.drafters[row.drafter], row.against_best
    low, high = row.interval or (None, None)
    scalars = (
        "drafter", "budget", "temperatures", "task", "acceptance_length", "seed_noise", "best",
        "without_loops", "entropy_accepted", "entropy_ending", "prompts", "prompt_tokens",
        "answer_tokens", "context",
    )  # fmt: skip
    cells = {
        **{name: getattr(row, name) for name in scalars},
        "low": low,
        "high": high,
        "over_best": against.ratio if against else 1,
        "ties_with_best": against.tie if against else True,
        "differs_from_best": "; ".join(against.differs if against else ()),
        **vars(row.definitions),
        **{name: getattr(drafter, name) for name in ("stage", "parameters", "training_flops")},
    }
    return {name: float(f"{x:.5g}") if isinstance(x, float) else x for name, x in cells.items()}


def write_data(results: StudyResults, folder: Path) -> None:
    """An earlier page or plan that is not replaced is deleted, since it is of other results."""
    FORMAT.write(folder / RESULTS_FILE, results)
    write_csv(folder / "results.csv", [_flat(row, results) for row in results.acceptance])
    (folder / PAGE).unlink(missing_ok=True)
    if results.plan:
        results.plan.write(folder)
    elif plans.FORMAT.wrote(folder / plans.PLAN_FILE):
        for name in plans.FILES:
            (folder / name).unlink(missing_ok=True)


@dataclasses.dataclass(frozen=True)
class StudyReport:
    results: StudyResults  # With the plan that was asked for.
    folder: Path


@as_keywords("options")
def write_report(options: ReportOptions) -> StudyReport:
    """Plans a stored study anew, and writes the report's data to `output`."""
    question = options.question
    require(bool(question.study), "--study is required: the --output of `specjax study`.")
    results = open_study(question.study)
    results = dataclasses.replace(
        results, plan=answer(dataclasses.replace(question, study=results))
    )
    folder = local_path(options.output) if options.output else results.folder
    folder = folder.parent if folder.is_file() else folder
    pictures = [f"{name}.png" for name in plots.NAMES if options.figures]
    names = (*FILES, *pictures, *plans.FILES)
    spare_inputs(*(folder / name for name in names), timings=question.timings)
    stored = folder / RESULTS_FILE
    spare_others(folder, *FILES, *pictures, ours=FORMAT.wrote(stored))
    plans.spare_other_plans(folder)
    write_data(results, folder)
    if options.figures:
        for name, figure in plots.draw(results).items():
            figures.save(figure, folder / f"{name}.png")
    return StudyReport(results, folder)
