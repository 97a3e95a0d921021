"""Finds the eviction policy that hits most in a fixed pool, beside LRU and Belady's ceiling.

The candidates are LRU, deadlines from the optimal timeouts (TTLs), and an index of expected hits.
One is chosen before the test window, and replayed there in a pool that earlier traffic has warmed.
With --replicas, it also compares the ways of routing requests among them.
"""

import dataclasses

from retention.settings import PoolSettings
from specjax.io.files import write_text
from specjax.io.options import option

from .. import console
from . import _pool_views, _views
from ._logs import Log


@dataclasses.dataclass(frozen=True)
class Options:
    log: Log
    settings: PoolSettings
    output: str | None = option(None, "Saves the profile to this JSON file.")
    report: str | None = option(None, "Also draws the result as this self-contained HTML page.")
    json: bool = option(False, "Prints the result as JSON.")


def run(options: Options) -> None:
    from retention.solve.pooling import optimize_pool

    options.log.spare(
        {"output": options.output, "report": options.report},
        prefill_curve=options.settings.prefill_curve,
    )
    trace = options.log.read()
    with console.progress() as progress:
        result = optimize_pool(trace, progress=progress, settings=options.settings)
    if options.output:
        result.profile.save(options.output)
        console.note(f"Saved the profile to {options.output}.")
    if options.report:
        from ._page import page

        write_text(options.report, page(result))
        console.note(f"Wrote {options.report}.")
    if options.json:
        console.print_json(result.to_json())
        return
    _views.say(_views.about(trace, notes=False))
    if result.trials:
        _pool_views.trial_table(result).show()
    _pool_views.option_table(result).show()
    if result.routings:
        _pool_views.routing_table(result).show()
    _views.say([*result.advice(), _views.scope(result)])
