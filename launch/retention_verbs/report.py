"""Does what `optimize` does, and draws it as one self-contained HTML page."""

import dataclasses
import math
from typing import TYPE_CHECKING

from retention.quantities import amount, duration, memory
from retention.settings import Settings
from specjax.io.documents import provenance
from specjax.io.files import write_text
from specjax.io.options import option

from .. import console, pages
from . import _views
from ._logs import Log
from .optimize import solve

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from retention.solve.result import Result


@dataclasses.dataclass(frozen=True)
class Options:
    log: Log
    settings: Settings
    output: str = option("retention_report.html", "Where to write the page.")
    save_profile: str | None = option(None, "Also saves the profile to this JSON file.")
    json: bool = option(False, "Prints the result as JSON.")


def run(options: Options) -> None:
    options.log.spare(options.output, options.save_profile)
    result = solve(options.log, options.settings)
    write_text(options.output, page(result))
    if options.save_profile:
        result.profile.save(options.save_profile)
    if options.json:
        console.print_json(result.to_json() | {"page": options.output})
    else:
        _views.say(_views.about(result.trace, notes=False))
        _views.say(result.advice())
    console.note(f"Wrote {options.output}.")


def _tiles(result: "Result") -> list[tuple[str, str]]:
    """The figures of the option that the advice is about, each with its caption."""
    size, costs = result.trace.source.block_bytes, result.costs()
    if result.pool and result.capped:
        tiles = [
            (memory(result.pool.capacity, size), "your pool"),
            (f"{result.capped.hit_rate:.1%}", "hit rate in it, with these timeouts"),
            (f"{result.pool.outcome.hit_rate:.1%}", "hit rate in it, with LRU alone"),
        ]
        costed = "lru_in_pool" if result.recommendation == "lru" else "timeouts_in_pool"
    else:
        running = result.running
        tiles = [
            (f"{running.hit_rate:.1%}", "hit rate, in a running cache"),
            (memory(running.mean_blocks, size), "mean memory, running"),
            (memory(running.peak_blocks, size), "peak memory, running"),
        ]
        costed = "running" if "running" in costs else "timeouts"
    if costs:
        policy = "LRU" if costed == "lru_in_pool" else "these timeouts"
        tiles.append((amount(costs[costed].total), f"cost of an hour, with {policy}"))
    return tiles


def _hits_against_memory(result: "Result") -> "Figure":
    from retention import plots
    from retention.solve.curves import held_out_curves, pool_curves

    size, ours = result.trace.source.block_bytes, result.windows[result.judged_on]
    curves: dict[str, plots.Curve]
    if result.pool:
        curves = {
            name: [(blocks, outcome.hit_rate) for blocks, outcome in outcomes.items()]
            for name, outcomes in pool_curves(result, result.pool.capacity).items()
        }
        return plots.hits_against_memory({"": curves}, size, pool=result.pool.capacity)
    curves = {
        name: [(outcome.mean_blocks, outcome.hit_rate) for outcome in outcomes]
        for name, outcomes in held_out_curves(result).items()
    }
    return plots.hits_against_memory({"": curves}, size, (ours.mean_blocks, ours.hit_rate))


def page(result: "Result") -> str:
    from retention import plots
    from retention.description import describe
    from retention.solve.advice import caveats
    from specjax.io.figures import to_svg

    description = describe(result.trace)
    held = {"One timeout": result.single_outcome, "This profile": result.windows[result.judged_on]}
    if result.pool and result.capped:
        held = {"LRU": result.pool.outcome, "These timeouts": result.capped}
    figures = {
        "frontier": _hits_against_memory(result),
        "ages": plots.reuse_ages(description.ages),
        "occupancy": plots.occupancy(held, result.trace.source.block_bytes),
    }
    longest = math.log1p(max(result.timeouts)) or 1
    return pages.render(
        "retention_report.html",
        result=result,
        tiles=_tiles(result),
        caveats=caveats(result),
        description=description,
        figures={name: to_svg(figure) for name, figure in figures.items()},
        timeouts=[
            (name, duration(timeout), math.log1p(timeout) / longest)
            for name, timeout in _views.timeouts(result.profile)
        ],
        views=_views,
        made=provenance(),
    )
