"""What `optimize` found, as records and as JSON."""

import dataclasses
from fractions import Fraction
from typing import Any, Literal

from retention.profile import Profile
from retention.quantities import SECOND
from retention.settings import Settings, as_flags
from retention.simulate.evaluation import Lru
from retention.simulate.latency import PrefillCurve, Ttft
from retention.simulate.outcome import Gain, Outcome
from retention.solve import advice
from retention.solve.costs import Cost, hourly_costs
from retention.solve.goals import Answer
from retention.solve.pool_result import PoolResult
from retention.solve.problem import Bounds
from retention.solve.recipes import Recipe
from retention.solve.selection import Trial
from retention.traces.trace import Spans, Trace
from specjax.io.documents import Format, provenance

_FORMAT = Format("retention result", 1)

Recommendation = Literal["timeouts", "one_timeout", "lru", "nothing"]


@dataclasses.dataclass(frozen=True)
class Certificate:
    """What is proved about the profile on the time that it was fitted to."""

    utility: Fraction  # The profile's, by replay.
    optimum: Fraction  # The best in its class at this price, with no further constraint.
    bounds: Bounds
    nodes: int
    arcs: int

    @property
    def optimal(self) -> bool:
        """False only if shrinking, a margin or a constraint moved the profile off the optimum."""
        return self.utility == self.optimum

    def to_json(self) -> dict[str, Any]:
        return {
            "optimal": self.optimal,
            "utility": float(self.utility),
            "optimum": float(self.optimum),
            **self.bounds.to_json(),
            "nodes": self.nodes,
            "arcs": self.arcs,
        }


@dataclasses.dataclass(frozen=True)
class Result:
    """Comparisons are made on the window `judged_on`: the last that exists."""

    trace: Trace
    settings: Settings
    spans: Spans
    fitted_until: int  # The profile has seen no request after this time.
    recipe: Recipe
    trials: list[Trial]
    answer: Answer
    profile: Profile
    certificate: Certificate
    windows: dict[str, Outcome]
    single: Profile  # The best one timeout, at the same price and on the same data.
    single_outcome: Outcome
    gain: Gain  # Over `single`.
    lru: dict[str, Lru]  # At equal mean memory, equal peak memory and the stated capacity.
    capped: Outcome | None  # The profile with LRU eviction, under the stated capacity.
    gain_over_lru: Gain | None  # In hits: at the stated capacity, or else at equal mean memory.
    needs_groups: bool  # Whether `single` is no fair substitute for the profile.
    running: Outcome  # The profile in a cache that earlier traffic has filled, with no size limit.
    warmed: Trace  # The window of `running`.
    rolling: Outcome | None
    eviction: PoolResult | None  # The best order of eviction, where a capacity is given.
    timings: dict[str, float]
    curve: PrefillCurve | None = None

    @property
    def price(self) -> Fraction:
        return self.profile.price

    @property
    def timeouts(self) -> list[float]:
        return self.profile.timeouts

    @property
    def judged_on(self) -> str:
        return list(self.windows)[-1]

    @property
    def held_out(self) -> bool:
        return self.spans[self.judged_on][1] > self.fitted_until

    @property
    def fitted_on(self) -> list[str]:
        return [name for name, (_, end) in self.spans.items() if end <= self.fitted_until]

    @property
    def judged(self) -> Trace:
        return self.trace.window(*self.spans[self.judged_on], warm=self.settings.warm)

    @property
    def pool(self) -> Lru | None:
        """LRU alone at the stated capacity."""
        return self.lru.get("capacity")

    @property
    def recommendation(self) -> Recommendation:
        """What to do with these timeouts. `eviction` may beat LRU where they do not."""
        if self.gain_over_lru is None or not (any(self.timeouts) or self.pool):
            return "nothing"
        if not self.gain_over_lru.clear:
            return "lru"
        return "timeouts" if len(set(self.timeouts)) > 1 and self.needs_groups else "one_timeout"

    @property
    def favours_eviction(self) -> bool:
        """Whether an order of eviction clearly beats LRU in the pool, by more than timeouts do."""
        if not (self.eviction and self.eviction.gain.clear):
            return False
        lead = self.gain_over_lru
        return not (lead and lead.clear) or self.eviction.gain.mean >= lead.mean

    def advice(self) -> list[str]:
        """The recommendation, the evidence and what it rests on, in sentences."""
        return advice.sentences(self)

    def options(self) -> dict[str, tuple[Trace, Outcome | None, float]]:
        """Each way to run the cache: its window, its replay if any, and the blocks paid for."""
        judged, ours = self.judged, self.windows[self.judged_on]
        by_use = {"timeouts": (judged, ours)}
        if self.running is not ours:
            by_use["running"] = self.warmed, self.running
        by_use["one_timeout"] = judged, self.single_outcome
        if "equal_mean" in self.lru:
            by_use["lru"] = judged, self.lru["equal_mean"].outcome
        found: dict[str, tuple[Trace, Outcome | None, float]] = {"no_cache": (judged, None, 0)}
        found |= {name: (window, own, own.mean_blocks) for name, (window, own) in by_use.items()}
        if self.pool and self.capped:
            found["timeouts_in_pool"] = judged, self.capped, self.pool.capacity
            found["lru_in_pool"] = judged, self.pool.outcome, self.pool.capacity
        return found

    def ttft(self) -> dict[str, Ttft]:
        """Each option's time to first token. Empty without a `prefill_curve`."""
        if (curve := self.curve) is None:
            return {}
        return {name: curve.ttft(window, own) for name, (window, own, _) in self.options().items()}

    def costs(self) -> dict[str, Cost]:
        """What each option costs for an hour. Empty unless both prices were given."""
        return hourly_costs(self)

    def to_json(self) -> dict[str, Any]:
        units = self.price, self.trace.source.block_bytes
        extras = {"capped": self.capped, "rolling": self.rolling, "running": self.running}
        return _FORMAT.stamp(
            {
                "timeouts": self.timeouts,
                "groups": self.profile.grouping.names,
                "grouping": self.profile.grouping.kind,
                "policy": self.recipe.policy,
                "price": float(self.price),
                **{name: outcome.to_json(*units) for name, outcome in self.windows.items()},
                "fitted_on": self.fitted_on,
                "judged_on": self.judged_on,
                "spans": {name: [t / SECOND for t in span] for name, span in self.spans.items()},
                "certificate": self.certificate.to_json() | self.answer.to_json(),
                "one_timeout": {"timeout": self.single.timeouts[0]}
                | self.single_outcome.to_json(*units),
                "gain": self.gain._asdict(),
                "gain_over_lru": self.gain_over_lru and self.gain_over_lru._asdict(),
                "costs": {name: cost.to_json() for name, cost in self.costs().items()},
                "ttft": {name: own._asdict() for name, own in self.ttft().items()},
                "lru": {name: lru.to_json(*units) for name, lru in self.lru.items()},
                **{name: outcome.to_json(*units) for name, outcome in extras.items() if outcome},
                "eviction": self.eviction and self.eviction.figures(),
                "recommendation": self.recommendation,
                "advice": self.advice(),
                "selection": [trial.to_json() for trial in self.trials],
                "trace": self.trace.to_json(),
                "settings": as_flags(self.settings),
                "timings": self.timings,
                **provenance("numba", "ortools", "cvxpy", "highspy"),
            }
        )
