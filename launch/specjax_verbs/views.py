"""A study's results and plan as tables, for the terminal and the page."""

import itertools
import json
import math
import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ..console import Table

if TYPE_CHECKING:
    from specjax.perf.costs import Timings
    from specjax.perf.results import EvaluationRow
    from specjax.plan.results import BestChoice, Plan
    from specjax.plan.study_results import AcceptanceRow, StudyResults

_MISSING = "–"
_WIDEST = 9  # Columns that a page has room for.


def _figure(value: float | None, style: str = ".2f") -> str:
    return _MISSING if value is None else format(value, style)


def _estimate(value: float, interval: Sequence[float] | None, style: str = ".2f") -> str:
    spread = f" ({interval[0]:{style}} to {interval[1]:{style}})" if interval else ""
    return f"{value:{style}}{spread}"


def speedup(value: float, interval: Sequence[float] | None) -> str:
    """A gain or a loss inside its interval is a tie."""
    if not interval:
        return f"{value:.2f}×"
    low, high = interval
    return f"{'tie: ' * (low <= 1 <= high)}{value:.2f}× ({low:.2f} to {high:.2f})"


def _heading(name: str, intervals: Iterable[object]) -> str:
    """It promises intervals only if some row has one."""
    return name + " (95%)" * any(intervals)


def speedup_heading(rows: Iterable["EvaluationRow"]) -> str:
    return _heading("Speed-up", (row.speedup_interval for row in rows if row.budget != 1))


