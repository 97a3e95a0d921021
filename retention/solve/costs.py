"""What each option costs, at the operator's own prices for memory and for prefill."""

import dataclasses
from typing import TYPE_CHECKING

from retention.quantities import HOUR
from retention.simulate.outcome import Outcome, all_rewards
from retention.solve.goals import block_prefill_cost
from retention.traces.trace import Source, Trace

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


@dataclasses.dataclass(frozen=True)
class Tariff:
    block_hour: float  # What one block's memory costs for an hour.
    block_prefill: float

    @classmethod
    def of(
        cls, memory_cost: float | None, prefill_cost: float | None, source: Source
    ) -> "Tariff | None":
        """With no `memory_cost`, memory is free."""
        if prefill_cost is None:
            return None
        block_hour = float(memory_cost / source.blocks_in(1, "--memory_cost")) if memory_cost else 0
        return cls(block_hour, float(block_prefill_cost(prefill_cost, source)))

    def cost(self, window: Trace, outcome: Outcome | None, blocks: float, period: int) -> Cost:
        """Of `period` microseconds of such traffic. With no `outcome`, everything misses."""
        misses = all_rewards(window) - (outcome.reward if outcome else 0)
        prefill = self.block_prefill * float(misses * period / window.horizon)
        return Cost(self.block_hour * blocks * period / HOUR, prefill)


def hourly_costs(result: "Result") -> dict[str, Cost]:
    """A pool is paid for whole, and any other memory by its mean use."""
    settings, judged = result.settings, result.judged
    tariff = Tariff.of(settings.memory_cost, settings.prefill_cost, judged.source)
    if tariff is None or not judged.horizon:
        return {}
    return {
        name: tariff.cost(window, outcome, blocks, HOUR)
        for name, (window, outcome, blocks) in result.options().items()
    }
