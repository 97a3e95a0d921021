"""A result in plain sentences: what to do, the evidence, and what that rests on."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from retention.quantities import SECOND, amount, duration, memory
from retention.simulate.outcome import Gain, all_rewards
from retention.solve import goals
from retention.traces.trace import Source, Trace

if TYPE_CHECKING:
    from retention.solve.result import Result

_WORTH_SAYING = 0.05  # A share of memory.
_NOTICEABLE = 0.001  # In a hit rate that is printed.


def sentences(result: "Result") -> list[str]:
    return [
        _headline(result),
        *(_in_pool(result) if result.pool else _billed_by_use(result)),
        *_sizing(result),
        *_missed_goal(result),
        *_money(result),
        *caveats(result),
    ]


def caveats(result: "Result") -> list[str]:
    timing = result.curve.assumptions(result.judged) if result.curve else []
    money = [steady_traffic(result.judged)] if result.costs() else []
    return [*assumptions(result.trace.source, result.held_out), *money, *timing]


def steady_traffic(window: Trace) -> str:
    return f"Costs assume that traffic stays as in the last {duration(window.horizon / SECOND, 3)}."


def assumptions(source: Source, held_out: bool) -> list[str]:
    """What was assumed or left out, on which the figures rest."""
    found = list(source.notes)
    if source.format == "synthetic":
        found.append("This traffic is made up. Give --trace to read your own.")
    if source.skipped_lines:
        found.append(f"Bad lines were skipped: {source.skipped_lines:,}.")
    if not held_out:
        found.append("No time was held out, so nothing here predicts later traffic.")
    return found


def _size(result: "Result", blocks: float) -> str:
    return memory(blocks, result.trace.source.block_bytes)


def _where(result: "Result") -> str:
    return f"On the held-out {result.judged_on} window" if result.held_out else "On the fitted time"


def points(lead: Gain) -> str:
    mean, low, high = (100 * share for share in lead[:3])
    return f"{mean:+.1f} points, 95% interval {low:+.1f} to {high:+.1f}"


def _headline(result: "Result") -> str:
    pool = f" in the pool of {_size(result, result.pool.capacity)}" if result.pool else ""
    if result.eviction and result.favours_eviction:
        return result.eviction.headline()
    if result.recommendation == "nothing":
        return "At this price, no block is worth keeping."
    if result.recommendation == "timeouts":
        return f"Use the timeouts by {result.profile.grouping.title}{pool}."
    if result.recommendation == "lru":
        leads = result.gain_over_lru and result.gain_over_lru.mean > 0
        opening = f"Keep LRU{pool}:" if pool else "Keep LRU: with the same memory,"
        if leads:
            return f"{opening} these timeouts show no clear gain over it."
        return f"{opening} it hits at least as often as these timeouts."
    timeout = (result.timeouts if len(set(result.timeouts)) == 1 else result.single.timeouts)[0]
    if not timeout:
        return "At this price, caching shows no clear gain over keeping nothing."
    return f"Use one timeout of {duration(timeout)}{pool}."


def _in_pool(result: "Result") -> Iterator[str]:
    pool, ours, lead = result.pool, result.capped, result.gain_over_lru
    assert pool and ours and lead
    eviction = result.eviction
    if eviction and result.favours_eviction:
        yield eviction.evidence()
        yield from eviction.worth()
        yield "`retention pool --output` saves that order of eviction, which deletes nothing."
    yield (
        f"{_where(result)} the timeouts (TTLs) hit {ours.hit_rate:.1%} in that pool, and LRU alone "
        f"{pool.outcome.hit_rate:.1%} ({points(lead)})."
    )
    yield from _to_save_one_timeout(result)
    if eviction and not result.favours_eviction:
        yield eviction.evidence()
    if eviction and abs(eviction.lru.hit_rate - pool.outcome.hit_rate) > _NOTICEABLE:
        yield (
            "LRU has two figures because orders of eviction are replayed warm, and serve requests "
            "with equal times one by one."
        )
    if result.settings.is_stated:
        unused = 1 - ours.mean_blocks / pool.capacity
        empty = f", and leave {unused:.0%} of it empty" if unused > _WORTH_SAYING else ""
        yield (
            f"The timeouts were fitted to your price or goal, not to the pool{empty}. Give the "
            "capacity alone to fit them to it."
        )


def _billed_by_use(result: "Result") -> Iterator[str]:
    ours, single = result.windows[result.judged_on], duration(result.single.timeouts[0])
    mean, low, high, _ = result.gain
    where, best = _where(result), f"the best one timeout (TTL), {single}"
    lead = f"{mean:+.4f} per lookup (95% interval {low:+.4f} to {high:+.4f})"
    if set(result.timeouts) == set(result.single.timeouts):
        yield f"There is no gain over one timeout: the profile is one timeout (TTL), of {single}."
    elif result.gain.clear:
        yield f"{where} the profile beats {best}, by {lead}."
    else:
        verdict = "the profile loses to" if high < 0 else "there is no clear gain over"
        yield f"{where} {verdict} {best}: {lead}."
        if result.recommendation == "timeouts":
            yield "But that timeout misses your goal or constraints, or does not clearly beat LRU."
    yield from _to_save_one_timeout(result)
    if result.gain_over_lru:
        yield (
            f"The profile hits {ours.hit_rate:.1%}, and LRU with the same mean memory "
            f"{result.lru['equal_mean'].outcome.hit_rate:.1%} ({points(result.gain_over_lru)})."
        )
    peak = result.lru.get("equal_peak")
    if peak and result.recommendation != "lru" and peak.outcome.reward >= ours.reward:
        yield (
            f"If you pay for peak memory, as in a fixed pool of {peak.capacity:,} blocks, LRU hits "
            f"{peak.outcome.hit_rate:.1%} there. Give --capacity to fit timeouts to a pool."
        )


def _to_save_one_timeout(result: "Result") -> Iterator[str]:
    if result.recommendation == "one_timeout" and len(set(result.timeouts)) > 1:
        yield "Give --grouping=global to save a profile with one timeout."


def _sizing(result: "Result") -> Iterator[str]:
    """A cold start understates memory. In a pool, the size is settled."""
    cold, running = result.windows[result.judged_on], result.running
    if result.pool:
        fills_slowly = result.pool.outcome.mean_blocks < 0.9 * result.pool.capacity
        if fills_slowly and not result.settings.warm:
            yield "The pool starts empty and is slow to fill. Give --warm to judge a running one."
        return
    if running.mean_blocks > (1 + _WORTH_SAYING) * cold.mean_blocks:
        yield (
            f"Size memory for a running cache: it holds {_size(result, running.mean_blocks)} on "
            f"average and {_size(result, float(running.peak_blocks))} at its peak, and hits "
            f"{running.hit_rate:.1%}. The window's cold start averages only "
            f"{_size(result, cold.mean_blocks)}."
        )
    warming = -result.warmed.times[0] / SECOND
    if max(result.timeouts) > warming > 0:
        yield (
            f"The longest timeout exceeds the {duration(warming)} that warm the cache, so over "
            "time it may hold more still."
        )


def _missed_goal(result: "Result") -> Iterator[str]:
    """A budget or a hit rate is met on the fitted time, from cold. Later traffic may break it."""
    asked, name = result.settings, f"the {result.judged_on} window"
    replays = {name: (result.judged, result.windows[result.judged_on])}
    if result.running is not result.windows[result.judged_on]:
        replays["a running cache"] = result.warmed, result.running
    missed = {
        where: replay for where, replay in replays.items() if not goals.is_met(asked, *replay)
    }
    if not missed:
        return
    if asked.hit_rate is not None:
        shortfalls = (
            f"{where} hits {float(outcome.reward / (all_rewards(window) or 1)):.1%}"
            for where, (window, outcome) in missed.items()
        )
        yield f"The goal of {float(asked.hit_rate):.1%} is missed: {' and '.join(shortfalls)}."
        return
    budget = _size(result, float(goals.budget_blocks(asked, result.trace.source)))
    overruns = (
        f"{where} holds {_size(result, outcome.mean_blocks)}"
        for where, (_, outcome) in missed.items()
    )
    yield f"The budget of {budget} is overrun: on average {' and '.join(overruns)}."


def _money(result: "Result") -> Iterator[str]:
    totals = {name: amount(cost.total) for name, cost in result.costs().items()}
    if not totals:
        return
    if result.pool:
        yield (
            f"An hour costs {totals['timeouts_in_pool']} with the timeouts in the pool, "
            f"{totals['lru_in_pool']} with LRU in it, and {totals['no_cache']} with no cache. "
            f"Billed by use and with no pool, the timeouts would cost {totals['timeouts']}."
        )
        return
    lru = f", {totals['lru']} with LRU in the same memory" if "lru" in totals else ""
    running = f" In a running cache they cost {totals['running']}." if "running" in totals else ""
    yield (
        f"An hour costs {totals['timeouts']} with these timeouts{lru}, and {totals['no_cache']} "
        f"with no cache.{running}"
    )
