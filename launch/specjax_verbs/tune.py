"""From a log and a budget of time to a measured drafter, its serving command and a report."""

import dataclasses
import shlex
from typing import TYPE_CHECKING

from specjax.autotune.settings import TuneOptions
from specjax.io.files import local_path
from specjax.io.options import option
from specjax.io.progress import duration

from .. import console
from . import decision, speeds

if TYPE_CHECKING:
    from specjax.autotune.results import Tuned


@dataclasses.dataclass(frozen=True)
class Options:
    tuning: TuneOptions
    json: bool = option(False, "Print the result as one JSON document.")


def decide(tuned: "Tuned") -> decision.Decision:
    from specjax.formats.engines import ENGINES

    measured = decision.of_evaluation(tuned.evaluation, tuned.verdict)
    training = decision.Tile(
        duration(60 * tuned.minutes),
        f"to train on {tuned.training.answers:,} answers, and to measure",
    )
    where = ""
    if tuned.engine:
        where = (
            f" {ENGINES[tuned.engine].title}'s costs differ from our loop's: confirm the gain "
            "there with `specjax eval --endpoint --prefix_cache`."
        )
    return dataclasses.replace(
        measured,
        subject=f"{measured.subject} that were held out",
        tiles=[*measured.tiles[:2], training, *measured.tiles[2:]],
        commands=[("Serve it with:", shlex.join(tuned.command))],
        machine=measured.machine + where,
    )


def _training_note(tuned: "Tuned") -> str:
    own = tuned.training
    return (
        f"The new drafter started from {own.init or 'random weights'}, and was at its best after "
        f"{own.steps:,} steps on {own.answers:,} answers of {own.answer_tokens:,} tokens. That "
        f"step was chosen by an acceptance length of {own.acceptance_length:.2f} on a few of those "
        "answers, with no draft cut. The tables' is of other prompts, as served: go by that one."
    )


def run(options: Options) -> None:
    from specjax.autotune.run import tune
    from specjax.autotune.workspace import PAGE

    with console.progress() as progress:
        tuned = tune(options=options.tuning, progress=progress, announce=console.note)
    page, decided = local_path(options.tuning.output) / PAGE, decide(tuned)
    tables = speeds.tables(tuned.evaluation)
    notes = [_training_note(tuned), *speeds.notes(tuned.evaluation)]
    if not tuned.engine:
        notes.append(
            "As in `specjax serve`, a trained drafter's lookup drew on earlier answers, of which "
            "there were none at first. It gains more as they accumulate."
        )
    decision.write_page(page, decided, tables, notes)
    if options.json:
        console.print_json(tuned.to_json() | {"page": str(page)})
    else:
        tables[0].show()
        decision.show(decided)
        print(f"\n{decided.machine}\nWrote {page}.")
