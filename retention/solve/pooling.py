"""The eviction policy that hits most in a pool of fixed size, beside LRU and Belady's ceiling."""

import dataclasses
import math
from collections.abc import Callable
from fractions import Fraction

from retention.assignment import learn
from retention.eviction.table import EvictionKind, EvictionTable
from retention.groupings import Grouping
from retention.profile import Profile
from retention.quantities import LONGEST, SECOND
from retention.settings import PoolSettings, Routing
from retention.signals import observe
from retention.simulate import latency, pool
from retention.simulate.evaluation import Lru, capacity_of
from retention.simulate.outcome import Outcome, gain, gain_in_hits
from retention.simulate.routing import busiest, routed
from retention.solve import forecasting
from retention.solve.costs import Tariff
from retention.solve.envelope import trace_out
from retention.solve.pool_result import ROUTINGS, PoolResult, RoutingTrial
from retention.solve.recipes import Recipe, signed
from retention.solve.selection import folds_of
from retention.traces.trace import Spans, Trace, last_span, spans
from specjax.io.keywords import as_keywords, checked
from specjax.io.progress import Progress, silent

_RESERVE = Fraction(1, 200)  # Of the fitted lookups. Much less, and noise trips the fall back.


def _deadlines(seen: Trace, plain: EvictionTable) -> EvictionTable:
    """From the optimal timeouts by history whose mean memory is nearest the pool's size."""
    problem = Recipe("history", forget_after=plain.forget_after / SECOND).problem(seen)
    block_seconds = Fraction(plain.capacity * len(seen.by_replica) * seen.horizon, SECOND)
    near = trace_out(problem, "ordered").within(block_seconds)
    point = near.high if 2 * near.share > 1 else near.low
    return dataclasses.replace(plain, kind="deadline", deadlines=point.timeouts)


def _index(seen: Trace, plain: EvictionTable) -> EvictionTable:
    return forecasting.fit(observe(seen, plain.forget_after), plain)


_FITTERS: dict[EvictionKind, Callable[[Trace, EvictionTable], EvictionTable]] = {
    "lru": lambda _, plain: plain,
    "deadline": _deadlines,
    "index": _index,
}


def _choose(
    past: Trace, plain: EvictionTable, seed: int | None, progress: Progress
) -> tuple[EvictionKind, dict[EvictionKind, float]]:
    """The winner over the folds of `past`, and each candidate's hit rate there."""
    folds = [(seen, held) for seen, held in folds_of(past, warm=True) if seen.lookups]
    if not folds:
        return "lru", {}
    outcomes: dict[EvictionKind, list[Outcome]] = {kind: [] for kind in _FITTERS}
    for done, (seen, held) in enumerate(folds):
        progress("Choosing a policy", done, len(folds))
        shadow = pool.lru(held, plain.capacity)
        for kind, fit in _FITTERS.items():
            outcomes[kind].append(pool.under(fit(seen, plain), held, shadow).outcome)
    lookups = max(sum(held.lookups for _, held in folds), 1)
    rates = {kind: sum(fold.hits for fold in own) / lookups for kind, own in outcomes.items()}
    # A pool that is seldom full shows little either way, and the fall back limits what a wrong
    # choice costs. So the index is the favourite, and a challenger must lead by a standard error.
    best: EvictionKind = "index"
    for challenger in ("deadline", "lru"):
        lead = gain(outcomes[challenger], outcomes[best], Fraction(0), seed)
        best = challenger if lead.mean > lead.error else best
    return best, rates


def _past_and_judged(trace: Trace, cuts: Spans) -> tuple[Trace, Trace]:
    past = trace.window(0, cuts["test"][0]) if "test" in cuts else trace
    return past, trace.window(*last_span(cuts), warm=True)


def _least_lru(window: Trace, capacity: int, hits: int) -> Lru:
    """The smallest pool above `capacity`, to one part in a hundred, in which LRU has `hits`."""

    def lru(size: int) -> Lru:
        return Lru(size, pool.lru(window, size).outcome)

    short, enough = capacity, lru(2 * capacity)
    while enough.outcome.hits < hits:
        short, enough = enough.capacity, lru(2 * enough.capacity)
    while enough.capacity - short > max(1, short // 100):
        middle = lru((short + enough.capacity) // 2)
        if middle.outcome.hits < hits:
            short = middle.capacity
        else:
            enough = middle
    return enough


@as_keywords("settings")
@checked
def optimize_pool(
    trace: Trace, *, settings: PoolSettings, progress: Progress = silent
) -> PoolResult:
    """Chooses and fits an eviction policy before the test window, and replays it there."""
    capacity, cuts = capacity_of(settings, trace.source), spans(trace, settings.split)
    assert capacity is not None
    pool.require_unweighted(trace)
    if not settings.truncate:
        pool.require_fits(trace, capacity)
    curve = latency.curve_for(settings.prefill_curve, trace)
    tariff = Tariff.of(settings.memory_cost, settings.prefill_cost, trace.source)
    replicas, seed = settings.replicas, settings.seed
    past, judged = _past_and_judged(routed(trace, replicas, settings.routing), cuts)
    plain = EvictionTable(
        "lru",
        capacity,
        learn("history", past, forget_after=settings.forget_after).forget_after,
        reserve=math.ceil(_RESERVE * past.lookups / replicas),
    )
    kind = settings.evict_by
    trials: dict[EvictionKind, float] = {}
    if kind is None:
        kind, trials = _choose(past, plain, seed, progress)
    table = _FITTERS[kind](past, plain)

    progress("Replaying", 0, 1)
    lru = pool.lru(judged, capacity)
    ours = pool.under(table, judged, lru)
    lead = gain_in_hits(ours.outcome, lru.outcome, seed)

    def try_out(routing: Routing) -> RoutingTrial:
        window, shadow, policy = judged, lru, ours
        if routing != settings.routing:
            seen, window = _past_and_judged(routed(trace, replicas, routing), cuts)
            shadow = pool.lru(window, capacity)
            policy = pool.under(_FITTERS[table.kind](seen, plain), window, shadow)
        better = gain_in_hits(shadow.outcome, lru.outcome, seed)
        return RoutingTrial(shadow.outcome, policy.outcome, better, busiest(window, replicas))

    profile = Profile(Grouping(), (LONGEST,), eviction=table)  # Nothing expires in a pool.
    return PoolResult(
        trace=trace,
        settings=settings,
        spans=cuts,
        judged=judged,
        profile=signed(profile, settings, past, table.kind),
        table=table,
        trials=trials,
        outcome=ours.outcome,
        lru=lru.outcome,
        belady=pool.belady(judged, capacity).outcome,
        gain=lead,
        fallen_back=ours.fallen_back,
        larger_lru=_least_lru(judged, capacity, ours.outcome.hits) if lead.clear else None,
        routings={routing: try_out(routing) for routing in ROUTINGS} if replicas > 1 else {},
        curve=curve,
        tariff=tariff,
    )
