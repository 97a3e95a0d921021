"""Turns what an operator asks for into a price and the best single profile for it."""

import dataclasses
import itertools
import math
from fractions import Fraction
from typing import TYPE_CHECKING, Any

from retention.quantities import GIB, SECOND, Number, exact
from retention.settings import DEFAULT_PRICE, Goal, Policy
from retention.simulate.outcome import Outcome, all_rewards
from retention.simulate.simulator import Cache, simulate
from retention.solve.closure import SolverError
from retention.solve.envelope import Mixture, trace_out
from retention.solve.problem import Point, Problem
from retention.solve.recipes import Recipe
from retention.traces.trace import Source, Trace
from specjax.io.errors import UserError, require

if TYPE_CHECKING:
    from retention.solve.programs import Constraints, Programme

_POOL_SHARES = (Fraction(1, 2), Fraction(3, 4), 1, Fraction(3, 2), 2)


@dataclasses.dataclass(frozen=True)
class Answer:
    point: Point
    price: Fraction
    mixture: Mixture | None = None  # For a budget or a hit rate: what no single profile can beat.
    gap: float | None = None  # For an integer programme: how far from proved, in its objective.

    def to_json(self) -> dict[str, Any]:
        found: dict[str, Any] = {} if self.gap is None else {"integer_gap": self.gap}
        if self.mixture is not None:
            found["mixture"] = {
                "hits": float(self.mixture.reward),
                "block_seconds": float(self.mixture.block_seconds),
                "share_of_second": float(self.mixture.share),
                "timeouts": [
                    [time / SECOND for time in point.timeouts]
                    for point in (self.mixture.low, self.mixture.high)
                ],
            }
        return found


def block_prefill_cost(prefill_cost: Number, source: Source) -> Fraction:
    """What one hit saves, in money."""
    if source.block_size is None:
        raise UserError("--prefill_cost needs --block_size for this log.")
    return exact(prefill_cost, "--prefill_cost") * source.block_size / 10**6


def price_in_hits(memory_cost: Number, prefill_cost: Number, source: Source) -> Fraction:
    """λ, from the costs of a GiB-hour and of a million prefilled tokens."""
    hit = block_prefill_cost(prefill_cost, source)
    gib_second = exact(memory_cost, "--memory_cost") / 3600
    return gib_second / source.blocks_in(1, "--memory_cost") / hit


def stated_price(goal: Goal, source: Source) -> Fraction | None:
    """λ, unless it must come from the frontier."""
    if goal.memory_cost is not None and goal.prefill_cost is not None:
        return price_in_hits(goal.memory_cost, goal.prefill_cost, source)
    if (goal.memory_gib, goal.mean_blocks, goal.hit_rate) != (None, None, None):
        return None
    return DEFAULT_PRICE if goal.price is None else exact(goal.price, "--price")


def mixture_for(goal: Goal, problem: Problem, policy: Policy) -> Mixture:
    """Where a budget or a hit rate lies on the frontier. Its slope there is the price."""
    front = trace_out(problem, policy)
    if goal.hit_rate is None:
        return front.within(_budget(goal, problem.window))
    most = front.points[-1].reward / all_rewards(problem.window)
    wanted = exact(goal.hit_rate, "--hit_rate")
    require(
        wanted <= most,
        f"--hit_rate={goal.hit_rate} cannot be met: on the time that is fitted, these timeouts "
        f"reach at most {math.floor(most * 10**4) / 10**4}, with "
        f"{_memory(front.points[-1], problem.window)}.",
    )
    return front.reaching(wanted * all_rewards(problem.window))


