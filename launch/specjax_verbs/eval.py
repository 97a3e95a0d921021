"""Measures drafters' acceptance length and speed on your prompts, beside plain decoding."""

import dataclasses
from typing import TYPE_CHECKING

from specjax.io.options import option
from specjax.perf.settings import EvaluationOptions

from .. import console
from . import served, views

if TYPE_CHECKING:
    from specjax.perf.replayed import ReplayedEvaluation
    from specjax.perf.results import EvaluationRow, LocalEvaluation


@dataclasses.dataclass(frozen=True)
class Options:
    evaluation: EvaluationOptions
    json: bool = option(False, "Print the result as one JSON document.")


def _shape(row: "EvaluationRow") -> list[str]:
    return [row.drafter, str(row.budget), str(row.concurrency)]


def _speeds(row: "EvaluationRow") -> list[str]:
    margin = "" if row.largest_margin is None else f" (logits within {row.largest_margin:.2g})"
    return [
        row.prompt_set,
        *_shape(row),
        f"{row.acceptance_length:.2f}",
        f"{row.tokens_per_second:.1f} ({row.predicted_tokens_per_second:.0f})",
        views.speedup(row.speedup, row.speedup_interval if row.budget != 1 else None),
        "" if row.same_as_plain is None else f"{row.same_as_plain}/{row.prompts}{margin}",
    ]


def _times(row: "EvaluationRow") -> list[str]:
    waits = (row.first_token_seconds, row.seconds_per_token or 0)
    times = (*(1e3 * wait for wait in waits), row.draft_ms, row.verify_ms, row.other_ms)
    return [*_shape(row), *(f"{ms:.1f}" for ms in times)]


def _show_cuts(rows: list["EvaluationRow"]) -> None:
    cuts = {row.drafter: row.min_confidence for row in rows if row.budget != 1}
    for cut in dict.fromkeys(cuts.values()):
        names = ", ".join(name for name, own in cuts.items() if own == cut)
        if cut:
            print(
                f"{names}: drafts were cut where their probability of acceptance fell below "
                f"{cut:g}. Engines verify them all; --min_confidence=0 shows that acceptance."
            )
        else:
            print(f"{names}: no draft was cut by --min_confidence, as in vLLM and SGLang.")


def show(evaluation: "LocalEvaluation") -> None:
    sets = list(dict.fromkeys(row.prompt_set for row in evaluation.results))
    rows = sorted(evaluation.results, key=lambda row: (row.concurrency, sets.index(row.prompt_set)))
    rows += evaluation.pooled if len(sets) > 1 else []
    shape = ("Drafter", "Budget", "Concurrency")
    speed = ("Tokens/s (predicted)", views.speedup_heading(rows))
    console.print_table(
        ("Prompts", *shape, "Acceptance length", *speed, "Same text"),
        map(_speeds, rows),
        title=f"{evaluation.target.name}, {evaluation.dtype}, prefill included",
        labels=2,
    )
    console.print_table(
        (*shape, "TTFT", "TPOT", "Draft", "Verify", "Other"),
        map(_times, evaluation.pooled),
        title="Milliseconds that a request waits, and that a round takes",
    )
    _show_cuts(rows)
    if (first := evaluation.pooled[0]).cached_tokens:
        share = first.cached_tokens / first.prompt_tokens
        print(
            f"{share:.0%} of the prompts' tokens were reused from the prefix cache, not run again."
        )
    if any(row.budget != 1 and not row.speedup_interval for row in rows):
        print("A speed-up without an interval had too few prompts for one, and may be chance.")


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


def run(options: Options) -> None:
    from specjax.perf.evaluation import evaluate
    from specjax.perf.replayed import ReplayedEvaluation
    from specjax.perf.serving_results import ServedEvaluation

    with served.showing_partial(options.json), console.progress() as progress:
        result = evaluate(options=options.evaluation, progress=progress, announce=console.note)
    if isinstance(result, ServedEvaluation):
        served.show(result, options.json)
    elif options.json:
        console.print_json(result.to_json())
    elif isinstance(result, ReplayedEvaluation):
        _show_replay(result)
    else:
        show(result)
