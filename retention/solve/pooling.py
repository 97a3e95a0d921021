"""The eviction policy that hits most in a pool of fixed size, beside LRU and Belady's ceiling."""

import dataclasses
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from retention.assignment import learn
from retention.eviction import EvictionTable
from retention.groupings import Grouping
from retention.profile import Profile
from retention.quantities import LONGEST, SECOND, memory
from retention.settings import EvictionKind, PoolSettings, as_json
from retention.signals import observe
from retention.simulate import pool
from retention.simulate.evaluation import capacity_of
from retention.simulate.outcome import Gain, Outcome, gain, gain_in_hits
from retention.solve import advice, forecasting
from retention.solve.envelope import trace_out
from retention.solve.recipes import Recipe, signed
from retention.solve.selection import folds_of
from retention.traces.trace import Spans, Trace, spans
from specjax.io.documents import Format, provenance
from specjax.io.keywords import as_keywords, checked
from specjax.io.progress import Progress, silent

_FORMAT = Format("retention pool", 1)
_RESERVE = Fraction(1, 200)  # Of the fitted lookups. Much less, and noise trips the fall back.

TITLES: dict[EvictionKind, str] = {
    "lru": "LRU",
    "deadline": "deadlines from the timeouts",
    "index": "the index of expected hits",
}


@dataclasses.dataclass(frozen=True)
class PoolResult:
    """Replays are of the last window, in a pool that all earlier traffic has warmed."""

    trace: Trace
    settings: PoolSettings
    spans: Spans
    profile: Profile
    table: EvictionTable
    trials: dict[EvictionKind, float]  # Each candidate's hit rate before the test window.
    outcome: Outcome
    lru: Outcome
    belady: Outcome
    gain: Gain  # In hit rate, over LRU.
    fallen_back: float  # The share of the requests for which the pool had fallen back to LRU.

    @property
    def policy(self) -> EvictionKind:
        return self.table.kind

    @property
    def held_out(self) -> bool:
        return "test" in self.spans

    @property
    def gap_closed(self) -> float:
        """The share of Belady's lead over LRU that the policy takes."""
        return (self.outcome.hits - self.lru.hits) / max(self.belady.hits - self.lru.hits, 1)

    def evidence(self) -> str:
        where = "On the held-out test window" if self.held_out else "On the fitted time"
        ceiling = f"No policy could hit more than {self.belady.hit_rate:.1%} (Belady)."
        if self.policy == "lru":
            return f"{where} LRU hits {self.lru.hit_rate:.1%} in the warm pool. {ceiling}"
        return (
            f"{where}, evicting by {TITLES[self.policy]} hits {self.outcome.hit_rate:.1%} in the "
            f"warm pool, and LRU {self.lru.hit_rate:.1%} ({advice.points(self.gain)}). {ceiling}"
        )

    def advice(self) -> list[str]:
        """The recommendation, the evidence and what it rests on, in sentences."""
        size = memory(self.table.capacity, self.trace.source.block_bytes)
        if self.gain.clear:
            headline = f"Evict by {TITLES[self.policy]} in the pool of {size}."
        elif self.policy == "lru":
            headline = f"Keep LRU in the pool of {size}: nothing beat it on the earlier traffic."
        else:
            headline = f"Keep LRU in the pool of {size}: the best rival shows no clear gain."
        said = [headline, self.evidence()]
        if self.fallen_back:
            said.append(f"The pool fell back to LRU for {self.fallen_back:.1%} of the requests.")
        if longer := int((np.diff(self.trace.offsets) > self.table.capacity).sum()):
            said.append(f"Requests longer than the pool, whose tails always miss: {longer:,}.")
        return [*said, *advice.assumptions(self.trace.source, self.held_out)]

    def figures(self) -> dict[str, Any]:
        return {
            "policy": self.policy,
            "capacity": self.table.capacity,
            "lookups": self.outcome.lookups,
            "hit_rate": self.outcome.hit_rate,
            "lru_hit_rate": self.lru.hit_rate,
            "belady_hit_rate": self.belady.hit_rate,
            "gap_closed": self.gap_closed,
            "gain_over_lru": self.gain._asdict(),
            "fallen_back": self.fallen_back,
            "selection": self.trials,
        }

    def to_json(self) -> dict[str, Any]:
        return _FORMAT.stamp(
            {
                **self.figures(),
                "held_out": self.held_out,
                "spans": {name: [t / SECOND for t in span] for name, span in self.spans.items()},
                "advice": self.advice(),
                "trace": self.trace.to_json(),
                "settings": as_json(self.settings),
                **provenance("numba", "scipy"),
            }
        )


def _deadlines(seen: Trace, plain: EvictionTable) -> EvictionTable:
    """From the optimal timeouts by history whose mean memory is nearest the pool's size."""
    problem = Recipe("history", forget_after=plain.forget_after / SECOND).problem(seen)
    near = trace_out(problem, "ordered").within(Fraction(plain.capacity * seen.horizon, SECOND))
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


@as_keywords("settings")
@checked
def optimize_pool(
    trace: Trace, *, settings: PoolSettings, progress: Progress = silent
) -> PoolResult:
    """Chooses and fits an eviction policy before the test window, and replays it there."""
    capacity, cuts = capacity_of(settings, trace.source), spans(trace, settings.split)
    assert capacity is not None
    pool.require_fits(trace, capacity, settings.truncate)
    past = trace.window(0, cuts["test"][0]) if "test" in cuts else trace
    plain = EvictionTable(
        "lru",
        capacity,
        learn("history", past, forget_after=settings.forget_after).forget_after,
        reserve=math.ceil(_RESERVE * past.lookups),
    )
    kind, trials = settings.evict_by, dict[EvictionKind, float]()
    if kind is None:
        kind, trials = _choose(past, plain, settings.seed, progress)
    table = _FITTERS[kind](past, plain)

    progress("Replaying", 0, 1)
    judged = trace.window(*list(cuts.values())[-1], warm=True)
    lru = pool.lru(judged, capacity)
    ours = pool.under(table, judged, lru)
    profile = Profile(Grouping(), (LONGEST,), eviction=table)  # Nothing expires in a pool.
    return PoolResult(
        trace=trace,
        settings=settings,
        spans=cuts,
        profile=signed(profile, settings, past, table.kind),
        table=table,
        trials=trials,
        outcome=ours.outcome,
        lru=lru.outcome,
        belady=pool.belady(judged, capacity).outcome,
        gain=gain_in_hits(ours.outcome, lru.outcome, settings.seed),
        fallen_back=ours.fallen_back,
    )
