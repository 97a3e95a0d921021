"""The first screen of a report: what to do, what it gains, and what it costs."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from specjax.io.files import PathLike, write_text
from specjax.io.options import at_least, option
from specjax.io.progress import duration

from .. import pages
from ..console import Table
from . import speeds, views

if TYPE_CHECKING:
    from specjax.perf.results import LocalEvaluation
    from specjax.perf.serving_results import ServedEvaluation
    from specjax.perf.verdict import Saving, Verdict
    from specjax.plan.results import Plan
    from specjax.plan.study_results import StudyResults


@dataclasses.dataclass(frozen=True)
class Costs:
    price_per_hour: float | None = option(None, "The machine's price, to say what a drafter saves.")
    training_minutes: float = option(
        0.0, "What a trained drafter and its corpus took on it, to say when that has paid back."
    )

    def __post_init__(self) -> None:
        at_least(0, self, "price_per_hour", "training_minutes")


class Tile(NamedTuple):
    figure: str
    label: str


@dataclasses.dataclass(frozen=True)
class Decision:
    subject: str
    advice: Sequence[str]  # The first sentence is the headline.
    tiles: Sequence[Tile]
    waits: Table
    machine: str
    commands: Sequence[tuple[str, str]] = ()  # Each a sentence, and the shell's lines.


def _money(amount: float) -> str:
    return f"{amount:,.2f}" if amount >= 0.1 else f"{amount:.2g}"


def machine(hardware: Mapping[str, Any]) -> str:
    device, count = hardware.get("device", "cpu"), hardware.get("devices", 1)
    cpu = f"{hardware['cores']} cores of {hardware['cpu']}"
    return cpu if device.lower().startswith("cpu") else f"{count} × {device}, beside {cpu}"


def gain_tile(speedup: float, interval: Sequence[float] | None, basis: str = "end to end") -> Tile:
    spread = "; interval {:.2f} to {:.2f}".format(*interval) if interval else ""
    return Tile(f"{speedup:.2f}×", f"the speed of plain decoding, {basis}{spread}")


def _training_tiles(drafter: str, minutes: float) -> Iterator[Tile]:
    from specjax.perf.verdict import took_training

    if minutes and took_training(drafter):
        yield Tile(duration(60 * minutes), "went into its training")


def _in_brief(waits: Table) -> Table:
    """Of one concurrency, and narrow enough for a phone."""
    rows = [
        ["Plain decoding" if name == "none" else name + f", budget {size}" * bool(size), *times]
        for name, size, _, *times in waits.rows
    ]
    return Table(waits.title, ["", *waits.columns[3:5]], [row[:3] for row in rows])


def saving_tiles(saving: "Saving") -> Iterator[Tile]:
    yield Tile(
        _money(saving.saving),
        f"saved on each million output tokens, of plain decoding's {_money(saving.plain_cost)}, at "
        f"{saving.price_per_hour:g} an hour",
    )
    if saving.training_cost:
        yield Tile(
            duration(3600 * saving.payback_hours),
            f"of busy serving, or {saving.payback_tokens:,.0f} tokens, pay back the "
            f"{_money(saving.training_cost)} that training cost",
        )


def _tiles(verdict: "Verdict", rows: Sequence[Any], training_minutes: float) -> list[Tile]:
    """`rows` are plain decoding's and the chosen drafter's."""
    if verdict.drafter == "none":
        return []
    chosen = rows[-1]
    plain = chosen.tokens_per_second / chosen.speedup
    return [
        gain_tile(verdict.speedup, verdict.speedup_interval),
        Tile(f"{chosen.tokens_per_second:.0f}", f"tokens a second, from {plain:.0f}"),
        *_training_tiles(verdict.drafter, training_minutes),
        *(saving_tiles(verdict.saving) if verdict.saving else ()),
    ]


def _compared(verdict: "Verdict", rows: Sequence[Any]) -> list[Any]:
    """The row of plain decoding, if there is one, and that of the verdict's drafter."""
    at_load = [row for row in rows if row.concurrency == verdict.concurrency]
    plain = [row for row in at_load if row.drafter == "none"][:1]
    if verdict.drafter == "none":
        return plain
    chosen = (verdict.drafter, verdict.budget)
    return plain + [row for row in at_load if (row.drafter, row.budget) == chosen]


def of_evaluation(
    evaluation: "LocalEvaluation", verdict: "Verdict", training_minutes: float = 0
) -> Decision:
    rows = _compared(verdict, [*evaluation.plain, *evaluation.pooled])
    return Decision(
        f"{evaluation.target.name} in specjax's loop, on {rows[0].prompts} prompts",
        verdict.advice,
        _tiles(verdict, rows, training_minutes),
        _in_brief(speeds.waits(rows)),
        f"Measured on {machine(evaluation.hardware)}, in {evaluation.dtype}.",
    )


def of_servers(result: "ServedEvaluation", verdict: "Verdict", training_minutes: float) -> Decision:
    rows = _compared(verdict, result.results)
    engines = dict.fromkeys(row.engine for row in result.results if row.engine != "unknown")
    return Decision(
        f"{result.target.name} in {' and '.join(engines) or 'your server'}, on {result.prompts} "
        "prompts",
        verdict.advice,
        _tiles(verdict, rows, training_minutes),
        _in_brief(speeds.served_waits(rows)),
        "Measured by a client, which cannot see the server's hardware.",
    )


def _planned_tiles(results: "StudyResults", plan: "Plan", costs: Costs) -> Iterator[Tile]:
    from specjax.perf.verdict import saving_of
    from specjax.plan.advice import headline_choice

    if not plan.pays_up_to[plan.task]:
        return
    best = headline_choice(plan.planner, plan.task, plan.drafter)
    yield gain_tile(best.speedup, best.speedup_interval, f"predicted, {views.scope(plan)}")
    plain = best.tokens_per_second / best.speedup
    yield Tile(f"{best.tokens_per_second:.0f}", f"tokens a second, from {plain:.0f}")
    if flops := results.drafters[plan.drafter].training_flops:
        yield Tile(f"{flops / 1e15:.2g} PFLOP", "of arithmetic went into its training")
    yield from _training_tiles(plan.drafter, costs.training_minutes)
    if costs.price_per_hour:
        yield from saving_tiles(saving_of(best, costs.price_per_hour, 60 * costs.training_minutes))


def of_study(results: "StudyResults", plan: "Plan", costs: Costs) -> Decision:
    lowest = min((row.concurrency for row in results.live), default=0)
    live = [
        row
        for row in results.live
        if row.drafter in ("none", plan.drafter) and row.concurrency == lowest
        if row.first_token_percentiles
    ]
    return Decision(
        f"Drafters for {results.target.name}, on the task “{plan.task}” at temperatures "
        f"{plan.temperatures}",
        plan.advice,
        list(_planned_tiles(results, plan, costs)),
        _in_brief(speeds.waits(live)),
        f"Speeds are predicted from replayed acceptance and from rounds timed on "
        f"{machine(results.hardware)}. A gain inside its interval counts as none. "
        + " ".join(plan.notes),
        list(views.commands(plan)),
    )


def show(decision: Decision) -> None:
    print(*decision.advice, sep="\n")
    for tile in decision.tiles:
        print(f"  {tile.figure} {tile.label}")
    for sentence, lines in decision.commands:
        print("", sentence, lines, sep="\n")


def write_page(
    path: PathLike, decision: Decision, tables: Sequence[Table], notes: Sequence[str] = ()
) -> None:
    page = pages.render("specjax_decision.html", decision=decision, tables=tables, notes=notes)
    write_text(path, page)
