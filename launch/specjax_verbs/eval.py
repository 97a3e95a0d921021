"""Measures drafters' acceptance length and speed on your prompts, beside plain decoding."""

import dataclasses
from typing import TYPE_CHECKING

from specjax.io.errors import UserError, require
from specjax.io.files import local_path, spare_inputs
from specjax.io.options import option
from specjax.perf.settings import EvaluationOptions

from .. import console
from . import decision, speeds

if TYPE_CHECKING:
    from specjax.perf.replayed import ReplayedEvaluation
    from specjax.perf.results import LocalEvaluation
    from specjax.perf.serving_results import ServedEvaluation


@dataclasses.dataclass(frozen=True)
class Options:
    evaluation: EvaluationOptions
    costs: decision.Costs
    report: str | None = option(None, "Also write a page to decide from, to this HTML file.")
    json: bool = option(False, "Print the result as one JSON document.")

    def __post_init__(self) -> None:
        require(
            self.evaluation.data is None or (not self.report and self.costs == decision.Costs()),
            "--data times nothing, so drop --report, --price_per_hour and --training_minutes.",
        )
        output = self.evaluation.output
        require(
            not (output and self.report) or local_path(output) != local_path(self.report or ""),
            "--report and --output are the same file.",
        )


def _show_replay(evaluation: "ReplayedEvaluation") -> None:
    has_sets = len(evaluation.results) > len(evaluation.pooled)
    console.print_table(
        ("Prompts", "Drafter", "Budget", "Answers", "Rounds", "Acceptance length"),
        (
            [
                *(row.prompt_set, row.drafter),
                *map(str, (row.budget, row.prompts, row.rounds)),
                f"{row.acceptance_length:.2f}",
            ]
            for row in evaluation.results + (evaluation.pooled if has_sets else [])
        ),
        title=f"{evaluation.target.name}, by replay",
        labels=2,
    )


def _show(result: "LocalEvaluation | ServedEvaluation", options: Options) -> None:
    from specjax.perf.results import LocalEvaluation

    price, minutes = options.costs.price_per_hour, options.costs.training_minutes
    verdict = result.verdict(price, minutes)
    if isinstance(result, LocalEvaluation):
        tables, notes = speeds.tables(result), list(speeds.notes(result))
        decided = decision.of_evaluation(result, verdict, minutes)
    else:
        tables, notes = speeds.served_tables(result), []
        decided = decision.of_servers(result, verdict, minutes)
    if options.json:
        console.print_json(result.to_json(price, minutes))
    else:
        for table in tables:
            table.show()
        print(*notes, sep="\n", end="\n\n" if notes else "")
        decision.show(decided)
    if options.report:
        decision.write_page(options.report, decided, tables, notes)


def run(options: Options) -> None:
    from specjax.perf.evaluation import evaluate
    from specjax.perf.replayed import ReplayedEvaluation

    asked = options.evaluation
    spare_inputs(options.report, ours=False, **asked.inputs)
    try:
        with console.progress() as progress:
            result = evaluate(options=asked, progress=progress, announce=console.note)
    except (UserError, KeyboardInterrupt) as stop:
        if measured := getattr(stop, "measured", None):  # Of servers, before the fault.
            _show(measured, options)
        raise
    if not isinstance(result, ReplayedEvaluation):
        _show(result, options)
    elif options.json:
        console.print_json(result.to_json())
    else:
        _show_replay(result)
