"""Scores a saved profile, one timeout (TTL), LRU or FIFO on a log.

With neither --profile nor --timeout, nothing expires: that is the most that any cache could hit,
or, with a --capacity, plain LRU or FIFO. Unless --split is given, the whole log is one window.
"""

import dataclasses

from retention.profile import Profile
from retention.quantities import amount
from retention.settings import ReplaySettings
from specjax.io.options import option

from .. import console
from . import _views
from ._logs import Log


@dataclasses.dataclass(frozen=True)
class Options:
    log: Log
    settings: ReplaySettings
    profile: str | None = option(None, "A profile that `optimize` or `pool` saved.")
    json: bool = option(False, "Prints the result as JSON.")


def run(options: Options) -> None:
    from retention.simulate.evaluation import replay_windows

    profile = Profile.load(options.profile) if options.profile else None
    found = replay_windows(options.log.read(), profile, settings=options.settings)
    if options.json:
        console.print_json(found.to_json())
        return
    _views.say(_views.about(found.trace))
    if found.profile and not found.profile.eviction:
        _views.timeout_table(found.profile, "").show()
    title = f"Replayed at λ = {float(found.price):.6g}"
    table = _views.outcome_table(title, found.windows, found.price, found.trace.source.block_bytes)
    counts = [
        [f"{outcome.hits:,}", f"{outcome.raw_hits:,}", amount(outcome.block_seconds)]
        for outcome in found.windows.values()
    ]
    rows = [row + more for row, more in zip(table.rows, counts, strict=True)]
    console.Table(title, [*table.columns, "Usable hits", "Raw hits", "Block-seconds"], rows).show()
    if found.notes:
        _views.say(found.notes)
