"""What `eval` measured, in our loop or on servers, as tables for the terminal and the page."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..console import Table
from . import views

if TYPE_CHECKING:
    from specjax.perf.results import EvaluationRow, LocalEvaluation
    from specjax.perf.serving_results import ServedEvaluation, ServedLoad

_SHAPE = ["Drafter", "Budget", "Concurrency"]
_WAITS = "Milliseconds that a request waits"


def _shape(row: "EvaluationRow | ServedLoad") -> list[str]:
    return [row.drafter, str(row.budget or ""), str(row.concurrency)]


def _with_plain(evaluation: "LocalEvaluation") -> list["EvaluationRow"]:
    """The pooled rows, with plain decoding first at each concurrency."""
    drafting = [row for row in evaluation.pooled if row.budget != 1]
    return sorted([*evaluation.plain, *drafting], key=lambda row: row.concurrency)


def _speed(row: "EvaluationRow", prompt_set: str) -> list[str]:
    margin = "" if row.largest_margin is None else f" (logits within {row.largest_margin:.2g})"
    return [
        prompt_set,
        *_shape(row),
        f"{row.acceptance_length:.2f}",
        f"{row.tokens_per_second:.1f} ({row.predicted_tokens_per_second:.0f})",
        views.speedup(row.speedup, row.speedup_interval if row.budget != 1 else None),
        "" if row.same_as_plain is None else f"{row.same_as_plain}/{row.prompts}{margin}",
    ]


def speeds(evaluation: "LocalEvaluation") -> Table:
    sets = list(dict.fromkeys(row.prompt_set for row in evaluation.results))
    rows = sorted(evaluation.results, key=lambda row: (row.concurrency, sets.index(row.prompt_set)))
    lines = [_speed(row, row.prompt_set) for row in rows if len(sets) > 1]
    lines += [_speed(row, "all" if len(sets) > 1 else sets[0]) for row in _with_plain(evaluation)]
    speed = ["Tokens/s (predicted)", views.speedup_heading(evaluation.pooled)]
    return Table(
        f"Speed of {evaluation.target.name}, in {evaluation.dtype}, prefill included",
        ["Prompts", *_SHAPE, "Acceptance length", *speed, "Same text"],
        lines,
        labels=2,
    )


def waits(rows: list["EvaluationRow"]) -> Table:
    return Table(
        _WAITS,
        [*_SHAPE, "TTFT median (p95)", "TPOT median (p95)"],
        [
            [
                *_shape(row),
                *(
                    f"{1e3 * own.median:{style}} ({1e3 * own.p95:{style}})" if own else ""
                    for own, style in (
                        (row.first_token_percentiles, ".0f"),
                        (row.per_token_percentiles, ".1f"),
                    )
                ),
            ]
            for row in rows
        ],
    )


def _rounds(rows: list["EvaluationRow"]) -> Table:
    return Table(
        "Milliseconds that a round takes",
        [*_SHAPE, "Draft", "Verify", "Other"],
        [
            [*_shape(row), *(f"{ms:.1f}" for ms in (row.draft_ms, row.verify_ms, row.other_ms))]
            for row in rows
        ],
    )


def tables(evaluation: "LocalEvaluation") -> list[Table]:
    rows = _with_plain(evaluation)
    return [speeds(evaluation), waits(rows), _rounds(rows)]


def notes(evaluation: "LocalEvaluation") -> Iterator[str]:
    drafting = [row for row in evaluation.results if row.budget != 1]
    has_loads = len({row.concurrency for row in drafting}) > 1
    for cut in dict.fromkeys(row.min_confidence for row in drafting):
        rows = [row for row in drafting if row.min_confidence == cut]
        names = ", ".join(dict.fromkeys(row.drafter for row in rows))
        if cut and has_loads:
            loads = ", ".join(dict.fromkeys(str(row.concurrency) for row in rows))
            names += f" at a concurrency of {loads}"
        if cut:
            yield (
                f"{names}: drafts were cut where their probability of acceptance fell below "
                f"{cut:g}. Engines verify them all; --min_confidence=0 shows that acceptance."
            )
        else:
            yield f"{names}: no draft was cut by --min_confidence, as in vLLM and SGLang."
    if any(row.budget == 1 and row.drafter != "none" for row in evaluation.pooled):
        yield (
            "At a budget of 1, decoding is plain. On a CPU that is the default where the load "
            "leaves no draft worth its time. --budgets=4 times drafts there too."
        )
    if (first := evaluation.pooled[0]).cached_tokens:
        share = first.cached_tokens / first.prompt_tokens
        yield f"{share:.0%} of the prompts' tokens were reused from the prefix cache."
    if evaluation.as_logged:
        yield (
            "Requests came as logged: waits count from their arrival, speeds are of the time that "
            "the server was busy, and predictions are for a full batch."
        )
    if any(not row.speedup_interval for row in drafting):
        yield "A speed-up without an interval had too few prompts for one, and may be chance."


def _throughput(load: "ServedLoad") -> list[str]:
    acceptance = "" if load.acceptance_length is None else f"{load.acceptance_length:.2f}"
    if load.own_acceptance_length is not None:
        acceptance += f" ({load.own_acceptance_length:.2f})"
    speedup = "" if load.speedup is None else views.speedup(load.speedup, load.speedup_interval)
    rates = (f"{load.requests_per_second:.2f}", f"{load.tokens_per_second:.1f}")
    return [*_shape(load), acceptance, *rates, speedup]


def served_waits(loads: list["ServedLoad"]) -> Table:
    return Table(
        _WAITS,
        [*_SHAPE, "TTFT median (p95)", "TPOT mean", "Latency median (p95)"],
        [
            [
                *_shape(load),
                f"{1e3 * load.first_token_median:.0f} ({1e3 * load.first_token_p95:.0f})",
                f"{1e3 * load.seconds_per_token:.1f}",
                f"{1e3 * load.latency_median:.0f} ({1e3 * load.latency_p95:.0f})",
            ]
            for load in loads
        ],
    )


def served_tables(result: "ServedEvaluation") -> list[Table]:
    throughput = Table(
        f"{result.target.name} as served, {result.prompts} prompts, prefill included",
        [*_SHAPE, "Acceptance length (ours)", "Requests/s", "Tokens/s", "Speed-up (95%)"],
        list(map(_throughput, result.results)),
    )
    return [throughput, served_waits(result.results)]