def _in_parts(table: Table) -> list[Table]:
    """A table too wide for the page as several, each with its first column."""
    count = len(table.columns) - 1
    parts = math.ceil(count / (_WIDEST - 1))
    edges = [1 + count * part // parts for part in range(parts + 1)]
    return [
        Table(
            table.title if start == 1 else "The same, continued",
            [table.columns[0], *table.columns[start:stop]],
            [[row[0], *row[start:stop]] for row in table.rows],
        )
        for start, stop in itertools.pairwise(edges)
    ]


def _verdict(row: "AcceptanceRow") -> list[str]:
    against = row.against_best
    if against is None:
        return ["the most", ""]
    interval = against.interval and [bound - 1 for bound in against.interval]
    gap = _estimate(against.ratio - 1, interval, "+.1%")
    return [f"tie: {gap}" if against.tie else gap, ", ".join(against.differs)]


def rankings(results: "StudyResults", task: str) -> Iterator[Table]:
    def setting(row: "AcceptanceRow") -> tuple[str, int]:
        return row.temperatures, row.budget

    rows = sorted(results.rows(task), key=lambda row: (setting(row), -row.acceptance_length))
    for (temperatures, budget), group in itertools.groupby(rows, setting):
        own = list(group)
        length = _heading("Acceptance length", (row.interval for row in own))
        comparison = ("Against the first", "Differs from it in")
        yield Table(
            f"Acceptance at budget {budget}, temperatures {temperatures}",
            ["Drafter", length, *comparison, "Parameters", "Training FLOPs"],
            [
                [
                    row.drafter,
                    _estimate(row.acceptance_length, row.interval),
                    *_verdict(row),
                    f"{drafter.parameters / 1e6:,.1f} M",
                    _figure(drafter.training_flops, ".1e"),
                ]
                for row in own
                for drafter in [results.drafters[row.drafter]]
            ],
        )


def scope(plan: "Plan") -> str:
    return "end to end" if plan.end_to_end else "decoding alone, without prefill"


def choices(plan: "Plan") -> Table:
    from specjax.plan.advice import spans

    def cell(choice: "BestChoice") -> str:
        best = f"{choice.drafter} at {choice.budget}: {choice.speedup:.2f}×"
        return best if choice.budget > 1 else "plain"

    basis = "measured where timed" if plan.measured else "predicted"
    return Table(
        f"The fastest drafter and budget, by requests at a time ({basis}, {scope(plan)})",
        ["Task", *map(str, plan.planner.marks), "Some drafter pays at"],
        [
            [
                task,
                *(cell(choice) for choice in plan.choices if choice.task == task),
                spans(plan.planner.paying_loads(task)) or "no load",
            ]
            for task in plan.pays_up_to
        ],
    )


def commands(plan: "Plan") -> Iterator[tuple[str, str]]:
    """For each engine that has a drafter worth serving, a sentence and the shell's lines.

    Only its flags are given, since the user's own command knows the base model and its adapters.
    """
    from specjax.plan.advice import spans

    config = plan.vllm and json.dumps(plan.vllm.speculative_config)
    for title, own, added in (
        ("vLLM", plan.vllm, ["--speculative-config", config or ""]),
        ("SGLang", plan.sglang, plan.sglang.flags if plan.sglang else []),
    ):
        if own:
            instead = f", which cannot serve {plan.drafter}" * (own.drafter != plan.drafter)
            loads = spans(plan.planner.paying_loads(plan.task, own.drafter))
            steps = "Export it, and add" if own.export else "Add"
            yield (
                f"For {title}{instead}, {own.drafter} pays with {loads} at a time. "
                f"{steps} these flags to your server's command:",
                "\n".join(shlex.join(line) for line in (own.export, added) if line),
            )


def break_even(plan: "Plan") -> Table:
    return Table(
        f"What a drafter must accept to break even, and its speed-up ({scope(plan)})",
        ["Drafter", "Budget", "Concurrency", "Round, ms", "Acceptance length (to match plain)",
         "Quickest drafter", "Gain over it (needed)", "Speed-up (interval)"],
        [
            [
                *map(str, (row.drafter, row.budget, row.concurrency)),
                _figure(row.round_ms),
                f"{row.acceptance_length:.2f} ({row.to_match_plain:.2f})",
                row.quickest,
                f"{row.gain:+.1%} ({row.gain_needed:+.1%})",
                speedup(row.speedup, row.speedup_interval),
            ]
            for row in plan.break_even
        ],
    )  # fmt: skip


def _rounds(timings: "Timings") -> Table:
    rows = []
    for step in sorted(timings.steps, key=lambda step: step.concurrency):
        parts = (step.draft_ms, step.verify_ms)
        other = None if None in parts else max(0, step.round_ms - sum(filter(None, parts)))
        times = (_figure(ms) for ms in (*parts, other, step.round_ms))
        rows.append([step.drafter, str(step.budget), str(step.concurrency), *times])
    columns = ["Drafter", "Budget", "Concurrency", "Draft", "Verify", "Other", "Round"]
    return Table("Milliseconds a round, as timed", columns, rows)


def _live(rows: Sequence["EvaluationRow"]) -> Table:
    return Table(
        "Live decoding of the first few mixed prompts",
        ["Drafter", "Budget", "Concurrency", "Prompts", "Tokens/s (predicted)",
         speedup_heading(rows), "TTFT, s", "TPOT, ms"],
        [
            [
                *map(str, (row.drafter, row.budget, row.concurrency, row.prompts)),
                f"{row.tokens_per_second:.1f} ({row.predicted_tokens_per_second:.1f})",
                speedup(row.speedup, row.speedup_interval if row.budget != 1 else None),
                _figure(row.first_token_seconds),
                _figure(row.seconds_per_token and 1e3 * row.seconds_per_token, ".1f"),
            ]
            for row in rows
        ],
    )  # fmt: skip


def _stages(results: "StudyResults", temperatures: str) -> Table:
    from specjax.study.reported import REPORTED, TARGET

    tasks = {row.task for row in results.acceptance}
    task = "mt-bench" if "mt-bench" in tasks else "all"  # The papers' common ground.
    cells: dict[str, dict[str, list[str]]] = {}
    for row in results.rows(task, temperatures):
        drafter = results.drafters[row.drafter]
        length = _estimate(row.acceptance_length, row.interval)
        own = cells.setdefault(drafter.recipe or row.drafter, {})
        own.setdefault(drafter.stage, []).append(f"{length}: {row.drafter}, budget {row.budget}")

    def reported(recipe: str) -> str:
        rows = (row for row in REPORTED if row.recipe == recipe)
        return "\n".join(f"{row.mt_bench:.2f}: {row.conditions} ({row.source})" for row in rows)

    here = f"{results.target.name}, {'all tasks' if task == 'all' else 'MT-Bench'}"
    stages = {"released": f"Ready-made weights\n{here}", "retrained": f"Retrained\n{here}"}
    return Table(
        f"Acceptance length, at temperatures {temperatures} where measured here",
        ["Recipe", f"As reported\n{TARGET}, MT-Bench", *stages.values()],
        [
            [
                recipe,
                reported(recipe) or _MISSING,
                *("\n".join(own.get(stage, ["not measured"])) for stage in stages),
            ]
            for recipe, own in cells.items()
        ],
    )


def _by_task(results: "StudyResults", temperatures: str) -> Table:
    rows = results.rows(temperatures=temperatures)
    lengths = {(row.task, row.drafter, row.budget): row for row in rows}
    keys = sorted(dict.fromkeys((row.drafter, row.budget) for row in rows), key=lambda key: key[1])

    def cell(row: "AcceptanceRow") -> str:
        is_top = row.against_best is None or row.against_best.tie
        return f"{row.acceptance_length:.2f}{'*' * is_top}"

    return Table(
        "Acceptance length by task. * marks the most at a budget, and its ties",
        ["Task", "Entropy", "Looping", *(f"{name} at {budget}" for name, budget in keys)],
        [
            [
                task,
                _figure(own.entropy if own else None),
                f"{own.looping}/{own.prompts}" if own else _MISSING,
                *(cell(lengths[task, *key]) for key in keys),
            ]
            for task in dict.fromkeys(row.task for row in rows)
            for own in [results.tasks.get(task)]
        ],
    )


def _details(title: str, rows: Sequence["AcceptanceRow"], columns: dict[str, str]) -> Table:
    return Table(
        title,
        ["Drafter", "Budget", *columns.values()],
        [
            [row.drafter, str(row.budget), *(_figure(figures[key]) for key in columns)]
            for row in rows
            for figures in [vars(row) | vars(row.definitions)]
        ],
    )


def _conditions(results: "StudyResults") -> Table:
    drafters = results.drafters
    names = list(dict.fromkeys(name for own in drafters.values() for name in own.conditions))
    return Table(
        "How each drafter was trained",
        ["Drafter", "Seeds", *(name.capitalize() for name in names)],
        [
            [name, str(own.seeds), *(str(own.conditions.get(key, _MISSING)) for key in names)]
            for name, own in drafters.items()
        ],
    )


def tables(results: "StudyResults", plan: "Plan") -> dict[str, Any]:
    """For the page. Those that may be wide come in parts."""
    rows = results.rows(plan.task, plan.temperatures)
    why = {
        "acceptance_length": "Acceptance length",
        "without_loops": "Without answers that loop",
        "entropy_accepted": "Entropy where accepted",
        "entropy_ending": "Entropy where a round ends",
    }
    definitions = {
        "acceptance_length": "Ours, DeepSpec, vLLM",
        "with_prefill_token": "The paper, SGLang",
        "mean_of_answers": "z-lab",
        "at_every_anchor": "Training logs",
    }
    return {
        "choices": _in_parts(choices(plan)),
        "break_even": break_even(plan),
        "rounds": _rounds(plan.planner.model.timings),
        "live": _live(results.live),
        "stages": _stages(results, plan.temperatures),
        "rankings": list(rankings(results, plan.task)),
        "by_task": _in_parts(_by_task(results, plan.temperatures)),
        "why": _details("Loops and entropy", rows, why),
        "definitions": _details("The same rounds, by others' definitions", rows, definitions),
        "conditions": _in_parts(_conditions(results)),
        "seed_noise": rows[0].seed_noise,
    }
