"""Finds the eviction policy that hits most in a fixed pool, beside LRU and Belady's ceiling.

The candidates are LRU, deadlines from the optimal timeouts (TTLs), and an index of expected hits.
One is chosen before the test window, and replayed there in a pool that earlier traffic has warmed.
"""

import dataclasses

from retention.quantities import memory
from retention.settings import PoolSettings
from specjax.io.options import option

from .. import console
from ..console import Table
from . import _views
from ._logs import Log


@dataclasses.dataclass(frozen=True)
class Options:
    log: Log
    settings: PoolSettings
    output: str | None = option(None, "Saves the profile to this JSON file.")
    json: bool = option(False, "Prints the result as JSON.")


def run(options: Options) -> None:
    from retention.solve.pooling import TITLES, optimize_pool

    options.log.spare(options.output)
    trace = options.log.read()
    with console.progress() as progress:
        result = optimize_pool(trace, progress=progress, settings=options.settings)
    if options.output:
        result.profile.save(options.output)
        console.note(f"Saved the profile to {options.output}.")
    if options.json:
        console.print_json(result.to_json())
        return
    _views.say(_views.about(trace, notes=False))
    if result.trials:
        rows = [
            [TITLES[kind], f"{rate:.2%}", "chosen" if kind == result.policy else ""]
            for kind, rate in result.trials.items()
        ]
        Table("Policies tried before the test window", ["Evict by", "Hit rate", ""], rows).show()
    outcomes = {"LRU": result.lru, TITLES[result.policy]: result.outcome, "Belady": result.belady}
    rows = [[name, f"{own.hits:,}", f"{own.hit_rate:.2%}"] for name, own in outcomes.items()]
    size = memory(result.table.capacity, trace.source.block_bytes)
    title = f"A pool of {size}, on the {list(result.spans)[-1]} window"
    Table(title, ["Evict by", "Hits", "Hit rate"], rows).show()
    _views.say([*result.advice(), _views.SCOPE])
