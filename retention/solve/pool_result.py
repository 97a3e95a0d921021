"""What `pool` found: in hits, tokens, time and money, as advice and as JSON."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from retention.eviction.table import EvictionKind, EvictionTable
from retention.profile import Profile
from retention.quantities import MONTH, SECOND, amount, duration, memory
from retention.settings import PoolSettings, Routing, as_flags
from retention.simulate import latency, pool
from retention.simulate.evaluation import Lru
from retention.simulate.outcome import Gain, Outcome
from retention.solve import advice
from retention.solve.costs import Cost, Tariff
from retention.traces.trace import Spans, Trace
from specjax.io.documents import Format, provenance

_FORMAT = Format("retention pool", 1)

TITLES: dict[EvictionKind, str] = {
    "lru": "LRU",
    "deadline": "deadlines from the timeouts",
    "index": "the index of expected hits",
}
ROUTINGS: dict[Routing, str] = {
    "round_robin": "round-robin",
    "sticky": "sticky",
    "prefix_aware": "prefix-aware",
}


class RoutingTrial(NamedTuple):
    lru: Outcome
    outcome: Outcome  # Of the chosen kind of policy, fitted under this routing.
    gain: Gain  # Of `lru`, over LRU under the operator's own routing.
    busiest: float  # The requests of the replica that gets most, over the mean.


@dataclasses.dataclass(frozen=True)
class Option:
    """One way to run the cache. What the log or the flags do not give is `None`."""

    title: str
    blocks: int  # In each pool.
    hit_rate: float
    token_hit_rate: float | None
    ttft: latency.Ttft | None
    monthly_cost: Cost | None

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {
            "ttft": self.ttft and self.ttft._asdict(),
            "monthly_cost": self.monthly_cost and self.monthly_cost.to_json(),
        }


@dataclasses.dataclass(frozen=True)
class PoolResult:
    """Replays are of `judged`: the last window, in pools that all earlier traffic has warmed."""

    trace: Trace
    settings: PoolSettings
    spans: Spans
    judged: Trace
    profile: Profile
    table: EvictionTable
    trials: dict[EvictionKind, float]  # Each candidate's hit rate before the test window.
    outcome: Outcome
    lru: Outcome
    belady: Outcome
    gain: Gain  # In hit rate, over LRU.
    fallen_back: float  # The share of the requests for which the pool had fallen back to LRU.
    larger_lru: Lru | None  # The least pool in which LRU hits as much, if the gain is clear.
    routings: dict[Routing, RoutingTrial]  # Empty for one replica.
    curve: latency.PrefillCurve | None
    tariff: Tariff | None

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

    @property
    def better_routing(self) -> Routing | None:
        """The routing under which LRU hits most, if it clearly beats the operator's own."""
        clear = [routing for routing, trial in self.routings.items() if trial.gain.clear]
        return max(clear, key=lambda routing: self.routings[routing].lru.hits, default=None)

    @property
    def recommendation(self) -> str:
        """The key in `options` of the one change that gains most, or "lru" for none."""
        routing = self.better_routing
        if routing and self.routings[routing].gain.mean > self.gain.mean:
            return routing
        return "policy" if self.gain.clear else "lru"

    @property
    def logged_token_hit_rate(self) -> float | None:
        """What the engine itself hit in the window, if its log says."""
        cached = self.judged.tokens("cached_tokens")[self.judged.first :]
        if (cached < 0).any() or not latency.counts_tokens(self.judged):
            return None
        return float(cached.sum() / latency.prompt_tokens(self.judged).sum())

    def options(self) -> dict[str, Option]:
        window, capacity, tariff = self.judged, self.table.capacity, self.tariff

        def option(title: str, outcome: Outcome | None, blocks: int = capacity) -> Option:
            tokens, cost = None, None
            if latency.counts_tokens(window):
                tokens = latency.token_hit_rate(window, outcome) if outcome else 0.0
            if tariff and window.horizon:
                cost = tariff.cost(window, outcome, blocks * self.settings.replicas, MONTH)
            ttft = self.curve.ttft(window, outcome) if self.curve else None
            return Option(title, blocks, outcome.hit_rate if outcome else 0.0, tokens, ttft, cost)

        found = {"no_cache": option("no cache", None, 0), "lru": option("LRU", self.lru)}
        if self.policy != "lru":
            found["policy"] = option(TITLES[self.policy], self.outcome)
        if larger := self.larger_lru:
            title = f"LRU in {self._size(larger.capacity)}"
            found["larger_lru"] = option(title, larger.outcome, larger.capacity)
        found["belady"] = option(f"Belady's ceiling{self.as_routed}", self.belady)
        for routing, trial in self.routings.items():
            if routing != self.settings.routing:
                found[routing] = option(f"LRU, {ROUTINGS[routing]} routing", trial.lru)
        return found

    @property
    def place(self) -> str:
        count, size = self.settings.replicas, self._size(self.table.capacity)
        return f"the pool of {size}" if count == 1 else f"{count} pools of {size}"

    @property
    def as_routed(self) -> str:
        """What qualifies Belady's ceiling, which another routing can pass."""
        return f" with {ROUTINGS[self.settings.routing]} routing" if self.routings else ""

    def headline(self) -> str:
        if (routing := self.better_routing) and self.recommendation == routing:
            return f"Use {ROUTINGS[routing]} routing over {self.place}."
        if self.gain.clear:
            return f"Evict by {TITLES[self.policy]} in {self.place}."
        if self.policy == "lru":
            return f"Keep LRU in {self.place}: nothing beat it on the earlier traffic."
        return f"Keep LRU in {self.place}: the best rival shows no clear gain."

    def evidence(self) -> str:
        where = "On the held-out test window" if self.held_out else "On the fitted time"
        where += f" and{self.as_routed}" if self.routings else ""
        ceiling = (
            f"No policy could hit more than {self.belady.hit_rate:.1%}{self.as_routed} (Belady)."
        )
        if self.policy == "lru":
            return f"{where}, LRU hits {self.lru.hit_rate:.1%} in the warm pool. {ceiling}"
        return (
            f"{where}, the warm pool hits {self.outcome.hit_rate:.1%} by {TITLES[self.policy]}, "
            f"and {self.lru.hit_rate:.1%} by LRU ({advice.points(self.gain)}). {ceiling}"
        )

    def worth(self) -> Iterator[str]:
        """What the recommended change is worth in memory, time and money."""
        if self.recommendation == "lru":
            return
        if self.larger_lru and self.recommendation == "policy":
            yield f"To hit as much, LRU would need {self._size(self.larger_lru.capacity)}."
        options = self.options()
        before, after = options["lru"], options[self.recommendation]
        if before.ttft and after.ttft:
            yield (
                f"Mean TTFT goes from {duration(before.ttft.mean, 3)} to "
                f"{duration(after.ttft.mean, 3)}, and its 90th percentile from "
                f"{duration(before.ttft.p90, 3)} to {duration(after.ttft.p90, 3)}."
            )
        if before.monthly_cost and after.monthly_cost:
            now, then = before.monthly_cost.total, after.monthly_cost.total
            yield f"A month costs {amount(then)}, which is {amount(now - then)} less than now."

    def caveats(self) -> list[str]:
        found = advice.assumptions(self.trace.source, self.held_out)
        found += pool.overflows(self.trace, self.table.capacity)
        if self.routings:
            found.append(
                f"Your routing is taken to be {ROUTINGS[self.settings.routing]} (--routing). For "
                "sticky routing, sessions are inferred from prefixes."
            )
        if self.tariff and self.settings.memory_cost is None:
            found.append("Costs are of prefill alone. Give --memory_cost to count the pool too.")
        found += [advice.steady_traffic(self.judged)] if self.tariff else []
        return [*found, *(self.curve.assumptions(self.judged) if self.curve else [])]

    def advice(self) -> list[str]:
        """The recommendation, the evidence and what it rests on, in sentences."""
        if self.recommendation == self.better_routing:
            said = [self.headline(), *self._of_routing(), *self.worth(), self.evidence()]
        else:
            said = [self.headline(), self.evidence(), *self.worth(), *self._of_routing()]
        if self.fallen_back:
            said.append(f"The pool fell back to LRU for {self.fallen_back:.1%} of the requests.")
        if (logged := self.logged_token_hit_rate) is not None:
            said.append(
                f"The engine itself found {logged:.1%} of the window's prompt tokens cached, and "
                f"this replay of LRU finds {latency.token_hit_rate(self.judged, self.lru):.1%}."
            )
        return [*said, *self.caveats()]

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
            "recommendation": self.recommendation,
            "options": {name: option.to_json() for name, option in self.options().items()},
            "logged_token_hit_rate": self.logged_token_hit_rate,
            "routings": {
                routing: {
                    "hit_rate": trial.outcome.hit_rate,
                    "lru_hit_rate": trial.lru.hit_rate,
                    "busiest": trial.busiest,
                }
                for routing, trial in self.routings.items()
            },
        }

    def to_json(self) -> dict[str, Any]:
        return _FORMAT.stamp(
            {
                **self.figures(),
                "held_out": self.held_out,
                "spans": {name: [t / SECOND for t in span] for name, span in self.spans.items()},
                "advice": self.advice(),
                "trace": self.trace.to_json(),
                "settings": as_flags(self.settings),
                **provenance("numba", "scipy"),
            }
        )

    def _size(self, blocks: int) -> str:
        return memory(blocks, self.trace.source.block_bytes)

    def _of_routing(self) -> Iterator[str]:
        if not (routing := self.better_routing):
            return
        trial, own = self.routings[routing], ROUTINGS[self.settings.routing]
        if trial.lru.hits > self.belady.hits:
            yield "Routing matters more than any policy could."
        elif self.recommendation == routing:
            yield "Routing matters more than the policy."
        yield (
            f"With {ROUTINGS[routing]} routing LRU hits {trial.lru.hit_rate:.1%}, against "
            f"{self.lru.hit_rate:.1%} with {own} ({advice.points(trial.gain)}), and the busiest "
            f"replica gets {trial.busiest:.2f} times the mean of requests. For a policy that suits "
            f"it, run this again with --routing={routing}."
        )
