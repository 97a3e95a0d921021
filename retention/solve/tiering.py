"""From a trace and each tier's price to timeouts, their proof and their replays."""

import dataclasses
from fractions import Fraction

from retention.assignment import assign
from retention.profile import Profile
from retention.quantities import exact
from retention.settings import TierSettings
from retention.simulate.latency import curve_for
from retention.simulate.outcome import Outcome, gain
from retention.simulate.tiers import Tier, TieredOutcome, simulate, simulate_lru
from retention.solve import goals, selection, tier_closure
from retention.solve.optimizer import cut_for_fitting, running_window
from retention.solve.problem import Problem
from retention.solve.recipes import Recipe, signed
from retention.solve.tier_result import TierResult
from retention.traces.trace import Source, Trace, last_span
from specjax.io.keywords import as_keywords, checked
from specjax.io.progress import Progress, silent


@as_keywords("settings")
@checked
def optimize_tiers(
    trace: Trace, *, settings: TierSettings, progress: Progress = silent
) -> TierResult:
    """Fits timeouts (TTLs) for several tiers on the start of `trace`, and replays the rest."""
    tiers, curve = _tiers(settings, trace.source), curve_for(settings.prefill_curve, trace)
    cuts, before_test, fitted_until = cut_for_fitting(trace, settings)
    past, seen = trace.window(0, before_test), trace.window(0, fitted_until)

    def profile_of(recipe: Recipe, problem: Problem, found: tier_closure.TieredOptimum) -> Profile:
        *faster, last = (recipe.profile(problem, point, tiers[-1].price) for point in found.points)
        return dataclasses.replace(last, faster_tiers=tuple(own.microseconds for own in faster))

    def score(window: Trace, profile: Profile) -> TieredOutcome:
        return simulate(window, tiers, profile.tiers, assign(profile.grouping, window))

    def try_out(recipe: Recipe, earlier: Trace, held: Trace) -> Outcome:
        problem = recipe.problem(earlier)
        found = tier_closure.solve(problem, tiers, recipe.policy, shrink=recipe.shrink)
        return score(held, profile_of(recipe, problem, found)).total(priced=True)

    recipes, folds = selection.candidates(settings, past), selection.folds_of(past)
    recipe, trials = selection.contest(
        recipes, folds, try_out, Fraction(1), settings.seed, progress
    )

    progress("Fitting and replaying", 0, 2)
    problem = recipe.problem(seen)
    found = optimum = tier_closure.solve(problem, tiers, recipe.policy, settings.solver)
    fitted = tier_closure.audit(problem, tiers, optimum)
    if recipe.shrink:
        found = tier_closure.solve(problem, tiers, recipe.policy, settings.solver, recipe.shrink)
    profile = signed(profile_of(recipe, problem, found), settings, seen, recipe.policy)

    progress("Fitting and replaying", 1, 2)
    warmed = running_window(trace, *last_span(cuts))
    lru_blocks = tier_closure.best_lru_sizes(seen, tiers)
    running, lru = score(warmed, profile), simulate_lru(warmed, tiers, lru_blocks)
    ours, theirs = running.total(priced=True), lru.total(priced=True)
    return TierResult(
        trace=trace,
        settings=settings,
        spans=cuts,
        fitted_until=fitted_until,
        tiers=tiers,
        recipe=recipe,
        trials=trials,
        profile=profile,
        optimum=optimum,
        fitted=score(seen, profile) if recipe.shrink or recipe.margin else fitted,
        windows={
            name: score(trace.window(*span, warm=settings.warm), profile)
            for name, span in cuts.items()
        },
        warmed=warmed,
        running=running,
        lru_blocks=lru_blocks,
        lru=lru,
        gain_over_lru=gain([ours], [theirs], Fraction(1), settings.seed),
        curve=curve,
    )


def _tiers(settings: TierSettings, source: Source) -> list[Tier]:
    prices = [exact(price, "--prices") for price in settings.prices]
    if settings.prefill_cost is not None:
        prices += [
            goals.price_in_hits(cost, settings.prefill_cost, source)
            for cost in settings.memory_costs
        ]
    prices = prices or [goals.stated_price(settings, source) or Fraction(0)]
    rewards = [exact(reward, "--rewards") for reward in settings.rewards or (1,)]
    return list(map(Tier, prices, rewards))
