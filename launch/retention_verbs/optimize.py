"""Fits timeouts (TTLs) to a log, proves them best on it, and replays them on held-out time.

With no --grouping, one is chosen on the time before the test window. With --grouping, --policy
and --timeouts all given, this solves exactly the problem of arXiv 2610.02766. With a --capacity
and no other goal, the timeouts are fitted to a pool of that size.
"""

import dataclasses
from typing import TYPE_CHECKING

from retention.settings import Settings
from specjax.io.options import option

from .. import console
from . import _pool_views, _views
from ._logs import Log

if TYPE_CHECKING:
    from retention.solve.result import Result


@dataclasses.dataclass(frozen=True)
class Options:
    log: Log
    settings: Settings
    output: str | None = option(None, "Saves the profile to this JSON file.")
    json: bool = option(False, "Prints the result as JSON.")


def solve(log: Log, settings: Settings) -> "Result":
    from retention.solve.optimizer import optimize

    trace = log.read()
    with console.progress() as progress:
        return optimize(trace, progress=progress, settings=settings)


def run(options: Options) -> None:
    options.log.spare({"output": options.output}, prefill_curve=options.settings.prefill_curve)
    result = solve(options.log, options.settings)
    if options.output:
        result.profile.save(options.output)
        console.note(f"Saved the profile to {options.output}.")
    if options.json:
        console.print_json(result.to_json())
        return
    _views.say(_views.about(result.trace, notes=False))
    if result.trials:
        _views.trial_table(result).show()
    _views.timeout_table(result.profile, _views.heading(result)).show()
    for table in (*_views.result_tables(result), *_views.operators_tables(result)):
        table.show()
    if result.eviction:
        _pool_views.option_table(result.eviction).show()
    _views.say(_views.proof(result))
    _views.say([*result.advice(), _views.scope(result)])
