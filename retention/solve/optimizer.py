"""From a trace to timeouts, their proof, and what they earn on later traffic."""

import dataclasses
import time
from fractions import Fraction
from typing import TYPE_CHECKING

import numpy as np

from retention.assignment import assign
from retention.profile import Profile
from retention.quantities import SECOND, microseconds
from retention.settings import PoolSettings, Settings
from retention.simulate.evaluation import Lru, capacity_of, lru_rivals, score
from retention.simulate.latency import curve_for
from retention.simulate.outcome import Outcome, gain, gain_in_hits
from retention.simulate.simulator import Cache, simulate
from retention.solve import goals, selection
from retention.solve.closure import SolverError
from retention.solve.pool_result import PoolResult
from retention.solve.pooling import optimize_pool
from retention.solve.problem import Problem
from retention.solve.recipes import Recipe, signed
from retention.solve.result import Certificate, Result
from retention.traces.trace import Spans, Trace, spans
from specjax.io.errors import require
from specjax.io.keywords import as_keywords, checked
from specjax.io.progress import Progress, silent

if TYPE_CHECKING:
    from retention.solve.programs import Constraints

_MOST_REFITS = 500


@as_keywords("settings")
@checked
def optimize(
    trace: Trace,
    *,
    settings: Settings,
    constraints: "Constraints | None" = None,
    progress: Progress = silent,
) -> Result:
    """Fits timeouts (TTLs) on the start of `trace` and replays them on the rest.

    With a capacity and no other goal, they are fitted to a pool of that size.

    Args:
        constraints: A function from a `Programme` to further CVXPY constraints, such as
            `lambda p: [p.timeouts <= 300]`. HiGHS then solves an integer programme.
    """
    require(constraints is None or callable(constraints), "constraints should be a function.")
    started = time.perf_counter()
    cuts, before_test, fitted_until = cut_for_fitting(trace, settings)
    capacity, curve = capacity_of(settings, trace.source), curve_for(settings.prefill_curve, trace)
    past, seen = trace.window(0, before_test), trace.window(0, fitted_until)

    recipes = selection.candidates(settings, past)
    pool = None if settings.is_stated else capacity  # The size to fit the timeouts to, if any.
    recipe = recipes[0]
    trials: list[selection.Trial] = []
    if len(recipes) > 1:
        guide = _guide_price(settings, recipes[1], seen, pool)
        recipe, trials = selection.choose(recipes, past, guide, settings.seed, progress, pool)
    chosen = time.perf_counter()

    progress("Fitting and replaying", 0, 3)
    answer, profile, certificate, fitted = _fit(settings, recipe, seen, pool, constraints)
    profile = signed(profile, settings, seen, recipe.policy)
    alone = Recipe("global", grid=recipe.grid)
    single = alone.fit(alone.problem(seen), answer.price)
    solved = time.perf_counter()

    progress("Fitting and replaying", 1, 3)
    views = {name: trace.window(*span, warm=settings.warm) for name, span in cuts.items()}
    windows = {
        name: fitted if cuts[name] == (0, fitted_until) else score(view, profile)
        for name, view in views.items()
    }
    progress("Fitting and replaying", 2, 3)
    last = list(cuts)[-1]
    judged, single_outcome = views[last], score(views[last], single)
    lru, capped = lru_rivals(judged, windows[last]), None
    if capacity:
        lru["capacity"], capped = Lru.of(judged, capacity), score(judged, profile, Cache(capacity))
    ours, rival = capped or windows[last], lru.get("capacity" if capacity else "equal_mean")
    lead = gain([windows[last]], [single_outcome], answer.price, settings.seed)
    if capacity:
        needs_groups = _needs_groups_in_pool(judged, single, ours, lru["capacity"], settings.seed)
    else:
        needs_groups = lead.clear or not _beats_lru(judged, single_outcome, settings.seed)
    if answer.gap is not None:  # One timeout at the same price may break a constraint or the goal.
        needs_groups |= bool(constraints) or not goals.is_met(settings, seen, score(seen, single))
    warmed = running_window(trace, *cuts[last])
    running = windows[last] if settings.warm and cuts[last][0] else score(warmed, profile)
    rolling = None
    if settings.refit_every:
        require(last != "train", "--refit_every needs held-out time. Change --split.")
        every = microseconds(settings.refit_every, "--refit_every")
        rolling = _rolling(trace, judged, cuts[last][0], seen.horizon, every, recipe, profile)
    return Result(
        trace=trace,
        settings=settings,
        spans=cuts,
        fitted_until=fitted_until,
        recipe=recipe,
        trials=trials,
        answer=answer,
        profile=profile,
        certificate=certificate,
        windows=windows,
        single=single,
        single_outcome=single_outcome,
        gain=lead,
        lru=lru,
        capped=capped,
        gain_over_lru=gain_in_hits(ours, rival.outcome, settings.seed) if rival else None,
        needs_groups=needs_groups,
        running=running,
        warmed=warmed,
        rolling=rolling,
        eviction=_best_eviction(trace, settings, capacity, progress) if capacity else None,
        curve=curve,
        timings={
            "choose": chosen - started,
            "fit": solved - chosen,
            "replay": time.perf_counter() - solved,
        },
    )


