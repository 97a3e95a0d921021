"""What `tiers` found: the timeouts, what to buy and what it saves, as advice and as JSON."""

import dataclasses
from fractions import Fraction
from typing import Any

import numpy as np

from retention.profile import Profile
from retention.quantities import GIB, MONTH, SECOND, amount, memory
from retention.settings import TierSettings, as_flags
from retention.simulate.latency import PrefillCurve, Ttft
from retention.simulate.outcome import Gain, all_rewards
from retention.simulate.tiers import Tier, TieredOutcome
from retention.solve import advice, goals, selection, tier_closure
from retention.solve.costs import Cost
from retention.solve.recipes import Recipe
from retention.traces.trace import Spans, Trace, last_span
from specjax.io.documents import Format, provenance

_FORMAT = Format("retention tiers", 1)


@dataclasses.dataclass(frozen=True)
class TierResult:
    """Sizes, money and LRU are those of the last window, in a cache that is already running."""

    trace: Trace
    settings: TierSettings
    spans: Spans
    fitted_until: int
    tiers: list[Tier]
    recipe: Recipe
    trials: list[selection.Trial]
    profile: Profile
    optimum: tier_closure.TieredOptimum  # On the fitted time, with no shrinking and no margin.
    fitted: TieredOutcome  # The profile's replay there.
    windows: dict[str, TieredOutcome]
    warmed: Trace
    running: TieredOutcome
    lru_blocks: list[int]  # [T]: LRU's best sizes on the fitted time
    lru: TieredOutcome
    gain_over_lru: Gain  # In utility per lookup, both billed by use.
    curve: PrefillCurve | None

    @property
    def timeouts(self) -> list[list[float]]:
        """Seconds since a block's last use, by tier and group."""
        return self.profile.tier_timeouts

    @property
    def optimal(self) -> bool:
        """False only if shrinking or a margin moved the profile off the optimum."""
        return self.fitted.utility == self.optimum.utility

    @property
    def blocks_to_buy(self) -> list[float]:
        """Each tier's own peak."""
        return [float(own.peak_blocks) for own in self.running.by_tier]

    def ttft(self) -> dict[str, Ttft]:
        """Each option's time to first token. Empty without a `prefill_curve`."""
        if (curve := self.curve) is None:
            return {}
        return {"no_cache": curve.ttft(self.warmed, None)} | {
            name: curve.ttft(self.warmed, own.total(), own.worth)
            for name, own in (("timeouts", self.running), ("lru", self.lru))
        }

    def monthly_costs(self) -> dict[str, Cost]:
        """Each option, billed by use and bought whole. Empty without a `prefill_cost`."""
        if self.settings.prefill_cost is None or not self.warmed.horizon:
            return {}
        hit = float(goals.block_prefill_cost(self.settings.prefill_cost, self.trace.source))
        repeats = MONTH / self.warmed.horizon  # Of the window, in a month.

        def cost(blocks: list[Any], reward: Fraction) -> Cost:
            rent = sum(tier.price * size for tier, size in zip(self.tiers, blocks, strict=True))
            misses = float(all_rewards(self.warmed) - reward)
            return Cost(hit * float(rent) * MONTH / SECOND, hit * misses * repeats)

        ours, lru = self.running.total().reward, self.lru.total().reward
        return {
            "no_cache": cost([0] * len(self.tiers), Fraction(0)),
            "timeouts": cost([own.mean_blocks for own in self.running.by_tier], ours),
            "lru": cost([own.mean_blocks for own in self.lru.by_tier], lru),
            "timeouts_bought": cost(self.blocks_to_buy, ours),
            "lru_bought": cost(self.lru_blocks, lru),
        }

    def advice(self) -> list[str]:
        """What to buy, what it saves and what that rests on, in sentences."""
        source, lead = self.trace.source, self.gain_over_lru

        def sizes(blocks: list[Any]) -> str:
            return " + ".join(memory(size, source.block_bytes) for size in blocks)

        means = [own.mean_blocks for own in self.running.by_tier]
        held = (
            f"Fastest tier first, these timeouts hold {sizes(means)} on average and "
            f"{sizes(self.blocks_to_buy)} at each tier's peak, and hit {self.running.hit_rate:.1%}."
        )
        verdict = "beat" if lead.clear else "show no clear gain over"
        if lead.high < 0:
            verdict = "lose to"
        said = [
            held
            if any(self.profile.microseconds)
            else "At these prices, no block is worth keeping.",
            f"Billed by use, they {verdict} LRU at its own best sizes, {sizes(self.lru_blocks)}: "
            f"{lead.mean:+.4f} per lookup (95% interval {lead.low:+.4f} to {lead.high:+.4f}).",
        ]
        if totals := {name: cost.total for name, cost in self.monthly_costs().items()}:
            said.append(
                f"Billed by use, a month costs {amount(totals['timeouts'])}: "
                f"{_against(totals['timeouts'], totals['no_cache'])} with no cache, and "
                f"{_against(totals['timeouts'], totals['lru'])} with LRU."
            )
            purchases = {
                "no_cache": "buy none",
                "lru_bought": f"buy {sizes(self.lru_blocks)} and keep LRU",
                "timeouts_bought": f"buy {sizes(self.blocks_to_buy)} and use these timeouts",
            }
            cheapest = purchases[min(purchases, key=totals.__getitem__)]
            said.append(
                f"If you pay for each tier whole, {cheapest}: a month costs "
                f"{amount(totals['timeouts_bought'])} with the timeouts, "
                f"{amount(totals['lru_bought'])} with LRU, and {amount(totals['no_cache'])} with "
                "no cache."
            )
        held_out = last_span(self.spans)[1] > self.fitted_until
        timing = self.curve.assumptions(self.warmed) if self.curve else []
        money = [advice.steady_traffic(self.warmed)] if totals else []
        return [*said, *self._first_tier(), *advice.assumptions(source, held_out), *money, *timing]

    def _first_tier(self) -> list[str]:
        """The model counts idle blocks alone, so it may size the first tier below one request."""
        longest = int(np.diff(self.trace.offsets).max())
        firsts = {"the timeouts": self.blocks_to_buy[0], "LRU": self.lru_blocks[0]}
        if not (short := [name for name, blocks in firsts.items() if blocks < longest]):
            return []
        return [
            "These sizes hold only what is kept between requests. An engine also needs room in the "
            "first tier for those that are running, and the longest alone takes "
            f"{memory(longest, self.trace.source.block_bytes)}, which is more than that tier's "
            f"size for {' and for '.join(short)}."
        ]

    def to_json(self) -> dict[str, Any]:
        size = self.trace.source.block_bytes

        def bought(blocks: list[Any]) -> dict[str, Any]:
            return {"blocks": blocks} | ({"gib": [n * size / GIB for n in blocks]} if size else {})

        return _FORMAT.stamp(
            {
                "timeouts": self.timeouts,
                "groups": self.profile.grouping.names,
                "grouping": self.profile.grouping.kind,
                "policy": self.recipe.policy,
                "prices": [float(tier.price) for tier in self.tiers],
                "rewards": [float(tier.reward) for tier in self.tiers],
                **{name: outcome.to_json(size) for name, outcome in self.windows.items()},
                "fitted_on": [n for n, (_, end) in self.spans.items() if end <= self.fitted_until],
                "spans": {name: [t / SECOND for t in span] for name, span in self.spans.items()},
                "certificate": {
                    "optimal": self.optimal,
                    "utility": float(self.fitted.utility),
                    "optimum": float(self.optimum.utility),
                    "nodes": self.optimum.nodes,
                    "arcs": self.optimum.arcs,
                },
                "running": self.running.to_json(size),
                "buy": bought(self.blocks_to_buy),
                "lru": self.lru.to_json(size) | {"buy": bought(self.lru_blocks)},
                "gain_over_lru": self.gain_over_lru._asdict(),
                "monthly_costs": {n: cost.to_json() for n, cost in self.monthly_costs().items()},
                "ttft": {name: own._asdict() for name, own in self.ttft().items()},
                "advice": self.advice(),
                "selection": [trial.to_json() for trial in self.trials],
                "trace": self.trace.to_json(),
                "settings": as_flags(self.settings),
                **provenance("numba", "ortools", "cvxpy", "highspy"),
            }
        )


def _against(ours: float, theirs: float) -> str:
    return f"{amount(abs(theirs - ours))} {'less' if ours <= theirs else 'more'} than"
