"""Finds the best profile at every price: the exact frontier of hits against memory.

Both the unrestricted and the ordered frontier are found, unless --policy names one. Each point is
the optimum on training time from its price up to the price of the point before. For a budget or a
hit rate, the best single profile is set beside the bound that mixing two points gives.
"""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

from retention.quantities import amount
from retention.settings import FrontierSettings
from specjax.io.options import option

from .. import console
from . import _views
from ._logs import Log

if TYPE_CHECKING:
    from retention.solve.frontiers import FrontierRow, FrontierTables
    from retention.solve.goals import Answer

_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "price": ("From λ", "{:.4g}".format),
    "hit_rate": ("Hit rate", "{:.2%}".format),
    "mean_blocks": ("Mean blocks", amount),
    "mean_gib": ("Mean GiB", amount),
    "test_hit_rate": ("Test hit rate", "{:.2%}".format),
    "test_mean_blocks": ("Test mean blocks", amount),
}


@dataclasses.dataclass(frozen=True)
class Options:
    log: Log
    settings: FrontierSettings
    output: str | None = option(None, "Writes every point, with its timeouts, to this CSV file.")
    plot: str | None = option(None, "Draws the frontier in this PNG, SVG or PDF file.")
    json: bool = option(False, "Prints every point as JSON.")


def run(options: Options) -> None:
    from retention.solve.frontiers import tabulate_frontiers

    options.log.spare({"output": options.output, "plot": options.plot})
    found = tabulate_frontiers(options.log.read(), settings=options.settings)
    if options.output:
        found.save_csv(options.output)
    if options.plot:
        _draw(found, options.plot)
    if options.json:
        console.print_json(found.to_json())
        return
    _views.say(_views.about(found.trace))
    for policy, rows in found.rows.items():
        _show_rows(f"{found.grouping.title}, {policy}", rows)
        if policy in found.best_single:
            _show_best(*found.best_single[policy])


def _draw(found: "FrontierTables", path: str) -> None:
    from retention import plots
    from specjax.io import figures

    curves: dict[str, plots.Curve] = {
        policy: [(row.mean_blocks, row.hit_rate) for row in rows]
        for policy, rows in found.rows.items()
    }
    size = found.trace.source.block_bytes
    figures.save(plots.hits_against_memory({"Training time": curves}, size), path)


def _show_rows(title: str, rows: "list[FrontierRow]") -> None:
    shown = [row.figures() for row in rows if row.replayed]
    columns = {key: column for key, column in _COLUMNS.items() if key in rows[-1].figures()}
    console.print_table(
        [heading for heading, _ in columns.values()],
        [[write(row[key]) for key, (_, write) in columns.items()] for row in shown],
        title=f"{title}: {len(shown)} of {len(rows)} points (--output writes all)",
        labels=0,
    )


def _show_best(row: "FrontierRow", answer: "Answer") -> None:
    point, bound = answer.point, answer.mixture
    assert bound is not None
    _views.say(
        [
            f"Best single profile: {float(point.reward):,.0f} hits ({row.hit_rate:.2%}) for "
            f"{float(point.block_seconds):,.0f} block-seconds; integer gap {answer.gap:.3g}.",
            f"Mixture bound: {float(bound.reward):,.1f} hits for "
            f"{float(bound.block_seconds):,.0f} block-seconds, at λ = {float(answer.price):.4g}.",
        ]
    )
