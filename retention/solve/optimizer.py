"""From a trace to timeouts, their proof, and what they earn on later traffic."""

import dataclasses
import time
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np

from retention.assignment import assign
from retention.profile import Profile
from retention.quantities import SECOND, microseconds
from retention.settings import Settings, as_json
from retention.simulate.evaluation import Lru, capacity_of, lru_rivals, score
from retention.simulate.outcome import Outcome, gain
from retention.simulate.simulator import Cache, simulate
from retention.solve import goals, selection
from retention.solve.closure import SolverError
from retention.solve.problem import Problem
from retention.solve.recipes import Recipe
from retention.solve.result import Certificate, Result
from retention.traces.trace import Trace, spans
from specjax.io.documents import provenance
from specjax.io.errors import require
from specjax.io.progress import Progress, silent

if TYPE_CHECKING:
    from retention.solve.programs import Constraints

_MOST_REFITS = 500


def optimize(
    trace: Trace,
    *,
    constraints: "Constraints | None" = None,
    progress: Progress = silent,
    **settings: Any,
) -> Result:
    """Fits timeouts on the start of `trace` and replays them on the rest.

    Args:
        constraints: A function from a `Programme` to further CVXPY constraints, such as
            `lambda p: [p.timeouts <= 300]`. HiGHS then solves an integer programme.
        settings: The fields of `Settings`, which are the flags of `retention optimize`.
    """
    asked, started = Settings(**settings), time.perf_counter()
    cuts = spans(trace, asked.split, whole_days=not asked.is_papers)
    capacity = capacity_of(asked, trace.source)
    before_test = cuts["test"][0] if "test" in cuts else trace.horizon
    refit = asked.grouping is None if asked.refit is None else asked.refit
    fitted_until = before_test if refit else cuts["train"][1]
    past, seen = trace.window(0, before_test), trace.window(0, fitted_until)

    recipes = selection.candidates(asked, past)
    price = goals.stated_price(asked, trace.source)
    recipe, trials = recipes[0], list[selection.Trial]()
    if len(recipes) > 1:
        guide = price if price is not None else _guide_price(asked, recipes[1], seen)
        recipe, trials = selection.choose(recipes, past, guide, asked.seed, progress)
    chosen = time.perf_counter()

    progress("Fitting and replaying", 0, 3)
    answer, profile, certificate, fitted = _fit(asked, recipe, seen, price, constraints)
    profile = dataclasses.replace(profile, fitted=_origin(asked, recipe, seen))
    alone = Recipe("global", grid=recipe.grid)
    single = alone.fit(alone.problem(seen), answer.price)
    solved = time.perf_counter()

    progress("Fitting and replaying", 1, 3)
    views = {name: trace.window(*span, warm=asked.warm) for name, span in cuts.items()}
    windows = {
        name: fitted if cuts[name] == (0, fitted_until) else score(view, profile)
        for name, view in views.items()
    }
    progress("Fitting and replaying", 2, 3)
    last = list(cuts)[-1]
    judged, single_outcome = views[last], score(views[last], single)
    lru = lru_rivals(judged, windows[last])
    if capacity:
        lru["capacity"] = Lru.of(judged, capacity)
    rolling = None
    if asked.refit_every:
        require(last != "train", "--refit_every needs held-out time. Change --split.")
        every = microseconds(asked.refit_every, "--refit_every")
        rolling = _rolling(trace, judged, cuts[last][0], seen.horizon, every, recipe, profile)
    return Result(
        trace=trace,
        settings=asked,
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
        gain=gain([windows[last]], [single_outcome], answer.price, asked.seed),
        lru=lru,
        capped=score(judged, profile, Cache(capacity)) if capacity else None,
        rolling=rolling,
        timings={
            "choose": chosen - started,
            "fit": solved - chosen,
            "replay": time.perf_counter() - solved,
        },
    )


def _guide_price(asked: Settings, recipe: Recipe, seen: Trace) -> Fraction:
    """Candidates are compared at one price: the goal's, on the frontier of `recipe`."""
    return goals.mixture_for(asked, recipe.problem(seen), recipe.policy).price


def _fit(
    asked: Settings,
    recipe: Recipe,
    seen: Trace,
    price: Fraction | None,
    constraints: "Constraints | None",
) -> tuple[goals.Answer, Profile, Certificate, Outcome]:
    problem = recipe.problem(seen)
    if price is None or constraints:
        answer = goals.meet(asked, problem, recipe.policy, constraints)
    else:
        answer = goals.Answer(
            problem.solve(price, recipe.policy, asked.solver, recipe.shrink), price
        )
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


def _origin(asked: Settings, recipe: Recipe, seen: Trace) -> dict[str, Any]:
    """What a saved profile says of how it was made."""
    return {
        "trace": seen.source.name,
        "seconds": seen.horizon / SECOND,
        "lookups": seen.lookups,
        "policy": recipe.policy,
        "settings": as_json(asked),
        **provenance(),
    }


def _rolling(
    trace: Trace, judged: Trace, start: int, memory: int, every: int, recipe: Recipe, first: Profile
) -> Outcome:
    """Replays `judged`, which begins at `start`, refitting each time on the last `memory` of time.

    The groups stay as they are. A stored block keeps the timeout that it was written with.
    """
    require(
        judged.horizon <= every * _MOST_REFITS,
        f"--refit_every would refit over {_MOST_REFITS} times. Give at least "
        f"{judged.horizon / _MOST_REFITS / SECOND:.6g} seconds.",
    )
    timeouts, groups = list(first.microseconds), assign(first.grouping, judged)
    for elapsed in range(every, judged.horizon, every):
        recent = trace.window(max(0, start + elapsed - memory), start + elapsed)
        timeouts += recipe.fit(
            Problem(recent, first.grouping, recipe.grid), first.price
        ).microseconds
        groups[judged.offsets[np.searchsorted(judged.times, elapsed)] :] += len(first.grouping)
    return simulate(judged, timeouts, groups)
