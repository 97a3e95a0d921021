"""A fixed pool's result as tables of text, the same for the terminal and for the page."""

from typing import TYPE_CHECKING

from retention.quantities import amount

from ..console import Table
from ._views import TTFT_COLUMNS, ttft_cells

if TYPE_CHECKING:
    from retention.solve.pool_result import Option, PoolResult


def _cells(option: "Option") -> dict[str, str]:
    cells = {"": option.title, "Hit rate": f"{option.hit_rate:.2%}"}
    if option.token_hit_rate is not None:
        cells["Of prompt tokens"] = f"{option.token_hit_rate:.2%}"
    if option.ttft:
        cells |= zip(TTFT_COLUMNS, ttft_cells(option.ttft), strict=True)
    if option.monthly_cost:
        cells["Cost of a month"] = amount(option.monthly_cost.total)
    return cells


def option_table(result: "PoolResult") -> Table:
    rows = [_cells(option) for option in result.options().values()]
    title = f"In {result.place}, warm, on the {list(result.spans)[-1]} window"
    return Table(title, list(rows[0]), [list(row.values()) for row in rows])


def routing_table(result: "PoolResult") -> Table:
    from retention.solve.pool_result import ROUTINGS

    rows = [
        [
            ROUTINGS[routing] + (" (yours)" if routing == result.settings.routing else ""),
            f"{trial.lru.hit_rate:.2%}",
            f"{trial.outcome.hit_rate:.2%}",
            f"{trial.busiest:.2f}",
        ]
        for routing, trial in result.routings.items()
    ]
    columns = ["Routing", "LRU", "The policy, refitted", "Busiest replica, over the mean"]
    return Table("Hit rates by routing", columns, rows)


def trial_table(result: "PoolResult") -> Table:
    from retention.solve.pool_result import TITLES

    rows = [
        [TITLES[kind], f"{rate:.2%}", "chosen" if kind == result.policy else ""]
        for kind, rate in result.trials.items()
    ]
    return Table("Policies tried before the test window", ["Evict by", "Hit rate", ""], rows)
