"""What each option costs for an hour, at the operator's own prices for memory and for prefill."""

import dataclasses
from fractions import Fraction
from typing import TYPE_CHECKING

from retention.quantities import GIB
from retention.simulate.outcome import Outcome, all_rewards
from retention.traces.trace import Trace

if TYPE_CHECKING:
    from retention.solve.result import Result


@dataclasses.dataclass(frozen=True)
class Cost:
    memory: float
    prefill: float  # Of the full blocks that miss, each weighed as its hit would be.

    @property
    def total(self) -> float:
        return self.memory + self.prefill

    def to_json(self) -> dict[str, float]:
        return {"memory": self.memory, "prefill": self.prefill, "total": self.total}


def hourly_costs(result: "Result") -> dict[str, Cost]:
    """A pool is paid for whole, and any other memory by its mean use."""
    settings, source, judged = result.settings, result.trace.source, result.judged
    if settings.memory_cost is None or settings.prefill_cost is None or not judged.horizon:
        return {}
    block_hour = float(settings.memory_cost) * (source.block_bytes or 0) / GIB
    block_prefill = float(settings.prefill_cost) * (source.block_size or 0) / 10**6
    ours = result.windows[result.judged_on]

    def prefill(misses: Fraction, outcome: Outcome) -> float:
        return block_prefill * float(misses * 3600 / outcome.seconds)

    def cost(outcome: Outcome, pool: int | None = None, window: Trace = judged) -> Cost:
        misses = all_rewards(window) - outcome.reward
        return Cost(block_hour * (pool or outcome.mean_blocks), prefill(misses, outcome))

    found = {"no_cache": Cost(0.0, prefill(all_rewards(judged), ours)), "timeouts": cost(ours)}
    if result.running is not ours:
        found["running"] = cost(result.running, window=result.warmed)
    found["one_timeout"] = cost(result.single_outcome)
    if "equal_mean" in result.lru:
        found["lru"] = cost(result.lru["equal_mean"].outcome)
    if result.pool and result.capped:
        found["timeouts_in_pool"] = cost(result.capped, result.pool.capacity)
        found["lru_in_pool"] = cost(result.pool.outcome, result.pool.capacity)
    return found
