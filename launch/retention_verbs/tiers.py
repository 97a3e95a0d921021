"""Fits timeouts (TTLs) for GPU, host and disk together, and says how much of each to buy.

A block is held in the first tier whose timeout it has not passed. Give each tier's price and the
reward for a hit in it, fastest first. --memory_costs and --prefill_cost put the answer in money.
"""

import dataclasses
from typing import TYPE_CHECKING

from retention.quantities import duration, memory
from retention.settings import TierSettings
from specjax.io.options import option

from .. import console
from ..console import Table
from . import _views
from ._logs import Log

if TYPE_CHECKING:
    from retention.solve.tier_result import TierResult

_COSTED = {
    "no_cache": "no cache",
    "timeouts": "these timeouts, billed by use",
    "lru": "LRU, billed by use",
    "timeouts_bought": "these timeouts, each tier bought for its peak",
    "lru_bought": "LRU, each tier bought whole",
}
_TIMED = {"no_cache": "no cache", "timeouts": "these timeouts", "lru": "LRU at its best sizes"}


@dataclasses.dataclass(frozen=True)
class Options:
    log: Log
    settings: TierSettings
    output: str | None = option(None, "Saves the profile to this JSON file.")
    json: bool = option(False, "Prints the result as JSON.")


def run(options: Options) -> None:
    from retention.solve.tiering import optimize_tiers

    options.log.spare({"output": options.output}, prefill_curve=options.settings.prefill_curve)
    trace = options.log.read()
    with console.progress() as progress:
        result = optimize_tiers(trace, progress=progress, settings=options.settings)
    if options.output:
        result.profile.save(options.output)
        console.note(f"Saved the profile to {options.output}.")
    if options.json:
        console.print_json(result.to_json())
        return
    _views.say(_views.about(trace, notes=False))
    for table in (_timeouts(result), _windows(result), _sizes(result)):
        table.show()
    if costs := result.monthly_costs():
        _views.cost_table("Cost of a month at your prices", costs, _COSTED).show()
    if ttft := result.ttft():
        _views.ttft_table(ttft, _TIMED).show()
    _views.say([_proof(result)])
    _views.say([*result.advice(), _views.scope(result)])


def _names(result: "TierResult") -> list[str]:
    return [f"Tier {number + 1}" for number in range(len(result.tiers))]


def _timeouts(result: "TierResult") -> Table:
    grouping = result.profile.grouping
    rows = [
        [name, *map(duration, timeouts)]
        for name, *timeouts in zip(grouping.names, *result.timeouts, strict=True)
    ]
    title = f"Time from a block's last use until it leaves each tier ({grouping.title})"
    return Table(title, ["Blocks", *_names(result)], rows)


def _windows(result: "TierResult") -> Table:
    outcomes = result.windows | {"running cache": result.running, "LRU, running": result.lru}
    rows = [
        [
            name,
            *(f"{own.hit_rate:.2%}" for own in outcome.by_tier),
            f"{outcome.hit_rate:.2%}",
            f"{float(outcome.utility) / max(outcome.by_tier[0].lookups, 1):.4f}",
        ]
        for name, outcome in outcomes.items()
    ]
    return Table("Hit rates, by replay", ["", *_names(result), "All", "Utility per lookup"], rows)


def _sizes(result: "TierResult") -> Table:
    sizes = {
        "these timeouts, on average": [own.mean_blocks for own in result.running.by_tier],
        "these timeouts, at the peak": result.blocks_to_buy,
        "LRU's best sizes": list(map(float, result.lru_blocks)),
    }
    block_bytes = result.trace.source.block_bytes
    rows = [[name, *(memory(size, block_bytes) for size in own)] for name, own in sizes.items()]
    return Table("Memory in a running cache", ["", *_names(result)], rows)


def _proof(result: "TierResult") -> str:
    earns = (
        "Certificate: replay on the fitted time confirms a utility of "
        f"{float(result.fitted.utility):,.3f}"
    )
    rivals = _views.rivals(result.recipe)
    if result.optimal:
        return f"{earns}, and no {rivals} earns more."
    return (
        f"{earns}. No {rivals} earns more than {float(result.optimum.utility):,.3f}; the "
        "difference is due to shrinking thin groups, or to the margin."
    )
