"""The frontier, budgets, hit rates and extra constraints, against enumeration."""

from fractions import Fraction

import numpy as np
import pytest
import scipy.optimize
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import retention
from retention.settings import Goal
from retention.solve import goals, grids
from retention.solve.envelope import trace_out
from retention.solve.problem import Problem
from specjax.io.errors import UserError
from tests.retention import oracle

GRID = (0, 1, 3, 6)
policies = st.sampled_from(["unrestricted", "ordered"])


def hull(points):
    """The vertices of the rising, concave envelope of (cost, hits), by gift wrapping."""
    vertices = [(0, 0)]
    while better := [(c, h) for c, h in points if h > vertices[-1][1]]:
        cost, hits = vertices[-1]
        vertices.append(max(better, key=lambda p: (Fraction(p[1] - hits, p[0] - cost), p[0])))
    return vertices


@settings(max_examples=100)
@given(oracle.cases(), policies, oracle.prices)
def test_frontier_is_the_envelope_of_every_profile(case, policy, price):
    problem = Problem(case.trace, case.grouping, grids.listed(GRID))
    front = trace_out(problem, policy)
    points = [(cost, hits) for _, hits, cost in oracle.every_profile(case, GRID, policy)]
    assert [(point.block_seconds, point.reward) for point in front.points] == hull(points)
    for each in (price, *front.prices):
        assert front.at(each) == problem.solve(each, policy)


@given(oracle.cases(), policies, st.integers(0, 30))
def test_mixtures_match_a_linear_programme_over_every_profile(case, policy, budget):
    _, hits, costs = zip(*oracle.every_profile(case, GRID, policy), strict=True)
    best = scipy.optimize.linprog(-np.array(hits), [costs], [budget], [[1] * len(hits)], [1])
    problem = Problem(case.trace, case.grouping, grids.listed(GRID))
    mixture = trace_out(problem, policy).within(Fraction(budget))
    assert float(mixture.reward) == pytest.approx(-best.fun)
    optimum = problem.solve(mixture.price, policy).utility(mixture.price)
    assert mixture.reward == optimum + mixture.price * budget  # The budget bound is tight.


@given(oracle.cases(), policies, st.sampled_from([0.5, 1, 1.5, 2.5]))
def test_best_single_profile_for_a_budget(case, policy, blocks):
    profiles = list(oracle.every_profile(case, GRID, policy))
    hits, saving = max((h, -cost) for _, h, cost in profiles if cost <= blocks * case.horizon)
    assume(hits)
    problem = Problem(case.trace, case.grouping, grids.listed(GRID))
    answer = goals.meet(Goal(mean_blocks=blocks), problem, policy)
    assert (answer.point.reward, answer.point.block_seconds, answer.gap) == (hits, -saving, 0)
    assert problem.audit(answer.point).hits <= answer.mixture.reward


@given(oracle.cases(), policies, st.sampled_from([0.1, 0.25, 0.5]))
def test_least_memory_for_a_hit_rate(case, policy, rate):
    wanted = Fraction(str(rate)) * case.trace.lookups
    assume(wanted)
    costs = [cost for _, hits, cost in oracle.every_profile(case, GRID, policy) if hits >= wanted]
    problem = Problem(case.trace, case.grouping, grids.listed(GRID))
    if not costs:
        with pytest.raises(UserError, match=r"cannot be met: .* at most 0\.\d+, with"):
            goals.meet(Goal(hit_rate=rate), problem, policy)
        return
    answer = goals.meet(Goal(hit_rate=rate), problem, policy)
    assert answer.mixture.block_seconds <= problem.audit(answer.point).block_seconds == min(costs)


@given(oracle.cases(kinds=["depth", "label"]), oracle.prices)
def test_extra_constraints_give_the_best_profile_that_meets_them(case, price):
    def constraints(p):
        return [p.timeouts[0] + p.timeouts[2] <= 4, p.timeouts[1] >= 1]

    allowed = [
        hits - price * cost
        for timeouts, hits, cost in oracle.every_profile(case, GRID)
        if timeouts[0] + timeouts[2] <= 4 and timeouts[1] >= 1
    ]
    problem = Problem(case.trace, case.grouping, grids.listed(GRID))
    answer = goals.meet(Goal(price=price), problem, "unrestricted", constraints)
    assert problem.audit(answer.point).utility(price) == max(allowed)


def test_constraints_through_the_api(traffic):
    result = retention.optimize(traffic, grouping="depth", constraints=lambda p: [p.timeouts <= 30])
    assert max(result.timeouts) == 30
    assert not result.certificate.optimal
    with pytest.raises(UserError, match="No profile meets all the constraints"):
        retention.optimize(traffic, grouping="depth", constraints=lambda p: [p.hits >= 1e9])


def test_a_budget_too_small_says_what_would_do():
    trace = retention.make_trace([(0, "A"), (10, "A")])
    with pytest.raises(UserError, match="The least that does is 1 blocks on average"):
        retention.optimize(trace, grouping="global", mean_blocks=0.5, split="none")
