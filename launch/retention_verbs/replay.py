"""Scores a saved profile, one timeout, LRU or FIFO on a log.

With neither --profile nor --timeout, nothing expires: that is the most that any cache could hit,
or, with a --capacity, plain LRU or FIFO. Unless --split is given, the whole log is one window.
"""

import dataclasses
from typing import Literal

from retention.profile import Profile
from retention.quantities import exact
from retention.settings import DEFAULT_PRICE, Evaluation, as_json
from specjax.io.documents import Format, provenance
from specjax.io.errors import require
from specjax.io.options import option

from .. import console
from . import _views
from ._logs import Log

_FORMAT = Format("retention replay", 1)


@dataclasses.dataclass(frozen=True)
class Options:
    log: Log
    evaluation: Evaluation
    profile: str | None = option(None, "A profile that `optimize --output` saved.")
    timeout: str | None = option(None, "One timeout for all blocks, in seconds.")
    eviction: Literal["lru", "fifo"] | None = option(None, "What makes room at --capacity: lru.")
    tails_first: bool = option(True, "Evict a request's last blocks first, as engines do.")
    price: str | None = option(None, "The λ for utility. Unset, the profile's, or 0.001.")
    json: bool = option(False, "Prints the result as JSON.")


def run(options: Options) -> None:
    from retention.simulate.evaluation import capacity_of, replay
    from retention.traces.trace import spans

    require(not (options.profile and options.timeout), "Give --profile or --timeout, not both.")
    profile = Profile.load(options.profile) if options.profile else None
    profile = Profile.single(options.timeout) if options.timeout is not None else profile
    price = profile.price if profile else DEFAULT_PRICE
    price = price if options.price is None else exact(options.price, "--price")
    trace, evaluation = options.log.read(), options.evaluation
    capacity = capacity_of(evaluation, trace.source)
    require(bool(capacity or not options.eviction), "--eviction needs a --capacity.")
    cuts = spans(trace, evaluation.split or "none")
    outcomes = {
        name if len(cuts) > 1 else "all": replay(
            trace.window(*span, warm=evaluation.warm),
            profile,
            capacity=capacity,
            eviction=options.eviction or "lru",
            tails_first=options.tails_first,
        )
        for name, span in cuts.items()
    }
    units = price, trace.source.block_bytes
    if options.json:
        figures = {name: outcome.to_json(*units) for name, outcome in outcomes.items()}
        rules = {
            "capacity": capacity,
            "eviction": options.eviction,
            "tails_first": options.tails_first,
        }
        asked = {"timeouts": profile and profile.timeouts, "price": float(price)}
        context = {"trace": trace.to_json(), "settings": as_json(evaluation) | rules}
        console.print_json(_FORMAT.stamp(asked | figures | context | provenance()))
        return
    _views.say(_views.about(trace))
    if profile:
        _views.timeout_table(profile, "").show()
    table = _views.outcome_table(f"Replayed at λ = {float(price):.6g}", outcomes, *units)
    counts = [
        [f"{o.hits:,}", f"{o.raw_hits:,}", _views.amount(o.block_seconds)]
        for o in outcomes.values()
    ]
    rows = [row + more for row, more in zip(table.rows, counts, strict=True)]
    _views.Table(
        table.title, [*table.columns, "Usable hits", "Raw hits", "Block-seconds"], rows
    ).show()
