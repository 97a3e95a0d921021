"""Does what `optimize` does, and draws it as one self-contained HTML page."""

import dataclasses
import math
from typing import TYPE_CHECKING

from retention.quantities import duration
from retention.settings import Settings
from specjax.io.documents import provenance
from specjax.io.files import write_text
from specjax.io.options import option

from .. import console, pages
from . import _views
from ._logs import Log
from .optimize import solve

if TYPE_CHECKING:
    from retention.solve.result import Result


@dataclasses.dataclass(frozen=True)
class Options:
    log: Log
    settings: Settings
    output: str = option("retention_report.html", "Where to write the page.")
    save_profile: str | None = option(None, "Also saves the profile to this JSON file.")
    json: bool = option(False, "Prints the result as JSON.")


def run(options: Options) -> None:
    result = solve(options.log, options.settings)
    write_text(options.output, page(result))
    if options.save_profile:
        result.profile.save(options.save_profile)
    if options.json:
        console.print_json(result.to_json() | {"page": options.output})
    else:
        _views.say(_views.about(result.trace))
        _views.say(result.advice())
    console.note(f"Wrote {options.output}.")


def page(result: "Result") -> str:
    from retention import plots
    from retention.description import describe
    from retention.solve.curves import held_out_curves
    from specjax.io.figures import to_svg

    ours, size = result.windows[result.judged_on], result.trace.source.block_bytes
    description = describe(result.trace)
    curves = {
        name: [(outcome.mean_blocks, outcome.hit_rate) for outcome in outcomes]
        for name, outcomes in held_out_curves(result).items()
    }
    figures = {
        "frontier": plots.hits_against_memory(
            {"": curves}, size, (ours.mean_blocks, ours.hit_rate)
        ),
        "ages": plots.reuse_ages(description["ages"]),
        "occupancy": plots.occupancy(
            {"One timeout": result.single_outcome, "This profile": ours}, size
        ),
    }
    longest = math.log1p(max(result.timeouts)) or 1
    return pages.render(
        "retention_report.html",
        result=result,
        ours=ours,
        description=description,
        figures={name: to_svg(figure) for name, figure in figures.items()},
        timeouts=[
            (name, duration(timeout), math.log1p(timeout) / longest)
            for name, timeout in _views.timeouts(result.profile)
        ],
        views=_views,
        made=provenance(),
    )
