"""The HTML report: the decision in the operator's units, and then the evidence for it."""

import math
from typing import TYPE_CHECKING, NamedTuple

from retention import plots
from retention.description import describe
from retention.quantities import HOUR, MONTH, amount, duration, memory
from retention.solve import advice
from retention.solve.curves import eviction_curves, held_out_curves, pool_curves
from retention.solve.pool_result import PoolResult
from retention.solve.result import Result
from specjax.io.documents import provenance
from specjax.io.figures import to_svg

from .. import pages
from . import _pool_views, _views

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Tile(NamedTuple):
    figure: str
    caption: str


def _pool_tiles(pool: PoolResult) -> list[Tile]:
    """The recommended option beside LRU as it is now, or LRU beside having no cache."""
    options, size = pool.options(), pool.trace.source.block_bytes
    ours, stays = options[pool.recommendation], pool.recommendation == "lru"
    rival, against = (options["no_cache"], "no cache") if stays else (options["lru"], "LRU")
    against += " as routed now" if pool.routings and not stays else ""
    if stays:
        beside = f"; the ceiling is {pool.belady.hit_rate:.1%}{pool.as_routed}"
    else:
        beside = f", against {rival.hit_rate:.1%} with {against}"
    tiles = [Tile(f"{ours.hit_rate:.1%}", f"hit rate{beside}")]
    if pool.larger_lru and pool.recommendation == "policy":
        spared = (pool.larger_lru.capacity - pool.table.capacity) * pool.settings.replicas
        tiles.append(Tile(memory(spared, size), "more memory would give LRU the same hits"))
    if ours.ttft and rival.ttft:
        caption = f"mean TTFT, against {duration(rival.ttft.mean, 3)} with {against}"
        tiles.append(Tile(duration(ours.ttft.mean, 3), caption))
    if ours.monthly_cost and rival.monthly_cost:
        tiles.append(_saving(rival.monthly_cost.total - ours.monthly_cost.total, against))
    return tiles


def _saving(monthly: float, against: str) -> Tile:
    return Tile(
        amount(abs(monthly)), f"{'saved' if monthly >= 0 else 'lost'} a month, against {against}"
    )


def _timeout_tiles(result: Result) -> list[Tile]:
    """The figures of the option that the advice is about. Memory is that of a running cache."""
    size, options = result.trace.source.block_bytes, result.options()
    if result.pool and result.capped:
        option = "lru_in_pool" if result.recommendation == "lru" else "timeouts_in_pool"
        tiles = [
            Tile(memory(result.pool.capacity, size), "your pool"),
            Tile(f"{result.capped.hit_rate:.1%}", "hit rate in it, with these timeouts"),
            Tile(f"{result.pool.outcome.hit_rate:.1%}", "hit rate in it, with LRU alone"),
        ]
    else:
        option, running = "running" if "running" in options else "timeouts", result.running
        mean = memory(running.mean_blocks, size)
        tiles = [
            Tile(
                memory(running.peak_blocks, size), f"at a running cache's peak; {mean} on average"
            ),
            Tile(f"{running.hit_rate:.1%}", "hit rate in it, with these timeouts"),
        ]
    if ttft := result.ttft():
        caption = f"mean TTFT, against {duration(ttft['no_cache'].mean, 3)} with no cache"
        tiles.append(Tile(duration(ttft[option].mean, 3), caption))
    if costs := result.costs():
        tiles.append(
            _saving((costs["no_cache"].total - costs[option].total) * MONTH / HOUR, "no cache")
        )
    return tiles


def _hits_against_memory(result: Result) -> "Figure":
    size, ours = result.trace.source.block_bytes, result.running
    if result.pool:
        curves = pool_curves(result, result.pool.capacity)
        return plots.hits_against_memory({"": curves}, size, pool=result.pool.capacity)
    curves = held_out_curves(result)
    return plots.hits_against_memory({"": curves}, size, (ours.mean_blocks, ours.hit_rate))


def _timeout_figures(result: Result) -> dict[str, "Figure"]:
    held = {"One timeout": result.single_outcome, "This profile": result.windows[result.judged_on]}
    if result.pool and result.capped:
        held = {"LRU": result.pool.outcome, "These timeouts": result.capped}
    return {
        "frontier": _hits_against_memory(result),
        "occupancy": plots.occupancy(held, result.trace.source.block_bytes),
    }


def _timeout_bars(result: Result) -> list[tuple[str, str, float]]:
    longest = math.log1p(max(result.timeouts)) or 1
    return [
        (name, duration(timeout), math.log1p(timeout) / longest)
        for name, timeout in _views.timeouts(result.profile)
    ]


def page(found: Result | PoolResult) -> str:
    result, pool = (found, found.eviction) if isinstance(found, Result) else (None, found)
    description = describe(found.trace)
    figures = {"ages": plots.reuse_ages(description.ages)}
    if pool:
        figures["pool"] = plots.hits_against_memory(
            {"": eviction_curves(pool)}, pool.trace.source.block_bytes, pool=pool.table.capacity
        )
    if result:
        figures |= _timeout_figures(result)
        tiles = _pool_tiles(pool) if pool and result.favours_eviction else _timeout_tiles(result)
        caveats = advice.caveats(result)
    elif pool:
        tiles, caveats = _pool_tiles(pool), pool.caveats()
    return pages.render(
        "retention_report.html",
        found=found,
        result=result,
        pool=pool,
        tiles=tiles,
        caveats=caveats,
        description=description,
        figures={name: to_svg(figure) for name, figure in figures.items()},
        timeouts=_timeout_bars(result) if result else [],
        views=_views,
        pool_views=_pool_views,
        made=provenance(),
    )