def cut_for_fitting(trace: Trace, settings: Settings) -> tuple[Spans, int, int]:
    """The windows, the time before the test window, and the time that is fitted."""
    cuts = spans(trace, settings.split, whole_days=not settings.is_papers)
    before_test = cuts["test"][0] if "test" in cuts else trace.horizon
    refit = settings.grouping is None if settings.refit is None else settings.refit
    return cuts, before_test, before_test if refit else cuts["train"][1]


def running_window(trace: Trace, start: int, end: int) -> Trace:
    """A window in a warm cache. With nothing before it, its first half does the warming."""
    return trace.window(start or end // 2, end, warm=True)


def _best_eviction(
    trace: Trace, settings: Settings, capacity: int, progress: Progress
) -> PoolResult | None:
    """What `pool` finds. It counts whole blocks, so it has nothing to say of weighed ones."""
    if len(trace.rewards.per_block):
        return None
    split = settings.split or ((40, 20, 40) if settings.is_papers else None)
    pooling = PoolSettings(
        split=split,
        capacity=capacity,
        truncate=True,
        forget_after=settings.forget_after,
        prefill_curve=settings.prefill_curve,
        prefill_cost=settings.prefill_cost,
        memory_cost=settings.memory_cost,
        seed=settings.seed,
    )
    return optimize_pool(trace, settings=pooling, progress=progress)


def _guide_price(settings: Settings, recipe: Recipe, seen: Trace, pool: int | None) -> Fraction:
    """Candidates are compared at one price: the goal's, on the frontier of `recipe`."""
    if pool:
        return goals.price_for_pool(recipe, recipe.problem(seen), pool)
    price = goals.stated_price(settings, seen.source)
    if price is None:
        return goals.mixture_for(settings, recipe.problem(seen), recipe.policy).price
    return price


def _needs_groups_in_pool(
    judged: Trace, single: Profile, ours: Outcome, lru: Lru, seed: int | None
) -> bool:
    alone = score(judged, single, Cache(lru.capacity))
    return gain_in_hits(ours, alone, seed).clear or not gain_in_hits(alone, lru.outcome, seed).clear


def _beats_lru(judged: Trace, outcome: Outcome, seed: int | None) -> bool:
    """At equal mean memory. Keeping nothing has no rival."""
    rival = lru_rivals(judged, outcome).get("equal_mean")
    return rival is None or gain_in_hits(outcome, rival.outcome, seed).clear


def _fit(
    settings: Settings,
    recipe: Recipe,
    seen: Trace,
    pool: int | None,
    constraints: "Constraints | None",
) -> tuple[goals.Answer, Profile, Certificate, Outcome]:
    problem, price = recipe.problem(seen), goals.stated_price(settings, seen.source)
    if pool:
        price = goals.price_for_pool(recipe, problem, pool)
        settings = dataclasses.replace(settings, price=price)
    if price is None or constraints:
        answer = goals.meet(settings, problem, recipe.policy, constraints)
    else:
        point = problem.solve(price, recipe.policy, settings.solver, recipe.shrink)
        answer = goals.Answer(point, price)
    outcome = problem.audit(answer.point)
    profile = recipe.profile(problem, answer.point, answer.price)
    if recipe.margin:
        outcome = simulate(seen, profile.microseconds, problem.groups)
    bounds, closure = problem.bounds(answer.price), problem.closure(recipe.policy)
    optimum = bounds.ordered if recipe.policy == "ordered" else bounds.unrestricted
    unconstrained = answer.gap is None and not recipe.shrink
    if not bounds.ordered <= bounds.unrestricted <= bounds.independent or (
        unconstrained and answer.point.utility(answer.price) != optimum
    ):
        raise SolverError("The solvers disagree. This is a fault in retention: please report it.")
    utility = outcome.utility(answer.price)
    certificate = Certificate(utility, optimum, bounds, len(closure), len(closure.arcs))
    return answer, profile, certificate, outcome


def _rolling(
    trace: Trace,
    judged: Trace,
    start: int,
    lookback: int,
    every: int,
    recipe: Recipe,
    first: Profile,
) -> Outcome:
    """Replays `judged`, which begins at `start`, refitting each time on the last `lookback`.

    The groups stay as they are. A stored block keeps the timeout that it was written with.
    """
    require(
        judged.horizon <= every * _MOST_REFITS,
        f"--refit_every would refit over {_MOST_REFITS} times. Give at least "
        f"{judged.horizon / _MOST_REFITS / SECOND:.6g} seconds.",
    )
    timeouts, groups = list(first.microseconds), assign(first.grouping, judged)
    for elapsed in range(every, judged.horizon, every):
        recent = trace.window(max(0, start + elapsed - lookback), start + elapsed)
        refitted = recipe.fit(Problem(recent, first.grouping, recipe.grid), first.price)
        # Each fit adds a set of groups, in which all later lookups write.
        timeouts += refitted.microseconds
        groups[judged.offsets[np.searchsorted(judged.times, elapsed)] :] += len(first.grouping)
    return simulate(judged, timeouts, groups)
