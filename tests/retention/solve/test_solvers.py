"""The minimum cut, HiGHS, the ordered programme, enumeration and replay give one answer."""

import dataclasses
import itertools
from fractions import Fraction

import cvxpy
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import retention
from retention.assignment import learn
from retention.groupings import Grouping
from retention.quantities import DAY, SECOND
from retention.solve import grids, mincut, programs
from retention.solve.problem import Problem
from retention.traces.trace import Weights
from tests.retention import oracle

GRID = (0, 1, 3, 6)
policies = st.sampled_from(["unrestricted", "ordered"])


@settings(max_examples=150)
@given(oracle.cases(), oracle.prices, policies)
def test_every_solver_finds_the_smallest_optimum(case, price, policy):
    problem = Problem(case.trace, case.grouping, grids.listed(GRID))
    point = problem.solve(price, policy)
    assert (point.utility(price), point.timeouts) == oracle.best(case, GRID, price, policy)
    assert problem.solve(price, policy, "highs") == point
    assert problem.audit(point).hits == point.reward


@settings(max_examples=60)
@given(oracle.cases(last=6), oracle.prices, policies)
def test_breakpoints_match_the_best_of_every_whole_timeout(case, price, policy):
    problem = Problem(case.trace, case.grouping, "exact")
    point = problem.solve(price, policy)
    assert (point.utility(price), point.timeouts) == oracle.best(case, range(8), price, policy)
    assert problem.solve(price, policy, "highs") == point


@given(oracle.cases(), oracle.prices)
def test_bounds_hold(case, price):
    bounds = Problem(case.trace, case.grouping, grids.listed(GRID)).bounds(price)
    exact = Problem(case.trace, case.grouping, "exact").bounds(price)
    assert bounds.ordered <= bounds.unrestricted <= bounds.independent
    assert bounds.unrestricted <= exact.unrestricted
    for _, hits, cost in oracle.every_profile(case, GRID):
        assert hits <= bounds.most_hits(price, cost)


def test_order_can_lose():
    requests = [(0, ["A", "B"]), *((time, ["A"]) for time in range(1, 10)), (10, ["A", "B"])]
    trace, price = retention.make_trace(requests, horizon=20), Fraction("0.04")
    problem = Problem(trace, Grouping("depth", (2,)), grids.listed([0, 1, 10]))
    for solver in ("mincut", "highs"):
        free, ordered = (problem.solve(price, p, solver) for p in ("unrestricted", "ordered"))
        assert (free.timeouts, free.utility(price)) == ((SECOND, 10 * SECOND), Fraction("9.76"))
        assert (ordered.timeouts, ordered.utility(price)) == ((SECOND, 0), Fraction("9.56"))


@given(oracle.cases(), st.sampled_from([grids.PAPER, "exact"]))
def test_graph_is_no_larger_than_lookups_plus_thresholds(case, grid):
    problem = Problem(case.trace, case.grouping, grid)
    closure, thresholds = problem.closure("unrestricted"), len(problem.tables("unrestricted").times)
    assert len(closure) <= case.trace.lookups + thresholds
    assert len(closure.arcs) <= 2 * case.trace.lookups + thresholds


def test_one_group_needs_no_more_certificates_than_thresholds(traffic):
    tables = Problem(traffic, Grouping(), grids.PAPER).tables("unrestricted")
    assert 0 < len(tables.needs) <= len(grids.PAPER)


@given(st.data())
def test_weights_of_any_size_are_exact(data):
    """The small parts decide, and they are 1e-40 of the whole."""
    weights = [
        data.draw(st.integers(-3, 3)) * 10**40 + data.draw(st.integers(-3, 3)) for _ in range(7)
    ]
    pairs = data.draw(
        st.lists(st.sampled_from(list(itertools.permutations(range(7), 2))), max_size=9)
    )
    closed = [s for s in itertools.product([0, 1], repeat=7) if all(s[u] <= s[v] for u, v in pairs)]
    best = max(closed, key=lambda s: (sum(itertools.compress(weights, s)), -sum(s)))
    for solver in (mincut, programs):
        found = solver.heaviest(np.array(weights, object), np.array(pairs, int).reshape(-1, 2))
        assert tuple(found) == best


@pytest.mark.parametrize("solver", ["mincut", "highs"])
def test_a_price_a_hair_from_a_breakpoint_falls_on_the_right_side(traffic, solver):
    front = retention.frontier(traffic, grouping="group_depth")
    problem, middle = Problem(traffic, front.grouping, "wide"), len(front.points) // 2
    price, hair = front.prices[middle], Fraction(1, 10**45)
    assert problem.solve(price, "unrestricted", solver) == front.points[middle]
    assert problem.solve(price - hair, "unrestricted", solver) == front.points[middle + 1]


def test_storage_past_64_bits_is_counted_exactly():
    days, blocks = 3000, list(range(40_000))
    trace = retention.make_trace([(0, blocks), (days * 86400, blocks)])
    problem = Problem(trace, Grouping(), "exact")
    point = problem.solve(Fraction(1, 10**12), "unrestricted")
    assert point.block_seconds * SECOND == len(blocks) * days * DAY > 2**63
    assert problem.audit(point).hits == len(blocks)


@given(oracle.cases(kinds=["depth", "history"]), oracle.prices, st.randoms(use_true_random=False))
def test_weighted_optimum_is_the_best_by_replay(case, price, random):
    def weights(unit):
        return Weights(np.array([random.randint(1, 5) for _ in case.trace.keys], np.int32), unit)

    trace = dataclasses.replace(case.trace, rewards=weights(2), sizes=weights(3))
    problem = Problem(trace, case.grouping, grids.listed(GRID))
    profiles = (
        retention.Profile(case.grouping, tuple(time * SECOND for time in timeouts))
        for timeouts in itertools.product(GRID, repeat=3)
    )
    best = max(retention.replay(trace, profile).utility(price) for profile in profiles)
    assert problem.audit(problem.solve(price, "unrestricted")).utility(price) == best


def test_heavy_shrinking_gives_every_group_the_one_best_timeout(traffic):
    price = Fraction("0.003")
    (alone,) = Problem(traffic, Grouping(), grids.PAPER).solve(price, "ordered").timeouts
    problem = Problem(traffic, learn("group_depth", traffic), grids.PAPER)
    for policy in ("ordered", "unrestricted"):
        assert len(set(problem.solve(price, policy).timeouts)) > 1
        assert set(problem.solve(price, policy, shrink=10**6).timeouts) == {alone}


def test_a_wrong_optimum_fails_its_audit(traffic):
    problem = Problem(traffic, Grouping(), grids.PAPER)
    point = problem.solve(Fraction("0.001"), "ordered")
    with pytest.raises(retention.SolverError, match="but replay counts"):
        problem.audit(dataclasses.replace(point, reward=point.reward + 1))


def test_a_solver_that_fails_is_an_error(traffic, monkeypatch, command):
    def fail(*_, **__):
        raise cvxpy.SolverError("out of memory")

    monkeypatch.setattr(cvxpy.Problem, "solve", fail)
    assert "HiGHS failed: out of memory" in command.error("optimize", "--solver=highs")


def test_a_solver_that_lies_is_caught(traffic, monkeypatch):
    def nothing(weights, arcs):
        return np.zeros(len(weights), bool), np.zeros(len(arcs))

    monkeypatch.setattr(programs, "_relaxation", nothing)
    monkeypatch.setattr(mincut, "_max_flow", lambda *_, **__: (0, []))
    for solver in ("mincut", "highs"):
        with pytest.raises(retention.SolverError):
            retention.optimize(traffic, grouping="depth", solver=solver)