def price_for_pool(recipe: Recipe, problem: Problem, capacity: int) -> Fraction:
    """The price whose timeouts hit most in a fixed pool, which evicts by LRU when it is full.

    It tries the optima whose mean memory is near the pool's size, and the price of zero, at which
    the timeouts are long enough to leave LRU alone. A tie goes to the longer timeouts.
    """
    front, window = trace_out(problem, recipe.policy), problem.window
    # The middle of each point's range of prices: at an edge, other traffic would tip the choice.
    edges = itertools.pairwise([2 * front.prices[0], *front.prices])
    price_of = {
        point: (high + low) / 2 for point, (high, low) in zip(front.points, edges, strict=True)
    }
    whole = Fraction(capacity * window.horizon, SECOND)
    near = [front.within(whole * share) for share in _POOL_SHARES]
    prices = {price_of[point] for mixture in near for point in (mixture.low, mixture.high)}

    def hits(price: Fraction) -> Fraction:
        timeouts = recipe.fit(problem, price).microseconds
        return simulate(window, timeouts, problem.groups, Cache(capacity)).reward

    return max(sorted(prices | {Fraction(0)}), key=hits)


def is_met(goal: Goal, window: Trace, outcome: Outcome) -> bool:
    """Whether a replay of `window` keeps to the goal's budget or hit rate, if it has one."""
    if goal.hit_rate is not None:
        return outcome.reward >= exact(goal.hit_rate, "--hit_rate") * all_rewards(window)
    has_budget = goal.memory_gib is not None or goal.mean_blocks is not None
    return not has_budget or outcome.block_seconds <= _budget(goal, window)


def meet(
    goal: Goal, problem: Problem, policy: Policy, constraints: "Constraints | None" = None
) -> Answer:
    """The best single profile for a budget or a hit rate, or under a user's own constraints."""
    from retention.solve import programs

    def solve(objective: Any, rule: Any = None) -> tuple[Point, float]:
        def rules(p: "Programme") -> list[Any]:
            return [*([rule(p)] if rule else []), *(constraints(p) if constraints else [])]

        closure, tables = problem.closure(policy), problem.tables(policy)
        names = problem.grouping.names
        chosen, gap = programs.integer(closure, tables, names, objective, rules, goal.time_limit)
        return problem.point(policy, chosen), gap

    price = stated_price(goal, problem.window.source)
    if price is not None:
        point, gap = solve(lambda p: p.hits - float(price) * p.block_seconds)
        return Answer(point, price, gap=gap)

    mixture = mixture_for(goal, problem, policy)
    unit = problem.window.rewards.unit

    def cheapest(reward: Fraction) -> tuple[Point, float]:
        halfway = (math.ceil(reward * unit) - 0.5) / unit  # Safe from rounding on either side.
        return solve(lambda p: -p.block_seconds, lambda p: p.hits >= halfway)

    def best_within(block_seconds: float) -> tuple[Point, float]:
        scale = block_seconds or 1
        return solve(lambda p: p.hits, lambda p: p.block_seconds / scale <= block_seconds / scale)

    if goal.hit_rate is not None:
        point, gap = cheapest(mixture.reward)
        if point.reward < mixture.reward:
            raise SolverError("HiGHS returned a profile below the hit rate.")
        return Answer(point, mixture.price, mixture, gap)

    budget = _budget(goal, problem.window)
    point, gap = best_within(float(budget))
    if point.block_seconds > budget:  # HiGHS rounded past it.
        point, gap = best_within(float(budget) * (1 - 1e-6))
    if point.block_seconds > budget:
        raise SolverError("HiGHS returned a profile over the budget.")
    if not point.reward and mixture.high.reward:
        least = _memory(cheapest(Fraction(1, unit))[0], problem.window)
        raise UserError(
            f"No timeouts earn a hit within that budget. The least that does is {least}."
        )
    return Answer(point, mixture.price, mixture, gap)


def budget_blocks(goal: Goal, source: Source) -> Fraction:
    if goal.memory_gib is not None:
        return source.blocks_in(goal.memory_gib, "--memory_gib")
    return exact(goal.mean_blocks or 0, "--mean_blocks")


def _budget(goal: Goal, window: Trace) -> Fraction:
    """In block-seconds."""
    return budget_blocks(goal, window.source) * window.horizon / SECOND


def _memory(point: Point, window: Trace) -> str:
    blocks = float(point.block_seconds * SECOND / max(window.horizon, 1))
    size = window.source.block_bytes
    return f"{blocks:.6g} blocks on average" + (f" ({blocks * size / GIB:.4g} GiB)" if size else "")
