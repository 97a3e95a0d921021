"""A study's results and plan as tables, for the terminal, the page and the CSV."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from specjax.io.documents import Json

from ..console import Table

if TYPE_CHECKING:
    from specjax.perf.costs import Timings
    from specjax.perf.results import EvaluationRow

_MISSING = "–"


def _figure(value: float | None, style: str = ".2f") -> str:
    return _MISSING if value is None else format(value, style)


def _estimate(value: float, interval: list[float] | None, style: str = ".2f") -> str:
    spread = f" ({interval[0]:{style}} to {interval[1]:{style}})" if interval else ""
    return f"{value:{style}}{spread}"


def speedup(value: float, interval: Sequence[float] | None) -> str:
    """A gain or a loss inside its interval is a tie."""
    if not interval:
        return f"{value:.2f}×"
    low, high = interval
    return f"{'tie: ' * (low <= 1 <= high)}{value:.2f}× ({low:.2f} to {high:.2f})"


def speedup_heading(rows: Iterable["EvaluationRow"]) -> str:
    return "Speed-up" + " (95%)" * any(row.speedup_interval for row in rows if row.budget != 1)


def _rows(results: Json, task: str, temperatures: str | None = None) -> list[Json]:
    rows = (row for row in results["acceptance"] if row["task"] == task)
    return [row for row in rows if temperatures in (None, row["temperatures"])]


def _verdict(row: Json) -> list[str]:
    against = row["against"].get(row["best"])
    if against is None:
        return ["the most", ""]
    interval = against["interval"] and [bound - 1 for bound in against["interval"]]
    gap = _estimate(against["ratio"] - 1, interval, "+.1%")
    return [f"tie: {gap}" if against["tie"] else gap, ", ".join(against["differs"])]


def rankings(results: Json, task: str) -> Iterator[Table]:
    def setting(row: Json) -> tuple[str, int]:
        return row["temperatures"], row["budget"]

    rows = sorted(_rows(results, task), key=lambda r: (setting(r), -r["acceptance_length"]))
    for (temperatures, budget), own in itertools.groupby(rows, setting):
        yield Table(
            f"Acceptance at budget {budget}, temperatures {temperatures}",
            [
                "Drafter",
                "Tokens a round (95%)",
                "Against the first",
                "Differs from it in",
                "Parameters",
                "Training FLOPs",
            ],
            [
                [
                    row["drafter"],
                    _estimate(row["acceptance_length"], row["interval"]),
                    *_verdict(row),
                    f"{drafter['parameters'] / 1e6:,.1f} M",
                    _figure(drafter["training_flops"], ".1e"),
                ]
                for row in own
                for drafter in [results["drafters"][row["drafter"]]]
            ],
        )


def choices(plan: Json) -> Table:
    def cell(choice: Json) -> str:
        best = f"{choice['drafter']} at {choice['budget']}: {choice['speedup']:.2f}×"
        return best if choice["budget"] > 1 else "plain"

    loads = sorted({choice["concurrency"] for choice in plan["choices"]})
    return Table(
        "The fastest drafter and budget, by requests at a time (predicted)",
        ["Task", *map(str, loads), "Pays up to"],
        [
            [task, *(cell(c) for c in plan["choices"] if c["task"] == task), str(last or "never")]
            for task, last in plan["pays_up_to"].items()
        ],
    )


def break_even(plan: Json) -> Table:
    return Table(
        "What a drafter must accept to break even",
        ["Drafter", "Budget", "At once", "Round, ms", "Tokens a round", "Needed to match plain",
         "Quickest drafter", "Gain over it", "Gain needed"],
        [
            [
                *(str(row[key]) for key in ("drafter", "budget", "concurrency")),
                *(_figure(row[key]) for key in ("round_ms", "acceptance_length", "to_match_plain")),
                row["quickest"],
                *(_figure(row[key], "+.1%") for key in ("gain", "gain_needed")),
            ]
            for row in plan["break_even"]
        ],
    )  # fmt: skip


def _rounds(timings: "Timings") -> Table:
    rows = []
    for step in sorted(timings.steps, key=lambda step: step.concurrency):
        parts = (step.draft_ms, step.verify_ms)
        other = None if None in parts else max(0, step.round_ms - sum(filter(None, parts)))
        times = (_figure(ms) for ms in (*parts, other, step.round_ms))
        rows.append([step.drafter, str(step.budget), str(step.concurrency), *times])
    columns = ["Drafter", "Budget", "At once", "Draft", "Verify", "Other", "Round"]
    return Table("Milliseconds a round, as timed", columns, rows)


def _live(results: Json) -> Table:
    return Table(
        "Live decoding of the mixed test prompts",
        [
            "Drafter",
            "Budget",
            "At once",
            "Tokens/s",
            "Predicted",
            "Speed-up (95%)",
            "First token, s",
            "Each later, ms",
        ],
        [
            [
                *(str(row[key]) for key in ("drafter", "budget", "concurrency")),
                *(
                    _figure(row[key], ".1f")
                    for key in ("tokens_per_second", "predicted_tokens_per_second")
                ),
                _estimate(row["speedup"], row["speedup_interval"] if row["budget"] > 1 else None),
                _figure(row["first_token_seconds"]),
                _figure(row["seconds_per_token"] and 1e3 * row["seconds_per_token"], ".1f"),
            ]
            for row in results["live"]
        ],
    )


def _stages(results: Json, temperatures: str) -> Table:
    from specjax.study.reported import REPORTED, TARGET

    task = "mt-bench" if _rows(results, "mt-bench") else "all"  # The papers' common ground.
    cells: dict[str, dict[str, list[str]]] = {}
    for row in _rows(results, task, temperatures):
        drafter = results["drafters"][row["drafter"]]
        length = _estimate(row["acceptance_length"], row["interval"])
        own = cells.setdefault(drafter["recipe"] or row["drafter"], {})
        own.setdefault(drafter["stage"], []).append(
            f"{length}: {row['drafter']}, budget {row['budget']}"
        )
    here = f"{results['target']['name']}, {'all tasks' if task == 'all' else 'MT-Bench'}"
    return Table(
        f"Tokens a round, temperatures {temperatures} where measured here",
        [
            "Recipe",
            f"As reported\n{TARGET}, MT-Bench",
            f"Ready-made weights\n{here}",
            f"Retrained\n{here}",
        ],
        [
            [
                recipe,
                "\n".join(
                    f"{r.mt_bench:.2f}: {r.conditions} ({r.source})"
                    for r in REPORTED
                    if r.recipe == recipe
                )
                or _MISSING,
                *(
                    "\n".join(own.get(stage, ["not measured"]))
                    for stage in ("released", "retrained")
                ),
            ]
            for recipe, own in cells.items()
        ],
    )


def _by_task(results: Json, temperatures: str) -> Table:
    rows = [row for row in results["acceptance"] if row["temperatures"] == temperatures]
    lengths = {(r["task"], r["drafter"], r["budget"]): r for r in rows}
    keys = list(dict.fromkeys((row["drafter"], row["budget"]) for row in rows))

    def cell(row: Json) -> str:
        is_top = row["against"].get(row["best"], {"tie": True})["tie"]
        return f"{row['acceptance_length']:.2f}{'*' * is_top}"

    return Table(
        "Tokens a round by task. * marks the most at a budget, and its ties",
        ["Task", "Entropy", "Looping", *(f"{name} at {budget}" for name, budget in keys)],
        [
            [
                task,
                _figure(own and own["entropy"]),
                f"{own['looping']}/{own['prompts']}" if own else _MISSING,
                *(cell(lengths[task, *key]) for key in keys),
            ]
            for task in dict.fromkeys(row["task"] for row in rows)
            for own in [results["tasks"].get(task)]
        ],
    )


def _details(title: str, rows: list[Json], columns: dict[str, str]) -> Table:
    return Table(
        title,
        ["Drafter", "Budget", *columns.values()],
        [
            [
                row["drafter"],
                str(row["budget"]),
                *(_figure((row | row["definitions"])[key]) for key in columns),
            ]
            for row in rows
        ],
    )


def _conditions(results: Json) -> Table:
    drafters = results["drafters"]
    names = list(dict.fromkeys(name for own in drafters.values() for name in own["conditions"]))
    return Table(
        "How each drafter was trained",
        ["Drafter", "Seeds", *(name.capitalize() for name in names)],
        [
            [name, str(own["seeds"]), *(str(own["conditions"].get(key, _MISSING)) for key in names)]
            for name, own in drafters.items()
        ],
    )


def tables(results: Json, plan: Json, timings: "Timings") -> Json:
    pair = plan["temperatures"]
    rows = _rows(results, plan["task"], pair)
    why = {
        "acceptance_length": "Tokens a round",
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
        "choices": choices(plan),
        "break_even": break_even(plan),
        "rounds": _rounds(timings),
        "live": _live(results),
        "stages": _stages(results, pair),
        "rankings": list(rankings(results, plan["task"])),
        "by_task": _by_task(results, pair),
        "why": _details("Loops and entropy", rows, why),
        "definitions": _details("The same rounds, by others' definitions", rows, definitions),
        "conditions": _conditions(results),
        "seed_noise": rows[0]["seed_noise"],
    }


def flat(results: Json) -> list[Json]:
    """A row of the CSV for each drafter, budget, pair of temperatures and task."""
    rows = []
    for row in results["acceptance"]:
        drafter, against = results["drafters"][row["drafter"]], row["against"].get(row["best"], {})
        low, high = row["interval"] or (None, None)
        scalars = {
            k: v for k, v in row.items() if not isinstance(v, dict | list) and k != "interval"
        }
        flattened = {
            **scalars,
            "low": low,
            "high": high,
            "over_best": against.get("ratio", 1),
            "ties_with_best": against.get("tie", True),
            "differs_from_best": "; ".join(against.get("differs", ())),
            **row["definitions"],
            **{key: drafter[key] for key in ("stage", "parameters", "training_flops")},
        }
        rows.append(
            {k: float(f"{v:.5g}") if isinstance(v, float) else v for k, v in flattened.items()}
        )
    return rows
